"""Measured reasons why a sweep's trend says nothing of wider networks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._stats.estimate import student_quantile
from .._checks.results import CheckDetails
from .has_limit import KernelScatter

_FALSE_ALARM = 1e-3
# Smaller departures are within what finite width explains.
_LEAST_BIAS, _LEAST_GROWTH = 0.02, 0.1


class Obstacle(NamedTuple):
    """The `term` of the budget that width does not mend, and a sentence that says why."""

    term: str
    reason: str
    unstable_from: float = math.inf


def find_obstacle(
    widths: Sequence[int], runs: Sequence[Sequence[CheckDetails]], scatter: KernelScatter | None
) -> Obstacle | None:
    if scatter and scatter.has_limit is False:
        return Obstacle("initial_kernel", "The kernel has no deterministic limit.")
    sizes = np.repeat(np.asarray(widths, float), len(runs[0]))
    flat = [run for row in runs for run in row]
    return _other_limit(sizes, flat) or _growing_step(sizes, flat)


def _other_limit(widths: np.ndarray, runs: Sequence[CheckDetails]) -> Obstacle | None:
    """Networks whose kernels do not centre on the infinite-width kernel of their layers."""
    if runs[-1].against == "sampled":
        # That kernel is the networks' mean.
        return None
    excess = np.array([run.kernel_ratio for run in runs], float) - 1
    if len(runs) < 2 or not np.isfinite(excess).all():
        return None
    # A network's kernel scatters as width^−½.
    bias = np.average(excess, weights=widths)
    error = math.sqrt(np.average((excess - bias) ** 2, weights=widths) / (len(runs) - 1))
    if abs(bias) <= max(student_quantile(_FALSE_ALARM / 2, len(runs) - 1) * error, _LEAST_BIAS):
        return None
    other = "the given one" if runs[0].against == "given_kernel" else "the infinite-width one"
    return Obstacle(
        "initial_kernel",
        f"The networks' own kernels are on average {abs(bias):.0%} "
        f"{'above' if bias > 0 else 'below'} {other}, beyond the seeds' scatter.",
    )


def _growing_step(widths: np.ndarray, runs: Sequence[CheckDetails]) -> Obstacle | None:
    """A kernel that grows with width, under one learning rate for all widths."""
    rate, limit = runs[-1].learning_rate, runs[-1].stability_limit
    if not rate or limit is None or any(run.learning_rate != rate for run in runs):
        return None
    if len(runs) < 3 or widths[0] == widths[-1]:
        return None
    steps, centred = rate * np.array([run.curvature for run in runs]), widths - widths.mean()
    slope = centred @ steps / (centred @ centred)
    residuals = steps - steps.mean() - slope * centred
    error = math.sqrt(residuals @ residuals / (len(runs) - 2) / (centred @ centred))
    least = _LEAST_GROWTH * steps.mean() / np.ptp(widths)
    if not slope > max(student_quantile(10 * _FALSE_ALARM, len(runs) - 2) * error, least):
        return None
    unstable_from = float(widths.mean() + (limit - steps.mean()) / slope)
    return Obstacle(
        "step_size",
        "The kernel grows with width, so at this learning rate the steps turn unstable from about "
        f"width {max(unstable_from, 1):,.0f}.",
        unstable_from,
    )
