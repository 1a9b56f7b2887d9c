"""E[φ(u)φ(v)] and E[φ′(u)φ′(v)] for any elementwise φ.

Mehler's formula gives each as Σ aₙ(std₁)·aₙ(std₂)·ρⁿ, with aₙ one example's Hermite coefficients.
By Parseval and Cauchy-Schwarz, the terms from n on add at most √(tail₁·tail₂)·|ρ|ⁿ, where a tail is
the mean square that earlier coefficients leave. The sum stops when that is negligible. Pairs for
which it never is (nearly parallel, under a kinked or saturated φ) are integrated directly.
"""

import functools
from typing import NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special
from jaxtyping import Array, Bool, Float, PyTree

from ...._device.precision import epsilon
from .activations import from_moments
from .base import AbstractRule, Block, Pairs, PerExample, Side, reciprocal, root
from .kinks import Elementwise, Moment, term_of_mean, value_and_slope

_BLOCKS, _BLOCK_TERMS = 32, 16
_EXAMPLES_AT_ONCE, _PAIRS_AT_ONCE = 32, 16
# Panel edges for a standard normal variable: fine enough for the last Hermite polynomial, or for
# the density alone.
_FINE_EDGES = np.linspace(-10, 10, 51)
_COARSE_EDGES = np.array([-7, -3.8, -1.3, 1.3, 3.8, 7])
# Panel edges in φ's own argument: at a large variance, all of its bend lies in a sliver near 0.
_BEND_EDGES = (-10.0, -4.0, -1.5, 0.0, 1.5, 4.0, 10.0)
# Panel edges around a kink that noise has blurred, in deviations of that noise.
_BLUR_EDGES = (-5.0, -2.0, 2.0, 5.0)


class _Series(NamedTuple):
    """For φ and φ′: the coefficients, the tail before each block and after the last, and 1/std."""

    coefficients: Float[Array, "blocks terms 2 *examples"]
    tails: Float[Array, "blocks+1 2 *examples"]
    inverse_std: Float[Array, "*examples"]


def _tolerance(dtype: np.dtype) -> float:
    return 1e-9 if dtype == np.float64 else 5e-7


def _normal_rule(edges: Float[Array, "*batch edges"], order: int) -> tuple[Array, Array]:
    """Gauss-Legendre nodes on each panel between sorted edges, and weights for a normal mean."""
    nodes, weights = (
        jnp.asarray(part, edges.dtype).reshape((1,) * edges.ndim + (-1,))
        for part in np.polynomial.legendre.leggauss(order)
    )
    half = jnp.diff(edges)[..., None] / 2
    z = edges[..., :-1, None] + half * (1 + nodes)
    weights = half * weights * jnp.exp(-(z**2) / 2) / (2 * np.pi) ** 0.5
    return z.reshape(*edges.shape[:-1], -1), weights.reshape(*edges.shape[:-1], -1)


def _merge(fixed: np.ndarray, places: Array, scale: Array) -> Array:
    """The `fixed` edges and `places`/`scale`, sorted and held to the range of the first."""
    reach = float(fixed[-1])
    inside = jnp.abs(places) < reach * jnp.abs(scale)
    moving = jnp.where(inside, places / jnp.where(inside, scale, 1), jnp.copysign(reach, places))
    steady = jnp.broadcast_to(jnp.asarray(fixed, moving.dtype), (*moving.shape[:-1], len(fixed)))
    return jnp.sort(jnp.concatenate([steady, moving], axis=-1))


