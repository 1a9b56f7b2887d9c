"""Rules that move, merge or mix positions (Novak et al. 2019; Arora et al. 2019).

A linear map takes an array or a whole `Block`, and the `axis` that holds the positions.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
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


def _fenced(function: Callable[[Array], Array], arrays: Sequence[Array]) -> list[Array]:
    """Without a branch here, XLA would compute the step before once for every shift."""

    def undefined(*arrays: Array) -> list[Array]:
        return [jnp.full(jax.eval_shape(function, a).shape, jnp.nan, a.dtype) for a in arrays]

    always = ~jnp.isnan(arrays[0].ravel()[0])
    return jax.lax.cond(always, lambda *arrays: list(map(function, arrays)), undefined, *arrays)


def _window_sum(array: Array, window: Window, axes: Sequence[int]) -> Array:
    """With the same shift along all of `axes`. Padding each shift alone needs no padded copy."""
    if (
        window == Window(window.length, window.length)
        and window.size > _MOST_SLICES
        and len(axes) == 1
    ):
        return array.sum(axes[0], keepdims=True)
    before, length = window.padding[0], (window.length - 1) * window.spacing + 1
    terms = []
    for shift in window.shifts:
        widths, steps = [(0, 0, 0)] * array.ndim, [slice(None)] * array.ndim
        for axis in axes:
            widths[axis] = before - shift.start, shift.stop - before - length, window.spacing - 1
            steps[axis] = slice(None, None, window.stride)
        terms.append(_pad(array, widths)[tuple(steps)])
    return _sum(terms)


def _pad(array: Array, widths: Sequence[tuple[int, int, int]]) -> Array:
    return jax.lax.pad(array, jnp.zeros((), array.dtype), widths)


def _window_sums(
    arrays: Sequence[Array], windows: Sequence[Window], starts: Sequence[int]
) -> Sequence[Array]:
    """One axis at a time. Each of `starts` is the first of as many axes as there are windows."""
    moving = [item for item in enumerate(windows) if item[1] != Window(item[1].length)]
    for turn, (index, window) in enumerate(moving):
        axes = [start + index for start in starts]
        summed = functools.partial(_window_sum, window=window, axes=axes)
        # A fence keeps its result too, so the next sum needs none.
        arrays = list(map(summed, arrays)) if turn % 2 else _fenced(summed, arrays)
    return arrays


def pool(term: Any, *, axis: int, windows: tuple[Window, ...]) -> Any:
    """Sums over windows."""
    arrays, structure = jax.tree.flatten(term)
    first, lengths = axis % arrays[0].ndim, [window.length for window in windows]
    before, after = arrays[0].shape[:first], arrays[0].shape[first + 1 :]
    sums = _window_sums([a.reshape(*before, *lengths, *after) for a in arrays], windows, [first])
    return structure.unflatten([array.reshape(*before, -1, *after) for array in sums])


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
    lanes, lengths = block.covariance.shape[2:], [window.length for window in windows] * (1 + full)
    arrays = [array.reshape(*lengths, *lanes) for array in block[: 1 + has_ntk]]
    outputs = math.prod(window.outputs for window in windows)
    covariance, *ntk = (
        array.reshape(outputs, -1, *lanes) / math.prod(window.size for window in windows)
        for array in _window_sums(arrays, windows, [0, len(windows)][: 1 + full])
    )
    return Block(covariance, ntk[0] if has_ntk else jnp.zeros(()))


def patches(x: Float[Array, "features positions n"], *, windows: tuple[Window, ...]) -> Array:
    """What each window sees, as more features."""
    lengths = [window.length for window in windows]
    widths = [(*window.padding, window.spacing - 1) for window in windows]
    padded = _pad(x.reshape(len(x), *lengths, -1), [(0, 0, 0), *widths, (0, 0, 0)])
    cuts = itertools.product(*(window.shifts for window in windows))
    seen = jnp.concatenate([padded[(slice(None), *cut)] for cut in cuts])
    return seen.reshape(len(seen), -1, x.shape[-1])


def flatten(block: Block, *, merged: int, full: bool) -> Block:
    """Each run of `merged` positions becomes more units of one position."""

    if not full:
        windows = Window(len(block.covariance) // merged), Window(merged, merged)
        return jax.tree.map(lambda sums: sums / merged, pool(block, axis=0, windows=windows))

    def mean(array: Array) -> Array:
        kept, lanes = len(array) // merged, array.shape[2:]
        return jnp.trace(array.reshape(kept, merged, -1, merged, *lanes), axis1=1, axis2=3) / merged

    return jax.tree.map(mean, block)


def keep_apart(groups: Int[np.ndarray | Array, " positions"], block: Block) -> Block:
    """Positions in different groups meet different weights, and so become uncorrelated."""
    together = (groups[:, None] == groups[None])[:, :, None, None]
    return jax.tree.map(lambda array: jnp.where(together, array, 0), block)
