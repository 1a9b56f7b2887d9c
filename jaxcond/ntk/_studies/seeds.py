"""The verdict on several runs that differ in their seeds."""

import math
from collections.abc import Sequence

import numpy as np

from ..._stats.estimate import Estimate, student_quantile, typical
from ...report import Verdict
from .._checks.reference_error import reference_margins
from .._checks.results import CheckDetails
from .._checks.verdict import judge
from .study import Runs

Seeds = Sequence[CheckDetails]

# With fewer degrees of freedom than this, the seeds of other widths help to measure the scatter.
_ENOUGH_FREEDOM = 4
# A bound on the deviation of log(error) between seeds, twice the usual. "holds" never relies on it.
_LARGEST_SCATTER = 1.0


def _log_errors(runs: Seeds) -> np.ndarray:
    """Below its rounding, an error's size means nothing."""
    sizes = np.array([[run.error, run.rounding] for run in runs], np.float64)
    return np.log(np.maximum(sizes.max(axis=1), np.finfo(np.float64).tiny))


def judge_width(runs: Runs, width: int, tolerance: float, level: float) -> tuple[Verdict, str]:
    nearest = sorted(runs, key=lambda other: abs(math.log(other / width)))
    return judge_seeds(runs[width], tolerance, level, [runs[other] for other in nearest[1:]])


def judge_seeds(
    runs: Seeds, tolerance: float, level: float, neighbours: Sequence[Seeds] = ()
) -> tuple[Verdict, str]:
    """A t-test of the mean log error. `neighbours` are the runs of other widths, nearest first.

    Against a sampled reference, the verdict must stand wherever that reference's error puts it.
    """
    errors, seeds = np.array([run.error for run in runs], np.float64), len(runs)
    if np.isinf(errors).any() and all(map(_only_sample_diverges, runs)):
        return "undecided", "Only the sampled kernel's prediction diverges, perhaps by its error."
    if np.isinf(errors).any():
        return "breaks", f"{np.isinf(errors).sum()} of {seeds} runs or their predictions diverged."
    for verdict in (judge(run, tolerance) for run in runs):
        if verdict[0] == "undecided":
            return verdict
    reason = (
        f"The typical gap is {100 * typical(errors):.3g}% of the predicted movement, and "
        f"{np.sum(errors <= tolerance)} of {seeds} seeds are within the tolerance."
    )
    if seeds == 1:
        return "undecided", f"{reason} One seed does not show what is typical."
    gap = _typical_gap(runs, level, neighbours)
    # The seeds' scatter and the reference's are independent.
    sampling, bias = reference_margins(runs, level)
    if gap.value + math.hypot(gap.high - gap.value, sampling) + bias < tolerance:
        return "holds", reason
    if gap.value - math.hypot(gap.value - gap.low, sampling) - bias > tolerance:
        return "breaks", reason
    if gap.low <= tolerance <= gap.high:
        return "undecided", f"{reason} So few seeds cannot decide at level {level:.2g}: add seeds."
    return "undecided", (
        f"{reason} The sampled kernel's own error could make up to {100 * (sampling + bias):.3g}%, "
        "which leaves the verdict open: add seeds, or a wider width."
    )


def _only_sample_diverges(run: CheckDetails) -> bool:
    """The real run is finite, and so is the prediction from its own kernel."""
    return run.against == "sampled" and math.isfinite(run.budget.get("kernel_drift", math.inf))


def _typical_gap(runs: Seeds, level: float, neighbours: Sequence[Seeds]) -> Estimate:
    """The typical error lies beyond either end with a chance of at most `level`."""
    logs, seeds = _log_errors(runs), len(runs)
    others = [each for each in map(_log_errors, neighbours) if np.isfinite(each).all()]
    pooled = [logs, *others][: math.ceil(_ENOUGH_FREEDOM / (seeds - 1))]
    variances = np.var(pooled, axis=1, ddof=1)
    # Other widths may scatter less, so they never lower this one's own scatter.
    standard_error = math.sqrt(max(variances[0], variances.mean()) / seeds)
    mean, freedom = float(logs.mean()), len(pooled) * (seeds - 1)
    # Two or three seeds cannot bound their own scatter, so half of the level goes to a second test.
    is_few = seeds <= 3
    level_of_each = level / 2 if is_few else level
    low = mean - student_quantile(level_of_each, freedom) * standard_error
    if is_few:
        far = _LARGEST_SCATTER * student_quantile(level_of_each ** (1 / seeds), math.inf)
        low = max(low, logs.min() - max(far, 0))
    return Estimate(mean, low, mean + student_quantile(level, freedom) * standard_error).exp()
