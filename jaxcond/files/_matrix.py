"""A square or a triangle in a grid, with whatever labels it has."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from .._errors import InputError
from ._decimals import DECIMAL_REMEDY, decimal_marks, point_by_default
from ._grid import Grid, tidy, trimmed
from ._layout import SUMMARY
from ._numbers import is_gap, is_number, number
from ._source import shown


class Matrix(NamedTuple):
    """`values` is square, with NaN where the file has none, or condensed."""

    values: np.ndarray
    labels: list[str] | None
    notes: list[str]


class _Row(NamedTuple):
    line: int
    cells: list[str]


def read_matrix(grid: Grid, decimal: str | None, diagonal: float) -> Matrix:
    rows = _rows(grid)
    filled = [index for index, row in enumerate(rows) if _has_values(row.cells, grid.separator)]
    if not filled:
        raise InputError(f"{grid.path} holds no table of numbers. Save one row for each point.")
    start = filled[0]
    if start > 1 and _is_short_row(rows[start - 1].cells, rows[start - 2].cells):
        start -= 1
    above, body, below = rows[:start], rows[start : filled[-1] + 1], rows[filled[-1] + 1 :]
    if _is_phylip(body):
        return _phylip(grid, body + below, decimal)
    if _starts_with_header(body):
        above, body = [*above, body[0]], body[1:]
    # A triangle without its diagonal has a row that is only a label.
    bare = above.pop() if above and all(map(is_gap, above[-1].cells[1:])) else None
    header = above.pop().cells if above else []
    header = [tidy(cell) for cell in header]
    notes = [f"Skipped the text above line {above[-1].line + 1}."] if above else []
    if header and len(body) > 2 and grid.separator != " ":
        header, body = _without_extras(header, body, notes)
    firsts = [tidy(row.cells[0]) for row in body]
    labelled = (
        (len(body) > 1 and set(firsts) <= set(header) - {""} and len(set(firsts)) == len(body))
        or (len(body) > 1 and firsts[:-1] == header[1:])
        or 2 * sum(not is_number(cell) and not is_gap(cell) for cell in firsts) >= len(body)
        or (
            {len(row.cells) for row in body} == {len(body) + 1} != {2}
            and is_number(body[0].cells[-1])
        )
    )
    if labelled and grid.separator == " ":
        body = [_Row(row.line, _with_whole_label(row.cells)) for row in body]
    if labelled and len(body) > 1 and len(body[0].cells) == 1:
        bare = body.pop(0)
    if labelled and len(body) > 1 and len(body[-1].cells) == 1:
        below = [body.pop()]
    values = _parse(grid, body, int(labelled), decimal)
    if len(body) == 1 and not labelled:
        return Matrix(values[0], None, notes)
    labels = [tidy(row.cells[0]) for row in body] if labelled else None
    shape = _triangle(values)
    if shape is None:
        square = _square(grid, body, values)
    else:
        edge = np.array([row[-1] if shape == "lower" else _stripped(row)[0] for row in values])
        has_diagonal = bool((edge == diagonal).all() or not edge.any())
        if labels:
            spare = bare if shape == "lower" else next(iter(below), None)
            absent = _absent_label(labels, header, spare, shape, has_diagonal)
            has_diagonal = not absent
            labels = absent + labels if shape == "lower" else labels + absent
        elif len([name for name in header if name]) == len(body) + 1:
            has_diagonal = False
        square = _placed(values, shape, has_diagonal)
    if labels and set(labels) <= set(header) and len(header) > len(labels) + 1:
        extra = next((name for name in header[1:] if name not in labels), header[-1])
        raise InputError(f"{grid.path}: the column {shown(extra)} has no row of its own. Add it.")
    names = header[-len(square) :] if len(header) - len(square) in (0, 1) else None
    if labels and names and names != labels and set(names) == set(labels):
        position = {name: index for index, name in enumerate(names)}
        square = square[:, [position[label] for label in labels]]
    return Matrix(square, labels or names, notes)


def _rows(grid: Grid) -> list[_Row]:
    rows = []
    for index, line in enumerate(grid.lines):
        cells = trimmed(grid.cells(index))
        if cells and (cells[0] == "#" and grid.separator == " " or cells[0].startswith("# ")):
            # `numpy.savetxt` writes its header as a comment.
            cells = cells[1:] if cells[0] == "#" else [cells[0][2:], *cells[1:]]
            if rows or any(map(is_number, cells)):
                continue
        if cells:
            rows.append(_Row(line, cells))
    return rows


def _is_short_row(cells: list[str], header: list[str]) -> bool:
    """A triangle's first row has one value, which a remark or a slip outnumbers."""
    filled = [cell for cell in cells if not is_gap(cell)]
    return 1 < len(filled) < len(header) - 1 and sum(cell in header for cell in filled) == 1


