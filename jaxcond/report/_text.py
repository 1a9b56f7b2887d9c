"""A report as plain text: in one screen, or whole."""

import textwrap
from typing import TYPE_CHECKING

from .._output import printable, printable_lines
from ._condition import Condition
from ._details import Table, cell

if TYPE_CHECKING:
    from ._report import Report

_WIDTH, _SCREEN_LINES = 100, 32
# Of the failed conditions, so many are explained in one screen.
_EXPLAINED = 3
# The first table is a topic's main result, and stays if it has at most so many rows.
_MAIN_ROWS = 8
_INDENT = " " * 8


def _paragraph(text: str, first: str = "", later: str = "") -> str:
    return textwrap.fill(
        printable(text),
        _WIDTH,
        initial_indent=first,
        subsequent_indent=later,
        break_on_hyphens=False,
        break_long_words=False,
    )


def _labelled(label: str, text: str) -> str:
    return _paragraph(text, f"{label}:".ljust(len(_INDENT)), _INDENT)


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def table_text(table: Table) -> str:
    rows = [[printable(item) for item in row] for row in (table.header, *table.rows) if row]
    return "\n".join([printable(table.title), *_aligned(rows)])


def _lead(report: "Report", explained: tuple[str, ...]) -> str:
    """The verdict, what was measured, and the failed conditions with their remedies."""
    compared = f" for {report.compared}" if report.compared else ""
    sizes = f"(error {cell(report.error)}, tolerance {cell(report.tolerance)})"
    heading = printable(f"{report.topic}: {report.verdict.upper()}{compared}")
    lines = [f"{heading}  {sizes}", _labelled("Reason", report.reason)]
    first = "Cause" if report.verdict == "breaks" else "Failed"
    for place, name in enumerate(explained):
        condition = report.conditions.get(name)
        message = "No condition accounts for it." if condition is None else condition.message
        lines.append(_labelled("Also" if place else first, f"{name}. {message}"))
    return "\n".join([*lines, _labelled("Claim", report.claim)])


def _measured(name: str, condition: Condition) -> list[str]:
    threshold = "" if condition.threshold is None else f"threshold {cell(condition.threshold)}"
    return [name, condition.status, cell(condition.value), threshold]


def _conditions(report: "Report", verbose: bool) -> list[str]:
    """In one screen, the failed ones have their sizes and the others only their names."""
    ranked = report.ranked_conditions()
    listed = [(name, item) for name, item in ranked if verbose or item.holds is False]
    rows = _aligned([[*_measured(name, item), item.role * verbose] for name, item in listed])
    lines = ["Conditions"]
    for row, (name, condition) in zip(rows, listed, strict=True):
        lines.append(row)
        if name not in report.failed:
            lines.append(_paragraph(condition.message, " " * 6, " " * 6))
    for label, outcome in (("Undecided", None), ("These hold", True)):
        if not verbose and (names := [name for name, item in ranked if item.holds is outcome]):
            lines.append(_paragraph(", ".join(names), f"  {label}: ", "    "))
    return ["\n".join(lines)] if ranked else []


def _height(blocks: list[str]) -> int:
    return sum(block.count("\n") + 2 for block in blocks)


def to_text(report: "Report", verbose: bool) -> str:
    lead = _lead(report, report.failed if verbose else report.failed[:_EXPLAINED])
    end = _conditions(report, verbose)
    if report.notes:
        # They say what was done to the user's data, so none is ever left out.
        end.append("\n".join(["Notes", *(_paragraph(n, "  - ", "    ") for n in report.notes)]))
    tables = list(map(table_text, report.tables))
    shown, least = len(tables), sum(len(first.rows) <= _MAIN_ROWS for first in report.tables[:1])
    while not verbose and shown > least and _height([lead, *tables[:shown], *end]) >= _SCREEN_LINES:
        shown -= 1
    if not verbose:
        left = len(tables) - shown
        more = f"{left} more table{'s' * (left > 1)} and " * (left > 0)
        end.append(f"For {more}each condition in full: --verbose, or report.text(verbose=True).")
    return printable_lines("\n\n".join([lead, *tables[:shown], *end]))
