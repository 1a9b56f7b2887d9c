"""Kernels as products: from α on the training outputs, Θα on those and on the test outputs."""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from .._convolution import for_loops
from .._memory import device_bytes
from .._precision import AnyArray
from .._tiles import by_device, even_size
from ._analytic import analytic
from ._network import Network

_BATCH_NUMBERS = 2**24
_TILE = 1024
_KEPT_BYTES = 1.75e9


class AbstractOperator(eqx.Module):
    @abc.abstractmethod
    def __call__(self, dual: Float[Array, " rows"]) -> Float[Array, " all_rows"]: ...


@final
class DenseOperator(AbstractOperator):
    """The training rows and then the test rows, for each output alone or for all at once."""

    matrix: Float[AnyArray, "all_rows rows"]

    def __call__(self, dual: Array) -> Array:
        return jnp.ravel(self.matrix @ dual.reshape(self.matrix.shape[1], -1))


def activations_per_example(network: Network, x: Any) -> int:
    """The numbers that a forward pass computes for each example."""

    def size(examples: int) -> int:
        batch = jax.ShapeDtypeStruct((examples, *x.shape[1:]), x.dtype)
        jaxpr = jax.make_jaxpr(jax.vmap(network))(batch).jaxpr
        types = (variable.aval for equation in jaxpr.eqns for variable in equation.outvars)
        return sum(math.prod(getattr(aval, "shape", ())) for aval in types)

    return max(size(3) - size(2), 1)


def _in_batches(x: Array, size: int, mode: str) -> Array:
    padding = [(0, -len(x) % size)] + [(0, 0)] * (x.ndim - 1)
    return jnp.pad(x, padding, mode).reshape(-1, size, *x.shape[1:])


@final
class Batched(eqx.Module):
    """A network's outputs and Jacobian products, a batch of examples at a time."""

    network: Network
    x: Any

    def _map(self, function: Callable[[Array], Array]) -> Array:
        results = jax.lax.map(for_loops(function), self._batches())
        return results.reshape(-1, *results.shape[2:])[: len(self.x)]

    def _batches(self) -> Array:
        most = _BATCH_NUMBERS // activations_per_example(self.network, self.x)
        return _in_batches(jnp.asarray(self.x), even_size(len(self.x), most), "edge")

    def _vjp(self, batch: Array) -> tuple[Array, Callable[[Array], tuple[PyTree]]]:
        return jax.vjp(
            lambda point: jax.vmap(self.network.at(point))(batch), self.network.parameters
        )

    def outputs(self) -> Array:
        return self._map(jax.vmap(self.network))

    def pull(self, dual: Float[Array, " rows"]) -> PyTree:
        """Jᵀα, for α on the first examples' outputs."""
        batches = self._batches()

        def add(total: PyTree, index: Array) -> tuple[PyTree, None]:
            f, pull_back = self._vjp(batches[index])
            padded = jnp.pad(dual, (0, len(batches) * f.size - len(dual))).reshape(-1, *f.shape)
            return jax.tree.map(jnp.add, total, *pull_back(padded[index].astype(f.dtype))), None

        zeros = jax.tree.map(jnp.zeros_like, self.network.parameters)
        return jax.lax.scan(for_loops(add), zeros, jnp.arange(len(batches)))[0]

    def push(self, change: PyTree) -> Float[Array, " all_rows"]:
        """J·change."""

        def moved(batch: Array) -> Array:
            f, pull_back = self._vjp(batch)
            # The transpose of the pull-back, since a `custom_vjp` has no forward mode.
            return jax.linear_transpose(pull_back, f)((change,))[0]

        return self._map(moved).ravel()


@final
class NetworkOperator(AbstractOperator):
    """JJᵀ, at the cost of about one training step."""

    batched: Batched

    def __call__(self, dual: Array) -> Array:
        return self.batched.push(self.batched.pull(dual)).astype(dual.dtype)


@final
class LimitOperator(AbstractOperator):
    """The infinite-width kernel by tiles of one triangle. Those that fit are kept."""

    model: PyTree
    trainable: PyTree | None
    x: Any
    outputs: int
    kept: Float[Array, "kept tile tile"] | None = None

    def _blocks(self) -> Array:
        return _in_batches(jnp.asarray(self.x), even_size(len(self.x), _TILE), "edge")

    def _corners(self) -> np.ndarray:
        return np.transpose(np.triu_indices(math.ceil(len(self.x) / _TILE)))

    def _tile(self, corner: Array) -> Array:
        blocks = self._blocks()
        return analytic(
            self.model, blocks[corner[0]], blocks[corner[1]], trainable=self.trainable
        ).ntk

    @eqx.filter_jit
    def _first_tiles(self) -> Array:
        size = even_size(len(self.x), _TILE) ** 2 * self.x.dtype.itemsize
        # On a CPU the budget is the process's; an accelerator has its memory to itself.
        budget = min(device_bytes() / 4, by_device(cpu=_KEPT_BYTES, accelerator=math.inf))
        return jax.lax.map(self._tile, self._corners()[: max(int(budget // size), 1)])

    def __call__(self, dual: Array) -> Array:
        blocks, size = self._blocks().shape[:2]
        columns = jnp.pad(dual, (0, blocks * size * self.outputs - len(dual))).reshape(
            blocks, size, -1
        )

        def add(total: Array, item: tuple[Array, Array | None]) -> tuple[Array, None]:
            (row, column), tile = item[0], self._tile(item[0]) if item[1] is None else item[1]
            mirrored = jnp.where(row == column, 0, (columns[row].T @ tile).T)
            return total.at[row].add(tile @ columns[column]).at[column].add(mirrored), None

        corners, total = self._corners(), jnp.zeros_like(columns)
        split = 0 if self.kept is None else len(self.kept)
        for part in ((corners[:split], self.kept), (corners[split:], None)):
            if len(part[0]):
                total = jax.lax.scan(add, total, part)[0]  # pyright: ignore[reportArgumentType]
        return total.ravel()[: len(self.x) * self.outputs]

    def with_tiles(self) -> "LimitOperator":
        return dataclasses.replace(self, kept=self._first_tiles())
