"""E[φ(u)φ(v)] and E[φ′(u)φ′(v)] for any elementwise φ.

Mehler's formula gives each as Σ aₙ(std₁)·aₙ(std₂)·ρⁿ, with aₙ one example's Hermite coefficients.
By Parseval and Cauchy-Schwarz, the terms from n on add at most √(tail₁·tail₂)·|ρ|ⁿ, where a tail is
the mean square that earlier coefficients leave. The sum stops when that is negligible. Pairs for
which it never is (nearly parallel, under a kinked or saturated φ) are integrated directly, or
interpolated between such integrals where they are many.
"""

import functools
import math
from typing import NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special
from jaxtyping import Array, Bool, Float, PyTree

from ...._device.precision import MATMUL_PRECISION, epsilon
from ...._device.tiles import by_device
from .activations import from_moments
from .base import AbstractRule, Block, Pairs, PerExample, Side, reciprocal, root
from .interpolation import interpolate, least_points
from .kinks import Elementwise, Moment, term_of_mean, value_and_slope

_BLOCKS, _BLOCK_TERMS = 32, 16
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


def _grid_orders(dtype: np.dtype) -> tuple[int, int, int]:
    """Nodes along the size, the distance and the direction of `_interpolate_where`."""
    return (12, 12, 12) if dtype == np.float64 else (8, 8, 8)


def _normal_rule(edges: Float[Array, "*batch edges"], order: int) -> tuple[Array, Array]:
    """Gauss-Legendre nodes on each panel between sorted edges, and weights for a normal mean."""
    nodes, weights = (
        jnp.asarray(part, edges.dtype).reshape((1,) * edges.ndim + (-1,))
        for part in np.polynomial.legendre.leggauss(order)
    )
    z, weights = _on_panel(edges[..., :-1, None], edges[..., 1:, None], nodes, weights)
    return z.reshape(*edges.shape[:-1], -1), weights.reshape(*edges.shape[:-1], -1)


def _on_panel(low: Array, high: Array, node: Array, weight: Array) -> tuple[Array, Array]:
    half = (high - low) / 2
    z = low + half * (1 + node)
    return z, half * weight * jnp.exp(-(z**2) / 2) / (2 * np.pi) ** 0.5


def _held(reach: float, places: Array, scale: Array) -> Array:
    inside = jnp.abs(places) < reach * jnp.abs(scale)
    return jnp.where(inside, places / jnp.where(inside, scale, 1), jnp.copysign(reach, places))


def _merge(fixed: np.ndarray, places: Array, scale: Array) -> Array:
    """The `fixed` edges and `places`/`scale`, sorted and held to the range of the first."""
    moving = _held(float(fixed[-1]), places, scale)
    steady = jnp.broadcast_to(jnp.asarray(fixed, moving.dtype), (*moving.shape[:-1], len(fixed)))
    return jnp.sort(jnp.concatenate([steady, moving], axis=-1))


