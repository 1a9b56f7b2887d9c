"""Φ(z, c) = Σₖ zᵏ/(k + c) on 0 ≤ z < 1, in which a deep mode's time has a closed form.

K(z) = z^c·Φ(z, c) has the derivative z^(c−1)/(1 − z). With z = min(a, s)/max(a, s) and
p = 2 − 2/L, K grows at the constant rate L·s^p: below the target with c = 1 − p, and above it with
c = p. Everything here takes a mask `below` and serves both.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool
from numpy.polynomial import Chebyshev, Polynomial, polynomial

_SERIES_TERMS, _DEGREE = 64, 20
_GUESSES = 2048
# Beyond these logits of z, rounding cannot tell the function from its asymptote.
_LOWEST_LOGIT, _HIGHEST_LOGIT = -45.0, 45.0


class _Branch(NamedTuple):
    """Polynomials in 4z − 1 and 4(1 − z) − 1, and logits of z at equal steps of K's level."""

    order: np.ndarray
    near_zero: np.ndarray
    near_one: np.ndarray
    first_level: np.ndarray
    level_step: np.ndarray
    logits: np.ndarray


def _economized(series: np.ndarray) -> np.ndarray:
    fit = Chebyshev.interpolate(polynomial.polyval, _DEGREE, (0, 0.5), args=(series,))
    return fit.convert(kind=Polynomial, domain=(0, 0.5)).coef


def _branch(order: float) -> _Branch:
    k = np.arange(_SERIES_TERMS)
    near_zero = 1 / (k + order)
    # K = −log(1 − z) + a series in 1 − z, whose constant makes the two meet at one half.
    near_one = np.concatenate([[0], -np.cumprod((k[1:] - order) / k[1:]) / k[1:]])
    halfway = 0.5**order * polynomial.polyval(0.5, near_zero)
    near_one[0] = halfway - np.log(2) - polynomial.polyval(0.5, near_one)

    logits = np.linspace(_LOWEST_LOGIT, _HIGHEST_LOGIT, 16 * _GUESSES)
    z, rest = 1 / (1 + np.exp(-logits)), 1 / (1 + np.exp(logits))
    values = np.where(
        z < 0.5,
        z**order * polynomial.polyval(z, near_zero),
        polynomial.polyval(rest, near_one) - np.log(rest),
    )
    levels = np.arcsinh(values) if order < 0 else np.log(values)
    grid, step = np.linspace(levels[0], levels[-1], _GUESSES, retstep=True)
    tables = _economized(near_zero), _economized(near_one)
    return _Branch(
        np.array(order), *tables, grid[0], np.array(step), np.interp(grid, levels, logits)
    )


@functools.cache
def _branches(layers: int) -> tuple[_Branch, _Branch]:
    power = 2 - 2 / layers
    return _branch(1 - power), _branch(power)


def _pick(layers: int, below: Bool[Array, "..."], dtype: jnp.dtype, name: str) -> Array:
    return jnp.where(below, *(getattr(side, name).astype(dtype) for side in _branches(layers)))


def _horner(layers: int, below: Bool[Array, "..."], name: str, value: Array) -> Array:
    lower, upper = (getattr(side, name).astype(value.dtype) for side in _branches(layers))
    total = jnp.zeros_like(value)
    for one, other in zip(lower[::-1], upper[::-1], strict=True):
        total = total * (4 * value - 1) + jnp.where(below, one, other)
    return total


def lerch(
    layers: int, below: Bool[Array, "..."], z: Array, rest: Array, log_z: Array, log_rest: Array
) -> Array:
    """`rest` is 1 − z, which the caller knows to more digits than a subtraction would leave."""
    order, is_small = _pick(layers, below, z.dtype, "order"), z < 0.5
    large = _horner(layers, below, "near_one", rest) - log_rest
    large *= jnp.exp(-order * jnp.where(is_small, 0, log_z))
    return jnp.where(is_small, _horner(layers, below, "near_zero", z), large)


def split_logit(logit: Array) -> tuple[Array, Array, Array, Array]:
    """z, 1 − z and their logarithms, from one exponential and one logarithm."""
    is_large = logit > 0
    odds = jnp.exp(jnp.where(is_large, -logit, logit))
    major, log_major = 1 / (1 + odds), -jnp.log1p(odds)
    return (
        jnp.where(is_large, major, odds * major),
        jnp.where(is_large, odds * major, major),
        jnp.where(is_large, log_major, log_major + logit),
        jnp.where(is_large, log_major - logit, log_major),
    )


def solve(layers: int, below: Bool[Array, "..."], target: Array) -> Array:
    """The logit of z at which K is `target` (below), or log K is `target` (above)."""
    dtype = target.dtype
    order = _pick(layers, below, dtype, "order")
    ceiling = jnp.where(below, _HIGHEST_LOGIT, np.log(_HIGHEST_LOGIT)).astype(dtype)
    target = jnp.minimum(target, ceiling)
    weight, offset = jnp.where(below, target, 1), jnp.where(below, 0, target)

    level = jax.lax.stop_gradient(jnp.where(below, jnp.arcsinh(target), target))
    position = level - _pick(layers, below, dtype, "first_level")
    position /= _pick(layers, below, dtype, "level_step")
    cell = jnp.clip(position, 0, _GUESSES - 2).astype(jnp.int32)
    table = jnp.asarray(np.concatenate([side.logits for side in _branches(layers)]), dtype)
    index = cell + jnp.where(below, 0, _GUESSES).astype(jnp.int32)
    start, end = (table.at[index + ahead].get(mode="promise_in_bounds") for ahead in (0, 1))
    logit = start + (position - cell.astype(dtype)) * (end - start)

    def newton(logit: Array, _: None) -> tuple[Array, None]:
        parts = split_logit(logit)
        wanted = weight * jnp.exp(offset - order * parts[2])
        return logit - (lerch(layers, below, *parts) - wanted), None

    # Each step doubles the digits, of the derivatives too.
    return jax.lax.scan(newton, logit, length=2)[0]
