"""Which decimal mark a file uses."""

from collections.abc import Iterator

from .._errors import InputError
from ._grid import Grid, split
from ._numbers import proves

DECIMAL_REMEDY = "Say which is the decimal mark with `--decimal .` or `--decimal ,` (`decimal=`)."


def decimal_marks(body: Grid, declared: str | None) -> list[str]:
    """The mark that was declared, or else those that some number in the file proves."""
    if declared not in (None, ".", ","):
        raise InputError(f"`decimal` (`--decimal`) must be '.' or ',', not {declared!r}.")

    def cells(mark: str) -> Iterator[str]:
        return (cell for record in body.records if mark in record for cell in split(record))

    return [declared] if declared else [mark for mark in ".," if proves(cells(mark), mark)]


def point_by_default(body: Grid, marks: list[str]) -> bool:
    # Semicolons are the habit of the countries where 1.234 is over a thousand.
    return not marks and body.separator != ";"