@final
class NumericalRule(AbstractRule):
    function: Elementwise = eqx.field(static=True)
    kinks: tuple[float, ...] = eqx.field(static=True)

    def examples(self, std: PerExample) -> tuple[PerExample, PyTree]:
        size = min(std.size, _EXAMPLES_AT_ONCE)
        batches = jnp.pad(std.ravel(), (0, -std.size % size), mode="edge").reshape(-1, size)
        squares, coefficients, tails = (
            jnp.moveaxis(part, 0, -2)
            .reshape(*part.shape[1:-1], -1)[..., : std.size]
            .reshape(*part.shape[1:-1], *std.shape)
            for part in jax.lax.map(jax.checkpoint(self._expand), batches)
        )
        return root(squares), _Series(coefficients, tails, reciprocal(std))

    def pairs(self, one: Side, two: Side, pairs: Pairs) -> Pairs:
        return from_moments(one, two, pairs, *self._moments(self, one, two, pairs.gap))

    def with_other(self, other: "NumericalRule", one: Side, two: Side, pairs: Pairs) -> Block:
        """Between this function of the first example and another function of the second."""
        values, slopes = self._moments(other, one, two, pairs.gap)
        return Block(values, slopes * pairs.ntk)

    def _moments(self, other: "NumericalRule", one: Side, two: Side, gap: Array) -> Array:
        versine = gap * one.extras.inverse_std * two.extras.inverse_std
        moments, unresolved = _sum_series(one.extras, two.extras, 1 - versine)
        return jax.lax.cond(
            unresolved.any(),
            lambda: self._integrate_where(other, unresolved, one.std, two.std, versine, moments),
            lambda: moments,
        )

    def _edges(self, dtype: np.dtype) -> Array:
        return jnp.asarray(sorted({*_BEND_EDGES, *self.kinks}), dtype)

    def _expand(self, std: PerExample) -> tuple[Array, Array, Array]:
        """E[φ²], the coefficients, and the square roots of the tails as shares of the whole."""
        edges = _merge(_FINE_EDGES, self._edges(std.dtype)[None], std[:, None])
        z, weights = _normal_rule(edges, 12)
        samples = jnp.stack(value_and_slope(self.function, std[:, None] * z))
        weighted = samples * weights[None]
        squares = (samples * weighted).sum(axis=-1)

        def term(polynomials, n):
            previous, current = polynomials
            following = (z * current - jnp.sqrt(n) * previous) / jnp.sqrt(n + 1)
            return (current, following), (weighted * current[None]).sum(axis=-1)

        def block(carry, degrees):
            polynomials, tail = carry
            polynomials, coefficients = jax.lax.cond(
                (tail > _tolerance(std.dtype)).any(),
                lambda: jax.lax.scan(term, polynomials, degrees),
                lambda: (polynomials, jnp.zeros((_BLOCK_TERMS, *tail.shape), std.dtype)),
            )
            tail -= jax.lax.stop_gradient((coefficients**2).sum(axis=0) * reciprocal(squares))
            return (polynomials, tail), (coefficients, tail)

        whole = (squares > 0).astype(std.dtype)
        degrees = jnp.arange(_BLOCKS * _BLOCK_TERMS, dtype=std.dtype).reshape(_BLOCKS, -1)
        start = (jnp.zeros_like(z), jnp.ones_like(z)), whole
        _, (coefficients, tails) = jax.lax.scan(block, start, degrees)
        return squares[0], coefficients, root(jnp.concatenate([whole[None], tails]))

    def _integrate_where(
        self,
        other: "NumericalRule",
        chosen: Array,
        std1: Array,
        std2: Array,
        versine: Array,
        moments: Array,
    ) -> Array:
        """`moments`, with the chosen pairs replaced by direct integrals."""
        size = chosen.size
        (indices,) = jnp.nonzero(
            chosen.ravel(), size=size + -size % _PAIRS_AT_ONCE, fill_value=size
        )
        arguments = jnp.stack(jnp.broadcast_arrays(std1, std2, versine)).reshape(3, -1)

        @jax.checkpoint
        def batch(item):
            index, arguments = item
            return jax.lax.cond(
                index[0] < size,
                lambda: jax.vmap(functools.partial(self._integrate, other))(*arguments.T),
                lambda: jnp.zeros((_PAIRS_AT_ONCE, 2), moments.dtype),
            )

        batches = indices.reshape(-1, _PAIRS_AT_ONCE)
        integrals = jax.lax.map(batch, (batches, arguments.T.at[batches].get(mode="clip")))
        flat = moments.reshape(2, -1).at[:, indices].set(integrals.reshape(-1, 2).T, mode="drop")
        return flat.reshape(moments.shape)

    def _integrate(
        self, other: "NumericalRule", std1: Array, std2: Array, versine: Array
    ) -> Float[Array, " 2"]:
        """With u = std₁·z and v = along·z + across·e, the mean over e and then over z."""
        along, across = std2 * (1 - versine), std2 * root(versine * (2 - versine))
        edges = self._edges(std1.dtype)
        blurred = [
            kink + blur * across[None] for kink in other.kinks or (0,) for blur in _BLUR_EDGES
        ]
        places = jnp.concatenate([edges, other._edges(std1.dtype), *blurred])
        scales = jnp.where(jnp.arange(len(places)) < len(edges), std1, along)
        z, z_weights = _normal_rule(_merge(_COARSE_EDGES, places, scales), 8)
        first = value_and_slope(self.function, std1 * z)
        second = (_blurred_elu if other.function is jax.nn.elu else other._blurred)(
            along * z, across
        )
        return (z_weights[None] * jnp.stack(first) * jnp.stack(second)).sum(axis=1)

    def _blurred(self, mean: Float[Array, " nodes"], std: Array) -> tuple[Array, Array]:
        """E[φ] and E[φ′] of a normal variable."""
        mean, edges = mean[:, None], self._edges(mean.dtype)[None]
        e, weights = _normal_rule(_merge(_COARSE_EDGES, edges - mean, std), 8)
        values, slopes = value_and_slope(self.function, mean + std * e)
        return (weights * values).sum(axis=1), (weights * slopes).sum(axis=1)


