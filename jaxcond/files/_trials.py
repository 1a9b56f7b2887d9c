"""Paired comparisons, one trial a line."""

import dataclasses
from collections.abc import Sequence
from typing import final

import numpy as np
from jaxtyping import Bool, Shaped

from .._errors import InputError
from ._columns import COUNTS, find_columns
from ._encoding import require_values
from ._gaps import on_lines_of, without_gaps
from ._source import FilePath, listed, shown
from ._table import Column, Table

_SIDES = (("1", "2"), ("first", "second"), ("left", "right"), ("a", "b"))
_CODES = (("1", "0"), ("true", "false"), ("yes", "no"), *_SIDES)


@final
@dataclasses.dataclass(frozen=True)
class Trials:
    """Choices between two stimuli, as `read_design` gives them.

    **Attributes:**

    - `first`, `second`: each stimulus's row level and column level as text, of shape (trials, 2).
    - `chose_first`: booleans of shape (trials,).
    - `notes`: a sentence for each decision that was taken in reading the file.

    **Example:**

    ```python
    from pathlib import Path
    from jaxcond import files

    lines = ["light1,soil1,light2,soil2,response", "sun,dry,shade,wet,1", "sun,wet,shade,dry,0"]
    Path("trials.csv").write_text("\\n".join(lines))
    design = files.read_design("trials.csv")
    print(design.first[0].tolist(), design.chose_first.tolist())  # ['sun', 'dry'] [True, False]
    ```
    """

    first: Shaped[np.ndarray, "trials 2"]
    second: Shaped[np.ndarray, "trials 2"]
    chose_first: Bool[np.ndarray, " trials"]
    notes: tuple[str, ...]


def _paired_by_name(columns: list[Column]) -> list[list[Column]]:
    """Two factors' columns that differ only in a mark of the side, such as G1 and G2."""
    by_name = {column.name.casefold(): column for column in columns}
    for one, other in _SIDES:
        pairs = []
        for name, column in by_name.items():
            twins = [name.removesuffix(one) + other] * name.endswith(one)
            twins += [other + name.removeprefix(one)] * name.startswith(one)
            pairs += [(column, by_name[twin]) for twin in twins if twin in by_name][:1]
        if len(pairs) == 2:
            return [list(side) for side in zip(*pairs, strict=True)]
    return []


def as_trials(
    path: FilePath,
    table: Table,
    answers: Column,
    names: tuple[Sequence[str], Sequence[str]],
    first_code: str | None,
) -> Trials:
    sides = [
        find_columns(path, table, list(side), option)
        for side, option in zip(names, ("--first", "--second"), strict=True)
        if side
    ] or _paired_by_name([column for column in table.columns if column is not answers])
    if [len(side) for side in sides] != [2, 2]:
        raise InputError(
            f"Name each stimulus's two columns in {path}, as `--first ROW,COLUMN --second "
            f"ROW,COLUMN`. Its columns are {listed(column.name for column in table.columns)}."
        )
    unused = [column for column in table.columns if column not in (answers, *sides[0], *sides[1])]
    notes = list(table.notes)
    # A trial without a response is a lapse, but one without a stimulus is a fault in the file.
    (answers,), _ = without_gaps([answers], [], notes)
    sides = [[on_lines_of(answers.body, column) for column in side] for side in sides]
    first, second = (np.stack([column.levels() for column in side], axis=1) for side in sides)
    for factor, (one, other) in enumerate(zip(*sides, strict=True)):
        if not (one.is_text or other.is_text):
            # One column may have been saved as 1.0 and its twin as 1.
            known = set(first[:, factor])
            spelled = dict(zip(one.values, first[:, factor], strict=True))
            second[:, factor] = [
                label if label in known else spelled.get(value, label)
                for value, label in zip(other.values, second[:, factor], strict=True)
            ]
    chose_first, code = _choices(answers, first_code)
    note = (
        f"Read {listed(c.name for c in sides[0])} as the first stimulus's row and column, "
        f"{listed(c.name for c in sides[1])} as the second's, and {shown(code)} in "
        f"{shown(answers.name)} as choosing the first. The other `--first-code` negates the scales."
    )
    for column in unused:
        if column.name.casefold() in COUNTS and len(set(column.values)) < len(column.values):
            raise column.fault(0, "seems to count trials. Give one line a trial, or rename it.")
    others = [f"Left out the columns {listed(c.name for c in unused)}."] * bool(unused)
    return Trials(first, second, chose_first, (*notes, note, *others))


def _choices(answers: Column, first_code: str | None) -> tuple[np.ndarray, str]:
    require_values(answers.values, answers.fault)
    cells = np.array([v.casefold() if answers.is_text else f"{v:g}" for v in answers.values])
    found = list(dict.fromkeys(cells.tolist()))
    if len(found) > 2:
        rarest = min(found, key=lambda code: np.count_nonzero(cells == code))
        answers.refuse(cells == rarest, f"is one of {listed(found)}. Use only two responses.")
    if first_code is None:
        codes = next((codes for codes in _CODES if set(found) <= set(codes)), None)
        if codes is not None:
            code = codes["second" in answers.name.casefold()]
            return cells == code, code
    elif first_code.casefold() in found:
        return cells == first_code.casefold(), first_code
    raise InputError(
        f"{answers.body.path}: column {shown(answers.name)} holds {listed(found)}. "
        "Give the one that means the first was chosen with `--first-code`."
    )
