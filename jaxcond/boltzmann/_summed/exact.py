"""Quantities that sum over every state."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Shaped

from ..._device.memory import require_memory
from ..._device.precision import float64_scope, full_products, to_float64
from ..._device.tiles import by_device
from ..._errors import InputError
from ..._jaxpr.compiling import jit, repeated
from .._machines.limits import require_weights
from .._machines.machine import AbstractMachine, Vector, checked_machine, in_one_dtype
from .._machines.patterns import Patterns, binary
from .._machines.restricted import RBM
from .._machines.sums import dense_log_sum, layer_scores, over_blocks

# An RBM's state costs a logarithm per unit of the larger layer, where a dense one costs a product.
_RESTRICTED_COST = 32
# Sums that take up to a few seconds on a CPU.
QUICK_EFFORT = 32
_MOST_CLAMPED = 40


def effort(model: AbstractMachine) -> float:
    """The exact sum's cost, as the number of fully connected units that would cost as much."""
    if isinstance(model, RBM):
        smaller, larger = sorted((model.visible, model.hidden))
        return smaller + float(np.log2(_RESTRICTED_COST * larger))
    return model.units


def require_exact(model: Any, *, repeats: float = 1) -> AbstractMachine:
    model = checked_machine(model)
    most = by_device(cpu=40, accelerator=45)
    remedy = (
        "Use `estimate_log_partition` for log Z, `sample` for moments, and "
        '`fit(..., method="pcd")` to learn.'
    )
    if effort(model) + np.log2(repeats) > most:
        size = f"{model.visible} × {model.hidden}" if isinstance(model, RBM) else model.units
        raise InputError(
            f"A model of {size} units is too large to sum exactly: the limit on this device is "
            f"the work of one sum over {most} fully connected units. {remedy}"
        )
    if not isinstance(model, RBM):
        itemsize = jax.dtypes.canonicalize_dtype(jax.tree.leaves(model)[0].dtype).itemsize
        needed = 14 * itemsize * 2 ** (2 * model.units / 3)
        require_memory(needed, f"The exact sum over {model.units} units", remedy)
    return model


def compiled(function: Any) -> Any:
    """`jax.jit` for a function of a model: in one dtype, with full products."""

    @jit
    @functools.wraps(function)
    def wrapper(model: AbstractMachine, *arguments: Any) -> Any:
        with full_products():
            return function(in_one_dtype(model), *arguments)

    return wrapper


def log_partition(model: AbstractMachine) -> Float[Array, ""]:
    """log Z, the logarithm of the sum that normalises the model, summed over every state.

    It works under `jit`, `vmap` and `grad`. A model that is too large to sum is refused: use
    `estimate_log_partition` for it.

    **Arguments:**

    - `model`: a `BoltzmannMachine` or an `RBM`.

    **Returns:** a scalar.

    **Example:**

    ```python
    from jaxcond import boltzmann

    pair = boltzmann.BoltzmannMachine([[0, 1], [1, 0]], [0, 0])
    print(f"{boltzmann.log_partition(pair):.3f}")  # 1.744
    ```
    """
    return _log_partition(require_exact(model))


@compiled
def _log_partition(model: AbstractMachine) -> Array:
    return model.log_sum()


def moments(model: AbstractMachine) -> Float[Array, "units units"]:
    """How often each unit, and each pair of units, is on in the model.

    These moments E[s·sᵀ] are the gradient of log Z. They are summed over every state.

    **Arguments:**

    - `model`: a `BoltzmannMachine` or an `RBM`.

    **Returns:** a matrix of shape (units, units), hidden units included. Entry (i, j) is the chance
    that both units are on, so the diagonal has each unit's own chance.

    **Example:**

    ```python
    from jaxcond import boltzmann

    pair = boltzmann.BoltzmannMachine([[0, 1], [1, 0]], [0, 0])
    both = boltzmann.moments(pair)
    print(f"{both[0, 0]:.2f} {both[0, 1]:.2f}")  # 0.65 0.48
    ```
    """
    require_weights(checked_machine(model).units, model.units, "Use a smaller model.")
    return _moments(require_exact(model))


def as_moments(by_weight: Array, by_bias: Array) -> Float[Array, "units units"]:
    """From the gradient in a matrix whose two triangles each carry half of an edge."""
    return jnp.where(jnp.eye(len(by_bias), dtype=bool), by_bias[None], by_weight + by_weight.T)


def second_moments(means: Float[Array, "rows units"], shares: Float[Array, " rows"]) -> Array:
    """Of a mixture whose units are independent given the row."""
    weighted = means * shares[:, None]
    return as_moments(weighted.T @ means / 2, weighted.sum(axis=0))


@compiled
def _moments(model: AbstractMachine) -> Array:
    if not isinstance(model, RBM):
        return as_moments(*jax.grad(dense_log_sum, (0, 1))(*model.couplings()))
    layer, log_sum = model.from_smaller_layer(), model.log_sum()

    def block(states: Array) -> Array:
        parts = [states, jax.nn.sigmoid(states @ layer[0] + layer[2][None])]
        means = jnp.hstack(parts if model.visible <= model.hidden else parts[::-1])
        return second_moments(means, jnp.exp(layer_scores(states, *layer) - log_sum))

    return over_blocks(block, layer[0], summed=True)


