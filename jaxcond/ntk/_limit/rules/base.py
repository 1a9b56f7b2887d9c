"""The two forms of a tile of the kernels, and the rules that keep its precise form.

A rule works in two passes, so that whatever depends on one example alone is computed N times and
not N² times: `examples` once for all of them, then `pairs` on each tile of the kernel.

A tile's axes are the first example's positions, the second's, and then its rows and columns of
examples. Where each position is paired only with itself, the second axis has length 1. Examples
come last, so that a shift in position moves whole vectors.
"""

import abc
from typing import NamedTuple, final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from ...._device.precision import epsilon

Tile = Float[Array, "positions other_positions rows columns"]
PerExample = Float[Array, "positions n"]


class Block(NamedTuple):
    """The mean product of two signals over their units, and their tangent kernel."""

    covariance: Tile
    ntk: Tile


class Pairs(NamedTuple):
    """A `Block` whose covariance is std₁·std₂ − `gap`.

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


def gap_of(std1: Array, std2: Array, covariance: Array) -> Array:
    """The gap by subtraction. What rounding alone could leave of a gap of 0 becomes 0."""
    most = std1 * std2
    gap = most - covariance
    return jnp.where(gap < 4 * epsilon(gap.dtype) * most, 0, gap)


def joined(first: Array, second: Array | float) -> tuple[Array, tuple[Array, Array]]:
    """The deviation of a sum of two uncorrelated parts, and the parts as a unit vector."""
    std = root(first**2 + second**2)
    return std, (first * reciprocal(std), second * reciprocal(std))


def turn(shares1: tuple[Array, Array], shares2: tuple[Array, Array]) -> Array:
    """1 − cosine between two examples' unit vectors from `joined`. It adds to their gap."""
    return ((shares1[0] - shares2[0]) ** 2 + (shares1[1] - shares2[1]) ** 2) / 2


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
        return joined(self.weight_variance**0.5 * std, self.bias_variance**0.5)

    def pairs(self, one: Side, two: Side, pairs: Pairs) -> Pairs:
        covariance = one.std * two.std - pairs.gap
        return Pairs(
            self.weight_variance * pairs.gap
            + one.new_std * two.new_std * turn(one.extras, two.extras),
            self.weight_variance * pairs.ntk + self.weight_rate * covariance + self.bias_rate,
        )


def prepare(rule: AbstractRule, std: PerExample) -> Side:
    return Side(std, *rule.examples(std))


def std_after(side: Side) -> PerExample:
    return side.new_std


def apply_rule(rule: AbstractRule, one: Side, two: Side, pairs: Pairs) -> Pairs:
    return rule.pairs(one, two, pairs)


def from_gap(std1: Array, std2: Array, pairs: Pairs) -> Block:
    return Block(std1 * std2 - pairs.gap, pairs.ntk)


def to_gap(
    std1: Array, index1: Array, std2: Array, index2: Array, block: Block, *, is_own: bool
) -> Pairs:
    """If the block `is_own`, each entry pairs a signal with itself at one position."""
    gap = gap_of(std1, std2, block.covariance)
    return Pairs(jnp.where(index1 == index2, 0, gap) if is_own else gap, block.ntk)


def scaled_std(std: PerExample, coefficient: PerExample) -> PerExample:
    return std * jnp.abs(coefficient)


def scale_pairs(std1: Array, scale1: Array, std2: Array, scale2: Array, pairs: Pairs) -> Pairs:
    scale = scale1 * scale2
    gap = jnp.where(scale < 0, 2 * std1 * std2 - pairs.gap, pairs.gap)
    return Pairs(jnp.abs(scale) * gap, scale * pairs.ntk)


def prepare_sum(first: PerExample, second: PerExample) -> Side:
    return Side(first, *joined(first, second))


def add_pairs(one: Side, two: Side, first: Pairs, second: Pairs) -> Pairs:
    """The sum of two uncorrelated signals."""
    turned = one.new_std * two.new_std * turn(one.extras, two.extras)
    return Pairs(first.gap + second.gap + turned, first.ntk + second.ntk)
