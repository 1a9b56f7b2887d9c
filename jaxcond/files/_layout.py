"""Finding the table in a grid: its header, its rows, and what surrounds them."""

import re
import statistics
from itertools import compress

from .._errors import InputError
from ._grid import JOINT, Grid, split, trimmed, uncommented
from ._numbers import filled_cells, is_absent, is_number, is_word, mostly_numbers, number
from ._source import shown
from ._summaries import count_summaries

_SAMPLE_ROWS = 200


def find_layout(grid: Grid, header: bool | None) -> tuple[list[str] | None, Grid, list[str]]:
    """The header's names if there are any, the rows cut to one width, and notes."""
    sample = [grid.cells(row) for row in range(min(len(grid), _SAMPLE_ROWS))]
    wide = [cells for cells in sample if len(trimmed(cells)) > 1]
    wide = wide if 3 * len(wide) >= len(sample) else sample
    # The later rows are clear of the title and the header.
    typical = wide[1:][-max(3, len(wide) // 2) :] or wide
    width = statistics.mode(len(trimmed(cells)) for cells in typical)
    padded_width = statistics.mode(len(cells) for cells in typical)
    numeric = [
        mostly_numbers(cells[column] for cells in typical[-9:] if column < len(cells))
        for column in range(width)
    ]
    top = _top_row(grid, sample, numeric, padded_width)
    notes = [*grid.notes, *[f"Skipped the title above line {grid.lines[top]}."] * bool(top)]
    first = uncommented(sample[top], grid.separator)
    if header is None:
        header = first != sample[top] or _is_header(first, numeric, sample[top + 1 :])
        if header and (doubt := _doubt(first, numeric, sample[top + 1 :])):
            notes.append(
                f"Read line {grid.lines[top]} as the header, though {doubt}. "
                "If it is data, pass `--no-header`."
            )
    rows = list(range(top + header, len(grid)))
    names = None
    if header:
        rows = [row for row in rows if grid.records[row] != grid.records[top]]
        if len(rows) < len(grid) - top - 1:
            notes.append("Skipped the repeats of the header.")
        if rows and _is_units(grid.cells(rows[0]), numeric):
            notes.append(f"Skipped line {grid.lines[rows.pop(0)]}, taking it for units.")
        names = first
        if len(names) == width - 1 and _has_row_names(grid, rows, width):
            names = ["", *names]
        width = max(len(trimmed(names)), min(width, len(names)))
        names = names[:width]
    else:
        notes.append("The file has no header, so its columns are named by number, from 1.")
    rows = _without_remarks(grid, rows, width, numeric, notes)
    if not rows:
        raise InputError(f"{grid.path} has a header but no rows of data. Add them below it.")
    model = f"the header on line {grid.lines[top]} has" if header else "the other rows have"
    records = [_fitted(grid, row, width, model) for row in rows]
    return names, Grid(grid.path, grid.separator, records, [grid.lines[r] for r in rows]), notes


def _top_row(grid: Grid, sample: list[list[str]], numeric: list[bool], padded_width: int) -> int:
    """The table's first row: the fullest one above the data, or else the first of the data."""
    width = len(numeric)
    fitting, misfits = [], []
    start = 0
    for row, raw in enumerate(sample):
        cells = uncommented(raw, grid.separator)
        filled, comment = filled_cells(cells), raw[0].startswith("#")
        full = 2 * len(filled) > width or len(cells) == width - 1 == 1
        fits = width - 1 <= len(trimmed(cells)) <= padded_width
        numbers = sum(map(is_number, compress(cells, numeric)))
        if not comment and len(cells) == width and _is_data_with_gaps(cells, numeric):
            start = row
            break
        if not comment and numbers:
            all_numbers = numbers == len(filled) and (numbers > 1 or bool(fitting))
            complete = fits and len(trimmed(cells)) >= width
            if all_numbers or (full and complete and 2 * numbers >= sum(numeric)):
                start = row
                break
        if fits and (full or not cells[0]) and (not comment or len(cells) >= width):
            fitting.append((not comment, len(filled) + (not cells[0]), -row))
        elif full and not comment:
            misfits.append(row)
    if fitting:
        return -max(fitting)[2]
    # A header of the wrong length is reported, rather than skipped as a title.
    return misfits[-1] if misfits and not _is_header(sample[start], numeric, []) else start


def _is_data_with_gaps(cells: list[str], numeric: list[bool]) -> bool:
    """A title leaves cells empty, but does not mark them with `?` or `NA`."""
    values = list(compress(cells, numeric))
    return all(cells) and any(map(is_absent, values)) and not any(map(is_word, values))


def _recurring(cells: list[str], below: list[list[str]]) -> int:
    """How many of the words come again in their own column, as data do and names do not."""
    others = {pair for row in below if row != cells for pair in enumerate(row)}
    return sum(is_word(cell) and (column, cell) in others for column, cell in enumerate(cells))


def _doubt(cells: list[str], numeric: list[bool], below: list[list[str]]) -> str | None:
    """Why a header might be a row of data."""
    if any(map(is_number, cells)):
        return "it holds numbers"
    if not any(numeric):
        return "the rows below are text too"
    return "some of its words recur below" if _recurring(cells, below) else None


def _is_header(cells: list[str], numeric: list[bool], below: list[list[str]]) -> bool:
    has_numbers, recurring = any(map(is_number, cells)), _recurring(cells, below)
    if not any(numeric):
        return not has_numbers and 2 * recurring < max(len(filled_cells(cells)), 1)
    if any(map(is_word, compress(cells, numeric))):
        return not (has_numbers and recurring)
    if not cells[0] and all(cells[1:]) and all(row[0] for row in below):
        # An empty corner stands over the rows' labels. Over anything else it is a gap.
        labels = [row[0] for row in below]
        are_measured = numeric[0] and not all(label.lstrip("-").isdigit() for label in labels)
        fractions = any(re.search(r"[.,]\d*[1-9]", cell) for cell in cells)
        return not (recurring or (are_measured and fractions and not _is_monotone(cells[1:])))
    # pandas names columns 0, 1, 2, ... unless told otherwise.
    counted = [cell for cell in cells if is_number(cell)]
    return len(counted) > 2 and counted == [str(index) for index in range(len(counted))]


def _is_monotone(cells: list[str]) -> bool:
    """Whether these could be the levels of a factor, such as doses."""
    values = [number(cell, ".") or number(cell, ",") or 0 for cell in cells]
    return values in (sorted(values), sorted(values, reverse=True))


def _is_units(cells: list[str], numeric: list[bool]) -> bool:
    words = filled_cells(compress(cells, numeric))
    return sum(numeric) > 1 and bool(words) and not any(map(is_number, cells))


def _has_row_names(grid: Grid, rows: list[int], width: int) -> bool:
    """Whether a header one name short is R's, which leaves out the name of the row names."""
    if width == 2 and grid.separator == ",":
        return False  # One column with decimal commas looks the same.
    labels = [grid.records[row].partition(JOINT)[0].strip() for row in rows]
    return len(set(labels)) == len(labels) and all(
        label.isdigit() or not is_number(label) for label in labels
    )


def _without_remarks(
    grid: Grid, rows: list[int], width: int, numeric: list[bool], notes: list[str]
) -> list[int]:
    """The rows that are not comments, nor footnotes or totals at the end."""

    def is_comment(record: str) -> bool:
        return record.startswith("#") and (
            (numeric[0] and record.startswith("# ")) or len(trimmed(split(record))) < width - 1
        )

    kept = [row for row in rows if not is_comment(grid.records[row])]
    if len(kept) < len(rows):
        notes.append("Skipped the comment lines, which start with #.")
    while len(kept) > 1:
        label, *rest = [cell for cell in grid.cells(kept[-1]) if cell]
        footnote = not rest and width > 1 and is_word(label)
        if not (footnote and (numeric[0] or grid.lines[kept[-1]] > grid.lines[kept[-2]] + 1)):
            break
        notes.append(f"Skipped line {grid.lines[kept.pop()]}, {shown(label)}, below the table.")
    labels = [grid.records[row].lstrip(f" {JOINT}").partition(JOINT)[0].strip() for row in kept]
    ending = count_summaries(labels, lambda i: grid.cells(kept[i]), lambda i: grid.place(kept[i]))
    for label in labels[::-1][:ending]:
        notes.append(f"Skipped line {grid.lines[kept.pop()]}, {shown(label)}, a summary.")
    return kept


def _fitted(grid: Grid, row: int, width: int, model: str) -> str:
    record = grid.records[row]
    count = record.count(JOINT) + 1
    if count == width:
        return record
    if count > width:
        kept, *extra = record.rsplit(JOINT, count - width)
        if not "".join(extra).strip():
            return kept
    remedy = "Quote any cell that holds the separator" if count > width else "Complete the row"
    raise InputError(
        f"{grid.place(row)} has {count} cell{'s' * (count != 1)}, but {model} {width}. "
        f"{remedy}, or correct the header."
    )
