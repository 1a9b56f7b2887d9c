"""The conditions of the kernel formula, from a run's measurements."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ..._stats.estimate import typical
from ...report import Condition
from .._predictors.references import REFERENCES
from .reference_error import reference_margins
from .results import CheckDetails
from .run import is_nonlinear, linearity_threshold

CAUSES = ("true_derivative", "stable_step", "precision", "has_limit")

# A gap counts as real once it is this many times the estimate of rounding.
ROUNDING_MARGIN = 3
# A loss that ends this many times above its start was not trained stably.
_RUNAWAY = 100
# A run at the edge of stability hovers about its limit, so this share of it counts as reaching it.
_EDGE = 0.98
# The conditions take a sampled reference's error at the upper end of its 95% interval.
_REFERENCE_TAIL = 0.025

# For each term of the budget: its condition, and what a small and a large size mean.
TERMS = {
    "initial_kernel": (
        "initial_kernel",
        "The network's own kernel starts close to the infinite-width one.",
        "The network's own kernel differs from the infinite-width one from the start. For freshly "
        'drawn weights this falls as width^−½: widen the network, or use `against="linearized"`.',
    ),
    "step_size": (
        "small_step",
        "The optimizer's steps stay close to the predicted dynamics.",
        "Discrete steps depart from the flow, and no width mends that. Lower the learning rate, "
        'or use `against="linearized"`, which takes the same steps.',
    ),
    "kernel_drift": (
        "constant_kernel",
        "The kernel moves too little to matter.",
        "The kernel moves during training: the network learns features. Widen it, shorten the run "
        "or shrink the targets. Under muP it moves at every width.",
    ),
}


def _linear_optimizer(run: CheckDetails) -> Condition:
    if is_nonlinear(run):
        return Condition.undecided("It is not needed: the linearised network takes the same steps.")
    message = "Updates were a linear function of past gradients, the same for every parameter."
    return Condition(True, run.nonlinearity, linearity_threshold(run.dtype), "assumption", message)


def _true_derivative(run: CheckDetails, tolerance: float) -> Condition:
    if run.derivative_error is None:
        return Condition.undecided("It is measured along a finite prediction, in float64.")
    return Condition.at_most(
        run.derivative_error,
        tolerance,
        holds="The model's values change as its derivative says.",
        fails="The model's values do not change as its derivative says, so the kernel is not the "
        "one that moves them. Look for `stop_gradient`, or a custom derivative rule.",
    )


def _stable_step(run: CheckDetails) -> Condition:
    if run.learning_rate is None or run.stability_limit is None:
        return Condition.undecided("Only a linear optimizer has a known limit.")
    value, limit = run.learning_rate * run.curvature, run.stability_limit
    first, last = run.losses[np.isfinite(run.losses)][[0, -1]].tolist()
    has_run_away = last > _RUNAWAY * first > 0
    sizes = np.zeros(0) if run.step_sizes is None else run.step_sizes
    is_at_edge = (sizes >= limit) | ((sizes >= _EDGE * limit) & (sizes > 1.1 * value))
    message = "η·λmax is below this optimizer's limit, at each step where it was measured."
    if has_run_away:
        message = (
            f"η·λmax starts below this optimizer's limit, yet the loss grew {last / first:.2g} "
            "times. Lower the learning rate."
        )
    if is_at_edge.any():
        message = (
            f"η·λmax starts at {value:.3g}, but the kernel sharpens: from step "
            f"{run.sharpness_steps[is_at_edge.argmax()]} it is at this optimizer's limit, the edge "
            "of stability. Lower the learning rate, or widen the network."
        )
    if value >= limit:
        message = (
            "η·λmax is past this optimizer's limit: the loss first grows, and then the kernel "
            "shrinks (the catapult) or the run diverges. Keep the learning rate below "
            f"{limit / run.curvature:.3g}."
        )
    role = "necessary" if run.has_flow else "assumption"
    if value < limit and is_at_edge.any():
        return Condition(False, sizes.max(), limit, role, message)
    return Condition(value < limit and not has_run_away, value, limit, role, message)


def precision(run: CheckDetails, tolerance: float) -> Condition:
    if run.rounding is None or not math.isfinite(run.rounding):
        return Condition.undecided("There is no finite prediction to measure rounding against.")
    remedy = "Use a larger tolerance" if run.dtype == "float64" else "Train in a wider dtype"
    return Condition.at_most(
        run.rounding,
        tolerance / 2,
        holds=f"Rounding in {run.dtype} is small beside the tolerance.",
        fails=f"Rounding in {run.dtype}, of outputs and of small updates, limits the comparison. "
        f"{remedy}, or let the run move further.",
    )


def typical_error(runs: Sequence[CheckDetails]) -> float | None:
    error = typical([run.error for run in runs])
    return None if math.isnan(error) else error


def _reference_margin(runs: Sequence[CheckDetails]) -> float:
    return sum(reference_margins(runs, _REFERENCE_TAIL))


def _sampled_kernel(runs: Sequence[CheckDetails], tolerance: float) -> Condition:
    error = typical_error(runs)
    if error is None or math.isinf(error):
        return Condition.undecided("There is no finite gap to measure its error against.")
    return Condition.at_most(
        _reference_margin(runs),
        max(tolerance / 2, error - tolerance),
        holds="The sampled kernel's own error is small beside the tolerance, or beside the gap.",
        fails="The sampled kernel's own error limits the comparison. Add a wider width, for which "
        'wider networks are sampled, or use `against="linearized"`.',
    )


def conditions_of(
    runs: Sequence[CheckDetails], tolerance: float, other_limit: str | None
) -> dict[str, Condition]:
    """Over runs that differ in their seeds: the worst for the causes, and typical terms.

    `other_limit` says why the networks' kernels do not tend to the infinite-width one.
    """

    def worst(measure: Callable[[CheckDetails], Condition]) -> Condition:
        return max(map(measure, runs), key=lambda item: (item.holds is False, item.value or 0))

    rounding = worst(lambda run: precision(run, tolerance))
    is_sampled = runs[0].against == "sampled"
    return {
        "linear_optimizer": worst(_linear_optimizer),
        "true_derivative": worst(lambda run: _true_derivative(run, tolerance)),
        "stable_step": worst(_stable_step),
        "precision": rounding,
        **({"sampled_kernel": _sampled_kernel(runs, tolerance)} if is_sampled else {}),
        **_budget(runs, rounding.value or 0, tolerance, other_limit),
    }


def _budget(
    runs: Sequence[CheckDetails], rounding: float, tolerance: float, other_limit: str | None
) -> dict[str, Condition]:
    run, error, terms = runs[0], typical_error(runs), REFERENCES[runs[0].against].terms
    if error is None:
        return {TERMS[term][0]: Condition.undecided("Nothing was compared.") for term in terms}
    budget = {term: typical([run.budget[term] for run in runs]) for term in terms}
    largest = max(terms, key=lambda term: budget[term])
    conditions = {}
    for term in terms:
        (name, small, large), size = TERMS[term], budget[term]
        if term == "initial_kernel" and other_limit:
            large = f'{other_limit} No width mends that: use `against="linearized"`.'
        elif term == "initial_kernel" and run.against == "given_kernel":
            small = "The network's own kernel starts close to the given one."
            large = "The network's own kernel differs from the given one from the start."
        elif term == "initial_kernel" and run.against == "sampled":
            small = "The network's own kernel starts close to the sampled one."
            large = (
                "The network's own kernel differs from the sampled one from the start. Where there "
                "is a limit, this falls as width^−½: widen the network, or use "
                '`against="linearized"`.'
            )
        elif term == "initial_kernel" and run.uniform_inputs:
            large += (
                f" Weights that are not normal, on only {run.uniform_inputs} input(s), also leave "
                "a gap of up to about 2% that no width closes."
            )
        holds, message = (True, small) if size <= tolerance else (False, large)
        if holds and term == largest and error > tolerance:
            holds = False
            message = f"Only the sum of the terms is too large, and this is the largest. {large}"
        # Rounding happens in the real run, so it shows up in this term alone.
        if term == "kernel_drift" and not holds and size <= ROUNDING_MARGIN * rounding < math.inf:
            holds, message = None, "Rounding could account for this term."
        elif term == "kernel_drift" and not holds and _has_stayed(runs, size, tolerance):
            holds, message = None, "The kernel changed too little to account for this term."
        elif term == "initial_kernel" and not holds and size < _reference_margin(runs):
            holds, message = None, "The sampled kernel's own error could account for this term."
        conditions[name] = Condition(holds, size, tolerance, "assumption", message)
    return conditions


def _has_stayed(runs: Sequence[CheckDetails], drift: float, tolerance: float) -> bool:
    """A small change of the kernel can make a large gap, so it is ruled out only with a margin."""
    change = max(max(run.kernel_change, *run.layer_changes.values(), 0) for run in runs)
    has_other_cause = any((run.derivative_error or 0) > tolerance for run in runs)
    return change < drift * (0.5 if has_other_cause else 1e-4) < math.inf
