"""Ratings of a two-factor design, one rating a line."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import final

import numpy as np
from jaxtyping import Float

from .._device.memory import require_memory
from .._errors import InputError
from ._columns import COUNTS, find_columns, is_index
from ._source import FilePath, listed, shown
from ._table import Column, Table

_NUMBERED = r"([ ._-]?(id|n[or]\.?|num|number))?"
_SUBJECT = re.compile(
    rf"(sub(j(ect)?)?|participant|rater|observer|judge|listener|respondent|person){_NUMBERED}|p?id",
    re.IGNORECASE,
)
_REPEAT = re.compile(rf"(rep(eat|licate|etition)?|run|trial|session|block){_NUMBERED}", re.I)
_RATING = re.compile(r"ratings?|score|value|resp(onse)?", re.IGNORECASE)


@final
@dataclasses.dataclass(frozen=True)
class Ratings:
    """Several subjects' ratings of each pair of levels, as `read_design` gives them.

    **Attributes:**

    - `ratings`: of shape (subjects, rows, columns), with NaN where a subject did not rate a cell.
      If no column names the subjects, the first axis counts repeats.
    - `rows`, `columns`: the levels of the two factors, in the file's order.
    - `notes`: a sentence for each decision that was taken in reading the file.

    **Example:**

    ```python
    from pathlib import Path
    from jaxcond import files

    cells = ["shade,dry,1", "shade,wet,3", "sun,dry,2", "sun,wet,5"]
    lines = [f"{subject},{cell}" for subject in ("Ada", "Ben", "Cy") for cell in cells]
    Path("ratings.csv").write_text("\\n".join(["subject,light,soil,rating", *lines]))
    design = files.read_design("ratings.csv")
    print(design.ratings.shape, design.rows)  # (3, 2, 2) ('shade', 'sun')
    ```
    """

    ratings: Float[np.ndarray, "subjects rows columns"]
    rows: tuple[str, ...]
    columns: tuple[str, ...]
    notes: tuple[str, ...]


def _named(pattern: re.Pattern, columns: list[Column]) -> list[Column]:
    return [column for column in columns if pattern.fullmatch(column.name)]


def _count_distinct(*columns: Column) -> int:
    return len(set(zip(*(column.values.astype(str).tolist() for column in columns), strict=True)))


def _without_line_numbers(table: Table) -> list[Column]:
    first = table.columns[0]
    is_numbering = is_index(first, table, alone=False) and not _SUBJECT.fullmatch(first.name)
    return table.columns[is_numbering and _count_distinct(first) == len(first.values) :]


def is_list_of_ratings(table: Table) -> bool:
    """Whether the columns' names say so, or three crossed columns stand before a fourth."""
    columns = _without_line_numbers(table)
    if len(columns) < 3 or any(column.name.casefold() in COUNTS for column in columns):
        return False
    lines = len(columns[0].values)
    if any(column.name.casefold() in ("rating", "ratings") for column in columns):
        return len(columns) > 3 or _count_distinct(*columns[:2]) < lines
    units = _named(_SUBJECT, columns)[:1] + _named(_REPEAT, columns)[:1]
    if len(columns) >= 4 and len(columns) - len(units) <= 3 and units:
        return _count_distinct(units[0]) < lines
    if len(columns) != 4:
        return False
    levels = [_count_distinct(column) for column in columns[:3]]
    is_crossed = min(levels) > 1 and lines >= 8 and math.prod(levels) <= 1.25 * lines
    return is_crossed and _count_distinct(*columns[:3]) == lines


def as_ratings(
    path: FilePath, table: Table, subject: str | None, factors: Sequence[str], rating: str | None
) -> Ratings:
    import pandas

    unit, (down, across), rated = _roles(path, table, subject, factors, rating)
    values = rated.numbers()
    rated.refuse(np.isinf(values), "is not finite. Correct it, or leave it empty.")
    (row, rows), (column, columns) = (pandas.factorize(c.levels()) for c in (down, across))
    notes = [
        f"Read {shown(rated.name)} as the rating, {shown(down.name)} as the {len(rows)} rows, and "
        f"{shown(across.name)} as the {len(columns)} columns."
    ]
    if lone := [*rows[np.bincount(row) == 1], *columns[np.bincount(column) == 1]]:
        notes.append(f"The levels {listed(lone)} occur on one line each. Check their spelling.")
    if unit is None:
        # Repeats are compared in pairs, and a file sorted by rating would pair like with like.
        cells = pandas.Series(row * len(columns) + column).sample(frac=1, random_state=0)
        who = cells.groupby(cells).cumcount().sort_index().to_numpy()
        notes.append("No column names the subjects, so the lines count as independent repeats.")
    else:
        who = pandas.factorize(unit.levels())[0]
        notes.append(f"Read {shown(unit.name)} as {who.max() + 1} independent subjects or repeats.")
    shape = int(who.max()) + 1, len(rows), len(columns)
    require_memory(64 * math.prod(shape), f"Reading {path}", "Check `--factors`.", on_host=True)
    groups = pandas.Series(values).groupby(np.ravel_multi_index((who, row, column), shape))
    means, ratings = pandas.Series(groups.mean()), np.full(shape, np.nan)
    ratings.flat[means.index.to_numpy()] = means.to_numpy()
    if len(means) < len(values):
        notes.append("Averaged each subject's repeated ratings of a cell.")
    if missing := int(np.isnan(values).sum()):
        notes.append(f"The rating is missing in {missing} of the {len(values)} lines.")
    if unused := [c.name for c in table.columns if c not in (unit, down, across, rated)]:
        notes.append(f"Left out the columns {listed(unused)}.")
    return Ratings(ratings, tuple(rows), tuple(columns), (*table.notes, *notes))


def _roles(
    path: FilePath, table: Table, subject: str | None, factors: Sequence[str], rating: str | None
) -> tuple[Column | None, list[Column], Column]:
    """The subjects' column if there is one, the two factors' and the ratings'."""
    units, crossed, rated = (
        find_columns(path, table, list(names), option) if any(names) else []
        for names, option in (
            ([subject or ""], "--subject"),
            (factors, "--factors"),
            ([rating or ""], "--rating"),
        )
    )

    def free() -> list[Column]:
        return [c for c in _without_line_numbers(table) if c not in (*units, *crossed, *rated)]

    units = units or _named(_SUBJECT, free())
    rated = rated or _named(_RATING, free())
    # With no column to spare, one named "session" or "block" is a factor.
    needed = 2 * (not crossed) + (not rated)
    repeats = _named(_REPEAT, free()) if len(free()) > needed else []
    units = units or repeats
    rest = [column for column in free() if column not in repeats]
    if len(rest) > needed:
        # Text with gaps holds remarks, since a factor has a level on every line.
        rest = [column for column in rest if not (column.is_text and "" in column.values)]
    if not rated and len(rest) == needed:
        rated = [rest.pop()]
    crossed = crossed or rest
    roles = [*units, *crossed, *rated]
    if len(units) > 1 or (len(crossed), len(rated)) != (2, 1) or len(set(roles)) < len(roles):
        raise InputError(
            f"{path} is read as one rating a line. Say which column is which, each once: "
            "`--subject NAME --factors ROW,COLUMN --rating NAME`. Its columns are "
            f"{listed((column.name for column in table.columns), most=30)}. If it is a two-way "
            "table, use `--row-labels` or `--no-row-labels`."
        )
    return (units[0] if units else None), crossed, rated[0]
