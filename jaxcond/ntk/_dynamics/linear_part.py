"""What an optimizer does, found by running it: users declare nothing."""

from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from ..._device.precision import float64_scope, working_dtype
from ..._jaxpr.compiling import filter_jit
from ..._training.optimizers import Optimizer, PlainDescent, accepting_extras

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


def is_plainly_nonlinear(optimizer: Optimizer, parameters: PyTree) -> bool:
    """Whether a few small gradients show it already. Only a real run can show the opposite."""
    linear = LinearPart.of(optimizer, parameters)
    if isinstance(linear, PlainDescent):
        return False
    tiny = jax.tree.map(lambda leaf: np.ones((1,) * leaf.ndim), parameters)
    with float64_scope():
        try:
            return float(_departure(Watched(optimizer, linear), tiny)) > 1e-3
        except Exception:
            # It needs more than gradients, as a line search does.
            return True


@filter_jit
def _departure(watched: Watched, parameters: PyTree) -> Array:
    def step(state: WatchedState, size: Array) -> tuple[WatchedState, None]:
        gradient = jax.tree.map(lambda leaf: size * leaf, parameters)
        return watched.update(gradient, state, parameters)[1], None

    return jax.lax.scan(step, watched.init(parameters), jnp.full(4, 1e-3))[0].departure
