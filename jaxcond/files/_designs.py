"""Two-factor designs: a two-way table, or a list of paired comparisons."""

import re
from collections.abc import Sequence

from .._errors import InputError
from ._columns import find_columns
from ._grid import read_grid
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
) -> TwoWayTable | Trials:
    """Read paired comparisons if a column holds responses, and otherwise a two-way table.

    `counts` and `response` name a column each. `first` and `second` name a stimulus's row-level and
    column-level columns, and `first_code` is the response that means the first was chosen.
    """
    table = as_table(read_grid(path), decimal, header, ignore)
    answers = [column for column in table.columns if _RESPONSE.fullmatch(column.name)]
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
