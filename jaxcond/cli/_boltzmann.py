from pathlib import Path
from typing import Annotated, Any

import typer

from . import _options as options
from ._show import progress_bar


def boltzmann(
    file: Annotated[Path | None, typer.Argument(help="A table of 0/1 rows.")] = None,
    hidden: Annotated[int, typer.Option(min=0, help="Hidden units.")] = 0,
    restricted: Annotated[bool, typer.Option("--restricted", help="Fit an RBM.")] = False,
    method: Annotated[
        str | None, typer.Option(help="exact, em, cd or pcd. [default: exact if quick, else pcd]")
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="[default: by method]")] = None,
    spins: Annotated[bool, typer.Option("--spins", help="The file holds −1 and 1.")] = False,
    threshold: Annotated[float | None, typer.Option(help="Read values above this as 1.")] = None,
    weights: Annotated[str | None, typer.Option(help="The column of the rows' counts.")] = None,
    ignore: options.Ignore = None,
    decimal: options.Decimal = None,
    header: options.Header = None,
    tolerance: Annotated[float, typer.Option(help="The largest scaled gap in moments.")] = 0.01,
    seed: options.Seed = 0,
) -> options.Result:
    """Fit a Boltzmann machine, and check that it is the projection of the data."""
    import jax
    import pandas

    from .. import boltzmann as topic
    from .._input.validation import count
    from ..files import BinaryRows, read_binary

    count("--hidden", hidden, least=0, most=100_000 if restricted else 2_000)
    if file is None:
        note = "No file was given, so the data are 3×3 bars and stripes."
        data = BinaryRows(topic.examples.bars_and_stripes(), None, (), (note,))
    else:
        reading: dict[str, Any] = {"spins": spins, "threshold": threshold, "decimal": decimal}
        data = read_binary(file, weights=weights, ignore=ignore or (), header=header, **reading)
    rows: Any = pandas.DataFrame(data.rows, columns=list(data.names) or None)
    keys = jax.random.split(jax.random.key(seed))
    kind, visible = topic.RBM if restricted else topic.BoltzmannMachine, data.rows.shape[1]
    # Hidden units need a push away from symmetry, and large models a gentle one.
    scale = min(0.5, 2 / (visible + hidden) ** 0.5) if hidden else 0
    with progress_bar("Fitting") as progress:
        report = topic.check_fit(
            kind.random(visible, hidden, scale=scale, key=keys[0]),
            rows,
            method=method and method.lower(),
            weights=data.weights,
            steps=steps,
            key=keys[1],
            tolerance=tolerance,
            progress=progress,
        )
    return report.with_notes(data.notes)