def normal_mean(
    std: PerExample, *, function: Elementwise, kinks: tuple[float, ...], moment: Moment
) -> PerExample:
    """For an argument that is normal with mean 0."""
    edges = NumericalRule(function, kinks)._edges(std.dtype)
    z, weights = _normal_rule(_merge(_FINE_EDGES[::2], edges[None, None], std[..., None]), 8)
    return (weights * term_of_mean(function, std[..., None] * z, moment)).sum(axis=-1)


def _blurred_elu(mean: Float[Array, " nodes"], std: Array) -> tuple[Array, Array]:
    """The same in closed form. Among the named activations, only elu needs it often."""
    std = jnp.maximum(std, epsilon(std.dtype) ** 2)
    score = jnp.clip(mean, -(std + 40) * std, 40 * std) / std
    bell, above, shifted = jnp.exp(-(score**2) / 2), special.ndtr(score), score + std
    # E[exp(u), for u < 0], in the form that does not overflow.
    below = jnp.where(
        shifted > 0,
        bell * special.erfcx(jnp.abs(shifted) / 2**0.5) / 2,
        jnp.exp(jnp.minimum(mean + std**2 / 2, 0)) * special.ndtr(-shifted),
    )
    positive = mean * above + std * bell / (2 * np.pi) ** 0.5
    return positive + below - special.ndtr(-score), above + below


def _sum_series(
    one: _Series, two: _Series, correlation: Float[Array, "rows columns"]
) -> tuple[Float[Array, "2 rows columns"], Bool[Array, "rows columns"]]:
    """Both sums, and the pairs for which the terms left out may matter."""

    def unresolved(tail1, tail2, power):
        bound = jnp.maximum(tail1[0] * tail2[0], tail1[1] * tail2[1]) * jnp.abs(power)
        return bound > 2 * _tolerance(power.dtype)

    @jax.checkpoint
    def block(carry, item):
        total, power = carry
        first, second, tail1, tail2 = item

        def add():
            terms = first[-1] * second[-1]
            for n in reversed(range(_BLOCK_TERMS - 1)):
                terms = terms * correlation[None] + first[n] * second[n]
            return total + power[None] * terms, power * correlation**_BLOCK_TERMS

        # A power of 0 marks the tile as finished for all later blocks.
        go_on = unresolved(tail1, tail2, power).any()
        return jax.lax.cond(go_on, add, lambda: (total, jnp.zeros_like(power))), None

    start = jnp.zeros((2, *correlation.shape), correlation.dtype), jnp.ones_like(correlation)
    items = one.coefficients, two.coefficients, one.tails[:-1], two.tails[:-1]
    (total, power), _ = jax.lax.scan(block, start, items)
    return total, unresolved(one.tails[-1], two.tails[-1], power)
