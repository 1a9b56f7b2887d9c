"""The options that commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeAlias

import typer

from .._errors import InputError

if TYPE_CHECKING:
    from ..report import Report

# In quotes, so that `--help` does not wait for JAX.
Result: TypeAlias = "Report"

Json = Annotated[bool, typer.Option("--json", help="Print only the report, as JSON.")]
Out = Annotated[
    Path | None,
    typer.Option(help="Save the report as .html or .json, or its plots as .png, .pdf or .svg."),
]
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Seed of everything random.")]
Strict = Annotated[bool, typer.Option("--strict", help="Exit with 1 unless the claim holds.")]
Verbose = Annotated[
    bool, typer.Option("--verbose", "-v", help="Print every table and every condition's message.")
]
Tolerance = Annotated[float, typer.Option(help="The largest relative error that still holds.")]

ExamplesFile = Annotated[
    Path | None, typer.Argument(help="A table with --target, or an .npz of x and y.")
]
Target = Annotated[
    list[str] | None,
    typer.Option(help="The column to predict. For several, repeat it or use commas."),
]
Classes = Annotated[
    bool | None,
    typer.Option(
        "--classes/--no-classes",
        help="Read the target as class labels, or as numbers. [default: from its values]",
    ),
]
Decimal = Annotated[
    str | None, typer.Option(help="The decimal mark, '.' or ',', where the file leaves it open.")
]
Header = Annotated[
    bool | None,
    typer.Option(
        "--header/--no-header", help="Whether the first row names the columns. [default: found]"
    ),
]
Ignore = Annotated[
    list[str] | None,
    typer.Option(help="A column to leave out. For several, repeat it or use commas."),
]
Examples = Annotated[int, typer.Option(min=1, help="Train on at most this many rows.")]
Standardize = Annotated[
    bool, typer.Option(help="Give inputs and numeric targets mean 0 and variance 1.")
]

Model = Annotated[
    str | None,
    typer.Option(
        metavar="MODULE:FUNCTION", help="Your own make_model(width, key), as in file.py:make_model."
    ),
]
Loss = Annotated[str, typer.Option(help="squared, which is ½·Σ(f − y)², or cross-entropy, a mean.")]
BatchSize = Annotated[int | None, typer.Option(min=1, help="Examples per step. [default: all]")]


def parse_widths(text: str) -> list[int]:
    parts = text.replace(",", " ").split()
    if not parts or not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise InputError(f"--widths must be positive whole numbers, as in 32,64,128, not {text!r}.")
    return [int(part) for part in parts]
