"""Rules that move, merge or mix positions (Novak et al. 2019; Arora et al. 2019).

A linear map takes an array or a whole `Block`, and the `axis` that holds the positions.
"""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ...._device.precision import MATMUL_PRECISION
from .base import Block

# XLA's own reductions over leading axes are much slower than a sum of this many slices.
_MOST_SLICES = 64


class Window(NamedTuple):
    """A sliding window along one axis of `length` positions, which lie `spacing` apart."""

    length: int
    size: int = 1
    stride: int = 1
    dilation: int = 1
    padding: tuple[int, int] = (0, 0)
    spacing: int = 1

    @property
    def outputs(self) -> int:
        padded = (self.length - 1) * self.spacing + 1 + sum(self.padding)
        return (padded - self.dilation * (self.size - 1) - 1) // self.stride + 1

    @property
    def shifts(self) -> list[slice]:
        """For each entry of the window, the padded positions that it meets."""
        span = (self.outputs - 1) * self.stride + 1
        starts = range(0, self.size * self.dilation, self.dilation)
        return [slice(start, start + span, self.stride) for start in starts]


def _sum(parts: Sequence[Array]) -> Array:
    return functools.reduce(operator.add, parts)


def _padded(array: Array, windows: Sequence[Window], first_axis: int) -> Array:
    widths = [(0, 0, 0)] * array.ndim
    for axis, window in enumerate(windows, first_axis):
        widths[axis] = (*window.padding, window.spacing - 1)
    return jax.lax.pad(array, jnp.zeros((), array.dtype), widths)


def take(index: Int[Array, " new"], term: Any, *, axes: tuple[int, ...], has_zeros: bool) -> Any:
    """The positions at `index`, and 0 where that is −1."""

    def along(array: Array, axis: int) -> Array:
        shape = [len(index) if each == axis % array.ndim else 1 for each in range(array.ndim)]
        if array.shape[axis] == 1:
            taken = jnp.broadcast_to(array, jnp.broadcast_shapes(array.shape, tuple(shape)))
        else:
            taken = jnp.take(array, index, axis, mode="clip")
        return jnp.where(index.reshape(shape) < 0, 0, taken) if has_zeros else taken

    return jax.tree.map(lambda array: functools.reduce(along, axes, array), term)


def pool(term: Any, *, axis: int, windows: tuple[Window, ...]) -> Any:
    """Sums over windows."""

    def pooled(array: Array) -> Array:
        first = axis % array.ndim
        before, after = array.shape[:first], array.shape[first + 1 :]
        array = array.reshape(*before, *(window.length for window in windows), *after)
        for each, window in enumerate(windows, first):
            if window == Window(window.length):
                continue
            if window == Window(window.length, window.length) and window.size > _MOST_SLICES:
                array = array.sum(each, keepdims=True)
                continue
            array = _padded(array, [window], each)
            array = _sum([array[(slice(None),) * each + (shift,)] for shift in window.shifts])
            array = jax.lax.optimization_barrier(array) if each == 0 else array
        return array.reshape(*before, -1, *after)

    return jax.tree.map(pooled, term)


def mix_alike(matrix: Float[Array, "new old"], term: Any, *, axis: int) -> Any:
    def mixed(array: Array) -> Array:
        product = jnp.tensordot(matrix, array, (1, axis), precision=MATMUL_PRECISION)
        return jnp.moveaxis(product, 0, axis)

    return jax.tree.map(mixed, term)


def mix(matrix: Array, term: Any, *, axis: int) -> Any:
    """With a matrix for each example."""
    formula = {0: "apzrc,pqrc->aqrc", 1: "azqrc,pqrc->parc", -2: "apn,...pn->...an"}[axis]
    return jax.tree.map(
        lambda array: jnp.einsum(formula, matrix, array, precision=MATMUL_PRECISION), term
    )


def diagonal(block: Block) -> Block:
    """The entries that pair each position with itself."""

    def entries(array: Array) -> Array:
        return array.reshape(-1, 1, *array.shape[2:])[:: len(array) + 1]

    return jax.tree.map(entries, block)


def window_mean(block: Block, *, windows: tuple[Window, ...], full: bool, has_ntk: bool) -> Block:
    """The mean of K(p + s, p′ + s), and of Θ, over the shifts s of a window."""
    both, lanes = windows * (1 + full), block.covariance.shape[2:]
    outputs = math.prod(window.outputs for window in windows)
    shape = outputs, outputs if full else 1, *lanes
    cuts = list(itertools.product(*(window.shifts for window in windows)))

    def means(*padded: Array) -> list[Array]:
        sums = (_sum([array[cut * (1 + full)] for cut in cuts]) for array in padded)
        return [array.reshape(shape) / len(cuts) for array in sums]

    def undefined(*padded: Array) -> list[Array]:
        return [jnp.full(shape, jnp.nan, array.dtype) for array in padded]

    lengths = [window.length for window in both]
    padded = [_padded(array.reshape(*lengths, *lanes), both, 0) for array in block[: 1 + has_ntk]]
    # Without a branch here, XLA would pad, and compute the layer before, once for every shift.
    always = ~jnp.isnan(padded[0].ravel()[0])
    covariance, *ntk = jax.lax.cond(always, means, undefined, *padded)
    return Block(covariance, ntk[0] if has_ntk else jnp.zeros(()))


def patches(x: Float[Array, "features positions n"], *, windows: tuple[Window, ...]) -> Array:
    """What each window sees, as more features."""
    lengths = [window.length for window in windows]
    padded = _padded(x.reshape(len(x), *lengths, -1), windows, 1)
    cuts = itertools.product(*(window.shifts for window in windows))
    seen = jnp.concatenate([padded[(slice(None), *cut)] for cut in cuts])
    return seen.reshape(len(seen), -1, x.shape[-1])


def flatten(block: Block, *, merged: int, full: bool) -> Block:
    """Each run of `merged` positions becomes more units of one position."""

    def mean(array: Array) -> Array:
        kept, lanes = len(array) // merged, array.shape[2:]
        if not full:
            return array.reshape(kept, merged, 1, *lanes).mean(axis=1)
        return jnp.trace(array.reshape(kept, merged, -1, merged, *lanes), axis1=1, axis2=3) / merged

    return jax.tree.map(mean, block)


def keep_apart(groups: Int[np.ndarray | Array, " positions"], block: Block) -> Block:
    """Positions in different groups meet different weights, and so become uncorrelated."""
    together = (groups[:, None] == groups[None])[:, :, None, None]
    return jax.tree.map(lambda array: jnp.where(together, array, 0), block)
