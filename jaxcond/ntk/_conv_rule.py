"""A convolution at infinite width (Novak et al. 2019; Arora et al. 2019)."""

import functools
import math
import operator
from typing import NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ._rules import AbstractRule, DenseRule, Pairs, PerExample, Side, gap_of, root


class Window(NamedTuple):
    """A convolution along one axis of `length` positions. `mode` is that of `jnp.pad`."""

    length: int
    size: int
    stride: int
    dilation: int
    padding: tuple[int, int]
    mode: str

    @property
    def outputs(self) -> int:
        reach = self.dilation * (self.size - 1) + 1
        return (self.length + sum(self.padding) - reach) // self.stride + 1

    def sum(self, array: Array, axes: range) -> Array:
        """The sum over the window, which slides along all of `axes` together."""
        widths = [self.padding if axis in axes else (0, 0) for axis in range(array.ndim)]
        padded = jnp.pad(array, widths, self.mode)

        def shifted(start: int) -> Array:
            cut = slice(start, start + (self.outputs - 1) * self.stride + 1, self.stride)
            return padded[tuple(cut if axis in axes else slice(None) for axis in range(array.ndim))]

        starts = range(0, self.size * self.dilation, self.dilation)
        return functools.reduce(operator.add, map(shifted, starts))


@final
class ConvRule(AbstractRule):
    """`dense`, applied to the mean of K(p + s, p′ + s) and of Θ over the shifts s of a window.

    Pairs have the axes of p and of p′ in front, or those of p alone where only p = p′ is needed.
    """

    dense: DenseRule
    windows: tuple[Window, ...] = eqx.field(static=True)

    def examples(self, std: PerExample) -> tuple[PerExample, PyTree]:
        variance = self._mean(std**2, len(self.windows))
        return root(self.dense.weight_variance * variance + self.dense.bias_variance), None

    def pairs(self, one: Side, two: Side, pairs: Pairs) -> Pairs:
        def convolve(covariance: Array, ntk: Array) -> Pairs:
            covariance, ntk = (self._mean(part, part.ndim - 2) for part in (covariance, ntk))
            dense = self.dense
            return Pairs(
                gap_of(
                    one.new_std,
                    two.new_std,
                    dense.weight_variance * covariance + dense.bias_variance,
                ),
                dense.weight_variance * ntk + dense.weight_rate * covariance + dense.bias_rate,
            )

        def undefined(*_: Array) -> Pairs:
            shape = jnp.broadcast_shapes(one.new_std.shape, two.new_std.shape)
            return Pairs(*[jnp.full(shape, jnp.nan, pairs.gap.dtype)] * 2)

        # Without a branch here, XLA would compute the layer before once for every shift.
        always = self.dense.weight_variance + jnp.isnan(one.std.ravel()[0]) >= 0
        return jax.lax.cond(always, convolve, undefined, one.std * two.std - pairs.gap, pairs.ntk)

    def _mean(self, array: Array, position_axes: int) -> Array:
        for axis, window in enumerate(self.windows):
            array = window.sum(array, range(axis, position_axes, len(self.windows)))
        return array / math.prod(window.size for window in self.windows)
