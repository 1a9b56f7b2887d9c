"""A square table of dissimilarities, from any of the forms in which people save one."""

import math
import re
import statistics
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from .._errors import InputError
from ._grid import Grid, read_grid
from ._matrix import Matrix, read_matrix
from ._mega import read_mega, with_pairs_cut
from ._names import find_names, matching, split_names
from ._notation import Notation
from ._numbers import is_number, is_word
from ._pairs import MOST_COLUMNS_SEARCHED, find_labels, from_pairs, label_columns
from ._phylip import read_phylip
from ._source import FilePath, listed, open_file, shown
from ._table import Column, Table, as_table

if TYPE_CHECKING:
    import pandas

# The last column of Mash's lists.
_SHARED_HASHES = re.compile(r"\d+/\d+")


def read_dissimilarities(
    path: FilePath,
    *,
    decimal: str | None = None,
    diagonal: float = 0.0,
    header: bool | None = None,
    ignore: Sequence[str] = (),
) -> "pandas.DataFrame":
    """Reads the dissimilarities between points, for `mds`.

    Asymmetry is kept, for the check to judge. Points with gaps are dropped, up to a quarter of
    them.

    **Arguments:**

    - `path`: a square table, a triangle, a condensed vector, a list of pairs, or a file from
      PHYLIP, Mash or MEGA. An .npy of a matrix or a condensed vector is read too.
    - `decimal`: the decimal mark, `"."` or `","`. By default it is found from the numbers.
    - `diagonal`: the value of a diagonal that the file leaves out, 0 by default. Use 1 for
      similarities.
    - `header`: whether the first row holds labels. By default that is found from the file.
    - `ignore`: the labels of points to leave out, or the names of columns in a list of pairs.

    **Returns:** a square pandas frame. Its labels are text, and points without any are numbered
    from 1. `frame.attrs["notes"]` says how the file was read.

    **Example:**

    ```python
    from pathlib import Path
    from jaxcond import files

    Path("pairs.csv").write_text("from,to,distance\\nA,B,3\\nA,C,4\\nB,C,5\\n")
    table = files.read_dissimilarities("pairs.csv")
    print(table.loc["C"].tolist())  # [4.0, 5.0, 0.0]
    ```
    """
    import pandas

    is_array = Path(path).suffix.lower() == ".npy"
    (values, labels, notes), ignore = (
        (_from_npy(path), ignore)
        if is_array
        else _from_text(path, decimal, diagonal, header, ignore)
    )
    if values.ndim == 1:
        values = _from_condensed(path, values)
        notes.append("Read the values as the upper triangle, row by row (SciPy's and R's order).")
    labels = labels or [str(point + 1) for point in range(len(values))]
    choice = f"Its points are {listed(labels, most=30)}."
    if ignored := find_names(path, ignore, labels, "--ignore", choice, "point"):
        kept = [point for point, label in enumerate(labels) if label not in ignored]
        values, labels = values[np.ix_(kept, kept)], [labels[point] for point in kept]
        notes.append(f"Left out the points {listed(ignored)} (`--ignore`).")
    if len(labels) < 2:
        raise InputError(f"{path} holds fewer than two points. Save the whole table.")
    label, times = Counter(labels).most_common(1)[0]
    if times > 1:
        raise InputError(f"{path}: {times} points are labelled {shown(label)}. Rename them.")
    values = _completed(values, diagonal, notes)
    if np.isnan(values).any():
        values, labels = _without_gaps(path, values, labels, notes)
    frame = pandas.DataFrame(values, index=np.array(labels), columns=np.array(labels), copy=False)
    frame.attrs["notes"] = tuple(notes)
    return frame


