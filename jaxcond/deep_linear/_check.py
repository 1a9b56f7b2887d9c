import dataclasses
import math

import numpy as np
from jaxtyping import ArrayLike, Float

from .._errors import InputError
from .._precision import coarsest_dtype, epsilon, on_device, to_float64
from .._training import Progress
from .._validation import count, positive, real_array
from ..report import Condition, Report, Verdict
from ._data import Statistics
from ._model import DeepLinear
from ._results import CheckDetails
from ._run import default_learning_rate, default_steps, run
from ._start import Start

_ASSUMPTIONS = {
    "whitened": (
        "E[xxᵀ] is the identity on the inputs' span.",
        "E[xxᵀ] is not the identity, so modes learn at other rates and settle elsewhere. "
        "Use `deep_linear.whiten(x)`.",
    ),
    "aligned": (
        "The layers start aligned with the data's singular vectors.",
        "The layers do not start aligned with the data's singular vectors, so modes interact. Use "
        "`DeepLinear.aligned`, or `exact_two_layer` for an unaligned start.",
    ),
    "balanced": (
        "Each mode starts equally strong in every layer.",
        "A mode starts stronger in one layer than in the next. The flow conserves that difference, "
        "and it speeds the mode up. Use `DeepLinear.aligned`.",
    ),
}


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
    """Trains `model` on ½·mean‖y − Wx‖², and compares every mode with its S-curve.

    `error` is the largest gap over modes and steps, as a share of the largest singular value of
    E[yxᵀ]. By default the step is small, and the run lasts until the modes that matter are learned.
    """
    if not isinstance(model, DeepLinear):
        raise InputError(f"`model` must be a DeepLinear, not {type(model).__name__}.")
    tolerance, data, model = positive("tolerance", tolerance), Statistics.of(x, y), on_device(model)
    data.require_sizes(model.sizes)
    dtype = coarsest_dtype(model)
    weights = [
        np.asarray(real_array(f"model.weights[{index}]", weight))
        for index, weight in enumerate(to_float64(model.weights))
    ]
    start = Start.of(weights, data, dtype)
    if learning_rate is None:
        learning_rate = default_learning_rate(data, start, model.layers)
    learning_rate = positive("learning_rate", learning_rate)
    if steps is None:
        steps = default_steps(data, start, model.layers, learning_rate)
    details = run(model, data, start, learning_rate, count("steps", steps), progress)

    error = float(details.mode_errors.max())
    # An update below half a rounding of its weight is lost, so a mode stalls short of its target.
    top_rate = learning_rate * data.singular_values[0] ** (2 - 2 / model.layers)
    rounding = epsilon(dtype) * min(1 / (2 * top_rate), model.layers * steps)
    is_rounding = rounding > tolerance / 2 and tolerance / 2 < details.step_gap <= 3 * rounding
    verdict, reason = _judge(details, error, tolerance, is_rounding)
    conditions = _conditions(start, details, error, tolerance)
    if is_rounding:
        message = f"Updates this small are lost in {dtype.name}. Use float64 or a larger step."
        conditions["precision"] = Condition(False, rounding, tolerance / 2, "assumption", message)
        conditions["small_step"] = Condition.undecided("Rounding could account for the gap.")
    return Report.of(
        topic="deep_linear",
        claim=f"In this {model.layers}-layer linear network, each of the "
        f"{len(data.singular_values)} modes follows its S-curve at every step, to within "
        f"{100 * tolerance:.3g}% of the largest singular value.",
        verdict=verdict,
        reason=reason,
        error=error,
        tolerance=tolerance,
        conditions=conditions,
        details=details,
        dtype=dtype,
        causes=("enough_width", "nonzero_start", "precision", "whitened", "aligned", "balanced"),
    )


def _judge(
    run: CheckDetails, error: float, tolerance: float, is_rounding: bool
) -> tuple[Verdict, str]:
    if run.diverged_at is not None:
        return "breaks", f"The run diverged at step {run.diverged_at}."
    gap = (
        f"The largest gap is {100 * error:.3g}% of the largest singular value, "
        f"in mode {int(run.mode_errors.argmax()) + 1}"
    )
    if is_rounding and not tolerance < run.flow_gap - run.step_gap:
        return "undecided", f"{gap}, but rounding could account for that."
    if error > tolerance:
        return "breaks", f"{gap}."
    if run.movement <= tolerance:
        return "undecided", (
            "The curves move by less than the tolerance, so a network that stood still would pass. "
            "Train for longer, from a start that is not zero."
        )
    return "holds", f"{gap}."


def _conditions(
    start: Start, run: CheckDetails, error: float, tolerance: float
) -> dict[str, Condition]:
    modes, weakest = len(run.singular_values), float(np.abs(start.strengths).min())
    defects = start.whiteness, start.misalignment, start.imbalance
    conditions = {
        name: Condition.at_most(defect, tolerance, holds=met, fails=missed)
        for (name, (met, missed)), defect in zip(_ASSUMPTIONS.items(), defects, strict=True)
    }
    is_started = run.layers == 1 or weakest > start.zero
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
    if error > tolerance and all(condition.holds for condition in conditions.values()):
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
