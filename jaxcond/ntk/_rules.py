"""What an infinite-width rule is, and the rules of the linear layers.

A rule works in two passes, so that whatever depends on one example alone is computed N times and
not N² times: `examples` once for all of them, then `pairs` on each tile of the kernel.
"""

import abc
from typing import NamedTuple, final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

Tile = Float[Array, "rows columns"]
PerExample = Float[Array, " n"]


class Pairs(NamedTuple):
    """Two examples' activity at one layer. Their covariance is std₁·std₂ − `gap`.

    The gap is carried in place of the covariance because the kernel of a kinked activation depends
    on its square root: recovered by subtraction, it would lose half of the digits on close pairs.
    """

    gap: Tile
    ntk: Tile


class Side(NamedTuple):
    """One rule's view of a tile's rows or columns, shaped to broadcast against the tile."""

    std: Array
    new_std: Array
    extras: PyTree


class AbstractRule(eqx.Module):
    """A layer at infinite width. Scales are leaves, so that changing them compiles nothing."""

    @abc.abstractmethod
    def examples(self, std: PerExample) -> tuple[PerExample, PyTree]:
        """Each example's root mean square after the layer, and extras, with examples last."""

    @abc.abstractmethod
    def pairs(self, one: Side, two: Side, pairs: Pairs) -> Pairs: ...


def root(x: Array) -> Array:
    """√x, with value and derivative 0 where x ≤ 0."""
    empty = x <= 0
    return jnp.where(empty, 0, jnp.sqrt(jnp.where(empty, 1, x)))


def reciprocal(x: Array) -> Array:
    """1/x, with value and derivative 0 at 0."""
    return jnp.where(x == 0, 0, 1 / jnp.where(x == 0, 1, x))


@final
class DenseRule(AbstractRule):
    """K′ = weight_variance·K + bias_variance, Θ′ = weight_variance·Θ + weight_rate·K + bias_rate.

    A rate is the squared gain of a parameter in the forward pass, and 0 if it is frozen.
    """

    weight_variance: float
    bias_variance: float
    weight_rate: float
    bias_rate: float

    def examples(self, std: PerExample) -> tuple[PerExample, PyTree]:
        new_std = root(self.weight_variance * std**2 + self.bias_variance)
        # The two sources of variance: a unit vector, whose turn between examples adds to the gap.
        scale = reciprocal(new_std)
        return new_std, (self.weight_variance**0.5 * std * scale, self.bias_variance**0.5 * scale)

    def pairs(self, one: Side, two: Side, pairs: Pairs) -> Pairs:
        turn = sum((a - b) ** 2 for a, b in zip(one.extras, two.extras, strict=True)) / 2
        covariance = one.std * two.std - pairs.gap
        return Pairs(
            self.weight_variance * pairs.gap + one.new_std * two.new_std * turn,
            self.weight_variance * pairs.ntk + self.weight_rate * covariance + self.bias_rate,
        )
