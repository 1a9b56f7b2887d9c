"""A text file as rows of text cells, each with its line number. No cell is interpreted."""

import csv
import dataclasses
import io
import itertools
import math
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import final

from .._device.memory import require_memory
from .._errors import InputError
from ._numbers import is_number
from ._packed import COMPRESSED, WORKBOOKS, read_sheet, unpack
from ._source import FilePath, open_file

# A row is kept as one string with this between its cells: a string for each cell of a large
# file would take ten times the memory.
JOINT = "\x01"

_SEPARATORS = ("\t", ";", "|", ",", " ")
# A few accents cannot tell one legacy code page from another, so none is guessed.
_ENCODINGS = ["utf_8", "utf_16", "utf_32"]
_BYTES_PER_FILE_BYTE = 12
_BLANK = re.compile(rf"[\s{JOINT}]*")
_RULE = re.compile(rf"[\s{JOINT}:+]*---[-\s{JOINT}:+|]*|```\w*")


@final
@dataclasses.dataclass(frozen=True)
class Grid:
    """The rows that are not blank. They may differ in length; " " separates at any whitespace."""

    path: str
    separator: str
    records: list[str]
    lines: list[int]
    texts: Sequence[str] = ()  # Each row's first line as written, where columns may be fixed.
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.records)

    def cells(self, row: int) -> list[str]:
        return split(self.records[row])

    def place(self, row: int) -> str:
        return f"{self.path}, line {self.lines[row]}"


def split(record: str) -> list[str]:
    return [cell.strip() for cell in record.split(JOINT)]


def read_grid(path: FilePath) -> Grid:
    content, name = _content(path)
    is_workbook = name.lower().endswith(WORKBOOKS)
    text, *notes = read_sheet(path, content) if is_workbook else [_text(path, content)]
    lines = io.StringIO(text, newline=None).read().split("\n")
    del content, text
    if is_workbook:
        separator = "\t"
    elif declared := re.match(r'"?sep=(.)"?[\s,;]*$', lines[0], re.IGNORECASE):
        separator, lines[0] = declared[1], ""
    else:
        separator = _separator(lines)
    numbers, records = [], []
    for line, record in _records(lines, separator):
        if record is None:
            raise InputError(
                f'{path}, line {line}: a cell opens with a quote (") that does not close at the '
                "cell's end. Close it, and double any quote inside the cell."
            )
        numbers.append(line)
        records.append(record)
    if not records:
        raise InputError(f"{path} is empty. Save the table in it, one row a line.")
    return Grid(
        str(path), separator, records, numbers, [lines[n - 1] for n in numbers], tuple(notes)
    )


def _content(path: FilePath) -> tuple[bytes, str]:
    """The bytes, unpacked if they are compressed, and the name of the file that they make up."""

    def require_room(size: int) -> None:
        remedy = "Save fewer rows, or save the arrays as an .npz."
        require_memory(_BYTES_PER_FILE_BYTE * size, f"Reading {path}", remedy, on_host=True)

    with open_file(path) as file:
        if str(path).lower().endswith(COMPRESSED):
            content, name = unpack(path, file)
            require_room(len(content))
            return content, name
        require_room(os.fstat(file.fileno()).st_size)
        return file.read(), str(path)


def _text(path: FilePath, raw: bytes) -> str:
    from charset_normalizer import from_bytes

    # The threshold turns off the test for likeness to prose, which a table of numbers lacks.
    match = from_bytes(raw, cp_isolation=_ENCODINGS, threshold=math.inf).best()
    if match is None:
        raise InputError(
            f"{path} is not UTF-8 or UTF-16 text, and is not named as an .xlsx or a compressed "
            "file. It may be an older workbook, or in a code page such as Windows-1252. "
            'Save it as UTF-8 (in Excel, "CSV UTF-8").'
        )
    text = str(match)
    if binary := [text.index(mark) for mark in ("\x00", JOINT) if mark in text]:
        line = text.count("\n", 0, min(binary)) + 1
        raise InputError(f"{path} holds bytes that are not text, on line {line}. Save it as UTF-8.")
    # Files joined end to end keep their byte-order marks; DOS ends a file with Ctrl-Z.
    return text.replace("\ufeff", "").removesuffix("\x1a")


def _records(lines: Iterable[str], separator: str) -> Iterator[tuple[int, str | None]]:
    """Each row's first line and its joined cells, or None where its quotes are broken."""
    numbered = enumerate(lines, start=1)
    padding = re.compile(rf'" +(?={re.escape(separator)})')

    def unpadded(line: str) -> str:
        if separator == " ":
            return line.replace("\t", " ").strip()
        return padding.sub('"', line).rstrip(" ")

    for line_number, line in numbered:
        if '"' in line:
            # A quoted cell may run on, so the reader draws further lines as it needs them.
            source = itertools.chain([line], (later for _, later in numbered))
            reader = csv.reader(
                (unpadded(part) + "\n" for part in source),
                delimiter=separator,
                skipinitialspace=True,
                strict=True,
            )
            try:
                record = JOINT.join(next(reader)).replace("\n", " ")
            except csv.Error:
                yield line_number, None
                continue
        elif separator == " ":
            record = JOINT.join(line.split())
        else:
            record = line.replace(separator, JOINT)
        if not (_BLANK.fullmatch(record) or _RULE.fullmatch(record)):
            yield line_number, record


def _separator(lines: list[str]) -> str:
    """The separator that cuts the first rows most evenly, and into the most numbers."""
    # `csv.Sniffer`, which pandas uses too, is misled by titles, comments and footers.
    sample = list(itertools.islice(filter(str.strip, lines), 200))

    def score(separator: str) -> float:
        rows = [(record or "").split(JOINT) for _, record in _records(sample, separator)]
        cut = [row for row in rows if len(row) > 1]
        if not cut or 3 * len(cut) < len(rows):
            return 0
        if separator == "," and all(re.search("[;\t]", row[0]) for row in cut):
            return 0  # These commas are decimal marks.
        evenness = Counter(map(len, cut)).most_common(1)[0][1] / len(rows)
        cells = [cell.strip() for row in cut[-20:] for cell in row[:50]]
        numeric = sum(map(is_number, cells)) / max(sum(map(bool, cells)), 1)
        # Spaces also occur inside cells, so they must win clearly.
        return (evenness + numeric) * (0.8 if separator == " " else 1)

    return max(_SEPARATORS, key=score)


def tidy(text: str) -> str:
    """One spelling for text that looks the same, so that one label does not become two."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\u200b", "").split())


def uncommented(cells: list[str], separator: str) -> list[str]:
    """The cells without the "# " that `numpy.savetxt` puts before a header."""
    if cells[0] == "#" and separator == " ":
        return cells[1:]
    return [cells[0].removeprefix("# "), *cells[1:]]


def trimmed(cells: list[str]) -> list[str]:
    end = len(cells)
    while end and not cells[end - 1]:
        end -= 1
    return cells[:end]
