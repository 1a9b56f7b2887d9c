"""Kernels as products: from α on the training outputs, Θα on those and on the test outputs."""

import abc
import dataclasses
import math
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..._device.memory import device_bytes
from ..._device.precision import AnyArray
from ..._device.tiles import by_device, even_size
from ..._jaxpr.compiling import filter_jit
from ..._network.batched import Batched, in_batches
from .._limit.analytic import Limit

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


@final
class NetworkOperator(AbstractOperator):
    """JJᵀ, at the cost of about one training step."""

    batched: Batched

    def __call__(self, dual: Array) -> Array:
        return self.batched.push(self.batched.pull(dual)).astype(dual.dtype)


@final
class LimitOperator(AbstractOperator):
    """The infinite-width kernel by tiles of one triangle. Those that fit are kept."""

    limit: Limit
    x: Any
    outputs: int
    kept: Float[Array, "kept tile tile"] | None = None

    def _blocks(self) -> Array:
        return in_batches(jnp.asarray(self.x), even_size(len(self.x), _TILE), "edge")

    def _corners(self) -> np.ndarray:
        return np.transpose(np.triu_indices(math.ceil(len(self.x) / _TILE)))

    def _tile(self, corner: Array) -> Array:
        blocks = self._blocks()
        return self.limit(blocks[corner[0]], blocks[corner[1]], np.float64).ntk

    @filter_jit
    def _first_tiles(self) -> Array:
        size = even_size(len(self.x), _TILE) ** 2 * np.dtype(np.float64).itemsize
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
