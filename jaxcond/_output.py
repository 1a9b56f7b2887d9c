"""What leaves the program: users' files, and text that is safe to show."""

import json
import os
import re
import uuid
from collections.abc import Sequence
from pathlib import Path

from ._errors import InputError

FIGURE_SUFFIXES = (".png", ".pdf", ".svg")
REPORT_SUFFIXES = (".html", ".json", *FIGURE_SUFFIXES)

# Control characters, line separators, overrides of the writing direction, and undecodable bytes.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Control characters written out, so that a label cannot steer the terminal."""
    return _UNPRINTABLE.sub(lambda found: repr(found[0])[1:-1], text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def check_destination(
    path: str | os.PathLike[str],
    suffixes: Sequence[str] = REPORT_SUFFIXES,
    *,
    sweep: Path | None = None,
) -> Path:
    """Lets a command refuse a bad path before the work. `sweep` is a directory about to be used."""
    path = Path(path)
    if path.suffix.lower() not in suffixes:
        raise InputError(f"Cannot write {path}: its name must end in {' or '.join(suffixes)}.")
    if not (os.path.isdir(path.parent) and os.access(path.parent, os.W_OK)):
        raise InputError(f"Cannot write {path}: name a file in a writable folder that exists.")
    if os.path.exists(path) and not (os.path.isfile(path) and os.access(path, os.W_OK)):
        raise InputError(f"Cannot write {path}: it is read-only, or not a file.")
    for name in (path, Path(os.path.realpath(path))):
        if is_sweep_name(name) and (
            _holds_sweep(name.parent) or (sweep and is_same_file(name.parent, sweep))
        ):
            raise InputError(f"Cannot write {path}: it belongs to a sweep. Choose another name.")
    return path


def is_sweep_name(path: Path) -> bool:
    return re.fullmatch(r"(sweep|width-\d+|run-\d+-\d+)\.json", path.name.lower()) is not None


def _holds_sweep(folder: Path) -> bool:
    try:
        settings = json.loads((folder / "sweep.json").read_bytes())
        # A sweep's report is often saved under that name too.
        return "format" in settings and "verdict" not in settings
    except (OSError, ValueError, TypeError):
        return False


def is_same_file(one: str | os.PathLike[str], other: str | os.PathLike[str]) -> bool:
    """Through links of either kind, and also for files that do not exist yet."""
    try:
        return os.path.samefile(one, other)
    except OSError:
        return os.path.realpath(one) == os.path.realpath(other)


def is_draft(path: Path) -> bool:
    return path.name.startswith(".") and path.suffix == ".part"


def write_whole(path: Path, content: str | bytes) -> None:
    """Leaves either the old file or the whole new one."""
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with draft.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            # Or a crash could leave the new name on an empty file.
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        draft.unlink(missing_ok=True)
