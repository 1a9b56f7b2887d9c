"""Two-factor designs: a two-way table, a list of ratings, or a list of paired comparisons."""

import re
from collections.abc import Sequence

from .._errors import InputError
from ._columns import find_columns
from ._grid import read_grid
from ._ratings import Ratings, as_ratings, is_list_of_ratings
from ._source import FilePath
from ._table import as_table
from ._trials import Trials, as_trials
from ._two_way import TwoWayTable, as_two_way

_RESPONSE = re.compile(r"resp(onse)?|choice|chosen?([ _.-]?(first|second))?", re.IGNORECASE)


def read_design(
    path: FilePath,
    *,
    counts: str | None = None,
    response: str | None = None,
    first: Sequence[str] = (),
    second: Sequence[str] = (),
    first_code: str | None = None,
    header: bool | None = None,
    row_labels: bool | None = None,
    decimal: str | None = None,
    ignore: Sequence[str] = (),
    subject: str | None = None,
    factors: Sequence[str] = (),
    rating: str | None = None,
) -> TwoWayTable | Trials | Ratings:
    """Read a list of ratings or of paired comparisons, and otherwise a two-way table.

    `counts` and `response` name a column each. `first` and `second` name a stimulus's row-level and
    column-level columns, and `first_code` is the response that means the first was chosen.
    `subject`, the two `factors` and `rating` name the columns of a list of ratings.
    """
    table = as_table(read_grid(path), decimal, header, ignore)
    answers = [column for column in table.columns if _RESPONSE.fullmatch(column.name)]
    is_other = counts or response or first or second or row_labels is not None
    if (subject or factors or rating) and is_other:
        raise InputError(
            "`--subject`, `--factors` and `--rating` are for a list of ratings. Leave out "
            "`--counts`, `--response`, `--first`, `--second` and `--row-labels`."
        )
    has_choices = len(table.columns) >= 5 and any(len(set(c.values)) == 2 for c in answers)
    if (
        subject
        or factors
        or rating
        or (not (is_other or has_choices) and is_list_of_ratings(table))
    ):
        return as_ratings(path, table, subject, factors, rating)
    if response:
        answers = find_columns(path, table, [response], "--response")
    elif len(table.columns) < 5:
        # In a list of cells the value is often named "response" too.
        answers = [c for c in answers if len(table.columns) == 4 and len(set(c.values)) == 2]
    if not (answers or first or second):
        return as_two_way(path, table, counts, header, row_labels)
    if len(answers) != 1 or counts:
        raise InputError(
            f"{path}: a list of trials has one line a trial, and takes no `--counts`. "
            "Name its one column of choices with `--response`."
        )
    return as_trials(path, table, answers[0], (first, second), first_code)
