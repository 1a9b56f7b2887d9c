"""Compressed files and workbooks, within a limit on what they unpack to."""

import bz2
import contextlib
import gzip
import io
import lzma
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import PurePath
from typing import IO, TYPE_CHECKING

from .._errors import InputError
from ._source import FilePath, listed, shown

if TYPE_CHECKING:
    import pandas

MOST_UNPACKED_BYTES = 250_000_000
MOST_SHEET_CELLS = 50_000_000
WORKBOOKS = (".xlsx", ".xlsm")

# pandas opens these in the same way, but has no public call that stops at a limit.
_OPENERS = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
COMPRESSED = (*_OPENERS, ".zip")


def unpack(path: FilePath, file: IO[bytes]) -> tuple[bytes, str]:
    """The one file inside, and its name."""
    name = PurePath(path)
    with _refusing_damage(path):
        if opener := _OPENERS.get(name.suffix.lower()):
            content = opener(file).read(MOST_UNPACKED_BYTES + 1)
            _require_within_limit(path, len(content))
            return content, name.stem
        archive = zipfile.ZipFile(file)
        # macOS adds hidden files to every archive.
        members = [m for m in archive.infolist() if not re.search(r"(^|/)(\.[^/]*)?$", m.filename)]
        if len(members) != 1:
            names = listed(member.filename for member in members) or "no file"
            raise InputError(f"{path} holds {names}. Unpack it, and give the one table.")
        (member,) = members
        _require_within_limit(path, member.file_size)
        return archive.open(member).read(member.file_size), member.filename


def read_sheet(path: FilePath, content: bytes) -> tuple[str, str]:
    """A workbook's first table as tab-separated text, a line for each row, and a note."""
    import pandas

    # openpyxl warns of the styles and extensions that it skips, none of which is data.
    with _refusing_damage(path), warnings.catch_warnings(action="ignore", category=UserWarning):
        members = zipfile.ZipFile(io.BytesIO(content)).infolist()
        _require_within_limit(path, sum(member.file_size for member in members))
        with pandas.ExcelFile(io.BytesIO(content), engine="openpyxl") as workbook:
            name, frame = _first_table(path, workbook)
            others = [other for other in workbook.sheet_names if other != name]
    text = frame.map(_as_text).to_csv(sep="\t", header=False, index=False, lineterminator="\n")
    return text, f"Read the sheet {shown(name)}{f', and not {listed(others)}' * bool(others)}."


def _first_table(path: FilePath, workbook: "pandas.ExcelFile") -> tuple[str, "pandas.DataFrame"]:
    """A sheet of one column is usually a description, so it is taken only for want of another."""
    import pandas

    narrow = []
    for sheet in workbook.book.worksheets:
        if sheet.sheet_state != "visible":
            continue
        if (sheet.max_row or 0) * (sheet.max_column or 0) > MOST_SHEET_CELLS:
            raise InputError(
                f"{path}: the sheet {shown(sheet.title)} spans more than {MOST_SHEET_CELLS:,} "
                "cells. Delete the rows and columns beyond the table, or save it as CSV."
            )
        frame = pandas.read_excel(workbook, sheet.title, header=None, dtype=object, na_filter=False)
        frame = frame.loc[:, (frame != "").any().cummax()]  # Without the margin at the left.
        if frame.shape[1] > 1:
            return sheet.title, frame
        if not frame.empty:
            narrow.append((sheet.title, frame))
    if not narrow:
        raise InputError(f"{path} is empty. Save the table in its first sheet.")
    return narrow[0]


def _as_text(cell: object) -> str:
    text = " ".join(str(cell).split())
    # With a fourth decimal, 1.234 cannot be taken for over a thousand.
    is_ambiguous = isinstance(cell, float) and re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", text)
    return text + "0" if is_ambiguous else text


def _require_within_limit(path: FilePath, size: int) -> None:
    if size > MOST_UNPACKED_BYTES:
        raise InputError(
            f"{path} unpacks to more than the limit of {MOST_UNPACKED_BYTES / 1e6:g} MB. "
            "Save it as plain text, which only the memory limits, or save fewer rows."
        )


@contextlib.contextmanager
def _refusing_damage(path: FilePath) -> Iterator[None]:
    try:
        yield
    except (InputError, ImportError):
        raise
    except Exception as error:  # Each codec and the XML parser raise errors of their own.
        raise InputError(
            f"{path} is damaged, has a password, or is not what its ending says "
            f"({shown(error)}). Save it again, or correct the ending."
        ) from None
