"""Learning as two projections (Amari, Kurata and Nagaoka 1992)."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Shaped

from ..._device.precision import float64_scope, to_float64
from ..._errors import InputError
from ..._input.validation import real_array
from ..._jaxpr.compiling import repeated
from .._machines.general import BoltzmannMachine
from .._machines.limits import require_weights
from .._machines.machine import AbstractMachine, Machine, checked_machine
from .._machines.patterns import Patterns
from .._machines.restricted import RBM
from .exact import clamped_phase, compiled, require_clamped, require_exact, second_moments
from .minimize import CONVERGED, EVALUATIONS, minimize


@repeated()
def data_projection(
    model: AbstractMachine,
    data: Shaped[ArrayLike, "rows visible"],
    *,
    weights: Float[ArrayLike, " rows"] | None = None,
) -> Float[np.ndarray, "units units"]:
    """E[s·sᵀ] under q(v)·p(h|v): of all joint r with the data's marginal q, the least KL(r‖p).

    Without hidden units these are the data's own moments.
    """
    patterns = Patterns.of(data, weights, checked_machine(model).visible)
    require_clamped(model, patterns)
    require_weights(model.units, model.units, "Use a smaller model.")
    with float64_scope():
        if isinstance(model, RBM):
            return np.asarray(_restricted_moments(to_float64(model), patterns))
        whole = BoltzmannMachine(*to_float64(model).couplings(), hidden=model.hidden)
        filled = whole.with_vector(np.asarray(clamped_phase(whole, patterns)[1]))
    return np.asarray(filled.weights) + np.diag(filled.biases)


@compiled
def _restricted_moments(model: RBM, data: Patterns) -> Array:
    rows = jnp.asarray(data.rows, float)
    means = jnp.hstack([rows, jax.nn.sigmoid(model.hidden_fields(rows))])
    return second_moments(means, jnp.asarray(data.shares))


@repeated(EVALUATIONS)
def model_projection(model: Machine, moments: Float[ArrayLike, "units units"]) -> Machine:
    """The machine p with `model`'s edges that has the least KL(r‖p), for any r with these moments.

    It shares the `moments` E[s·sᵀ] on its edges and units. The search starts from `model`.
    """
    target = np.asarray(real_array("moments", moments), np.float64)
    with float64_scope():
        model = to_float64(model)
        if target.shape != (require_exact(model).units,) * 2:
            raise InputError(
                f"`moments` must be E[s·sᵀ] over all {model.units} units, not {target.shape}."
            )
        vector, _, gap = minimize(model, np.concatenate([target[model.edges()], np.diag(target)]))
    if not gap <= 100 * CONVERGED:
        raise InputError(
            f"No distribution has these `moments`: the nearest found misses by {gap:.3g}."
        )
    return model.with_vector(vector)
