"""Progress on standard error, and the report on standard output."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from .._errors import InputError
from .._output import printable_lines

if TYPE_CHECKING:
    from ..report import Collection, Report


def _write(stream: TextIO | None, text: str) -> OSError | None:
    if stream is None:
        return None
    try:
        print(printable_lines(text), file=stream, flush=True)
    except OSError as error:
        # Or Python would fail again on what is left in the buffer, as it exits.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        return error
    return None


def say(text: str) -> None:
    """A line on standard error. The work goes on if nobody reads it."""
    _write(sys.stderr, text)


@contextlib.contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal. In a log, a line for each tenth of the work."""
    from rich.console import Console
    from rich.progress import Progress

    console, tenths_shown = Console(stderr=True), 0
    bar = Progress(console=console, transient=True)
    with bar if console.is_terminal else contextlib.nullcontext():
        task = bar.add_task(description, total=None)

        def update(done: int, total: int) -> None:
            nonlocal tenths_shown
            bar.update(task, completed=done, total=total)
            if not console.is_terminal and 10 * done // max(total, 1) > tenths_shown:
                tenths_shown = 10 * done // max(total, 1)
                say(f"{description}: {10 * tenths_shown}%")

        yield update


def publish(report: "Report | Collection", text: str, *, as_json: bool, out: Path | None) -> None:
    """Saves the report, and prints its `text` or its JSON."""
    try:
        if out is not None:
            report.save(out)
            say(f"Saved {out}")
    finally:
        # Also when saving fails, so that a full disk does not cost the result.
        error = _write(sys.stdout, report.to_json() if as_json else text)
    if error is not None and not isinstance(error, BrokenPipeError):
        raise InputError(f"Cannot write to standard output: {error.strerror}.")
