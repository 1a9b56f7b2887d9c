"""What an optimizer does, found by running it: users declare nothing."""

import dataclasses
import math
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from .._precision import float64_scope, working_dtype
from .._training import Optimizer, PlainDescent, accepting_extras

# A power of two scales without rounding.
_SHRINK = 2.0**-40
_PROJECTIONS = 3


@final
class LinearPart(eqx.Module):
    """The optimizer on a vector, with tiny gradients and zero parameters.

    Clipping and weight decay then do nothing, and a linear optimizer is unchanged. The vector
    takes the place of the first parameter, because an optimizer may depend on the model's tree.
    """

    optimizer: Optimizer
    structure: Any = eqx.field(static=True)
    ranks: tuple[int, ...] = eqx.field(static=True)

    @staticmethod
    def of(optimizer: Optimizer, parameters: PyTree) -> "LinearPart | PlainDescent":
        if isinstance(optimizer, PlainDescent):
            return optimizer
        leaves, structure = jax.tree.flatten(parameters)
        return LinearPart(optimizer, structure, tuple(leaf.ndim for leaf in leaves))

    def _as_model(self, vector: Array) -> PyTree:
        first = vector.reshape((1,) * (self.ranks[0] - 1) + (-1,))
        others = [jnp.zeros((1,) * rank, vector.dtype) for rank in self.ranks[1:]]
        return jax.tree.unflatten(self.structure, [first, *others])

    def init(self, vector: Array) -> PyTree:
        return self.optimizer.init(self._as_model(jnp.zeros_like(vector)))

    def update(
        self, gradient: Array, state: PyTree, parameters: PyTree = None, **extra: Any
    ) -> tuple[Array, PyTree]:
        zeros = self._as_model(jnp.zeros_like(gradient))
        updates, state = self.optimizer.update(self._as_model(gradient * _SHRINK), state, zeros)
        return jax.tree.leaves(updates)[0].reshape(gradient.shape) / _SHRINK, state


class WatchedState(NamedTuple):
    real: PyTree
    linear: PyTree
    largest_update: Float[Array, ""]
    departure: Float[Array, ""]


@final
class Watched(eqx.Module):
    """The optimizer, measuring along the real run how far it departs from its linear part.

    A linear optimizer commutes with every projection of the parameters, so a few suffice.
    """

    optimizer: Optimizer
    linear: LinearPart

    def init(self, parameters: PyTree) -> WatchedState:
        probe = _project(parameters)
        zero = jnp.zeros((), probe.dtype)
        return WatchedState(self.optimizer.init(parameters), self.linear.init(probe), zero, zero)

    def update(
        self, gradient: PyTree, state: WatchedState, parameters: PyTree, **extra: Any
    ) -> tuple[PyTree, WatchedState]:
        optimizer = accepting_extras(self.optimizer)
        updates, real = optimizer.update(gradient, state.real, parameters, **extra)
        probe, seen = _project(gradient), _project(updates)
        expected, linear = self.linear.update(probe, state.linear)
        largest = jnp.fmax(state.largest_update, jnp.abs(seen).max())
        gap = jnp.abs(seen - expected).max()
        departure = jnp.where(gap == 0, 0, jnp.nan_to_num(gap / largest, nan=1.0))
        # Overflow in a diverging run says nothing about the optimizer.
        is_finite = jnp.isfinite(jnp.sum(probe**2) + jnp.sum(seen**2))
        departure = jnp.maximum(state.departure, jnp.where(is_finite, jnp.minimum(departure, 1), 0))
        return updates, WatchedState(real, linear, largest, departure)


def _project(tree: PyTree) -> Float[Array, " projections"]:
    generator = np.random.default_rng(0)
    parts = []
    for leaf in jax.tree.leaves(tree):
        dtype = working_dtype(leaf)
        matrix = leaf.astype(dtype).reshape(-1, leaf.shape[-1] if leaf.ndim else 1)
        right = generator.normal(size=(1, matrix.shape[1])).astype(dtype)
        left = generator.normal(size=(_PROJECTIONS, matrix.shape[0])).astype(dtype)
        parts.append(left @ jnp.sum(matrix * right, axis=1))
    return jnp.concatenate(parts)


@final
@dataclasses.dataclass(frozen=True)
class Response:
    """The linear part's gains, at the peak of its schedule.

    Steps are stable while learning_rate·λ < `stability_limit`. A steady gradient moves the
    parameters by `steady_rate` per step. `is_plain` means one rate throughout, and no memory.
    """

    learning_rate: float
    stability_limit: float
    steady_rate: float
    is_plain: bool
    is_steady: bool

    @staticmethod
    def of(linear: LinearPart | PlainDescent, steps: int) -> "Response | None":
        """`None` for an optimizer that needs more than gradients, such as a line search."""
        if isinstance(linear, PlainDescent):
            rate = float(linear.learning_rate)
            return Response(rate, 2.0, rate, True, True)
        with float64_scope():
            try:
                lowest, peak, memory, lags = map(np.asarray, _impulses(linear, np.int32(steps)))
            except TypeError:
                return None
        is_steady = bool(lowest == peak)
        now, previous, earlier = lags.tolist()
        if memory == 0 or not 0 < earlier < previous or now <= 0:
            return Response(float(peak), 2.0, float(peak), is_steady and memory == 0, is_steady)
        # Past gradients fade by a factor β a step, and the fastest oscillation alternates in sign.
        beta, tail = earlier / previous, previous / now
        is_nesterov = math.isclose(tail, beta**2 / (1 + beta), rel_tol=1e-5)
        rate = float(peak) / (1 + beta if is_nesterov else 1)
        limit = 2 * rate / (float(peak) * (1 - tail / (1 + beta)))
        return Response(rate, limit, float(peak) * (1 + tail / (1 - beta)), False, is_steady)


@eqx.filter_jit
def _impulses(linear: LinearPart, steps: np.int32) -> tuple[Array, Array, Array, Array]:
    """Over all steps: the extreme gains on a new gradient, and the gains on the last three."""

    def measure(_: Array, carry: tuple) -> tuple:
        state, lowest, peak, memory, lags = carry
        ahead, gains = state, []
        for impulse in jnp.eye(3)[::-1]:
            update, ahead = linear.update(impulse, ahead)
            gains.append(-update)
        gain, later = gains[0][2], gains[2]
        _, state = linear.update(jnp.zeros(3), state)
        return (
            state,
            jnp.minimum(lowest, gain),
            jnp.maximum(peak, gain),
            jnp.maximum(memory, jnp.abs(later[1:]).max()),
            jnp.where(later[0] > lags[0], later, lags),
        )

    start = (linear.init(jnp.zeros(3)), jnp.inf, -jnp.inf, 0.0, jnp.zeros(3))
    return jax.lax.fori_loop(jnp.int32(0), steps, measure, start)[1:]
