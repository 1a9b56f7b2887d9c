"""Activations at infinite width: K′ = E[φ(u)φ(v)] and Θ′ = E[φ′(u)φ′(v)]·Θ, in closed form."""

import functools
import math
from collections.abc import Callable
from typing import final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree
from scipy import special

from ...._device.precision import epsilon
from .base import AbstractRule, Pairs, PerExample, Side, Tile, reciprocal, root
from .kinks import Moment

# (std₁, std₂, gap) to E[φ(u)φ(v)] and E[φ′(u)φ′(v)].
Moments = Callable[[Array, Array, Array], tuple[Array, Array]]


@functools.cache
def _arc_coefficients(degree: int) -> list[float]:
    """The Taylor series of `_arc`, economised: its Chebyshev series on [0, 1], cut short."""
    taylor = [math.sqrt(2) * math.comb(2 * n, n) / (8**n * (2 * n + 1)) for n in range(56)]
    chebyshev = np.polynomial.Polynomial(taylor).convert([0, 1], np.polynomial.Chebyshev)
    return chebyshev.cutdeg(degree).convert(kind=np.polynomial.Polynomial).coef.tolist()


def _arc(m: Array, *, integrated: bool = False) -> Array:
    """arccos(1 − m)/√m on [0, 1], to rounding. XLA does not vectorise its own arccos on a CPU.

    `integrated` gives the integral of that angle t over m, which is sin t − t·cos t, over m·√m.
    """
    terms = _arc_coefficients(18 if m.dtype == jnp.float64 else 8)
    terms = [term / (n + 1.5) if integrated else term for n, term in enumerate(terms)]
    # Three short chains of products, which a processor can work on at once.
    return _horner([_horner(terms[first::3], m**3) for first in range(3)], m)


def _horner(coefficients: list, x: Array) -> Array:
    return functools.reduce(lambda total, each: total * x + each, reversed(coefficients))


def _arcsin(sine: Array, cosine: Array) -> Array:
    return sine / jnp.sqrt(1 + cosine) * _arc(1 - cosine)


@final
class RectifierRule(AbstractRule):
    """φ(u) = u above 0 and `slope`·u below: the arc-cosine kernel (Cho and Saul 2009)."""

    slope: float = eqx.field(static=True)

    def examples(self, std: PerExample) -> tuple[PerExample, PyTree]:
        return math.sqrt((1 + self.slope**2) / 2) * std, reciprocal(std)

    def pairs(self, one: Side, two: Side, pairs: Pairs) -> Pairs:
        power, bend = (1 + self.slope**2) / 2, (1 - self.slope) ** 2 / (2 * math.pi)
        versine = pairs.gap * one.extras * two.extras
        obtuse = versine > 1
        folded = jnp.where(obtuse, 2 - versine, versine)
        chord = root(folded)
        acute = chord * _arc(folded)
        angle = jnp.where(obtuse, math.pi - acute, acute)
        # sin(angle) − angle·cos(angle)
        excess = chord * folded * _arc(folded, integrated=True)
        excess += jnp.where(obtuse, math.pi * (versine - 1), 0)
        return Pairs(
            power * pairs.gap - bend * one.std * two.std * excess,
            (power - bend * angle) * pairs.ntk,
        )


def from_moments(one: Side, two: Side, pairs: Pairs, values: Tile, slopes: Tile) -> Pairs:
    """The pairs after an activation. Those that agreed to rounding keep a gap of exactly 0."""
    rounding = 8 * epsilon(values.dtype) * one.std
    same = (pairs.gap <= rounding**2) & (jnp.abs(one.std - two.std) <= rounding)
    return Pairs(jnp.where(same, 0, one.new_std * two.new_std - values), slopes * pairs.ntk)


@final
class SmoothRule(AbstractRule):
    moments: Moments = eqx.field(static=True)

    def examples(self, std: PerExample) -> tuple[PerExample, PyTree]:
        return root(self.moments(std, std, jnp.zeros_like(std))[0]), None

    def pairs(self, one: Side, two: Side, pairs: Pairs) -> Pairs:
        return from_moments(one, two, pairs, *self.moments(one.std, two.std, pairs.gap))


def _blurred(std1: Array, std2: Array, gap: Array, noise: float) -> tuple[Array, Array, Array]:
    """With `noise` added to both variances: 1/(std₁·std₂), the correlation ρ, and √(1 − ρ²)."""
    inverse1, inverse2 = 1 / (noise + std1**2), 1 / (noise + std2**2)
    scale = jnp.sqrt(inverse1) * jnp.sqrt(inverse2)
    most, gap = std1 * std2 * scale, gap * scale
    share1, share2 = noise * inverse1, noise * inverse2
    determinant = gap * (2 * most - gap)
    unexplained = share1 + share2 - share1 * share2 + jnp.where(determinant < 0, 0, determinant)
    return scale, most - gap, jnp.sqrt(unexplained)


def _erf(std1: Array, std2: Array, gap: Array) -> tuple[Array, Array]:
    """Williams (1997)."""
    scale, sine, cosine = _blurred(std1, std2, gap, 0.5)
    return 2 / math.pi * _arcsin(sine, cosine), 2 / math.pi * scale / cosine


def _gelu(std1: Array, std2: Array, gap: Array) -> tuple[Array, Array]:
    """Tsuchida et al. (2021)."""
    scale, sine, cosine = _blurred(std1, std2, gap, 1.0)
    both_open = 0.25 + _arcsin(sine, cosine) / (2 * math.pi)
    most = std1 * std2
    values = sine**2 * scale / cosine + most * scale * most * cosine
    slopes = sine / cosine * ((scale / cosine) ** 2 + 1 / (1 + std1**2) + 1 / (1 + std2**2))
    return (most - gap) * both_open + values / (2 * math.pi), both_open + slopes / (2 * math.pi)


def _sin(std1: Array, std2: Array, gap: Array) -> tuple[Array, Array]:
    """exp(−(K₁₁ + K₂₂)/2) times sinh K₁₂ and cosh K₁₂, arranged so that nothing overflows."""
    slopes = (jnp.exp(-((std1 - std2) ** 2) / 2 - gap) + jnp.exp(gap - (std1 + std2) ** 2 / 2)) / 2
    return slopes * jnp.tanh(std1 * std2 - gap), slopes


def _exp(std1: Array, std2: Array, gap: Array) -> tuple[Array, Array]:
    """The mean of exp(u + v), whose exponent has the variance (std₁ + std₂)² − 2·gap."""
    values = jnp.exp((std1 + std2) ** 2 / 2 - gap)
    return values, values


def exp_mean(std: PerExample, *, moment: Moment) -> PerExample:
    return jnp.exp(std**2 / 2) * (std**2 if moment == "product" else 1)


EXP = SmoothRule(_exp)
# Each function in NumPy, with its derivative, by which it is recognised however it is written.
CLOSED_FORMS: list[tuple[Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]], AbstractRule]] = [
    (lambda t: (special.erf(t), 2 / math.sqrt(math.pi) * np.exp(-(t**2))), SmoothRule(_erf)),
    (
        lambda t: (
            t * special.ndtr(t),
            special.ndtr(t) + t * np.exp(-(t**2) / 2) / math.sqrt(2 * math.pi),
        ),
        SmoothRule(_gelu),
    ),
    (lambda t: (np.sin(t), np.cos(t)), SmoothRule(_sin)),
    (lambda t: (np.exp(t), np.exp(t)), EXP),
]
