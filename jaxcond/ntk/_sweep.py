import math
import os
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray, PyTree, Shaped

from .._estimate import student_quantile
from .._training import Optimizer, Progress
from .._validation import count, key_or_default, positive
from ..report import Condition, Report, Verdict
from ._check import claimed, judge, remarks
from ._conditions import CAUSES, budget_conditions, linear_optimizer, precision, stable_step
from ._directory import Directory
from ._network import Apply
from ._objective import Loss
from ._results import CheckDetails
from ._study import MakeModel, Study, checked_counts
from ._sweep_results import SweepDetails, typical

# The usual standard deviation of log(error) between seeds.
_SEED_SCATTER = 0.2


def sweep(
    make_model: MakeModel,
    x: Shaped[ArrayLike, "examples ..."],
    y: Shaped[ArrayLike, "examples ..."],
    *,
    widths: Iterable[int],
    seeds: int,
    directory: str | os.PathLike[str] | None = None,
    distributed: bool = False,
    against: str = "auto",
    optimizer: Optimizer | None = None,
    steps: int | None = None,
    loss: Loss | None = None,
    batch_size: int | None = None,
    x_test: Shaped[ArrayLike, "tests ..."] | None = None,
    key: PRNGKeyArray | None = None,
    tolerance: float = 0.05,
    level: float = 0.01,
    trainable: PyTree | None = None,
    apply: Apply | None = None,
    progress: Progress | None = None,
) -> Report:
    """Runs `check` on `make_model(width, key)` for each width, `seeds` times, and fits the trend.

    The report is on the widest width, and `error` is the geometric mean over its seeds. It is
    "undecided" if some seed is within the tolerance, but their mean cannot be told from it at the
    false-alarm rate `level`. `details` has the exponents, `error_at` and `width_for`.

    All runs take the same number of steps. The default learning rate is chosen once per width,
    and is the same for all widths that share an infinite-width kernel.

    Seeds train in batches over all devices. With a `directory`, each finished run is stored there,
    and a later call goes on from it. With `distributed`, every process of `jax.distributed` makes
    this same call, takes a share of the runs, and gets the whole report.
    """
    widths = checked_counts("widths", widths)
    seeds, tolerance = count("seeds", seeds), positive("tolerance", tolerance)
    level = positive("level", level, below=0.5)
    key = key_or_default(key)
    options = {"against": against, "loss": loss, "batch_size": batch_size, "x_test": x_test}
    options |= {"trainable": trainable, "apply": apply}
    study = Study(make_model, x, y, options, optimizer, steps, key)
    runs = study.measure(
        widths, seeds, progress, None if directory is None else Directory(directory), distributed
    )

    details = SweepDetails.of(widths, list(runs.values()), tolerance)
    widest = runs[widths[-1]]
    verdict, reason = judge_seeds(widest, tolerance, level)
    return Report.of(
        topic="ntk",
        claim=f"At width {widths[-1]}, a typical training run "
        f"{claimed(details.example, tolerance)}.",
        verdict=verdict,
        reason=f"{reason} {_outlook(details)}".strip(),
        error=_typical_error(widest),
        tolerance=tolerance,
        conditions=conditions_at(widest, tolerance),
        details=details,
        dtype=details.example.dtype,
        causes=CAUSES,
        notes=remarks(details.example),
    )


def _typical_error(runs: Sequence[CheckDetails]) -> float | None:
    error = typical(np.array([run.error for run in runs], np.float64))
    return None if math.isnan(error) else error


def judge_seeds(
    runs: Sequence[CheckDetails], tolerance: float, level: float
) -> tuple[Verdict, str]:
    errors, seeds = np.array([run.error for run in runs], np.float64), len(runs)
    verdicts = [judge(result, tolerance) for result in runs]
    if np.isinf(errors).any():
        return "breaks", f"{np.isinf(errors).sum()} of {seeds} runs or their predictions diverged."
    for verdict in verdicts:
        if verdict[0] == "undecided":
            return verdict
    within = int(np.sum(errors <= tolerance))
    reason = (
        f"The typical gap is {100 * typical(errors):.3g}% of the predicted movement, and "
        f"{within} of {seeds} seeds are within the tolerance."
    )
    if within == 0:
        return "breaks", reason
    if seeds == 1:
        return "undecided", f"{reason} One seed does not show what is typical."
    logs = np.log(np.maximum(errors, np.finfo(np.float64).tiny) / tolerance)
    if within < seeds:
        margin = student_quantile(level, seeds - 1) * logs.std(ddof=1)
    else:
        # A few seeds may all fall on one side by chance, and cannot show their own scatter.
        margin = student_quantile(level, math.inf) * _SEED_SCATTER if 0.5**seeds > level else 0
    if abs(logs.mean()) <= margin / math.sqrt(seeds):
        reason += f" That is too close to call at level {level:g}: run more seeds."
        return "undecided", reason
    return ("holds" if logs.mean() < 0 else "breaks"), reason


def _outlook(details: SweepDetails) -> str:
    if not details.has_forecast:
        return ""
    needed = details.width_needed
    if needed is None:
        return "On this trend, no width is enough."
    high = f"{needed.high:,.0f}" if math.isfinite(needed.high) else "no upper bound"
    return (
        f"On the trend across widths, the width needed is about {needed.value:,.0f} "
        f"(95% interval: {needed.low:,.0f} to {high})."
    )


def conditions_at(runs: Sequence[CheckDetails], tolerance: float) -> dict[str, Condition]:
    """The worst seed for the causes, and typical sizes for the budget."""

    def worst(measure: Callable[[CheckDetails], Condition]) -> Condition:
        return max(map(measure, runs), key=lambda item: (item.holds is False, item.value or 0))

    rounding = worst(lambda result: precision(result, tolerance))
    budget = {
        name: typical(np.array([run.budget.get(name) for run in runs], np.float64))
        for name in runs[0].budget
    }
    return {
        "linear_optimizer": worst(linear_optimizer),
        "stable_step": worst(stable_step),
        "precision": rounding,
        **budget_conditions(runs[0], budget, _typical_error(runs), rounding.value or 0, tolerance),
    }
