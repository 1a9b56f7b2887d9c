"""A first layer whose few weights are not normal, and so do not add up to a Gaussian.

Its activation's kernels are means over a fixed, evenly spread set of units, drawn from the real
law. They are therefore positive semidefinite, and the same in every call.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import special

from ...._device.precision import MATMUL_PRECISION
from .base import Block, PerExample
from .inputs import mean_products
from .kinks import Elementwise, Moment, term_of_mean, value_and_slope

Quantiles = tuple[float, ...] | None
Units = Float[Array, "batches units weights"]

_BATCHES, _BATCH_UNITS = 32, 256


@functools.lru_cache(maxsize=16)
def even_units(laws: tuple[Quantiles, ...]) -> Float[np.ndarray, "batches units weights"]:
    """Sobol points, with each weight of mean 0 and variance 1. A law of `None` is normal."""
    from scipy.stats import qmc  # It takes a third of a second to import.

    count = _BATCHES * _BATCH_UNITS
    shares = qmc.Sobol(len(laws), scramble=False).random(count) + 0.5 / count
    columns = [_inverse(law, share) for law, share in zip(laws, shares.T, strict=True)]
    units = np.stack([(column - column.mean()) / column.std() for column in columns], axis=-1)
    return units.reshape(_BATCHES, _BATCH_UNITS, -1)


def _inverse(quantiles: Quantiles, shares: np.ndarray) -> np.ndarray:
    if quantiles is None:
        return special.ndtri(shares)
    first, second, *_, last_but_one, last = quantiles
    values = [1.5 * first - 0.5 * second, *quantiles, 1.5 * last - 0.5 * last_but_one]
    return np.interp(shares, [0, *(np.arange(len(quantiles)) + 0.5) / len(quantiles), 1], values)


def stacked(*loadings: Array) -> Array:
    return jnp.concatenate(loadings)


def _sums(units: Array, loadings: Array) -> Array:
    return jnp.tensordot(units, loadings, 1, precision=MATMUL_PRECISION)


def sampled_mean(
    units: Units, loadings: Array, *, function: Elementwise, moment: Moment
) -> PerExample:
    """`loadings` are the factors of each weight in the activation's argument."""
    means = jax.lax.map(
        lambda batch: term_of_mean(function, _sums(batch, loadings), moment).mean(0), units
    )
    return means.mean(axis=0)


def sampled_block(
    units: Units, loadings1: Array, loadings2: Array, block: Block, *, function: Elementwise
) -> Block:
    @jax.checkpoint
    def add(total: tuple[Array, ...], batch: Array) -> tuple[tuple[Array, ...], None]:
        one, two = (
            value_and_slope(function, _sums(batch, each)) for each in (loadings1, loadings2)
        )
        return jax.tree.map(lambda sum_, a, b: sum_ + mean_products(a, b), total, one, two), None

    values, slopes = jax.lax.scan(add, (jnp.zeros_like(block.ntk),) * 2, units)[0]
    return Block(values / len(units), slopes / len(units) * block.ntk)