def log_prob(model: AbstractMachine, visible: Shaped[ArrayLike, " visible"]) -> Float[Array, ""]:
    """The exact log-probability of one row, with the hidden units summed out.

    **Arguments:**

    - `model`: a `BoltzmannMachine` or an `RBM`.
    - `visible`: one row of 0 and 1, of shape (visible units,). Use `jax.vmap` for several rows.

    **Returns:** log p(v), a scalar.

    **Example:**

    ```python
    from jaxcond import boltzmann

    pair = boltzmann.BoltzmannMachine([[0, 1], [1, 0]], [0, 0])
    print(f"{boltzmann.log_prob(pair, [1, 1]):.3f}")  # -0.744
    ```
    """
    row = binary("visible", visible)
    if row.shape != (require_exact(model).visible,):
        raise InputError(f"`visible` must be one row of shape ({model.visible},), not {row.shape}.")
    return _log_prob(model, row)


@compiled
def _log_prob(model: AbstractMachine, row: Array) -> Array:
    log_sum = model.log_sum()
    return model.visible_scores(row[None].astype(log_sum.dtype))[0] - log_sum


def fisher(model: AbstractMachine) -> Float[Array, "parameters parameters"]:
    """The exact Fisher matrix, which is the Hessian of log Z in the parameters.

    It equals the covariance of the products s_i·s_j and the units s_i. With hidden units it is the
    Fisher matrix of the joint distribution, and not of the visible units alone.

    **Arguments:**

    - `model`: a `BoltzmannMachine` or an `RBM`.

    **Returns:** a matrix of shape (parameters, parameters), in the order of `model.to_vector()`.

    **Example:**

    ```python
    from jaxcond import boltzmann

    pair = boltzmann.BoltzmannMachine([[0, 1], [1, 0]], [0, 0])
    print(boltzmann.fisher(pair).shape)  # (3, 3)
    ```
    """
    size = checked_machine(model).edge_count + model.units
    require_memory(8 * size**2, f"A Fisher matrix of {size:,} parameters", "Use a smaller model.")
    return _fisher(require_exact(model, repeats=size))


@compiled
def _fisher(model: AbstractMachine) -> Array:
    vector = jnp.asarray(model.to_vector())
    _, curve = jax.linearize(jax.grad(lambda vector: model.with_vector(vector).log_sum()), vector)
    rows = jax.lax.map(curve, jnp.eye(len(vector), dtype=vector.dtype))
    return (rows + rows.T) / 2


@compiled
def free_phase(model: AbstractMachine) -> tuple[Array, Vector]:
    """log Z, and the model's statistics."""
    return jax.value_and_grad(lambda vector: model.with_vector(vector).log_sum())(model.to_vector())


@compiled
def clamped_phase(model: AbstractMachine, data: Patterns) -> tuple[Array, Vector]:
    """The rows' mean of log p(v) + log Z, and the statistics of q(v)·p(h|v)."""

    def mean_score(vector: Array) -> Array:
        rows, shares = (jnp.asarray(part, vector.dtype) for part in data)
        return shares @ model.with_vector(vector).visible_scores(rows)

    return jax.value_and_grad(mean_score)(model.to_vector())


def clamped_effort(model: AbstractMachine, data: Patterns) -> float:
    """As `effort`, for the sums over hidden units."""
    return 0 if isinstance(model, RBM) else model.hidden + float(np.log2(8 * len(data.rows)))


def require_clamped(model: AbstractMachine, data: Patterns) -> None:
    if clamped_effort(model, data) > _MOST_CLAMPED:
        raise InputError(
            f"{model.hidden} coupled hidden units are too many to sum exactly for each of "
            f"{len(data.rows):,} rows. Use `sample` with `clamp`, or an RBM."
        )


@repeated()
def kl(
    model: AbstractMachine,
    data: Shaped[ArrayLike, "rows visible"],
    *,
    weights: Float[ArrayLike, " rows"] | None = None,
) -> float:
    """How far the model is from the data, as the exact Kullback–Leibler divergence.

    **Arguments:**

    - `model`: a `BoltzmannMachine` or an `RBM`.
    - `data`: rows of 0 and 1, of shape (rows, visible units).
    - `weights`: the count or the probability of each row, of shape (rows,). By default each row
      counts once.

    **Returns:** KL(q‖p) in nats, from the data's distribution q to the model's distribution p over
    its visible units. It is 0 only if the two are the same.

    **Example:**

    ```python
    from jaxcond import boltzmann

    pair = boltzmann.BoltzmannMachine([[0, 1], [1, 0]], [0, 0])
    rows, counts = [[0, 0], [0, 1], [1, 0], [1, 1]], [40, 10, 10, 40]
    print(f"{boltzmann.kl(pair, rows, weights=counts):.2f}")  # 0.15
    ```
    """
    patterns = Patterns.of(data, weights, checked_machine(model).visible)
    with float64_scope():
        model = require_exact(to_float64(model))
        gap = float(_log_partition(model)) - float(clamped_phase(model, patterns)[0])
    return max(gap - patterns.entropy, 0.0)
