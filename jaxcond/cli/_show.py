"""Progress on standard error, and the report on standard output."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import typer

if TYPE_CHECKING:
    from ..report import Collection, Report


@contextlib.contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal. In a log, a line for each tenth of the work."""
    from rich.console import Console
    from rich.progress import Progress

    console, tenths_shown = Console(stderr=True), 0
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(description, total=None)

        def update(done: int, total: int) -> None:
            nonlocal tenths_shown
            bar.update(task, completed=done, total=total)
            if not console.is_terminal and 10 * done // max(total, 1) > tenths_shown:
                tenths_shown = 10 * done // max(total, 1)
                typer.echo(f"{description}: {10 * tenths_shown}%", err=True)

        yield update


def publish(report: "Report | Collection", *, as_json: bool, out: Path | None) -> None:
    # Printed first, so that a full disk does not cost the result.
    print(report.to_json() if as_json else report)
    if out is not None:
        report.save(out)
        typer.echo(f"Saved {out}", err=True)


def show(report: "Report", *, as_json: bool, out: Path | None, strict: bool) -> None:
    publish(report, as_json=as_json, out=out)
    if strict and report.verdict != "holds":
        raise typer.Exit(1)
