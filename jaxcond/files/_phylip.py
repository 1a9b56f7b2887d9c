"""PHYLIP's distances: a count, then for each point a name and values, which may wrap.

A strict name fills ten columns, whatever it holds. A relaxed one ends at a tab or before a number.
"""

import itertools
import re
from collections.abc import Callable

import numpy as np

from .._errors import InputError
from ._grid import Grid, tidy, trimmed
from ._matrix import Matrix, Row, parse, placed, with_whole_label
from ._notation import Notation
from ._numbers import is_number, is_word
from ._source import shown

_LAYOUTS = [
    ("square", True),
    *((half, own) for half in ("lower", "upper") for own in (False, True)),
]


def read_phylip(grid: Grid, notation: Notation) -> Matrix | None:
    """None for a file of another kind."""
    rows = [trimmed(grid.cells(row)) for row in range(min(len(grid), 50))]
    top = next((i for i, cells in enumerate(rows) if is_number(cells[-1])), 0)
    if len(rows) < top + 3 or not re.fullmatch(
        r"0*([2-9]|[1-9]\d{1,8})", " ".join(rows[top]).strip()
    ):
        return None
    # Any other separator than the space may also be a part of the names.
    is_cut = grid.separator != " " and 2 * sum(is_number(c[-1]) for c in rows[top:]) > len(rows) + 1
    lines = [
        (line, "\t".join(trimmed(grid.cells(row))) if is_cut or '"' in text else text)
        for row, (line, text) in enumerate(zip(grid.lines, grid.texts, strict=True))
    ][top + 1 :]
    if lines[-1][1].startswith("Max p-value:"):  # `mash triangle` prints this last.
        lines.pop()
    points, readings, furthest = int(rows[top][-1]), {}, 0
    for naming, (shape, has_diagonal) in itertools.product((_strict, _relaxed, _tabbed), _LAYOUTS):
        body, used = _walk(lines, points, naming, shape, has_diagonal)
        furthest = max(furthest, used)
        if len(body) == points and used == len(lines):
            values = [row for row in parse(grid, body, 1, notation) if len(row)]
            square = placed(values, shape, has_diagonal)
            # A diagonal that varies is the sign of numbers that belong to the names.
            is_even = len(np.unique(square.diagonal())) == 1
            if is_even or shape == "square":
                names = tuple(tidy(row.cells[0]) for row in body)
                readings.setdefault(is_even, {})[names, square.tobytes()] = square
    if not readings:
        if is_number(lines[0][1].split()[0]):
            return None
        raise InputError(
            f"{grid.place(top)} announces {points} points, but the rows stop fitting a square or "
            f"a triangle at line {lines[min(furthest, len(lines) - 1)][0]}. Give one matrix "
            "without replicates, and put a tab after each name."
        )
    ((names, _), square), *others = readings[max(readings)].items()
    if others:
        raise InputError(
            f"{grid.path} fits both strict and relaxed PHYLIP, with {shown(names[-1])} or "
            f"{shown(others[0][0][0][-1])} as its last name. Put a tab after each name."
        )
    return Matrix(square, list(names), ["Read a PHYLIP file."])


def _strict(text: str) -> list[str]:
    head, tail = text[:10].split(" ")[-1], text[10:].split(" ")[0]
    # A name may end in digits and abut a whole value, but takes no other part of a number.
    is_cut = head and tail and is_number(head + tail)
    if "\t" in text or (is_cut and not re.fullmatch(r"\d+ \d+(\.\d+)?", f"{head} {tail}")):
        return []
    return [text[:10], *text[10:].split()]


def _relaxed(text: str) -> list[str]:
    return [] if re.match(r"\s*\S+ +\S+\s*\t", text) else with_whole_label(text.split())


def _tabbed(text: str) -> list[str]:
    name, _, values = text.strip().partition("\t")
    return [name, *values.split()]


def _walk(
    lines: list[tuple[int, str]],
    points: int,
    naming: Callable[[str], list[str]],
    shape: str,
    has_diagonal: bool,
) -> tuple[list[Row], int]:
    """The rows as far as they fit this layout, and the number of lines that they take."""
    body, used = [], 0
    while len(body) < points and used < len(lines):
        others = {"square": points - 1, "lower": len(body), "upper": points - 1 - len(body)}[shape]
        (line, text), end = lines[used], used + 1
        cells = naming(text)
        while 1 < len(cells) <= others + has_diagonal and end < len(lines):
            cells, end = cells + lines[end][1].split(), end + 1
        if len(cells) != 1 + others + has_diagonal or not cells[0].strip():
            break
        if any(map(is_word, cells[1:20])):
            break
        body.append(Row(line, cells))
        used = end
    return body, used
