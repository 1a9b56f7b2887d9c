"""A square or a triangle in a grid, with whatever labels it has."""

import contextlib
import itertools
from typing import NamedTuple

import numpy as np

from .._errors import InputError
from ._grid import Grid, tidy, trimmed, uncommented
from ._notation import Notation
from ._numbers import filled_cells, is_gap, is_number, is_word, mostly_numbers
from ._source import shown
from ._summaries import SUMMARY


class Matrix(NamedTuple):
    """`values` is square, with NaN where the file has none, or condensed."""

    values: np.ndarray
    labels: list[str] | None
    notes: list[str]


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_matrix(grid: Grid, notation: Notation, diagonal: float, has_header: bool | None) -> Matrix:
    rows = _rows(grid)
    filled = [index for index, row in enumerate(rows) if _has_values(row.cells, grid.separator)]
    if not filled:
        raise InputError(f"{grid.path} holds no table of numbers. Save one row for each point.")
    start, notes = filled[0], []
    if start > 1 and _is_short_row(rows[start - 1].cells, rows[start - 2].cells):
        start -= 1
    above, body, below = rows[:start], rows[start : filled[-1] + 1], rows[filled[-1] + 1 :]
    if has_header is None:
        is_numeric_header = _starts_with_header(body)
    else:
        is_numeric_header = (
            has_header and len(body) > 1 and (not above or _starts_with_header(body))
        )
    if is_numeric_header:
        notes.append(f"Read line {body[0].line} as the header, though it holds numbers.")
        above, body = [*above, body[0]], body[1:]
    # A triangle without its diagonal has a row that is only a label.
    bare = above.pop() if above and all(map(is_gap, above[-1].cells[1:])) else None
    header = above.pop().cells if above and has_header is not False else []
    header = [tidy(cell) for cell in header]
    notes += [f"Skipped the text above line {above[-1].line + 1}."] if above else []
    if header and len(body) > 2 and grid.separator != " ":
        header, body = _without_extras(header, body, notes)
    firsts = [tidy(row.cells[0]) for row in body]
    labelled = (
        (len(body) > 1 and set(firsts) <= set(header) - {""} and len(set(firsts)) == len(body))
        or (len(body) > 1 and firsts[:-1] == header[1:])
        or 2 * sum(map(is_word, firsts)) >= len(body)
        or (
            {len(row.cells) for row in body} == {len(body) + 1} != {2}
            and is_number(body[0].cells[-1])
        )
    )
    if labelled and grid.separator == " ":
        body = [Row(row.line, with_whole_label(row.cells)) for row in body]
    if labelled and len(body) > 1 and len(body[0].cells) == 1:
        bare = body.pop(0)
    if labelled and len(body) > 1 and len(body[-1].cells) == 1:
        below = [body.pop()]
    notes += [f"Skipped line {r.line}, below the table." for r in below if r.cells[0] not in header]
    values = [_stripped(row[::-1])[::-1] for row in parse(grid, body, int(labelled), notation)]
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
        square = placed(
            [_stripped(r) if shape == "upper" else r for r in values], shape, has_diagonal
        )
        notes.append(f"Read the {shape} triangle with{'out' * (not has_diagonal)} its diagonal.")
    if labels and set(labels) <= set(header) and len(header) > len(labels) + 1:
        extra = next((name for name in header[1:] if name not in labels), header[-1])
        raise InputError(f"{grid.path}: the column {shown(extra)} has no row of its own. Add it.")
    names = header[-len(square) :] if len(header) - len(square) in (0, 1) else None
    if labels and names and names != labels:
        position = {name: index for index, name in enumerate(names)}
        if set(names) == set(labels):
            square = square[:, [position[label] for label in labels]]
        elif shape is None and any(position.get(name, i) != i for i, name in enumerate(labels)):
            odd = shown(min(set(labels) ^ set(names)))
            raise InputError(f"{grid.path}: {odd} is not both a row and a column. Correct it.")
        else:
            notes.append("The header differs from the rows' labels, and was taken in their order.")
    return Matrix(square, labels or names, notes)


