"""Two-factor designs: a two-way table, or a list of paired comparisons."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, final

import numpy as np
from jaxtyping import Bool, Shaped

from .._errors import InputError
from ._encoding import require_values
from ._examples import find_columns, is_index
from ._numbers import is_gap, is_number
from ._patterns import is_remark
from ._source import FilePath, listed, shown
from ._table import Column, Table, load_table

if TYPE_CHECKING:
    import pandas

_COUNTS = ("n", "count", "counts", "trials")
_RESPONSE = re.compile(r"resp(onse)?|choice|chosen?([ _.-]?(first|second))?", re.IGNORECASE)
_SIDES = (("1", "2"), ("first", "second"), ("left", "right"), ("a", "b"))
_CODES = (("1", "0"), ("true", "false"), ("yes", "no"), *_SIDES)


@final
@dataclass(frozen=True)
class TwoWayTable:
    table: "pandas.DataFrame"
    counts: np.ndarray | None
    notes: tuple[str, ...]


@final
@dataclass(frozen=True)
class Trials:
    first: Shaped[np.ndarray, "trials 2"]
    second: Shaped[np.ndarray, "trials 2"]
    chose_first: Bool[np.ndarray, " trials"]
    notes: tuple[str, ...]


def read_design(
    path: FilePath,
    *,
    counts: str | None = None,
    response: str | None = None,
    first: Sequence[str] = (),
    second: Sequence[str] = (),
    first_code: str | None = None,
    header: bool | None = None,
    row_labels: bool | None = None,
    decimal: str | None = None,
) -> TwoWayTable | Trials:
    """Read paired comparisons if a column holds responses, and otherwise a two-way table.

    `counts` and `response` name a column each. `first` and `second` name a stimulus's row-level and
    column-level columns, and `first_code` is the response that means the first was chosen.
    """
    table = load_table(path, decimal=decimal, header=header)
    answers = [column for column in table.columns if _RESPONSE.fullmatch(column.name)]
    if response:
        answers = find_columns(path, table, [response], "--response")
    elif len(table.columns) < 5:
        answers = []
    if not (answers or first or second):
        return _two_way(path, table, counts, header, row_labels)
    if len(answers) != 1 or counts:
        raise InputError(
            f"{path}: a list of trials has one line a trial, and takes no `--counts`. "
            "Name its one column of choices with `--response`."
        )
    return _trials(path, table, answers[0], (first, second), first_code)


def _labels(column: Column) -> np.ndarray:
    """The cells as they were written, so that 01 and 1.10 stay what they are."""
    if column.is_text:
        return column.values
    cells = [column.body.cells(row)[column.position] for row in range(len(column.body))]
    return np.array(cells, object)


def _levels(column: Column) -> np.ndarray:
    labels = _labels(column)
    missing = labels == "" if column.is_text else np.isnan(column.values)
    if missing.any():
        raise column.fault(int(missing.argmax()), "names no level. Fill it in, or drop the line.")
    return labels


def _numbers(column: Column) -> np.ndarray:
    if not column.is_text:
        return column.values.astype(float)
    for row, cell in enumerate(column.values):
        if not (is_gap(cell) or is_number(cell)):
            raise column.fault(
                row,
                "is not a number. Correct it, or for a list of trials name the choices with "
                "`--response`.",
            )
    return np.full(len(column.values), np.nan)


def _two_way(
    path: FilePath, table: Table, counts: str | None, header: bool | None, row_labels: bool | None
) -> TwoWayTable:
    import pandas

    notes = list(table.notes)
    counted = [column for column in table.columns if column.name.casefold() in _COUNTS]
    # A first column named n may be a factor's levels, unless the cells are proportions.
    if counted and counted[0] is table.columns[0] and not _are_proportions(table.columns[1:]):
        counted = counted[1:]
    if counts:
        counted = find_columns(path, table, [counts], "--counts")
    columns = [column for column in table.columns if all(column is not c for c in counted)]
    if len(counted) > 1 or len(columns) < 2:
        raise InputError(f"{path} needs two or more columns of cells, and at most one of counts.")
    trials = _numbers(counted[0]) if counted else None
    if counted:
        notes.append(f"Read column {shown(counted[0].name)} as each line's number of trials.")
    listing = columns[1:] if len(columns) == 4 and not columns[0].named else columns
    if row_labels is None and table.has_header and _is_list_of_cells(listing):
        return _pivoted(listing, trials, notes)
    if header is None and not table.has_header and columns[0].is_text:
        raise InputError(
            f"{columns[0].body.place(0)} may hold the columns' labels or the first row. "
            "Say which with `--header` or `--no-header`."
        )
    rows = np.arange(1, len(columns[0].values) + 1).astype(str)
    if _has_row_labels(path, table, columns) if row_labels is None else row_labels:
        notes.append(f"Read column {columns[0].position + 1} as the rows' labels.")
        rows, columns = _labels(columns[0]), columns[1:]
    for column in columns:
        if column.name.casefold() in ("total", "sum", "mean", "average"):
            notes.append(f"Dropped column {shown(column.name)}, which sums up the others.")
            columns = [other for other in columns if other is not column]
    for column in [column for column in columns if is_remark(column)][: len(columns) - 2]:
        notes.append(f"Dropped column {shown(column.name)}, which holds only text.")
        columns = [other for other in columns if other is not column]
    frame = pandas.DataFrame({column.name: _numbers(column) for column in columns}, index=rows)
    kept = (rows != "") | frame.notna().to_numpy().any(axis=1)
    return TwoWayTable(
        frame.loc[kept], None if trials is None else trials[kept, None], tuple(notes)
    )


def _are_proportions(columns: list[Column]) -> bool:
    return not any(c.is_text or np.any((c.values < 0) | (c.values > 1)) for c in columns)


def _has_row_labels(path: FilePath, table: Table, columns: list[Column]) -> bool:
    lead, *others = columns
    if lead.is_text:
        # Numbers with one slip among them are cells, whose fault is then reported.
        mostly_text = 2 * sum(map(is_number, lead.values)) <= len(lead.values)
        return mostly_text or (table.has_header and not lead.named)
    if not table.has_header:
        return False
    stems = [re.sub(r"[-+\d.,]+", "", column.name) for column in columns]
    if not lead.named or len(set(stems)) == 1 or len(set(stems[1:])) == 1 < len(others):
        return not lead.named or stems[0] != stems[1]
    steps = np.diff(lead.values)
    if is_index(lead, table, alone=False) or (steps > 0).all() or (steps < 0).all():
        raise InputError(
            f"{path}: column {shown(lead.name)} may hold the rows' labels or cells. "
            "Say which with `--row-labels` or `--no-row-labels`."
        )
    return False


def _is_list_of_cells(columns: list[Column]) -> bool:
    """Whether two of three columns repeat their levels, as those of a crossed design do."""
    if len(columns) != 3:
        return False
    rows, across = (len(set(_labels(column))) for column in columns[:2])
    lines = len(columns[0].values)
    crossed = min(rows, across) > 1 and max(rows, across) + 1 < lines and rows * across <= 2 * lines
    return crossed or (columns[1].is_text and not any(map(is_number, columns[1].values)))


def _pivoted(columns: list[Column], trials: np.ndarray | None, notes: list[str]) -> TwoWayTable:
    import pandas

    cells = pandas.MultiIndex.from_arrays([_levels(column) for column in columns[:2]])
    if cells.has_duplicates:
        raise columns[1].fault(
            int(cells.duplicated().argmax()),
            "repeats a combination of levels. Give each cell once, or if this is a wide table, "
            "use `--row-labels` or `--no-row-labels`.",
        )

    def spread(values: np.ndarray) -> "pandas.DataFrame":
        frame = pandas.Series(values, cells).unstack()
        return frame.reindex(index=cells.unique(0), columns=cells.unique(1))

    notes.append(f"Read {listed(c.name for c in columns)} as row level, column level and cell.")
    counts = None if trials is None else spread(trials).to_numpy()
    return TwoWayTable(spread(_numbers(columns[2])), counts, tuple(notes))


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


def _trials(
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
    first, second = (np.stack([_levels(column) for column in side], axis=1) for side in sides)
    for factor, (one, other) in enumerate(zip(*sides, strict=True)):
        if not (one.is_text or other.is_text):
            # One column may have been saved as 1.0 and its twin as 1.
            known, spelled = (
                set(first[:, factor]),
                dict(zip(one.values, first[:, factor], strict=True)),
            )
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
    return Trials(first, second, chose_first, (*table.notes, note))


def _choices(answers: Column, first_code: str | None) -> tuple[np.ndarray, str]:
    require_values(answers.values, answers.fault)
    cells = np.array([v.casefold() if answers.is_text else f"{v:g}" for v in answers.values])
    found = list(dict.fromkeys(cells.tolist()))
    if len(found) > 2:
        rarest = min(found, key=lambda code: np.count_nonzero(cells == code))
        raise answers.fault(
            int((cells == rarest).argmax()), f"is one of {listed(found)}. Use only two responses."
        )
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