def _without_gaps(
    path: FilePath, values: np.ndarray, labels: list[str], notes: list[str]
) -> tuple[np.ndarray, list[str]]:
    """Drops the point with the most gaps until none is left, or refuses past a quarter of them."""
    missing, kept = np.isnan(values), np.ones(len(values), bool)
    # A gap counts for more in its row, where a lost cell may have shifted the others.
    weights = 3 * missing.astype(np.int8) + 2 * missing.T.astype(np.int8)
    counts = weights.sum(axis=1)
    while counts[kept].any():
        worst = int(np.where(kept, counts, 0).argmax())
        kept[worst] = False
        counts -= weights[:, worst]
        if 4 * kept.sum() < 3 * len(kept):
            i, j = divmod(int(missing.argmax()), len(values))
            raise InputError(
                f"{path}: the value for {shown(labels[i])} and {shown(labels[j])} is missing "
                "(NaN), and dropping the points with gaps would lose over a quarter of them. "
                "Fill in the gaps, or leave out points with `--ignore`."
            )
    dropped = [label for label, stays in zip(labels, kept, strict=True) if not stays]
    notes.append(
        f"Dropped {len(dropped)} of the {len(labels)} points for missing values: "
        f"{listed(dropped, most=30)}."
    )
    return values[np.ix_(kept, kept)], [label for label in labels if label not in dropped]


def _completed(values: np.ndarray, diagonal: float, notes: list[str]) -> np.ndarray:
    has_no_diagonal = np.isnan(values.diagonal()).all()
    own = np.where(np.isnan(values.diagonal()), diagonal, values.diagonal())
    np.fill_diagonal(values, np.nan)
    empty = np.isnan(values)
    if not (empty | empty.T).all():
        unused, below = empty | (values == 0), np.tri(len(values), k=-1, dtype=bool)
        halves = [half for half in (below, below.T) if unused[half].all()]
        empty = halves[0] if len(halves) == 1 else None
    if empty is not None:
        values = np.where(empty, values.T, values)
        notes.append("Each pair is given once, so the table was mirrored.")
    elif has_no_diagonal and not np.array_equal(values, values.T, equal_nan=True):
        notes.append(
            "The diagonal is empty and the two halves differ. If one half holds something else, "
            "such as MEGA's standard errors, clear it."
        )
    np.fill_diagonal(values, own)
    return values


def _from_npy(path: FilePath) -> Matrix:
    with open_file(path) as file:
        try:
            values = np.lib.format.read_array(file, allow_pickle=False)
        except (ValueError, EOFError, MemoryError) as error:
            raise InputError(
                f"{path} is not an .npy of numbers ({error}). Save it again with `numpy.save`."
            ) from None
    if (
        values.dtype.kind not in "biuf"
        or values.ndim == 0
        or values.shape[1:] not in ((), values.shape[:1])
    ):
        raise InputError(
            f"{path} holds {values.dtype} of shape {values.shape}. "
            "Save real numbers, as a square matrix or a condensed vector."
        )
    return Matrix(values if values.dtype.kind == "f" else values.astype(float), None, [])


def _from_condensed(path: FilePath, values: np.ndarray) -> np.ndarray:
    points = (1 + math.isqrt(1 + 8 * len(values))) // 2
    if points * (points - 1) // 2 != len(values):
        raise InputError(
            f"{path} lists {len(values)} values, but {points} points have "
            f"{points * (points - 1) // 2} pairs and {points + 1} have "
            f"{points * (points + 1) // 2}. List every pair once."
        )
    square = np.full((points, points), np.nan, values.dtype)
    square[~np.tri(points, dtype=bool)] = values
    return square


def _from_text(
    path: FilePath, decimal: str | None, diagonal: float, header: bool | None, ignore: Sequence[str]
) -> tuple[Matrix, Sequence[str]]:
    """The matrix, and those names in `ignore` that are of points and not of a list's columns."""
    grid = with_pairs_cut(read_grid(path))
    notation = Notation(grid, decimal)
    matrix = read_mega(grid, decimal) or read_phylip(grid, notation)
    form = None if matrix else _form_of_list(grid)
    if form == "column":
        return _from_column(as_table(grid, decimal, header)), ignore
    if form == "pairs":
        table = as_table(grid, decimal, header)
        names = split_names(ignore, [column.name for column in table.columns])
        labels = list({a for c in label_columns(path, table) for a in c.labels()}) if names else []
        points = [name for name in names if matching(name, labels)]
        if columns := [name for name in names if name not in points]:
            table = as_table(grid, decimal, header, columns)
        return from_pairs(path, table), points
    matrix = matrix or read_matrix(grid, notation, diagonal, header)
    return matrix._replace(notes=[*grid.notes, *matrix.notes]), ignore