def _rows(grid: Grid) -> list[Row]:
    rows = []
    for index, line in enumerate(grid.lines):
        cells = trimmed(grid.cells(index))
        plain = uncommented(cells, grid.separator)
        # Only a first comment without numbers can be the header.
        if plain and (plain == cells or not (rows or any(map(is_number, plain)))):
            rows.append(Row(line, plain))
    return rows


def _is_short_row(cells: list[str], header: list[str]) -> bool:
    """A triangle's first row has one value, which a remark or a slip outnumbers."""
    filled = filled_cells(cells)
    return 1 < len(filled) < len(header) - 1 and sum(cell in header for cell in filled) == 1


def _without_extras(
    header: list[str], body: list[Row], notes: list[str]
) -> tuple[list[str], list[Row]]:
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
    body = [Row(line, cells + [""] * (width - len(cells))) for line, cells in body]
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
    body = [Row(line, trimmed([cells[i] for i in order]) or [""]) for line, cells in body]
    return [header[column] for column in order], body


def _has_values(cells: list[str], separator: str) -> bool:
    if len(cells) == 1:
        return is_number(cells[0])
    cells = with_whole_label(cells) if separator == " " else cells
    sample = list(itertools.islice(itertools.filterfalse(is_gap, cells[1:]), 20))
    return mostly_numbers(sample) or (not sample and is_number(cells[0]))


def with_whole_label(cells: list[str]) -> list[str]:
    """Where spaces separate the cells, they also cut a label such as New York."""
    end = 1
    while end < len(cells) and not is_number(cells[0]) and is_word(cells[end]):
        end += 1
    return [" ".join(cells[:end]), *cells[end:]]


def _starts_with_header(body: list[Row]) -> bool:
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


def parse(grid: Grid, body: list[Row], skip: int, notation: Notation) -> list[np.ndarray]:
    """Each row's numbers after `skip` cells."""
    cells = [cell or "nan" for row in body for cell in row.cells[skip:]]
    starts = np.cumsum([0, *(len(row.cells) - skip for row in body)])

    def fault(index: int, problem: str) -> InputError:
        row = int(np.searchsorted(starts, index, "right")) - 1
        place = f"{grid.path}, line {body[row].line}, column {index - starts[row] + skip + 1}"
        return InputError(f"{place}: {shown(cells[index])} {problem}")

    with contextlib.suppress(ValueError):
        if notation.has_point and "_" not in "".join(cells):
            return np.split(np.array(cells, float), starts[1:-1])
    return np.split(notation.read(cells, fault), starts[1:-1])


def _stripped(row: np.ndarray) -> np.ndarray:
    return row[np.logical_or.accumulate(~np.isnan(row))]


def _triangle(values: list[np.ndarray]) -> str | None:
    steps = list(range(1, len(values) + 1))
    if [len(row) for row in values] == steps:
        return "lower"
    return "upper" if [len(_stripped(row)) for row in values] == steps[::-1] else None


def _absent_label(
    labels: list[str], header: list[str], spare: Row | None, shape: str, has_diagonal: bool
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


def placed(values: list[np.ndarray], shape: str, has_diagonal: bool) -> np.ndarray:
    points = len(values) + (not has_diagonal)
    square = np.full((points, points), np.nan)
    for index, row in enumerate(values):
        first = 0 if shape != "upper" else points - len(row)
        square[index + (shape == "lower" and not has_diagonal), first : first + len(row)] = row
    return square


def _square(grid: Grid, body: list[Row], values: list[np.ndarray]) -> np.ndarray:
    points = len(body)
    widest = max(map(len, values))
    for row, found in zip(body, values, strict=True):
        if len(found) == widest != points:
            raise InputError(
                f"{grid.path}, line {row.line} has {len(found)} values, but there are {points} "
                "rows. Give a square table or one whole triangle, with a row for each point."
            )
    return placed(values, "square", has_diagonal=True)