def _without_extras(
    header: list[str], body: list[_Row], notes: list[str]
) -> tuple[list[str], list[_Row]]:
    """Without totals, remarks and empty columns, and with the column of labels first."""
    last = body[-1].cells[0]
    if SUMMARY.fullmatch(last) and last not in header:
        notes.append(f"Skipped line {body[-1].line}, {shown(last)}, below the table.")
        body = body[:-1]
    width = max(len(row.cells) for row in body)
    if len(header) > width:
        return header, body
    if len(header) < width and header[0] in (tidy(row.cells[0]) for row in body):
        return header, body  # R's header, which has no corner.
    header = header + [""] * (width - len(header))
    body = [_Row(line, cells + [""] * (width - len(cells))) for line, cells in body]
    order, points = list(range(width)), {tidy(row.cells[0]) for row in body} - {""}
    for column in range(1, width):
        if is_number(body[0].cells[column]) or header[column] in points:
            continue
        cells = [tidy(row.cells[column]) for row in body]
        if len(set(cells)) == len(cells) and set(cells) <= set(header) - {header[column]}:
            order.insert(0, order.pop(order.index(column)))
        elif not (header[column] or any(cells)):
            order.remove(column)
        elif not (any(map(is_number, cells)) or all(map(is_gap, cells))):
            notes.append(f"Dropped the column of text {shown(header[column])}.")
            order.remove(column)
    body = [_Row(line, trimmed([cells[column] for column in order])) for line, cells in body]
    return [header[column] for column in order], body


def _has_values(cells: list[str], separator: str) -> bool:
    if len(cells) == 1:
        return is_number(cells[0])
    cells = _with_whole_label(cells) if separator == " " else cells
    sample = list(itertools.islice(itertools.filterfalse(is_gap, cells[1:]), 20))
    return 2 * sum(map(is_number, sample)) > len(sample) or (not sample and is_number(cells[0]))


def _with_whole_label(cells: list[str]) -> list[str]:
    """Where spaces separate the cells, they also cut a label such as New York."""
    end = 1
    while end < len(cells) and not (
        is_number(cells[0]) or is_number(cells[end]) or is_gap(cells[end])
    ):
        end += 1
    return [" ".join(cells[:end]), *cells[end:]]


def _starts_with_header(body: list[_Row]) -> bool:
    """Whether the first row of numbers is a header of labels such as 434."""
    first, labels = body[0].cells, [row.cells[0] for row in body[1:]]
    if len(labels) < 2:
        return False
    width = max(len(row.cells) for row in body[1:])
    if len(set(labels)) == len(labels) and set(labels) in (set(first[1:]), set(first)):
        # In a bare symmetric table, too, the first row repeats the first column.
        return not is_number(first[0]) or len(first) == len(labels)
    if not first[0] and len(first) > 2 and all(labels) and all(first[1:]):
        return True
    if first[1:] == labels[:-1] and len(body[1].cells) == 2 < len(first):
        return True  # R prints a triangle without its first row and last column.
    return len(first) == len(labels) == width == len(body[-1].cells) == len(set(first))


def _is_phylip(body: list[_Row]) -> bool:
    count, *rest = body[0].cells
    if rest or not count.isdecimal() or len(body) < 2:
        return False
    second = body[1].cells
    return not is_number(second[0]) or (len(second) != 2 and int(count) == len(body) - 1)