def _form_of_list(grid: Grid) -> str | None:
    """Either "column" or "pairs", or None for a square or a triangle."""
    if len(last := grid.cells(len(grid) - 1)) == 5 and _SHARED_HASHES.fullmatch(last[-1]):
        return "pairs"
    rows = _last_rows(grid)
    widths = Counter(map(len, rows))
    width, times = widths.most_common(1)[0] if rows else (0, 0)
    # The rows of a triangle all differ in length, and a square has no more rows than columns.
    is_list = times > width + 1 or (width == 1 and times == len(rows) > 1)
    is_list = is_list or (widths == {2: 3} and "".join(row[0] for row in rows) in ("012", "123"))
    if is_list and width <= 2 and not _has_two_names(grid):
        return "column"
    if (is_list and width <= 4) or (width == 3 and _are_pairs(rows)):
        return "pairs"
    if not rows:
        return None
    is_long = is_list or len(grid) > 2 * max(widths) + 20
    if not (is_long or _has_two_names(grid)):
        return None
    starts = [grid.cells(row)[: MOST_COLUMNS_SEARCHED + 1] for row in range(len(grid))]
    usual = statistics.mode(map(len, starts))
    starts = [cells for cells in starts if len(cells) == usual and any(map(is_number, cells))]
    columns = list(zip(*starts, strict=True))
    found = find_labels(columns)
    # Two columns of a small square may pair up by chance, but they hold numbers.
    return "pairs" if found and (is_long or all(map(is_word, columns[found[0]]))) else None


def _has_two_names(grid: Grid) -> bool:
    """Whether most of the last rows hold two words, as the rows of a list of pairs do."""
    rows = [grid.cells(row)[:MOST_COLUMNS_SEARCHED] for row in range(len(grid))[-20:]]
    return 2 * sum(sum(map(is_word, cells)) > 1 for cells in rows) > len(rows)


def _last_rows(grid: Grid) -> list[list[str]]:
    """Up to 20 rows, each as far as its last number."""
    rows = [grid.cells(row) for row in range(max(len(grid) - 20, 0), len(grid))]
    for cells in rows:
        while cells and not is_number(cells[-1]):
            cells.pop()
    return [cells for cells in rows if cells]


def _are_pairs(rows: list[list[str]]) -> bool:
    """Whether a few rows of three cells are pairs, rather than a small square."""
    if any(len(cells) != 3 for cells in rows):
        return False
    if all(is_word(cells[1]) for cells in rows):
        return True
    pairs = {frozenset(cells[:2]) for cells in rows}
    is_triangle = len(rows) == len(pairs) == len(frozenset().union(*pairs)) == 3
    is_triangle = is_triangle and all(len(pair) == 2 and "" not in pair for pair in pairs)
    return is_triangle and len({cells[index] for index, cells in enumerate(rows)}) > 1


def _before_remarks(table: Table, least: int) -> list[Column]:
    columns = list(table.columns)
    while (
        len(columns) > least and columns[-1].is_text and not any(map(is_number, columns[-1].values))
    ):
        table.notes.append(f"Dropped the column of text {shown(columns.pop().name)}.")
    return columns


def _from_column(table: Table) -> Matrix:
    def counts(column: Column) -> bool:
        return not column.is_text and bool((np.diff(column.values) == 1).all())

    *index, column = _before_remarks(table, 2)
    if len(index) == 1 and counts(column) and not counts(index[0]):
        index, column = [column], index[0]
    for other in index:
        if not counts(other):
            raise other.fault(0, "starts a column that does not count the rows. Remove the column.")
    return Matrix(column.numbers(), None, table.notes)
