"""A network's outputs and Jacobian products on many examples, in batches that fit."""

import math
from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from .._device.tiles import even_size
from .._jaxpr.compiling import filter_jit
from .._jaxpr.convolution import for_loops
from .._jaxpr.walks import reached_from
from .network import Network

_BATCH_NUMBERS = 2**24


def activations_per_example(network: Network, x: Any) -> int:
    """The numbers that a forward pass computes for each example."""
    program = network.traced(x)
    computed = reached_from(program, program.invars[-1:]).difference(program.invars)
    return max(sum(math.prod(getattr(each.aval, "shape", ())) for each in computed), 1)


@filter_jit
def _forward(network: Network, batch: Array) -> Array:
    """Through `jit`, so that all products share one trace of the model and of its derivative."""
    return jax.vmap(network)(batch)


def pushed(pull_back: Callable[[Array], tuple[PyTree]], outputs: Array, change: PyTree) -> Array:
    """J·change, as the transpose of the pull-back, since a `custom_vjp` has no forward mode."""
    return jax.linear_transpose(pull_back, outputs)((change,))[0]


def in_batches(x: Array, size: int, mode: str) -> Array:
    padding = [(0, -len(x) % size)] + [(0, 0)] * (x.ndim - 1)
    return jnp.pad(x, padding, mode).reshape(-1, size, *x.shape[1:])


@final
class Batched(eqx.Module):
    """A network's outputs and Jacobian products, a batch of examples at a time."""

    network: Network
    x: Any

    def _map(self, function: Callable[[Array], Array]) -> Array:
        batches, function = self._batches(), for_loops(function)
        if len(batches) == 1:
            # Without a loop, the compiler sees that several products share their forward pass.
            return function(batches[0])
        results = jax.lax.map(function, batches)
        return results.reshape(-1, *results.shape[2:])[: len(self.x)]

    def _batches(self) -> Array:
        most = _BATCH_NUMBERS // activations_per_example(self.network, self.x)
        return in_batches(jnp.asarray(self.x), even_size(len(self.x), most), "edge")

    def _vjp(self, batch: Array) -> tuple[Array, Callable[[Array], tuple[PyTree]]]:
        return jax.vjp(
            lambda point: _forward(self.network.at(point), batch), self.network.parameters
        )

    def outputs(self) -> Array:
        return self._map(lambda batch: _forward(self.network, batch))

    def pull(self, dual: Float[Array, " rows"]) -> PyTree:
        """Jᵀα, for α on the first examples' outputs."""
        batches = self._batches()

        @for_loops
        def pulled(index: Array | int) -> PyTree:
            f, pull_back = self._vjp(batches[index])
            padded = jnp.pad(dual, (0, len(batches) * f.size - len(dual))).reshape(-1, *f.shape)
            return pull_back(padded[index].astype(f.dtype))[0]

        def add(total: PyTree, index: Array) -> tuple[PyTree, None]:
            return jax.tree.map(jnp.add, total, pulled(index)), None

        if len(batches) == 1:
            return pulled(0)
        zeros = jax.tree.map(jnp.zeros_like, self.network.parameters)
        return jax.lax.scan(add, zeros, jnp.arange(len(batches)))[0]

    def push(self, change: PyTree) -> Float[Array, " all_rows"]:
        """J·change."""

        def moved(batch: Array) -> Array:
            f, pull_back = self._vjp(batch)
            return pushed(pull_back, f, change)

        return self._map(moved).ravel()
