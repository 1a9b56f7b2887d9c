"""JAX's persistent compilation cache, which only the commands turn on."""

import contextlib
import glob
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Any

_MOST_BYTES = 2**29
_UNREADABLE = "Error reading persistent compilation cache entry for '(.*?)': "


def use_compilation_cache() -> None:
    """Through the environment, so that JAX need not be imported. The user's own settings win."""
    if "jax" in sys.modules or "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    import platformdirs

    folder = platformdirs.user_cache_path("jaxcond") / "compiled"
    try:
        # Whoever can write to it can run code as this user.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return
    if os.access(folder, os.W_OK):
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
        trim(folder, _MOST_BYTES)
        _delete_unreadable_entries(folder)


def trim(folder: Path, most_bytes: int) -> None:
    """Deletes the entries that were used longest ago.

    JAX's own limit takes a lock for each program, which a job's processes would queue for, and
    lists the whole folder for each new one.
    """
    entries = []
    for path in folder.glob("*-cache"):
        # Another command may be trimming too.
        with contextlib.suppress(OSError):
            status = path.stat()
            entries.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    for _, size, path in sorted(entries, reverse=True):
        most_bytes -= size
        if most_bytes < 0:
            _delete(path)


def _delete_unreadable_entries(folder: Path) -> None:
    """JAX only warns of one, and never writes over it. Once it is gone, JAX stores it afresh."""
    show_others = warnings.showwarning

    def show(message: Warning | str, *where: Any, **options: Any) -> None:
        if found := re.match(_UNREADABLE, str(message)):
            # The warning names the program, but not which of its entries.
            for path in folder.glob(f"{glob.escape(found[1])}-*-cache"):
                _delete(path)
        else:
            show_others(message, *where, **options)

    warnings.filterwarnings("always", _UNREADABLE)
    warnings.showwarning = show


def _delete(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
