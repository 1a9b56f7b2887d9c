"""The one table reader: a grid's columns as numbers or text."""

import csv
import dataclasses
import io
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, final

import numpy as np
from jaxtyping import Bool, Shaped

from .._errors import InputError
from ._grid import JOINT, Grid, read_grid, tidy
from ._layout import find_layout
from ._names import describe_columns, find_names
from ._notation import Notation
from ._numbers import filled_cells, is_number, is_word
from ._source import FilePath, listed, shown

if TYPE_CHECKING:
    import pandas


@final
@dataclasses.dataclass(frozen=True, eq=False)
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
            if is_word(cell):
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
        self.refuse(missing, "names no level. Fill it in, or drop the line.")
        return self.labels()

    def refuse(self, is_bad: Bool[np.ndarray, " rows"], problem: str) -> None:
        """Raises for the first bad cell, if there is one."""
        if is_bad.any():
            raise self.fault(int(is_bad.argmax()), problem)

    def fault(self, row: int, problem: str) -> InputError:
        cell, name = self.body.cells(row)[self.position], f" ({shown(self.name)})" * self.named
        place = f"{self.body.place(row)}, column {self.position + 1}{name}"
        return InputError(f"{place}: {shown(cell) if cell else 'the cell'} {problem}")


@final
@dataclasses.dataclass(frozen=True)
class Table:
    columns: list[Column]
    has_header: bool
    notes: list[str]
    ignored_positions: tuple[int, ...] = ()


def read_table(
    path: FilePath,
    *,
    decimal: str | None = None,
    header: bool | None = None,
    ignore: Sequence[str] = (),
) -> "pandas.DataFrame":
    """Reads a table as people save it, and finds its separator, header and decimal mark.

    Titles, comments and closing totals are skipped. A file that is in doubt raises an `InputError`
    that says what to do.

    **Arguments:**

    - `path`: a delimited text file in Unicode, or an .xlsx or .xlsm workbook. It may be packed as
      .gz, .bz2, .xz or .zip.
    - `decimal`: the decimal mark, `"."` or `","`. By default it is found from the numbers.
    - `header`: whether the first row names the columns. By default that is found from the file.
    - `ignore`: the names of columns to leave out.

    **Returns:** a pandas frame. A column of numbers has NaN where one is missing. Any other column
    stays text, `NA` included, and only its empty cells are missing. A column without a name is
    named by its number, from 1. `frame.attrs["notes"]` says what was skipped.

    **Example:**

    ```python
    from pathlib import Path
    from jaxcond import files

    Path("trial.csv").write_text("rain;sun\\n1,5;7\\n2,25;4\\n")
    print(files.read_table("trial.csv")["rain"].tolist())  # [1.5, 2.25]
    ```
    """
    import pandas

    table = as_table(read_grid(path), decimal, header, ignore)
    frame = pandas.DataFrame({column.name: column.values for column in table.columns})
    frame = frame.mask(frame == "")
    frame.attrs["notes"] = tuple(table.notes)
    return frame


def as_table(
    grid: Grid, decimal: str | None, header: bool | None = None, ignore: Sequence[str] = ()
) -> Table:
    names, body, notes = find_layout(grid, header)
    notation, columns = Notation(body, decimal), []
    parsed = _parse(body, notation)
    given = [tidy(name) for name in names] if names else [""] * len(parsed)
    known_as = [name or str(position + 1) for position, name in enumerate(given)]
    choice = describe_columns(known_as, names is not None)
    ignored = find_names(grid.path, ignore, known_as, "--ignore", choice)
    if ignored:
        notes.append(f"Left out the columns {listed(ignored)} (`--ignore`).")
    for position, values in enumerate(parsed):
        name = given[position]
        column = Column(known_as[position], bool(name), position, values, body)
        if column.name in ignored:
            continue
        if column.is_text:
            if not name and not any(values):
                continue
            filled = filled_cells(set(values))
            if filled and all(map(is_number, filled)):
                numbers = notation.read(values.tolist(), column.fault)
                column = dataclasses.replace(column, values=numbers)
        columns.append(column)
    if not columns:
        raise InputError(f"{grid.path} has no column left. Name fewer with `--ignore`.")
    for name, count in Counter(column.name for column in columns).items():
        if count > 1:
            places = " and ".join(str(c.position + 1) for c in columns if c.name == name)
            raise InputError(f"{grid.path}: columns {places} are named {shown(name)}. Rename them.")
    notes += ["Read commas in numbers as decimal marks."] * (notation.marks == [","])
    positions = tuple(position for position, name in enumerate(known_as) if name in ignored)
    return Table(columns, names is not None, notes, positions)


def _parse(body: Grid, notation: Notation) -> list[np.ndarray]:
    """Plainly written numbers at the speed of pandas' parser, and the other columns as text."""
    import pandas

    data = "\n".join(body.records).encode()
    # Before 3.1, pandas gets the last digit wrong unless asked. Since then it deprecates asking.
    version = tuple(map(int, pandas.__version__.split(".")[:2]))
    exactly: dict[str, Any] = {"float_precision": "round_trip"} if version < (3, 1) else {}

    def read(**options: Any) -> "pandas.DataFrame":
        options |= {"sep": JOINT, "header": None, "quoting": csv.QUOTE_NONE, "na_filter": False}
        return pandas.read_csv(io.BytesIO(data), **options, **exactly)

    # Where the mark is in doubt, one that never occurs leaves all but whole numbers as text.
    mark = "." if notation.has_point else "," if notation.marks == [","] else "\x02"
    with warnings.catch_warnings(action="ignore", category=pandas.errors.DtypeWarning):
        frame = read(decimal=mark)
    columns = {index: series.to_numpy() for index, series in frame.items()}
    others = [index for index, values in columns.items() if values.dtype.kind not in "iuf"]
    for index, series in read(usecols=others, dtype=object).items() if others else ():
        columns[index] = np.array([tidy(cell) for cell in series.tolist()], dtype=object)
    return list(columns.values())
