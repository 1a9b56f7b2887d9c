"""The columns that a user names, and those that hold no data."""

import re

import numpy as np

from .._errors import InputError
from ._names import describe_columns, find_names
from ._numbers import is_gap, is_number
from ._source import FilePath
from ._table import Column, Table

COUNTS = ("n", "count", "counts", "trials")
TRUTH_VALUES = {"true": 1, "false": 0, "yes": 1, "no": 0}

_ALWAYS_INDEX = re.compile(r"unnamed: ?0(\.\d+)*|#|row[ ._]?names?|\.\.\.1", re.IGNORECASE)
_INDEX_IF_UNIQUE = re.compile(
    r"(?i:index|idx|level_0|n[or]\.?|row([ ._]?(n[or]|num|number))?|.*[ ._-]id|id[ ._-].*)"
    r"|.*[a-z]I[dD]"
)
_LEAST_COUNTED_ROWS = 10


def find_columns(path: FilePath, table: Table, names: list[str], option: str) -> list[Column]:
    by_name = {column.name: column for column in table.columns}
    choice = describe_columns(list(by_name), table.has_header)
    if not names:
        raise InputError(f"Name the column of {path} to predict with `--target`. {choice}")
    return [by_name[name] for name in find_names(path, names, list(by_name), option, choice)]


def is_index(column: Column, table: Table, *, alone: bool) -> bool:
    values = column.values
    first = column is table.columns[0] and 0 not in table.ignored_positions
    if _ALWAYS_INDEX.fullmatch(column.name) or (first and table.has_header and not column.named):
        return True
    if column.name.lower() == "id":
        return column.is_text or not (values[np.isfinite(values)] % 1).any()
    named_so = _INDEX_IF_UNIQUE.fullmatch(column.name) is not None
    if not (first or named_so) or len(set(values.tolist())) < len(values):
        return False
    if named_so:
        return column.is_text or bool(np.isfinite(values).all() and not (values % 1).any())
    # A lone 1, 2, 3, ... is the abscissa of a curve.
    if alone or len(values) < _LEAST_COUNTED_ROWS:
        return False
    if column.is_text:
        return not any(is_number(cell) or cell[:1].isdigit() for cell in values)
    return any(np.array_equal(values, np.arange(len(values)) + start) for start in (0, 1))


def is_remark(column: Column) -> bool:
    cells = set(column.values) if column.is_text else set()
    return not all(map(is_gap, cells)) and not any(
        is_number(cell) or cell.casefold() in TRUTH_VALUES for cell in cells
    )