@final
class NumericalRule(AbstractRule):
    function: Elementwise = eqx.field(static=True)
    kinks: tuple[float, ...] = eqx.field(static=True)

    def examples(self, std: PerExample) -> tuple[PerExample, PyTree]:
        size = min(std.size, by_device(cpu=32, accelerator=4096))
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
        arguments = jnp.stack(jnp.broadcast_arrays(one.std, two.std, versine)).reshape(3, -1)
        is_large = unresolved.size >= least_points(_grid_orders(moments.dtype))
        resolve = _interpolate_where if is_large else _integrate_where
        return jax.lax.cond(
            unresolved.any(),
            functools.partial(resolve, self, other),
            lambda _, __, moments: moments,
            unresolved.ravel(),
            arguments,
            moments.reshape(2, -1),
        ).reshape(moments.shape)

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
            return (current, following), current

        def project(polynomials, degrees):
            polynomials, each = jax.lax.scan(term, polynomials, degrees)
            # A product adds its terms in a row, so several short ones round less than one long one.
            parts = (part.reshape(len(part), len(std), 6, -1) for part in (each, weighted))
            sums = jnp.einsum("necz,pecz->npec", *parts, precision=MATMUL_PRECISION)
            return polynomials, sums.sum(axis=-1)

        def block(carry, degrees):
            polynomials, tail = carry
            polynomials, coefficients = jax.lax.cond(
                (tail > _tolerance(std.dtype)).any(),
                lambda: project(polynomials, degrees),
                lambda: (polynomials, jnp.zeros((_BLOCK_TERMS, *tail.shape), std.dtype)),
            )
            tail -= jax.lax.stop_gradient((coefficients**2).sum(axis=0) * reciprocal(squares))
            return (polynomials, tail), (coefficients, tail)

        whole = (squares > 0).astype(std.dtype)
        degrees = jnp.arange(_BLOCKS * _BLOCK_TERMS, dtype=std.dtype).reshape(_BLOCKS, -1)
        start = (jnp.zeros_like(z), jnp.ones_like(z)), whole
        _, (coefficients, tails) = jax.lax.scan(block, start, degrees)
        return squares[0], coefficients, root(jnp.concatenate([whole[None], tails]))

    def _integrate(
        self, other: "NumericalRule", std1: Array, along: Array, across: Array
    ) -> tuple[Float[Array, "2 pairs"], Float[Array, "2 pairs"]]:
        """With u = std₁·z and v = along·z + across·e, the mean over e and then over z.

        Also the most that the means could be, by Cauchy-Schwarz.
        """
        std1, along, across = std1[:, None], along[:, None], across[:, None]
        own, others = (jnp.tile(rule._edges(std1.dtype), (len(std1), 1)) for rule in (self, other))
        blurred = [kink + blur * across for kink in other.kinks or (0,) for blur in _BLUR_EDGES]
        places = jnp.concatenate([own, others, *blurred], axis=1)
        scales = jnp.where(jnp.arange(places.shape[1])[None] < own.shape[1], std1, along)
        z, z_weights = _normal_rule(_merge(_COARSE_EDGES, places, scales), 8)
        first = jnp.stack(value_and_slope(self.function, std1 * z))
        second = jnp.stack(other._blurred(along * z, across))
        means, *squares = (
            (z_weights[None] * product).sum(axis=2)
            for product in (first * second, first**2, second**2)
        )
        return means, root(squares[0]) * root(squares[1])

    def _blurred(
        self, mean: Float[Array, "pairs nodes"], std: Float[Array, "pairs 1"]
    ) -> tuple[Array, Array]:
        """E[φ] and E[φ′] of a normal variable."""
        if self.function is jax.nn.elu:
            return _blurred_elu(mean, std)
        reach = float(_COARSE_EDGES[-1])
        moving = _held(reach, self._edges(mean.dtype)[:, None, None] - mean[None], std[None])
        rule = jnp.asarray(np.stack(np.polynomial.legendre.leggauss(8), axis=1), mean.dtype)

        # Walking from edge to edge needs no sort, and skips the edges that are out of reach.
        def add_panel(low: Array, totals: tuple[Array, Array]) -> tuple[Array, tuple]:
            high = jnp.full_like(low, reach)
            for edge in (*_COARSE_EDGES[1:-1].tolist(), *moving):
                high = jnp.where((low < edge) & (edge < high), edge, high)

            def add_node(totals: tuple[Array, Array], node: Array) -> tuple[tuple, None]:
                e, weight = _on_panel(low, high, *node)
                value, slope = value_and_slope(self.function, mean + std * e)
                return (totals[0] + weight * value, totals[1] + weight * slope), None

            return high, jax.lax.scan(add_node, totals, rule)[0]

        def walk(state: tuple, _: None) -> tuple[tuple, None]:
            is_open = (state[0] < reach).any()
            return jax.lax.cond(is_open, add_panel, lambda *state: state, *state), None

        start = jnp.full_like(mean, -reach), (jnp.zeros_like(mean), jnp.zeros_like(mean))
        return jax.lax.scan(walk, start, length=len(moving) + len(_COARSE_EDGES) - 1)[0][1]


