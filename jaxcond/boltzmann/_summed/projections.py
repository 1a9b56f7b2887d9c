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
    """The moments of all units, when the visible ones are clamped to the data.

    The visible units follow the data's distribution q(v), and the hidden ones the model's p(h|v).
    Of all joint distributions r that agree with the data, this one has the least KL(r‖p). It is the
    first half of a step of `fit(…, method="em")`.

    **Arguments:**

    - `model`: a `BoltzmannMachine` or an `RBM`.
    - `data`: rows of 0 and 1, of shape (rows, visible units).
    - `weights`: the count or the probability of each row, of shape (rows,). By default each row
      counts once.

    **Returns:** E[s·sᵀ], of shape (units, units). Without hidden units these are the data's own
    moments.

    **Example:**

    ```python
    from jaxcond import boltzmann

    pair = boltzmann.BoltzmannMachine([[0, 1], [1, 0]], [0, 0])
    rows, counts = [[0, 0], [0, 1], [1, 0], [1, 1]], [40, 10, 10, 40]
    target = boltzmann.data_projection(pair, rows, weights=counts)
    print(target.round(2).tolist())  # [[0.5, 0.4], [0.4, 0.5]]
    ```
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
    """The machine that has the given moments.

    For any distribution r with these moments, it is the machine p with the least KL(r‖p). It is the
    second half of a step of `fit(…, method="em")`. Moments that no distribution has are refused.

    **Arguments:**

    - `model`: a `BoltzmannMachine` or an `RBM`. It gives the edges, and the start of the search.
    - `moments`: E[s·sᵀ], of shape (units, units). Only the diagonal and the entries on the model's
      edges are matched.

    **Returns:** a machine of the same kind as `model`.

    **Example:**

    ```python
    from jaxcond import boltzmann

    pair = boltzmann.BoltzmannMachine([[0, 1], [1, 0]], [0, 0])
    model = boltzmann.model_projection(pair, [[0.5, 0.4], [0.4, 0.5]])
    print(f"{model.weights[0, 1]:.2f}")  # 2.77
    ```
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