def _phylip(grid: Grid, rows: list[_Row], decimal: str | None) -> Matrix:
    points, body = int(rows[0].cells[0]), []
    for line, cells in rows[1:]:
        cells = " ".join(cells).split()
        if len(rows) > points + 1 and body and is_number(cells[0]):
            body[-1].cells.extend(cells)
        else:
            body.append(_Row(line, _with_whole_label(cells)))
    if len(body) != points:
        raise InputError(
            f"{grid.place(0)} announces {points} points, but {len(body)} rows follow. Correct it."
        )
    values = _parse(grid, body, 1, decimal)
    filled = [row for row in values if len(row)]
    shape = _triangle(filled) if len(filled) >= points - 1 else None
    square = _placed(filled, shape, len(filled) == points) if shape else _square(grid, body, values)
    return Matrix(square, [row.cells[0] for row in body], ["Read a PHYLIP file."])


def _parse(grid: Grid, body: list[_Row], skip: int, decimal: str | None) -> list[np.ndarray]:
    """Each row's numbers, without the gaps at its end."""
    marks = decimal_marks(grid, decimal)
    mark = marks[0] if marks else "."
    is_plain = mark == "." and (bool(marks) or point_by_default(grid, marks))

    def value(line: int, column: int, cell: str) -> float:
        if is_gap(cell):
            return math.nan
        found, place = number(cell, mark), f"{grid.path}, line {line}, column {column}"
        if found is None:
            raise InputError(
                f"{place}: {shown(cell)} is not a number (decimal mark {mark!r}). Correct it."
            )
        if not marks and ("," in cell or not is_plain) and found != number(cell, ","):
            raise InputError(f"{place}: {shown(cell)} has two readings. {DECIMAL_REMEDY}")
        return found

    def numbers(row: _Row) -> np.ndarray:
        cells = row.cells[skip:]
        if is_plain and "_" not in "".join(cells):
            try:
                return np.array([cell or "nan" for cell in cells], float)
            except ValueError:
                pass
        return np.array([value(row.line, i, cell) for i, cell in enumerate(cells, start=skip + 1)])

    return [_stripped(numbers(row)[::-1])[::-1] for row in body]


def _stripped(row: np.ndarray) -> np.ndarray:
    return row[np.logical_or.accumulate(~np.isnan(row))]


def _triangle(values: list[np.ndarray]) -> str | None:
    steps = list(range(1, len(values) + 1))
    if [len(row) for row in values] == steps:
        return "lower"
    return "upper" if [len(_stripped(row)) for row in values] == steps[::-1] else None


def _absent_label(
    labels: list[str], header: list[str], spare: _Row | None, shape: str, has_diagonal: bool
) -> list[str]:
    """The point that has no row of values, in a triangle that leaves out its diagonal."""
    lone = [tidy(spare.cells[0])] if spare and spare.cells[0] else []
    if len(set(header) & set(labels)) < max(len(labels) - 1, 1):
        return [] if has_diagonal else lone
    if lone and lone[0] in header:
        return lone
    if shape == "upper":
        return [] if header[-1] in labels else header[-1:]
    before = header[: header.index(labels[0])] if labels[0] in header else []
    # A corner cell stands before the first label too, but then no label is without a column.
    is_corner = len(before) == 1 and labels[-1] in header and has_diagonal
    return [] if is_corner else [name for name in before[-1:] if name and name not in labels]


def _placed(values: list[np.ndarray], shape: str, has_diagonal: bool) -> np.ndarray:
    points = len(values) + (not has_diagonal)
    square = np.full((points, points), np.nan)
    for index, row in enumerate(values):
        if shape == "lower":
            square[index + (not has_diagonal), : len(row)] = row
        else:
            square[index, index + (not has_diagonal) :] = _stripped(row)
    return square


def _square(grid: Grid, body: list[_Row], values: list[np.ndarray]) -> np.ndarray:
    points = len(body)
    widest = max(map(len, values))
    for row, found in zip(body, values, strict=True):
        if len(found) == widest != points:
            raise InputError(
                f"{grid.path}, line {row.line} has {len(found)} values, but there are {points} "
                "rows. Give a square table or one whole triangle, with a row for each point."
            )
    return np.array([np.pad(row, (0, points - len(row)), constant_values=np.nan) for row in values])
