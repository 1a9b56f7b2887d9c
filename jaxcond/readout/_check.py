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
    """Says whether a readout keeps its sensitivity when the responses change coordinates.

    The responses r become r′ = Tr, and new weights w′ read them. The sensitivity is wᵀJ before and
    w′ᵀTJ after, for the Jacobian J of the responses in the stimulus.

    **Arguments:**

    - `response`: maps a stimulus of shape (dimensions,) to responses of shape (units,). Write it
      with `jax.numpy`, so that it can be differentiated.
    - `weights`: the readout w, of shape (units,), or (units, readouts) for several.
    - `stimulus`: where the derivative is taken, of shape (dimensions,).
    - `transform`: the matrix T, of shape (new units, units).
    - `new_weights`: w′, with one row for each new unit. By default the weights are carried along:
      w′ = T⁻ᵀw.
    - `step`: the length of the stimulus changes that you care about. The condition `linear_range`
      asks whether wᵀJ describes them. By default it asks only whether wᵀJ describes short enough
      ones.
    - `allowance`: the relative error that `linear_range` accepts, 0.05 by default.
    - `tolerance`: the largest error that still holds. By default it is √ε of the inputs' coarsest
      dtype: 1.5e-8 for float64, and 3.5e-4 for float32.

    **Returns:** a `Report` with `CheckDetails`. Its `error` is the largest relative change of wᵀJ,
    for any readout and any direction of the stimulus.

    **Example:**

    ```python
    from jaxcond import readout

    response, weights, stimulus = readout.examples.population()
    mixing = readout.examples.mixing()
    print(readout.check(response, weights, stimulus, transform=mixing).verdict)  # holds
    kept = readout.check(response, weights, stimulus, transform=mixing, new_weights=weights)
    print(kept.verdict)  # breaks
    ```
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
        claim="After the responses are transformed by T, the new weights give the same sensitivity "
        "to the stimulus (wᵀJ, for the weights w and the responses' Jacobian J).",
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
                "Leave out `new_weights` or `--keep-weights`, and T⁻ᵀw is used.",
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
        message = (
            "wᵀJδ describes no step, however short: the readout has a kink or no slope here. "
            "Try another `stimulus`."
        )
    elif not holds:
        message = f"{message} Take a shorter `step`, or compare the responses themselves."
    return Condition(holds, reach, step or 0.0, "assumption", message)
