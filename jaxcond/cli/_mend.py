"""`jaxcond scaling --fix`: the verdict before and after `parameterize`, and the lines to paste."""

import dataclasses
import functools
import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .. import scaling
from .._errors import InputError
from ..report import Collection, Report, Table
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
    subject: Subject, before: Report, check: Callable[[Any, Any], Report]
) -> tuple[Collection, str]:
    """The reports and their text. `check` takes a `make_model` and an optimizer."""
    if before.verdict == "holds":
        return _unmended(before, "It has the expected limit already, so there is nothing to mend.")
    base_width = min(subject.widths)
    try:
        scaled = scaling.parameterize(
            subject.make_model, subject.example, base_width=base_width, limit=subject.limit
        )
        after = check(scaled.model, functools.partial(scaled.optimizer, subject.optimizer.build()))
    except InputError as error:
        return _unmended(before, f"--fix cannot mend this model. {error}")

    after = after.with_notes([f"At width {base_width}, the model and optimizer are unchanged."])
    advice = {
        "holds": f"Tune at width {base_width}, where nothing changes. Then set `width`, and train "
        "`model` with `optimizer`.",
        "breaks": "These lines are not enough: the second report says what is still wrong.",
        "undecided": "These lines were not shown to be enough: the second report says why.",
    }[after.verdict]
    lines = _lines(subject)
    # The table is for the page and the JSON. In text its indent would break the pasted code.
    table = Table.of(_PASTE, (), [(line,) for line in lines])
    saved = dataclasses.replace(after, tables=(*after.tables, table))
    text = _text({_BEFORE: before, _AFTER: after}, advice)
    return _collection({_BEFORE: before, _AFTER: saved}), "\n".join(
        [text, "", f"# {_PASTE}", *lines]
    )


def _unmended(before: Report, why: str) -> tuple[Collection, str]:
    return _collection({_BEFORE: before.with_notes([why])}), _text({_BEFORE: before}, why)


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


def _text(reports: dict[str, Report], closing: str) -> str:
    blocks = [f"== {title} ==\n{report}" for title, report in reports.items()]
    paragraph = textwrap.fill(closing, 100, break_on_hyphens=False, break_long_words=False)
    return "\n\n".join([*blocks, str(_collection(reports)), paragraph])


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
