"""Leaving out the rows and columns that have gaps."""

import dataclasses

import numpy as np
from jaxtyping import Bool

from ._grid import Grid
from ._numbers import is_absent
from ._source import listed, shown
from ._table import Column

_ENOUGH_ROWS = 10
_MOST_LINES_NAMED = 20


def gaps(column: Column) -> Bool[np.ndarray, " rows"]:
    if column.is_text:
        return np.array([is_absent(cell) for cell in column.values])
    return np.isnan(column.values)


def without_gaps(
    needed: list[Column], optional: list[Column], notes: list[str]
) -> tuple[list[Column], list[Column]]:
    """The complete rows, after dropping the optional columns that would cost over half of them."""
    columns = [*needed, *optional]
    missing = {column: gaps(column) for column in columns}
    counts = {column: int(missing[column].sum()) for column in columns}
    if not any(counts.values()):
        return needed, optional
    total = len(columns[0].values)
    complete = np.ones(total, bool)
    for column in needed:
        complete &= ~missing[column]
    usable, dropped = complete.sum(), []
    for column in sorted(optional, key=counts.__getitem__):
        if 2 * (complete & ~missing[column]).sum() >= usable:
            complete &= ~missing[column]
        else:
            dropped.append(column)
    kept = [column for column in optional if column not in dropped]
    left = int(complete.sum())
    if (optional and not kept) or left < max(2, min(_ENOUGH_ROWS, total / 2)):
        worst = max(columns, key=counts.__getitem__)
        raise worst.fault(
            int(missing[worst].argmax()),
            f"is missing, like {counts[worst]} of the column's {total} values in all. Without the "
            "gaps too little would be left. Fill them in, or leave out columns with `--ignore`.",
        )
    for column in dropped:
        notes.append(
            f"Dropped column {shown(column.name)}, which lacks {counts[column]} of {total} values: "
            "with it, fewer than half of the rows would be complete."
        )
    if left == total:
        return needed, kept
    body = columns[0].body
    lines = [str(body.lines[row]) for row in np.flatnonzero(~complete)]
    more = len(lines) - _MOST_LINES_NAMED
    causes = listed((column.name for column in (*needed, *kept) if counts[column]), most=30)
    notes.append(
        f"Dropped {len(lines)} of the {total} rows for missing values in {causes}: "
        f"line{'s' * (len(lines) > 1)} {', '.join(lines[:_MOST_LINES_NAMED])}"
        f"{f' and {more} more' * (more > 0)}."
    )
    rows = np.flatnonzero(complete)
    body = Grid(
        body.path, body.separator, [body.records[r] for r in rows], [body.lines[r] for r in rows]
    )

    return [on_lines_of(body, c) for c in needed], [on_lines_of(body, c) for c in kept]


def on_lines_of(body: Grid, column: Column) -> Column:
    """The column with only the rows that are left in `body`."""
    rows = np.searchsorted(column.body.lines, body.lines)
    return dataclasses.replace(column, values=column.values[rows], body=body)
