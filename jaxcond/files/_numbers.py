"""Numbers as people write them."""

import math
import re
import unicodedata
from collections.abc import Iterable

_ABSENT = frozenset(
    ["", "?", "na", "n/a", "n.a.", "<na>", "#n/a", "#na", "nan", "-nan", "null", "\\n"]
)
_SPREADSHEET_ERRORS = frozenset(["#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!"])
# Among numbers these mean "no value"; among text they are ordinary labels.
_PLACEHOLDERS = frozenset(["-", "--", "–", "—", ".", "..", "none", "missing", "n/c"])

CURRENCY = "[$€£¥₹]"
_PLAIN_FORMS = str.maketrans("−–’", "--'")
# NFKC also turns 10² into 102, so it is kept to spaces and full-width characters.
_WIDE_OR_SPACE = re.compile("[\u00a0\u2000-\u200a\u202f\uff01-\uff5e]")


# Babel and pandas read 1,5 as 15, or refuse 1 234,5, 25% and ($0.25), so the grammar is ours.
def _grammar(decimal: str, group: str) -> re.Pattern[str]:
    point, group = re.escape(decimal), re.escape(group)
    grouped = (
        rf"[1-9]\d{{0,2}}(?P<group>[{group} '])\d{{3}}(?:(?P=group)\d{{3}})*"
        r"|[1-9]\d?(?:,\d\d)+,\d{3}"
    )
    # "5." is a number, but "5," is the start of a list.
    fraction = r"\.\d*" if decimal == "." else r",\d+"
    return re.compile(
        rf"(?P<sign>[-+]?)(?:{CURRENCY} ?(?P<inner_sign>-?))?"
        rf"(?=\d|{point}\d)(?P<whole>{grouped}|\d*)(?P<fraction>{fraction})?"
        rf"(?:(?:[eE]|[dD](?=[-+]))(?P<exponent>[-+]?\d{{1,4}}))?(?: ?(?P<unit>%|{CURRENCY}))?"
    )


_GRAMMARS = {".": _grammar(".", ","), ",": _grammar(",", ".")}


def is_absent(cell: str) -> bool:
    return cell.lower() in _ABSENT or cell.lower() in _SPREADSHEET_ERRORS


def is_gap(cell: str) -> bool:
    """Whether the cell, in a column of numbers, stands for a missing one."""
    return is_absent(cell) or cell.lower() in _PLACEHOLDERS


def number(cell: str, decimal: str) -> float | None:
    """The cell's value under this decimal mark, or None if it is then no number."""
    if not cell.isascii():
        cell = _WIDE_OR_SPACE.sub(lambda wide: unicodedata.normalize("NFKC", wide[0]), cell)
        cell = cell.translate(_PLAIN_FORMS)
    cell = cell.removeprefix("'")
    if cell.startswith("(") and cell.endswith(")"):
        cell = "-" + cell[1:-1]
    elif cell.endswith("-") and ("." in cell or "," in cell):  # A bare 2- may be a grade.
        cell = "-" + cell[:-1]
    if cell.lower().lstrip("+-") in ("inf", "infinity"):
        return -math.inf if cell.startswith("-") else math.inf
    match = _GRAMMARS[decimal].fullmatch(cell)
    if match is None:
        return None
    sign = match["inner_sign"] or match["sign"]
    whole = re.sub(r"\D", "", match["whole"])
    exponent = int(match["exponent"] or 0) - 2 * (match["unit"] == "%")
    return float(f"{sign}{whole}.{(match['fraction'] or '')[1:]}e{exponent}")


def is_number(cell: str) -> bool:
    return number(cell, ".") is not None or number(cell, ",") is not None


def is_word(cell: str) -> bool:
    return not (is_gap(cell) or is_number(cell))


def filled_cells(cells: Iterable[str]) -> list[str]:
    return [cell for cell in cells if not is_gap(cell)]


def mostly_numbers(cells: Iterable[str]) -> bool:
    filled = filled_cells(cells)
    return 2 * sum(map(is_number, filled)) > len(filled)


def proves(cells: Iterable[str], decimal: str) -> bool:
    """Whether some cell is a number under this decimal mark only: 1.5, but not 1.500."""
    other = "," if decimal == "." else "."
    return any(
        number(cell, decimal) is not None and number(cell, other) is None
        for cell in cells
        if "." in cell or "," in cell
    )
