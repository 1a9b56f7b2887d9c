"""A two-way table, written wide or one cell a line."""

import dataclasses
import re
from typing import TYPE_CHECKING, final

import numpy as np

from .._errors import InputError
from ._columns import COUNTS, find_columns, is_index, is_remark
from ._notation import require_one_unit
from ._numbers import is_number
from ._source import FilePath, listed, shown
from ._summaries import count_summaries
from ._table import Column, Table

if TYPE_CHECKING:
    import pandas


@final
@dataclasses.dataclass(frozen=True)
class TwoWayTable:
    """A table with a value for each pair of levels, as `read_design` gives it.

    **Attributes:**

    - `table`: a pandas frame, labelled by the levels. A missing cell is NaN.
    - `counts`: the numbers of trials behind the cells, of shape (rows, 1) or (rows, columns). It is
      `None` if the file has none.
    - `notes`: a sentence for each decision that was taken in reading the file.

    **Example:**

    ```python
    from pathlib import Path
    from jaxcond import files

    Path("cells.csv").write_text(",dry,wet\\nshade,1,3\\nsun,2,5\\n")
    design = files.read_design("cells.csv")
    print(design.table.loc["sun", "wet"], design.counts)  # 5.0 None
    ```
    """

    table: "pandas.DataFrame"
    counts: np.ndarray | None
    notes: tuple[str, ...]


def _numbers(column: Column) -> np.ndarray:
    return column.numbers("Correct it, or for a list of trials name the choices with `--response`.")


def as_two_way(
    path: FilePath, table: Table, counts: str | None, header: bool | None, row_labels: bool | None
) -> TwoWayTable:
    import pandas

    notes = list(table.notes)
    counted = [column for column in table.columns if column.name.casefold() in COUNTS]
    # A first column named n may be a factor's levels, unless the cells are proportions.
    if counted and counted[0] is table.columns[0] and not _are_proportions(table.columns[1:]):
        counted = counted[1:]
    if counts:
        counted = find_columns(path, table, [counts], "--counts")
    columns = [column for column in table.columns if column not in counted]
    if len(counted) > 1 or len(columns) < 2:
        raise InputError(f"{path} needs two or more columns of cells, and at most one of counts.")
    trials = _numbers(counted[0]) if counted else None
    if counted:
        notes.append(f"Read column {shown(counted[0].name)} as each line's number of trials.")
    if columns[0].named and not columns[0].is_text:
        # Text under an empty corner labels the rows, on whichever side it stands.
        columns.sort(key=lambda column: column.named or not is_remark(column))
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
        rows, columns = columns[0].labels(), columns[1:]
    for column in [column for column in columns if is_remark(column)][: len(columns) - 2]:
        notes.append(f"Dropped column {shown(column.name)}, which holds only text.")
        columns.remove(column)
    cells = [column.labels().tolist() for column in columns]
    for _ in range(
        count_summaries([c.name for c in columns], cells.__getitem__, lambda _: str(path))
    ):
        notes.append(f"Dropped column {shown(columns.pop().name)}, which sums up the others.")
    frame = pandas.DataFrame({column.name: _numbers(column) for column in columns}, index=rows)
    require_one_unit(
        [cell for column in cells[: len(columns)] for cell in column],
        lambda index, problem: columns[index // len(rows)].fault(index % len(rows), problem),
    )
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
    rows, across = (len(set(column.labels())) for column in columns[:2])
    lines = len(columns[0].values)
    crossed = min(rows, across) > 1 and max(rows, across) + 1 < lines and rows * across <= 2 * lines
    return crossed or (columns[1].is_text and not any(map(is_number, columns[1].values)))


def _pivoted(columns: list[Column], trials: np.ndarray | None, notes: list[str]) -> TwoWayTable:
    import pandas

    cells = pandas.MultiIndex.from_arrays([column.levels() for column in columns[:2]])
    columns[1].refuse(
        cells.duplicated(),
        "repeats a combination of levels. Give each cell once, or for repeated ratings name "
        "their column with `--rating`. If this is a wide table, "
        "use `--row-labels` or `--no-row-labels`.",
    )

    def spread(values: np.ndarray) -> "pandas.DataFrame":
        frame = pandas.Series(values, cells).unstack()
        return frame.reindex(index=cells.unique(0), columns=cells.unique(1))

    notes.append(f"Read {listed(c.name for c in columns)} as row level, column level and cell.")
    counts = None if trials is None else spread(trials).to_numpy()
    return TwoWayTable(spread(_numbers(columns[2])), counts, tuple(notes))
