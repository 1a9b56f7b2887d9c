import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence

import equinox as eqx
import jax
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray, PyTree, Shaped

from .._errors import InputError
from .._estimate import student_quantile
from .._training import Optimizer, Progress
from .._validation import count, positive, random_key
from ..report import Condition, Report, Verdict
from ._check import claimed, judge, remarks
from ._conditions import CAUSES, budget_conditions, linear_optimizer, precision, stable_step
from ._network import Apply
from ._objective import Loss
from ._plan import Plan
from ._problem import Problem, require_model_room
from ._results import CheckDetails
from ._run import run
from ._sweep_results import SweepDetails, typical

MakeModel = Callable[[int, PRNGKeyArray], PyTree]


def sweep(
    make_model: MakeModel,
    x: Shaped[ArrayLike, "examples ..."],
    y: Shaped[ArrayLike, "examples ..."],
    *,
    widths: Iterable[int],
    seeds: int,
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
    "undecided" if seeds fall on both sides of the tolerance and their mean cannot be told from it
    at the false-alarm rate `level`. `details` has the exponents, `error_at` and `width_for`.

    All runs take the same number of steps. The default learning rate is chosen once per width,
    and is the same for all widths that share an infinite-width kernel.
    """
    widths = _checked_widths(widths)
    seeds, tolerance = count("seeds", seeds), positive("tolerance", tolerance)
    level = positive("level", level, below=0.5)
    key = jax.random.key(0) if key is None else random_key(key)
    _require_room(make_model, widths[-1], key)

    runs: dict[int, list[CheckDetails]] = {width: [] for width in widths}
    no_rule = None
    # The widest goes first: it is nearest to the limit, from which the run's length is chosen.
    for width in reversed(widths):
        plan = None
        for seed in range(seeds):
            model_key, batch_key = _keys(key, np.uint32(width), np.uint32(seed))
            problem = Problem.of(
                make_model(width, model_key),
                x,
                y,
                against=against,
                loss=loss,
                batch_size=batch_size,
                x_test=x_test,
                key=batch_key,
                trainable=trainable,
                apply=apply,
            )
            plan = plan or Plan.of(problem, optimizer, steps)
            steps, no_rule = plan.steps, problem.no_rule
            done = sum(map(len, runs.values()))
            relay = progress and functools.partial(_relay, progress, done, len(widths) * seeds)
            result = run(problem, plan, relay)
            runs[width].append(result if done == 0 else _without_outputs(result))

    details = SweepDetails.of(widths, list(runs.values()), tolerance)
    widest = runs[widths[-1]]
    error = typical(details.errors[-1])
    error = None if math.isnan(error) else error
    verdict, reason = _judge(details, widest, level)
    return Report.of(
        topic="ntk",
        claim=f"At width {widths[-1]}, a typical training run "
        f"{claimed(details.example, tolerance)}.",
        verdict=verdict,
        reason=f"{reason} {_outlook(details)}".strip(),
        error=error,
        tolerance=tolerance,
        conditions=_conditions(details, widest, error),
        details=details,
        dtype=details.example.dtype,
        causes=CAUSES,
        notes=remarks(no_rule if against == "auto" else None, details.example),
    )


def _checked_widths(widths: Iterable[int]) -> list[int]:
    listed = list(widths) if isinstance(widths, Iterable) else []
    if not listed:
        raise InputError(f"`widths` must list one or more widths, not {widths!r}.")
    return sorted({count("widths", width) for width in listed})


def _require_room(make_model: MakeModel, width: int, key: PRNGKeyArray) -> None:
    if not callable(make_model) or isinstance(make_model, eqx.Module):
        raise InputError("`make_model` must be a function of (width, key) that returns a model.")
    try:
        shapes = eqx.filter_eval_shape(make_model, width, key)
    except jax.errors.JAXTypeError:
        # It computes with concrete values, so its size is known only once it is built.
        return
    require_model_room(shapes)


@jax.jit
def _keys(key: PRNGKeyArray, width: ArrayLike, seed: ArrayLike) -> tuple[PRNGKeyArray, ...]:
    return tuple(jax.random.split(jax.random.fold_in(jax.random.fold_in(key, width), seed)))


def _relay(progress: Progress, done: int, runs: int, step: int, steps: int) -> None:
    progress(done * steps + step, runs * steps)


def _without_outputs(result: CheckDetails) -> CheckDetails:
    """Only one run's outputs are shown, so memory need not grow with the others."""
    names = ("outputs", "predicted", "test_outputs", "test_predicted")
    arrays = {name: getattr(result, name) for name in names}
    return dataclasses.replace(
        result, **{name: rows[:0].copy() for name, rows in arrays.items() if rows is not None}
    )


def _judge(
    details: SweepDetails, widest: Sequence[CheckDetails], level: float
) -> tuple[Verdict, str]:
    errors, tolerance, seeds = details.errors[-1], details.tolerance, len(widest)
    verdicts = [judge(result, tolerance) for result in widest]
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
    if within == seeds:
        return "holds", reason
    logs = np.log(np.maximum(errors, np.finfo(np.float64).tiny) / tolerance)
    margin = student_quantile(level, seeds - 1) * logs.std(ddof=1) / math.sqrt(seeds)
    if abs(logs.mean()) <= margin:
        return (
            "undecided",
            f"{reason} That is too close to call at level {level:g}: run more seeds.",
        )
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


def _conditions(
    details: SweepDetails, widest: Sequence[CheckDetails], error: float | None
) -> dict[str, Condition]:
    """The worst seed for the causes, and typical sizes for the budget."""

    def worst(measure: Callable[[CheckDetails], Condition]) -> Condition:
        return max(map(measure, widest), key=lambda item: (item.holds is False, item.value or 0))

    rounding = worst(lambda result: precision(result, details.tolerance))
    budget = {name: typical(sizes[-1]) for name, sizes in details.budget.items()}
    return {
        "linear_optimizer": worst(linear_optimizer),
        "stable_step": worst(stable_step),
        "precision": rounding,
        **budget_conditions(
            details.example.against, budget, error, rounding.value or 0, details.tolerance
        ),
    }
