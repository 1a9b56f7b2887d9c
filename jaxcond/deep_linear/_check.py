import dataclasses
import math

import numpy as np
from jaxtyping import ArrayLike, Float

from .._device.precision import coarsest_dtype, epsilon, float64_scope, on_device, to_float64
from .._errors import InputError
from .._input.validation import count, positive, real_array
from .._jaxpr.compiling import repeated
from .._training.train import Progress
from ..report import Condition, Report, Verdict
from ._data import Statistics, require_sizes
from ._model import DeepLinear, require_trainable
from ._results import CheckDetails
from ._run import run
from ._schedule import LEARNED, MOST_DEFAULT_STEPS, Schedule
from ._start import Start

_MOST_STEPS = 10**7
_ASSUMPTIONS = {
    "whitened": (
        "E[xxᵀ] is the identity on the inputs' span.",
        "E[xxᵀ] is not the identity, so modes learn at other rates and settle elsewhere. "
        "Use `deep_linear.whiten(x)`, or --whiten.",
    ),
    "aligned": (
        "The start is aligned with the data's singular vectors, as far as that matters.",
        "The layers do not start aligned with the data's singular vectors. Use "
        "`DeepLinear.aligned`, or --start aligned. Two layers also allow a smaller and wider "
        "random start, or `exact_two_layer`.",
    ),
    "balanced": (
        "Each mode starts equally strong in every layer, as far as that matters.",
        "A mode starts stronger in one layer than in the next, and the flow conserves that "
        "difference. Use `DeepLinear.aligned`, or --start aligned.",
    ),
}


@repeated()
def check(
    model: DeepLinear,
    x: Float[ArrayLike, "examples inputs"],
    y: Float[ArrayLike, "examples outputs"],
    *,
    learning_rate: float | None = None,
    steps: int | None = None,
    tolerance: float = 0.02,
    progress: Progress | None = None,
) -> Report:
    """Trains a deep linear network, and checks that each mode follows its predicted S-curve.

    A mode is one singular direction of E[yxᵀ]. Its strength is the network's gain along that
    direction, which should rise to the mode's singular value as `s_curve` says. Training is plain
    gradient descent on ½·mean‖y − Wx‖², where W is the product of the layers.

    The report's `error` is the largest gap over all modes and steps. Each gap is a share of that
    mode's own singular value, or of its curve where that is higher. The verdict is "undecided" if
    the run leaves a mode untested.

    **Arguments:**

    - `model`: the `DeepLinear` network at its start.
    - `x`: the inputs, shape (examples, inputs). The curve assumes that they are whitened.
    - `y`: the targets, shape (examples, outputs).
    - `learning_rate`: the size of a step. By default it is small enough to follow the flow.
    - `steps`: the number of steps. By default the run lasts until every mode is learned, and at
      most 200,000 steps.
    - `tolerance`: the largest error that still holds. The default is 0.02.
    - `progress`: a function that is called with the steps done and their total.

    **Returns:**

    A `Report` whose `details` are `CheckDetails`.

    **Example:**

    ```python
    import jax
    from jaxcond import deep_linear

    x, y = deep_linear.examples.hierarchy(levels=1)
    model = deep_linear.DeepLinear.aligned(x, y, layers=2, a0=0.01, key=jax.random.key(0))
    print(deep_linear.check(model, x, y).verdict)  # holds
    ```
    """
    if not isinstance(model, DeepLinear):
        raise InputError(f"`model` must be a DeepLinear, not {type(model).__name__}.")
    require_trainable(model.sizes)
    tolerance, data, model = positive("tolerance", tolerance), Statistics.of(x, y), on_device(model)
    require_sizes(model.sizes, *data.cross_moment.T.shape)
    if learning_rate is not None:
        learning_rate = positive("learning_rate", learning_rate)
    if steps is not None:
        steps = count("steps", steps, most=_MOST_STEPS)
    dtype = coarsest_dtype(model)
    weights = [
        np.asarray(real_array(f"model.weights[{index}]", weight))
        for index, weight in enumerate(to_float64(model.weights))
    ]
    start = Start.of(weights, data, dtype)
    schedule = Schedule.of(data, start, learning_rate, steps)
    details = exact = run(model, data, start, schedule, progress)
    error = float(details.mode_errors.max())
    if error > tolerance and _may_be_rounding(details, start, dtype, tolerance):
        with float64_scope():
            exact = run(on_device(model, np.float64), data, start, schedule, progress)

    conditions = _conditions(start, exact, tolerance)
    is_rounding = exact.mode_errors.max() <= tolerance < error
    if is_rounding:
        message = (
            f"Rounding in {dtype.name} moves a mode off its curve, which the same run in float64 "
            "follows. Use float64 or a larger step."
        )
        conditions["precision"] = Condition(False, error, tolerance, "assumption", message)
    obstacle = _untested(details, start, tolerance, is_default=steps is None)
    verdict, reason = _judge(details, tolerance, is_rounding, obstacle)
    modes = len(data.singular_values)
    subject = "the only mode" if modes == 1 else f"each of the {modes} modes"
    return Report.of(
        topic="deep_linear",
        claim=f"In this {model.layers}-layer linear network, {subject} follows its S-curve at "
        f"every step, to within {100 * tolerance:.3g}% of its own size.",
        verdict=verdict,
        reason=reason,
        error=error,
        tolerance=tolerance,
        conditions=conditions,
        details=details,
        dtype=dtype,
        causes=("enough_width", "nonzero_start", "precision", "whitened", "aligned", "balanced"),
    )