def _integrate_where(
    one: NumericalRule,
    other: NumericalRule,
    chosen: Bool[Array, " pairs"],
    arguments: Float[Array, "3 pairs"],
    moments: Float[Array, "2 pairs"],
) -> Float[Array, "2 pairs"]:
    """`moments`, with direct integrals at the chosen pairs of (std₁, std₂, versine)."""
    size, at_once = chosen.size, min(chosen.size, by_device(cpu=16, accelerator=4096))
    (indices,) = jnp.nonzero(chosen, size=size + -size % at_once, fill_value=size)

    def integrate(std1: Array, std2: Array, versine: Array) -> Array:
        along, across = std2 * (1 - versine), std2 * root(versine * (2 - versine))
        return one._integrate(other, std1, along, across)[0].T

    @jax.checkpoint
    def batch(item):
        index, arguments = item
        return jax.lax.cond(
            index[0] < size,
            lambda: integrate(*arguments.T),
            lambda: jnp.zeros((at_once, 2), moments.dtype),
        )

    batches = indices.reshape(-1, at_once)
    integrals = jax.lax.map(batch, (batches, arguments.T.at[batches].get(mode="clip")))
    return moments.at[:, indices].set(integrals.reshape(-1, 2).T, mode="drop")


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _interpolate_where(
    one: NumericalRule, other: NumericalRule, chosen: Array, arguments: Array, moments: Array
) -> Float[Array, "2 pairs"]:
    """The same, from a few integrals wherever many pairs are alike.

    A kink gives the moments a cone's point where the angle and log(std₁/std₂) are both 0. In polar
    coordinates around that point, they are smooth.
    """
    std1, std2, versine = arguments
    is_obtuse = versine > 1
    sine, log_ratio = root(versine * (2 - versine)), jnp.log(std1 / std2)
    # Under one function the two examples may change places.
    log_ratio = jnp.abs(log_ratio) if one == other else log_ratio
    slant = sine / jnp.abs(1 - versine)
    points = jnp.log(std1 * std2) / 2, jnp.hypot(log_ratio, slant), jnp.arctan2(log_ratio, slant)

    def sample(nodes: Array, inside: Array) -> tuple[Array, Array]:
        log_size, distance, direction = nodes
        log_ratio, slant = distance * jnp.sin(direction), jnp.abs(distance * jnp.cos(direction))
        along = jnp.exp(log_size - log_ratio / 2) / jnp.hypot(1, slant)
        sign = jnp.where((inside & is_obtuse).any(), -1, 1).astype(along.dtype)
        arguments = jnp.stack([jnp.exp(log_size + log_ratio / 2), sign * along, along * slant])
        at_once = by_device(cpu=math.gcd(len(along), 16), accelerator=len(along))
        batches = arguments.reshape(3, -1, at_once).swapaxes(0, 1)
        means, sizes = jax.lax.map(lambda batch: one._integrate(other, *batch), batches)
        return means.swapaxes(0, 1).reshape(2, -1), sizes.swapaxes(0, 1).reshape(2, -1)

    groups, dtype = jnp.where(chosen, is_obtuse.astype(jnp.int32), -1), moments.dtype
    moments, left = interpolate(
        sample, jnp.stack(points), groups, moments, _grid_orders(dtype), _tolerance(dtype)
    )
    integrate = functools.partial(_integrate_where, one, other, left, arguments)
    return jax.lax.cond(left.any(), integrate, lambda moments: moments, moments)


@_interpolate_where.defjvp
def _derivative_of_integrals(
    one: NumericalRule, other: NumericalRule, primals: tuple, tangents: tuple
) -> tuple[Array, Array]:
    """A polynomial on a thin box says little about the slope across it."""
    integrate = functools.partial(_integrate_where, one, other, primals[0])
    return jax.jvp(integrate, primals[1:], tangents[1:])


def normal_mean(
    std: PerExample, *, function: Elementwise, kinks: tuple[float, ...], moment: Moment
) -> PerExample:
    """For an argument that is normal with mean 0."""
    edges = NumericalRule(function, kinks)._edges(std.dtype)
    z, weights = _normal_rule(_merge(_FINE_EDGES[::2], edges[None, None], std[..., None]), 8)
    return (weights * term_of_mean(function, std[..., None] * z, moment)).sum(axis=-1)


def _blurred_elu(mean: Array, std: Array) -> tuple[Array, Array]:
    """`_blurred` in closed form."""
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
