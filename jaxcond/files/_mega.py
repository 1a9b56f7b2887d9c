"""MEGA's distances as .meg or as text: a triangle after a list of #names, or a column of pairs.

Square brackets hold comments, which is where MEGA puts row numbers and standard errors.
"""

import dataclasses
import itertools
import re

import numpy as np

from .._errors import InputError
from ._grid import JOINT, Grid, tidy
from ._matrix import Matrix, Row, parse
from ._notation import Notation
from ._numbers import is_word

_NUMBERED_NAME = re.compile(r"\s*\[\s*1\]\s*#")
_ROW_NUMBER = re.compile(r"\s*\[\s*(\d+)\]")
_COMMENT = re.compile(r"\[[^\[\]]*\]")
_COMMAND = re.compile(r"^[ \t]*![^;]*;", re.MULTILINE)
_PAIRS_HEADER = re.compile(r"\s*Species 1 *Species 2 *Dist(ance)?\s*")


def read_mega(grid: Grid, decimal: str | None) -> Matrix | None:
    """None for a file of another kind."""
    is_meg = grid.texts[0].lower().split()[:1] == ["#mega"]
    if not (is_meg or any(map(_NUMBERED_NAME.match, grid.texts[:200]))):
        return None
    text = "\n".join(grid.texts)
    commands = " ".join(c for c in _COMMAND.findall(text) if "!format" in c.lower()).lower()
    declared = dict(re.findall(r"(\w+)\s*=\s*(\w+)", commands))
    if not declared.get("datatype", "distance").startswith("dist"):
        raise InputError(f"{grid.path} holds sequences. In MEGA, compute and export the distances.")
    texts = _COMMAND.sub(lambda command: "\n" * command[0].count("\n"), text).split("\n")
    names, numbered = _names_and_rows(list(zip(grid.lines, texts, strict=True))[is_meg:])
    points, body = len(names), [row for _, row in numbered]
    cells = [JOINT.join(row.cells) for row in body]
    if len(body) == 0 or sum(len(row.cells) for row in body) != points * (points - 1) // 2:
        raise InputError(
            f"{grid.path} names {points} taxa, which have {points * (points - 1) // 2} pairs, but "
            f"holds {sum(len(row.cells) for row in body)} distances. Export one whole triangle."
        )
    notation = Notation(Grid(grid.path, " ", cells, [row.line for row in body]), decimal)
    shape = _shape(grid, declared.get("dataformat", "lower" if is_meg else ""), numbered, points)
    below = np.tri(points, k=-1, dtype=bool)
    square = np.full((points, points), np.nan)
    square[below if shape == "lower" else below.T] = np.concatenate(parse(grid, body, 0, notation))
    return Matrix(square, names, [f"Read MEGA's {shape} triangle, without what is in brackets."])


def _names_and_rows(lines: list[tuple[int, str]]) -> tuple[list[str], list[tuple[int, Row]]]:
    """Each line of values comes with its row's number, which is 0 if the file gives none."""
    names, rows, number = [], [], 0
    for line, text in lines:
        plain, numbering = _COMMENT.sub(" ", text).strip(), _ROW_NUMBER.match(text)
        if plain.startswith("#") and not rows:
            names += [tidy(name) for name in re.split(r"(?:^|\s)#", plain)[1:]]
        elif names and plain:
            if rows and not numbering and is_word(plain.split()[0]):
                break  # The caption.
            number = int(numbering[1]) if numbering else number
            rows.append((number, Row(line, plain.split())))
    # A wide matrix comes in blocks of columns, each of which goes through the rows again.
    return names, sorted(rows, key=lambda row: row[0])


def _shape(grid: Grid, declared: str, numbered: list[tuple[int, Row]], points: int) -> str:
    lengths = [
        sum(len(row.cells) for _, row in rows)
        for _, rows in itertools.groupby(numbered, key=lambda row: row[0])
    ]
    steps = list(range(1, points))
    for shape, expected in (("lower", steps), ("upper", steps[::-1])):
        if lengths == expected or (len(lengths) == 1 and declared.startswith(shape)):
            return shape
    raise InputError(
        f"{grid.path}: the rows are not those of a lower-left or an upper-right triangle. "
        "Export the matrix again."
    )


def with_pairs_cut(grid: Grid) -> Grid:
    """MEGA's column of pairs cut into cells, and any other grid as it is."""
    top = next((r for r, text in enumerate(grid.texts[:200]) if _PAIRS_HEADER.fullmatch(text)), -1)
    if top < 0:
        return grid
    parts = (text.rsplit(None, 1) for text in grid.texts[top + 1 :])
    rows = list(itertools.takewhile(lambda row: len(row) == 2 and not is_word(row[1]), parts))
    if not rows:
        return grid

    def cut(start: int) -> list[tuple[str, str]]:
        return [(names[:start].strip(), names[start:].strip()) for names, _ in rows]

    # Names are padded to one width and may hold spaces. A wrong cut makes more of them.
    starts = [match.end() for match in re.finditer(r" +", rows[0][0])] or [0]
    pairs = min(map(cut, starts), key=lambda pairs: len(set(itertools.chain(*pairs))))
    records = [JOINT.join([*pair, value]) for pair, (_, value) in zip(pairs, rows, strict=True)]
    records.insert(0, JOINT.join(["Species 1", "Species 2", "Distance"]))
    lines = grid.lines[top : top + len(records)]
    return dataclasses.replace(grid, separator="\t", records=records, lines=lines, texts=records)
