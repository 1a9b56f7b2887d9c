"""The one table reader: a grid's columns as numbers or text."""

import csv
import dataclasses
import io
import math
import warnings
from collections import Counter
from typing import TYPE_CHECKING, Any, final

import numpy as np
from jaxtyping import Shaped

from .._errors import InputError
from ._decimals import DECIMAL_REMEDY, decimal_marks, point_by_default
from ._grid import JOINT, Grid, read_grid, tidy
from ._layout import find_layout
from ._numbers import is_gap, is_number, number, proves
from ._source import FilePath, shown

if TYPE_CHECKING:
    import pandas


@final
@dataclasses.dataclass(frozen=True)
class Column:
    """Numbers with NaN for gaps, or text with dtype object. `position` counts from 0."""

    name: str
    named: bool
    position: int
    values: Shaped[np.ndarray, " rows"]
    body: Grid

    @property
    def is_text(self) -> bool:
        return self.values.dtype == object

    def numbers(self, remedy: str = "Correct it.") -> np.ndarray:
        """As floats, with NaN for gaps. The first cell that is neither is refused."""
        if not self.is_text:
            return self.values.astype(float)
        for row, cell in enumerate(self.values):
            if not (is_gap(cell) or is_number(cell)):
                raise self.fault(row, f"is not a number. {remedy}")
        return np.full(len(self.values), np.nan)

    def labels(self) -> np.ndarray:
        """The cells as they were written, so that 01 and 1.10 stay what they are."""
        if self.is_text:
            return self.values
        cells = [self.body.cells(row)[self.position] for row in range(len(self.body))]
        return np.array(cells, object)

    def levels(self) -> np.ndarray:
        """Labels, of which none may be missing."""
        missing = self.values == "" if self.is_text else np.isnan(self.values)
        if missing.any():
            raise self.fault(int(missing.argmax()), "names no level. Fill it in, or drop the line.")
        return self.labels()

    def place(self, row: int) -> str:
        name = f" ({shown(self.name)})" if self.named else ""
        return f"{self.body.place(row)}, column {self.position + 1}{name}"

    def fault(self, row: int, problem: str) -> InputError:
        cell = self.body.cells(row)[self.position]
        return InputError(f"{self.place(row)}: {shown(cell) if cell else 'the cell'} {problem}")


@final
@dataclasses.dataclass(frozen=True)
class Table:
    columns: list[Column]
    has_header: bool
    notes: list[str]


def read_table(
    path: FilePath, *, decimal: str | None = None, header: bool | None = None
) -> "pandas.DataFrame":
    """Read a delimited text file, finding its encoding, separator, header and decimal mark.

    A column of numbers comes back as numbers, with NaN where one is missing. Any other column
    stays text, `NA` included, and only its empty cells are missing. A column without a name is
    named by its number, from 1. `decimal` ("." or ",") and `header` override what is found.
    `frame.attrs["notes"]` says what was skipped.
    """
    import pandas

    table = load_table(path, decimal=decimal, header=header)
    frame = pandas.DataFrame(
        {
            column.name: np.where(column.values == "", np.array(None), column.values)
            if column.is_text
            else column.values
            for column in table.columns
        }
    )
    frame.attrs["notes"] = tuple(table.notes)
    return frame


def load_table(path: FilePath, *, decimal: str | None = None, header: bool | None = None) -> Table:
    layout = find_layout(read_grid(path), header)
    body, names = layout.body, layout.names or [""] * layout.width
    marks = decimal_marks(body, decimal)
    columns = []
    for position, values in enumerate(_parse(body, marks)):
        name = tidy(names[position])
        column = Column(name or str(position + 1), bool(name), position, values, body)
        if column.is_text:
            if not name and not any(values):
                continue
            column = _with_numbers(column, marks, declared=decimal is not None)
        columns.append(column)
    for name, count in Counter(column.name for column in columns).items():
        if count > 1:
            places = " and ".join(str(c.position + 1) for c in columns if c.name == name)
            raise InputError(f"{path}: columns {places} are named {shown(name)}. Rename them.")
    notes = layout.notes + ["Read commas in numbers as decimal marks."] * (marks == [","])
    return Table(columns, layout.names is not None, notes)


def _parse(body: Grid, marks: list[str]) -> list[np.ndarray]:
    """Plainly written numbers at the speed of pandas' parser, and the other columns as text."""
    import pandas

    data = "\n".join(body.records).encode()

    def read(**options: Any) -> "pandas.DataFrame":
        return pandas.read_csv(
            io.BytesIO(data),
            sep=JOINT,
            header=None,
            quoting=csv.QUOTE_NONE,
            na_filter=False,
            **options,
        )

    # Where the mark is in doubt, one that never occurs leaves all but whole numbers as text.
    mark = marks[0] if len(marks) == 1 else "." if point_by_default(body, marks) else "\x02"
    with warnings.catch_warnings(action="ignore", category=pandas.errors.DtypeWarning):
        frame = read(decimal=mark)
    columns = [series.to_numpy() for _, series in frame.items()]
    others = [index for index, values in enumerate(columns) if values.dtype.kind not in "iuf"]
    if others:
        for index, (_, series) in zip(
            others, read(usecols=others, dtype=object).items(), strict=True
        ):
            columns[index] = np.array([tidy(cell) for cell in series.tolist()], dtype=object)
    return columns


def _with_numbers(column: Column, marks: list[str], *, declared: bool) -> Column:
    """The column as numbers, if each of its cells is a number or a gap."""
    cells = column.values.tolist()
    distinct = [cell for cell in dict.fromkeys(cells) if not is_gap(cell)]
    if not distinct or not all(map(is_number, distinct)):
        return column
    own = [] if declared else [mark for mark in ".," if proves(distinct, mark)]
    if len(own) == 2:
        own = [max(own, key=lambda mark: sum(proves([cell], mark) for cell in distinct))]
    settled = own or (marks if len(marks) == 1 else [])
    values = {}
    for cell in distinct:
        values[cell] = number(cell, settled[0] if settled else ".")
        if values[cell] is None:
            raise column.fault(
                cells.index(cell),
                f"is not a number with the decimal mark {settled[0]!r}, which "
                f"{'`--decimal` gives' if declared else 'the rest of the column uses'}. "
                "Use one mark throughout.",
            )
        if settled or ("," not in cell and point_by_default(column.body, marks)):
            continue
        if values[cell] != (other := number(cell, ",")):
            readings = f"may be {other:g} or {values[cell]:g}."
            raise column.fault(cells.index(cell), f"{readings} {DECIMAL_REMEDY}")
    numbers = np.array([values.get(cell, math.nan) for cell in cells])
    return Column(column.name, column.named, column.position, numbers, column.body)
