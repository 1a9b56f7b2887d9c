import functools
import itertools
import math
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float
from scipy import linalg

from .._device.precision import AnyArray, epsilon, float64_scope, full_products, to_float64
from .._errors import InputError
from .._input.validation import positive
from .._jaxpr.compiling import filter_jit, repeated
from ..report import Condition, Report
from ._linear_range import Scope, departures, linear_range
from ._results import CheckDetails
from ._sensitivity import (
    Response,
    Weights,
    blind_directions,
    checked_stimulus,
    checked_weights,
    respond,
)
from ._transform import Transform


@repeated()
def check(
    response: Response,
    weights: Weights,
    stimulus: Float[ArrayLike, " dimensions"],
    *,
    transform: Float[ArrayLike, "new_units units"],
    new_weights: Weights | None = None,
    step: float | None = None,
    allowance: float = 0.05,
    tolerance: float | None = None,
) -> Report:
    """Does the readout keep its sensitivity wᵀJ when the responses become r′ = Tr?

    `new_weights` read r′; by default they are carried along, w′ = T⁻ᵀw. `error` is the largest
    relative change in wᵀJ for any readout and stimulus direction, each on its own scale. The
    default tolerance is √ε of the inputs' dtype.
    `linear_range` asks whether wᵀJδ is within `allowance` of the real change, for steps of length
    `step` or, without one, for any that are short enough.
    """
    given = checked_weights("weights", weights), checked_stimulus(stimulus)
    new = None if new_weights is None else checked_weights("new_weights", new_weights)
    change = Transform.of(transform, len(given[0]), tolerance, given, new)
    allowance = positive("allowance", allowance)
    step = None if step is None else positive("step", step)
    response, (old, point) = to_float64((response, given))
    new = change.carry(np.asarray(old)) if new is None else to_float64(new)
    if new.shape != (wanted := (len(change.matrix), *old.shape[1:])):
        raise InputError(f"`new_weights` must have shape {wanted}, not {new.shape}.")
    jacobian, scope = _differentiate(response, point)
    if len(jacobian) != len(old):
        raise InputError(
            f"`response` gives {len(jacobian)} responses, but `weights` has {len(old)}."
        )
    if not np.isfinite(jacobian).all():
        raise InputError(
            "The derivative of `response` is not finite at `stimulus`. Move it a little."
        )
    old, new, new_jacobian = np.asarray(old), np.asarray(new), change.matrix @ jacobian
    before, after = old.T @ jacobian, new.T @ new_jacobian
    radii, gaps = departures(
        response, old.reshape(len(old), -1), np.asarray(point), np.atleast_2d(before), scope
    )
    details = CheckDetails(
        sensitivity=before,
        new_sensitivity=after,
        new_weights=new,
        angle_before=_angle(old, jacobian),
        angle_after=_angle(new, new_jacobian),
        condition_number=math.inf
        if math.isinf(change.condition_number)
        else float(np.linalg.cond(change.matrix)),
        blind_directions=blind_directions(jacobian.astype(change.dtype), old),
        linear_range=linear_range(radii, gaps, allowance),
        radii=radii,
        departures=gaps,
    )
    found = change.change(old, new, jacobian)
    error: float | None = found.error
    verdict, reason = change.judge(found, "the sensitivity wᵀJ")
    noise = 64 * epsilon(change.dtype) * np.abs(old.T) @ np.abs(jacobian)
    if np.all(np.abs(before) <= noise) and np.all(np.abs(after) <= noise * change.limit):
        verdict, error = "undecided", None
        reason = (
            "The readout is blind to every direction at this stimulus, so there is nothing to keep."
        )
    return Report.of(
        topic="readout",
        claim="With the new weights, the transformed responses give the same sensitivity wᵀJ.",
        verdict=verdict,
        reason=reason,
        error=error,
        tolerance=change.tolerance,
        conditions={
            "invertible": change.invertible(),
            "weights_carried": Condition.at_most(
                change.change(old, new, None).certain,
                change.tolerance,
                "sufficient",
                holds="Tᵀw′ = w, so the readout is the same function of the stimulus.",
                fails="The new weights are not T⁻ᵀw, so they read something else. "
                "Carry them along.",
            ),
            "linear_range": _within_range(details.linear_range, step),
        },
        details=details,
        dtype=change.dtype,
        causes=("invertible", "weights_carried"),
        notes=["None of this says what a downstream circuit really uses."],
    )


def _differentiate(response: Response, stimulus: AnyArray) -> tuple[np.ndarray, Scope]:
    """J in float64, and the scope in which `response` runs."""
    errors = []
    # A loop with a float32 state does not run in float64, and a `custom_vjp` not in forward mode.
    for scope, mode in itertools.product((float64_scope, full_products), (jax.jacfwd, jax.jacrev)):
        try:
            with scope():
                return np.asarray(_jacobian(response, stimulus, mode), np.float64), scope
        except (TypeError, ValueError, NotImplementedError) as error:
            errors.append(error)
    if isinstance(errors[0], InputError):
        raise errors[0]
    problem = str(errors[0]).splitlines()[0]
    raise InputError(f"`response` cannot be differentiated. {problem}") from errors[0]


@filter_jit
def _jacobian(response: Response, stimulus: AnyArray, mode: Callable) -> Array:
    return mode(functools.partial(respond, response))(stimulus)


def _angle(weights: np.ndarray, jacobian: np.ndarray) -> float:
    image, columns = linalg.orth(jacobian), weights.reshape(len(weights), -1)
    inside = image @ (image.T @ columns)
    sides = (np.linalg.norm(part, axis=0) for part in (columns - inside, inside))
    return float(np.degrees(np.arctan2(*sides)).max())


def _within_range(reach: float, step: float | None) -> Condition:
    holds = reach > 0 if step is None else step <= reach
    message = f"wᵀJδ describes the readout for steps up to {reach:.3g}."
    if reach == 0:
        message = "wᵀJδ describes no step, however short: the readout has a kink or no slope here."
    elif not holds:
        message = f"{message} Take a shorter `step`, or compare the responses themselves."
    return Condition(holds, reach, step or 0.0, "assumption", message)
