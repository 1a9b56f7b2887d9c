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
    """The rows of 0 and 1 that `read_binary` gives.

    **Attributes:**

    - `rows`: booleans of shape (rows, units).
    - `weights`: each row's count, or `None` if no column of counts was named.
    - `names`: the name of each unit's column.
    - `notes`: a sentence for each decision that was taken in reading the file.

    **Example:**

    ```python
    from pathlib import Path
    from jaxcond import files

    Path("spikes.csv").write_text("a,b,times\\n0,0,90\\n0,1,6\\n1,1,4\\n")
    data = files.read_binary("spikes.csv", weights="times")
    print(data.names, data.weights.tolist())  # ('a', 'b') [90.0, 6.0, 4.0]
    ```
    """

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
    """Reads rows of 0 and 1, for a Boltzmann machine.

    Cells may also be true and false, or yes and no. Index columns, columns of other text, and rows
    with gaps are dropped. Constant columns are kept.

    **Arguments:**

    - `path`: a table, in any form that `read_table` reads.
    - `spins`: whether the cells are −1 and 1. By default they are 0 and 1.
    - `threshold`: if given, numbers above it are read as 1, and the others as 0.
    - `weights`: the name of a column that counts how often each row was seen.
    - `ignore`: the names of columns to leave out.
    - `decimal`: the decimal mark, `"."` or `","`. By default it is found from the numbers.
    - `header`: whether the first row names the columns. By default that is found from the file.

    **Returns:** `BinaryRows`.

    **Example:**

    ```python
    from pathlib import Path
    from jaxcond import files

    Path("spikes.csv").write_text("a,b,times\\n0,0,90\\n0,1,6\\n1,1,4\\n")
    data = files.read_binary("spikes.csv", weights="times")
    print(data.rows.astype(int).tolist())  # [[0, 0], [0, 1], [1, 1]]
    ```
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
