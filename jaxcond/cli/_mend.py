"""`jaxcond scaling --fix`: the verdict before and after `parameterize`, and the lines to paste."""

import dataclasses
import functools
import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .. import scaling
from .._errors import InputError
from ..report import Collection, Report, Table, printable
from ._training import FixedOptimizer

_BEFORE, _AFTER = "As given", "After scaling.parameterize"
_PASTE = "Lines to paste"


class Subject(NamedTuple):
    """What was checked. `definition` is the code that defines `make_model`."""

    make_model: Callable[..., Any]
    definition: list[str]
    example: np.ndarray
    optimizer: FixedOptimizer
    widths: list[int]
    limit: str


def mend(
    subject: Subject, before: Report, check: Callable[[Any, Any], Report], *, verbose: bool
) -> tuple[Collection, str]:
    """The reports and their text. `check` takes a `make_model` and an optimizer."""
    if before.verdict == "holds":
        why = "It has the expected limit already, so there is nothing to mend."
        return _unmended(before, why, verbose)
    base_width = min(subject.widths)
    try:
        scaled = scaling.parameterize(
            subject.make_model, subject.example, base_width=base_width, limit=subject.limit
        )
        after = check(scaled.model, functools.partial(scaled.optimizer, subject.optimizer.build()))
    except InputError as error:
        return _unmended(before, f"--fix cannot mend this model. {error}", verbose)

    after = after.with_notes([f"At width {base_width}, the model and optimizer are unchanged."])
    advice = {
        "holds": f"Tune at width {base_width}, where the lines below change nothing. Then set "
        "`width`, and train `model` with `optimizer`.",
        "breaks": "The lines below are not enough: the second report says what is still wrong.",
        "undecided": "The lines below were not shown to be enough: the second report says why.",
    }[after.verdict]
    if verbose:
        blocks = [_collection({_BEFORE: before, _AFTER: after}).text(verbose=True), _wrap(advice)]
    else:
        blocks = [*_in_brief(before, after), _wrap(f"{advice} For both reports whole: --verbose.")]
    lines = _lines(subject)
    # The table is for the page and the JSON. In text its indent would break the pasted code.
    table = Table.of(_PASTE, (), [(line,) for line in lines])
    saved = dataclasses.replace(after, tables=(*after.tables, table))
    text = "\n\n".join([*blocks, "\n".join([f"# {_PASTE}", *lines])])
    return _collection({_BEFORE: before, _AFTER: saved}), text


def _unmended(before: Report, why: str, verbose: bool) -> tuple[Collection, str]:
    text = f"{before.text(verbose=verbose)}\n\n{_wrap(why)}"
    return _collection({_BEFORE: before.with_notes([why])}), text


def _collection(reports: dict[str, Report]) -> Collection:
    rows = [
        (
            title,
            report.verdict,
            (report.details.regime or "not known").replace("_", " "),
            len(report.details.faulty),
        )
        for title, report in reports.items()
    ]
    header = ("model and optimizer", "verdict", "regime", "parameters to mend")
    return Collection(Table.of("Summary", header, rows), reports)


def _in_brief(before: Report, after: Report) -> list[str]:
    """Both verdicts with their first causes, and the notes on what was checked."""
    # The claim ends a report's lead, and is the same in both.
    second, _, _ = _lead(after, causes=1).partition("\nClaim:")
    notes = [_wrap(printable(note), "  - ") for note in before.notes]
    return [
        f"== {_BEFORE} ==\n{_lead(before, causes=2)}",
        f"== {_AFTER} ==\n{second}",
        "\n".join(["Notes", *notes]),
    ]


def _lead(report: Report, causes: int) -> str:
    """The first paragraph of the report's text."""
    return dataclasses.replace(report, failed=report.failed[:causes]).text().partition("\n\n")[0]


def _wrap(text: str, bullet: str = "") -> str:
    return textwrap.fill(
        text,
        100,
        initial_indent=bullet,
        subsequent_indent=" " * len(bullet),
        break_on_hyphens=False,
        break_long_words=False,
    )


def _lines(subject: Subject) -> list[str]:
    kind = "float32" if subject.example.dtype.kind == "f" else subject.example.dtype.name
    settings = f"base_width={min(subject.widths)}, limit={subject.limit!r}"
    return [
        "import jax, numpy as np, optax",
        "from jaxcond import scaling",
        *subject.definition,
        f"example = np.ones({subject.example.shape}, {kind!r})  # or any one input",
        f"scaled = scaling.parameterize(make_model, example, {settings})",
        f"width = {max(subject.widths)}",
        "model = scaled.model(width, jax.random.key(0))",
        f"optimizer = scaled.optimizer({subject.optimizer.source()}, width)",
    ]
