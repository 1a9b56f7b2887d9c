"""Dissimilarities as a list: two labels and a value in each row, and perhaps further columns."""

import itertools
import math
import re
from collections.abc import Sequence

import numpy as np

from .._device.memory import require_memory
from .._errors import InputError
from ._matrix import Matrix
from ._numbers import mostly_numbers
from ._source import FilePath, listed, shown
from ._table import Column, Table

_VALUE = re.compile(r"(.*[\W_])?(dist(ance)?s?|dst|(dis)?similarit(y|ies))([\W_].*)?|d", re.I)
MOST_COLUMNS_SEARCHED = 6


def find_labels(columns: Sequence[Sequence[str]]) -> tuple[int, int] | None:
    """The first two columns that pair up one set of labels."""
    searched = range(min(len(columns), MOST_COLUMNS_SEARCHED))
    for i, j in itertools.combinations(searched, 2):
        if j == len(columns) - 1 and mostly_numbers(columns[j][:200]):
            continue  # Numbers at the end are values, even if they look like the points' numbers.
        first, second, rows = set(columns[i]), set(columns[j]), len(columns[i])
        points, pairs = len(first | second), set(zip(columns[i], columns[j], strict=True))
        is_dense = points * (points - 1) <= 4 * len(pairs) and 2 * len(pairs) >= rows
        if first & second and is_dense and 1 < len(first) < rows and len(second) > 1:
            return i, j
    return None


def label_columns(path: FilePath, table: Table) -> tuple[Column, Column]:
    columns = table.columns
    if len(columns) < 3:
        raise InputError(f"{path}: a list of pairs has two labels and a value in each row.")
    searched = columns[: MOST_COLUMNS_SEARCHED + 1]
    found = find_labels([column.labels().tolist() for column in searched])
    first, second = found or (0, 1)
    return columns[first], columns[second]


def from_pairs(path: FilePath, table: Table) -> Matrix:
    first, second = label_columns(path, table)
    after = table.columns.index(second) + 1
    spare = [c for c in table.columns[after:] + table.columns[:after] if c not in (first, second)]
    numeric = [c for c in spare if not c.is_text or mostly_numbers(c.values[:200])] or spare
    # A column before the labels is usually an index, so it comes last.
    column = next((c for c in numeric if _VALUE.fullmatch(c.name)), numeric[0])
    notes = [*table.notes, "Read a list of pairs."]
    if others := [c.name for c in spare if c is not column]:
        notes[-1] = (
            f"Read a list of pairs, with labels in the columns {listed([first.name, second.name])} "
            f"and values in {shown(column.name)}, and left out {listed(others)}."
        )
        notes[-1] += " For the next column of values, `--ignore` this one." * (len(numeric) > 1)
    pairs = list(zip(first.labels(), second.labels(), strict=True))
    labels = list(dict.fromkeys(label for pair in pairs for label in pair))
    if len(labels) * (len(labels) - 1) > 4 * len(pairs) + 100:
        raise InputError(
            f"{path} is not square, and as a list its {len(pairs)} rows are too few for the pairs "
            f"of {len(labels)} labels. Give a value for every pair of points."
        )
    require_memory(32 * len(labels) ** 2, f"Reading {path}", "Use fewer points.", on_host=True)
    position = {label: index for index, label in enumerate(labels)}
    values = np.full((len(labels), len(labels)), np.nan)
    for row, ((a, b), value) in enumerate(zip(pairs, column.numbers().tolist(), strict=True)):
        earlier = values[position[a], position[b]]
        if not math.isnan(earlier) and earlier != value:
            raise column.fault(row, f"is a second value for {shown(a)} and {shown(b)}. Keep one.")
        values[position[a], position[b]] = value
    return Matrix(np.where(np.isnan(values), values.T, values), labels, notes)
