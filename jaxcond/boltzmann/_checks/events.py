"""Moments as the chances of events, each of which is judged on its own scale.

The events are each edge's four joint values, and each unit being on. So a pair that is nearly
always on is judged like one that is nearly always off.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float
from scipy import special

from .._machines.machine import AbstractMachine
from .._summed.minimize import CONVERGED

Chances = Float[np.ndarray, " events"]

# An event adds up to three moments, each of which an exact fit matches this closely.
RESOLUTION = 3 * CONVERGED
# With this many rows, a gap of 0.01 in an even chance is four standard errors.
REFERENCE_ROWS = 40_000
_ROUNDING = 1e-15


def edge_cells(first: Any, second: Any, both: Any, total: float = 1) -> list[np.ndarray]:
    """How often two units are 00, 01, 10 and 11, from how often each is on and both are."""
    return [total - first - second + both, second - both, first - both, both]


def event_chances(model: AbstractMachine, statistics: Float[np.ndarray, " parameters"]) -> Chances:
    return np.clip(_by_event(model, statistics, 1), 0, 1)


def event_changes(model: AbstractMachine, change: Float[np.ndarray, " parameters"]) -> Chances:
    """What a change in the statistics does to each event's chance."""
    return _by_event(model, change, 0)


def _by_event(model: AbstractMachine, statistics: np.ndarray, total: float) -> Chances:
    both, units = statistics[: -model.units], statistics[-model.units :]
    first, second = (units[ends] for ends in model.edges())
    return np.concatenate([*edge_cells(first, second, both, total), units])


def scaled_gaps(clamped: Chances, free: Chances, rows: float) -> Chances:
    """√(KL/2) between the two chances of each event: the gap, in twice the event's deviation.

    That is the plain gap for an even chance, and never less (Pinsker's inequality). More `rows`
    resolve a rare event more finely, so its scale then shrinks with the data's standard error, to
    no less than four times its variance.
    """
    gaps, free = np.abs(clamped - free), np.clip(free, _ROUNDING, 1 - _ROUNDING)
    divergences = special.kl_div(clamped, free) + special.kl_div(1 - clamped, 1 - free)
    scales = np.clip(4 * clamped * (1 - clamped), min(REFERENCE_ROWS / rows, 1), 1)
    return np.where(
        gaps <= RESOLUTION, gaps, np.sqrt(np.maximum(divergences / scales / 2, gaps**2))
    )


def _values(model: AbstractMachine, event: int) -> dict[int, int]:
    """The event's one or two units, with their values."""
    first, second = model.edges()
    if event >= 4 * len(first):
        return {event - 4 * len(first): 1}
    cell, edge = divmod(event, len(first))
    return {int(first[edge]): cell // 2, int(second[edge]): cell % 2}


def rows_with(
    model: AbstractMachine, rows: Bool[np.ndarray, "rows visible"], event: int
) -> Bool[np.ndarray, " rows"]:
    """The rows in which the event can happen."""
    seen = {unit: value for unit, value in _values(model, event).items() if unit < model.visible}
    return np.all(rows[:, list(seen)] == np.array([list(seen.values())], bool), axis=1)


def describe_event(
    model: AbstractMachine, names: Sequence[str], event: int, clamped: float, free: float
) -> tuple[str, str]:
    """The edge or unit, and how often the event happens there, or fails to if that is rarer."""
    values = _values(model, event)
    units = " and ".join(names[unit] for unit in values)
    where, subject = (
        (f"unit {units}", "it is")
        if len(values) == 1
        else (f"the edge between units {units}", "they are")
    )
    if clamped > 0.9:
        subject, clamped, free = f"{subject} not", 1 - clamped, 1 - free
    return where, (
        f"{subject} {' and '.join(map(str, values.values()))} with chance {round(clamped, 14):.3g} "
        f"in the data (clamped), and {round(free, 14):.3g} in the model (free)"
    )
