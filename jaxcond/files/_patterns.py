"""A table of 0/1 rows."""

import dataclasses
from collections.abc import Sequence
from typing import final

import numpy as np
from jaxtyping import Bool, Float

from .._errors import InputError
from ._columns import TRUTH_VALUES, find_columns, is_index, is_remark
from ._encoding import require_values
from ._gaps import gaps, without_gaps
from ._grid import read_grid
from ._source import FilePath, shown
from ._table import Column, as_table


@final
@dataclasses.dataclass(frozen=True)
class BinaryRows:
    rows: Bool[np.ndarray, "rows units"]
    weights: Float[np.ndarray, " rows"] | None
    names: tuple[str, ...]
    notes: tuple[str, ...]


def read_binary(
    path: FilePath,
    *,
    spins: bool = False,
    threshold: float | None = None,
    weights: str | None = None,
    ignore: Sequence[str] = (),
    decimal: str | None = None,
    header: bool | None = None,
) -> BinaryRows:
    """Read rows of 0 and 1, of true and false, of ±1 `spins`, or of numbers above a `threshold`.

    `weights` names a column of counts, and `ignore` the columns to leave out. Index and text
    columns are dropped, and so are rows with gaps. Constant columns are kept. `header` says
    whether the first row names the columns.
    """
    if spins and threshold is not None:
        raise InputError("Give either `--spins` or `--threshold`, not both.")
    table = as_table(read_grid(path), decimal, header, ignore)
    counted = find_columns(path, table, [weights], "--weights") if weights else []
    left_out = {column.name for column in counted}
    notes, columns = list(table.notes), []
    for column in table.columns:
        if column.name in left_out:
            continue
        if is_index(column, table, alone=len(table.columns) == 1):
            notes.append(f"Dropped column {shown(column.name)}, which only identifies the rows.")
        elif is_remark(column):
            notes.append(f"Dropped column {shown(column.name)}, which holds only text.")
        else:
            columns.append(column)
    if not columns:
        raise InputError(f"{path} has no column left to read as a unit.")
    _refuse_blanks_for_zeros(columns)
    counted, columns = without_gaps(counted, columns, notes)
    rows = np.stack([_as_bits(column, spins, threshold) for column in columns], axis=1)
    if threshold is not None:
        notes.append(f"Read values above {threshold:g} as 1, and the others as 0.")
    masses = _numbers(counted[0]) if counted else None
    if masses is not None:
        counted[0].refuse(masses < 0, "is negative, so it is no weight.")
    return BinaryRows(rows, masses, tuple(column.name for column in columns), tuple(notes))


def _refuse_blanks_for_zeros(columns: list[Column]) -> None:
    """In a table of only ones and gaps, the complete rows would say that every unit is on."""
    if all(set(column.values[~gaps(column)]) <= {1} for column in columns):
        for column in columns:
            column.refuse(gaps(column), "is missing, and the table has no 0. Write 0 for off.")


def _numbers(column: Column) -> np.ndarray:
    values = column.numbers("Correct it, or leave it out with `--ignore`.")
    require_values(values, column.fault)
    return values


def _as_bits(column: Column, spins: bool, threshold: float | None) -> np.ndarray:
    if column.is_text and all(cell.casefold() in TRUTH_VALUES for cell in column.values):
        return np.array([TRUTH_VALUES[cell.casefold()] for cell in column.values], bool)
    values = _numbers(column)
    if threshold is not None:
        return values > threshold
    is_other = (values != 1) & (values != (-1 if spins else 0))
    remedy = "Use `--spins` for ±1, `--threshold` for other numbers, or `--ignore` the column."
    column.refuse(is_other, f"is not {'−1' if spins else '0'} or 1. {remedy}")
    return values == 1