def _may_be_rounding(run: CheckDetails, start: Start, dtype: np.dtype, tolerance: float) -> bool:
    """Whether a second run in float64 is worth its time: each step may round every weight."""
    if dtype == np.float64 or run.diverged_at is not None or not start.is_started.all():
        return False
    values = run.singular_values
    weakest = values.min() if run.layers == 1 else np.minimum(start.strengths, values).min()
    rounding = epsilon(dtype) * max(values[0], start.strengths.max()) / weakest
    return bool(min(run.step_gap, rounding * run.layers * run.steps[-1]) > tolerance / 2)


def _untested(run: CheckDetails, start: Start, tolerance: float, is_default: bool) -> str | None:
    """Why the run says too little about some mode, if it does."""
    shares = run.predicted[-1] / run.singular_values
    is_still = run.mode_movements <= tolerance + min(tolerance, LEARNED)
    is_open = (np.abs(shares - 1) > 1.01 * LEARNED) & (is_still | (is_default & (shares < 1)))
    if not start.is_started.all():
        return (
            f"mode {np.argmin(start.is_started) + 1} starts at zero, so it has no curve to follow."
        )
    if is_open.any():
        remedy = "Train for longer"
        if is_default:
            remedy = f"A default run ends after {MOST_DEFAULT_STEPS:,} steps: give `steps`"
        return (
            f"the run ends before {is_open.sum()} of the {len(shares)} modes are learned, and mode "
            f"{np.argmax(is_open) + 1} is the first. {remedy}, or start nearer the targets."
        )
    if is_still.all():
        return "the curves hardly move, so a network that stood still would pass. Start smaller."
    return None


def _judge(
    run: CheckDetails, tolerance: float, is_rounding: bool, obstacle: str | None
) -> tuple[Verdict, str]:
    if run.diverged_at is not None:
        return "breaks", f"The run diverged at step {run.diverged_at}."
    error, mode = run.mode_errors.max(), run.mode_errors.argmax() + 1
    gap = f"The largest gap is in mode {mode}, at {100 * error:.3g}% of its size"
    if is_rounding:
        return "undecided", f"{gap}, but rounding accounts for that."
    if error > tolerance:
        return "breaks", f"{gap}."
    return ("undecided", f"{gap}, but {obstacle}") if obstacle else ("holds", f"{gap}.")


def _conditions(start: Start, run: CheckDetails, tolerance: float) -> dict[str, Condition]:
    modes, weakest = len(run.singular_values), float(np.abs(start.strengths).min())
    defects = start.whiteness, start.misalignment, start.imbalance
    conditions = {
        name: Condition.at_most(defect, tolerance, holds=met, fails=missed)
        for (name, (met, missed)), defect in zip(_ASSUMPTIONS.items(), defects, strict=True)
    }
    is_started = bool(start.is_started.all())
    message = "Every mode can leave its start."
    if not is_started:
        message = (
            "A mode starts at zero, where its gradient is zero too: it stays there, or only "
            "rounding starts it. Small is not zero: give every mode a positive `a0`."
        )
    conditions["nonzero_start"] = Condition(is_started, weakest, start.zero, "necessary", message)
    width = modes if start.hidden is None else start.hidden
    message = "No hidden layer is narrower than the number of modes."
    if width < modes:
        message = f"A layer of {width} units cannot carry {modes} modes. Widen it to {modes}."
    conditions["enough_width"] = Condition(width >= modes, width, modes, "necessary", message)
    too_large = "Discrete steps depart from the gradient flow. Lower the learning rate."
    conditions["small_step"] = Condition.at_most(
        run.step_gap, tolerance, holds="Steps stay close to the gradient flow.", fails=too_large
    )
    if run.mode_errors.max() > tolerance and all(
        condition.holds for condition in conditions.values()
    ):
        # With no defect at all the flow would be the curve, so small defects have added up.
        name = max(_ASSUMPTIONS, key=lambda name: conditions[name].value or 0)
        name, cause = (
            ("small_step", too_large)
            if run.step_gap >= run.flow_gap
            else (name, _ASSUMPTIONS[name][1])
        )
        if (conditions[name].value or 0) > 1e-3 * tolerance and math.isfinite(run.flow_gap):
            message = f"Small defects add up over the run, and this is the largest. {cause}"
            conditions[name] = dataclasses.replace(conditions[name], holds=False, message=message)
    return conditions
