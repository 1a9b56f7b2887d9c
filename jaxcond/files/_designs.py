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
    """Reads an experiment with two factors, for `conjoint`.

    The file may be a two-way table, a list of ratings, or a list of paired comparisons. Which it
    is, and which column is which, is found from the columns. Give the arguments where that fails.

    **Arguments:**

    - `path`: a table, in any form that `read_table` reads.
    - `counts`: in a two-way table of proportions, the column with each line's number of trials.
    - `response`: in paired comparisons, the column that says which stimulus was chosen.
    - `first`, `second`: in paired comparisons, the two columns of each stimulus: its row level, and
      then its column level.
    - `first_code`: the response which means that the first stimulus was chosen. By default it is
      found for usual codes, such as 1 and 0, or left and right.
    - `header`: whether the first row names the columns. By default that is found from the file.
    - `row_labels`: whether the first column of a two-way table labels the rows. By default that is
      found from the file.
    - `decimal`: the decimal mark, `"."` or `","`. By default it is found from the numbers.
    - `ignore`: the names of columns to leave out.
    - `subject`, `factors`, `rating`: in a list of ratings, the column of the subjects, the two
      columns of the factors, and the column of the ratings.

    **Returns:** a `TwoWayTable`, `Ratings` or `Trials`.

    **Example:**

    ```python
    from pathlib import Path
    from jaxcond import files

    Path("cells.csv").write_text(",dry,wet\\nshade,1,3\\nsun,2,5\\n")
    design = files.read_design("cells.csv")
    print(type(design).__name__, design.table.shape)  # TwoWayTable (2, 2)
    ```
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
