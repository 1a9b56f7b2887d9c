"""Writing users' files."""

import os
import uuid
from collections.abc import Sequence
from pathlib import Path

from ._errors import InputError


def check_destination(
    path: str | os.PathLike[str], suffixes: Sequence[str] = (".html", ".json")
) -> Path:
    """Lets a command refuse a bad path before the work, not after it."""
    path = Path(path)
    if path.suffix.lower() not in suffixes:
        raise InputError(f"Cannot write {path}: its name must end in {' or '.join(suffixes)}.")
    if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise InputError(f"Cannot write {path}: name a file in a writable folder that exists.")
    return path


def is_draft(path: Path) -> bool:
    return path.name.startswith(".") and path.suffix == ".part"


def write_whole(path: Path, text: str) -> None:
    """Leaves either the old file or the whole new one."""
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            # Or a crash could leave the new name on an empty file.
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        draft.unlink(missing_ok=True)
