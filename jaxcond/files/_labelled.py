"""Writing rows of numbers with users' labels, for a spreadsheet to open."""

import csv
import io
from collections.abc import Sequence

from .._output import printable


def labelled_csv(header: Sequence[str], labels: Sequence[str], rows: list[list[float]]) -> str:
    """An apostrophe keeps a spreadsheet from taking a label for a formula, number or date."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(map(printable, header))
    for label, row in zip(map(printable, labels), rows, strict=True):
        writer.writerow([label if label[:1].isalpha() else f"'{label}", *row])
    # Without the mark, Excel does not read UTF-8.
    return "\ufeff" * (not text.getvalue().isascii()) + text.getvalue()
