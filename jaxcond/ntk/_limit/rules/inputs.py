"""The kernels with which a network starts: of features, of tokens, and of dropout masks."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ...._device.precision import MATMUL_PRECISION
from ...._device.tiles import by_device, even_size
from .base import Block, Pairs, PerExample, reciprocal, root

# Where 1 − |correlation| is below this, a matrix product has lost too many of its digits.
_NEARLY_PARALLEL = 2.0**-8
_FEW_FEATURES = 8
_DIFFERENCES_AT_ONCE = 2**27


def feature_std(x: Float[Array, "features positions n"]) -> PerExample:
    return root((x**2).mean(axis=0))


def mean_products(x1: Array, x2: Array) -> Array:
    """The mean over the first axis of a product, whose other axes broadcast."""
    if len(x1) > _FEW_FEATURES:
        return jnp.einsum("fpqrc,fpqrc->pqrc", x1, x2, precision=MATMUL_PRECISION) / len(x1)
    products = [first * second for first, second in zip(x1 / len(x1), x2, strict=True)]
    return functools.reduce(jnp.add, products)


def feature_block(x1: Array, x2: Array) -> Block:
    return Block(mean_products(x1, x2), jnp.zeros(()))


def feature_pairs(
    x1: Array, std1: Array, index1: Array, x2: Array, std2: Array, index2: Array
) -> Pairs:
    """For features without positions, exact to rounding even between nearly equal examples."""
    x1, x2 = (x[:, 0, 0] / len(x) ** 0.5 for x in (x1, x2))
    std1, std2, same = std1[0, 0], std2[0, 0], (index1 == index2)[0, 0]
    if x1.shape[-1] == 1 and x2.shape[-2] == 1:
        gap = _gap_by_product(x1[..., 0].T, x2[:, 0].T, std1, std2, same)
    else:
        opposed = (x1 * x2).sum(axis=0) < 0
        directions = x1 * reciprocal(std1)[None], x2 * reciprocal(std2)[None]
        gap = std1 * std2 * _versine(*directions, opposed)
    return Pairs(gap[None, None], jnp.zeros(()))


def _versine(direction1: Array, direction2: Array, opposed: Array) -> Array:
    """1 − cosine between unit vectors, which lie along the first axis."""
    aligned = jnp.where(opposed[None], -direction2, direction2)
    folded = ((aligned - direction1) ** 2).sum(axis=0) / 2
    return jnp.where(opposed, 2 - folded, folded)


def _gap_by_product(
    x1: Array, x2: Array, std1: Array, std2: Array, same: Bool[Array, "rows columns"]
) -> Float[Array, "rows columns"]:
    """‖x₁‖‖x₂‖ − x₁·x₂, taken from differences of directions where the subtraction cancels."""
    most = std1 * std2
    products = jnp.matmul(x1, x2.T, precision=MATMUL_PRECISION)
    gap = jnp.where(same, 0, most - products)
    close = (jnp.abs(products) > (1 - _NEARLY_PARALLEL) * most) & ~same

    def refined() -> Array:
        directions = (x2.T * reciprocal(std2))[:, None]
        # A CPU skips each row that needs nothing. An accelerator waits for the host at a branch.
        size = even_size(len(x1), by_device(cpu=1, accelerator=_DIFFERENCES_AT_ONCE // x2.size))

        def grouped(rows: Array) -> Array:
            return jnp.pad(rows, ((0, -len(rows) % size), (0, 0))).reshape(-1, size, rows.shape[1])

        @jax.checkpoint
        def of_group(group: tuple[Array, Array, Array]) -> Array:
            rows, opposed, needed = group
            return jax.lax.cond(
                needed.any(),
                lambda: _versine(rows.T[:, :, None], directions, opposed),
                lambda: jnp.zeros((size, len(x2)), gap.dtype),
            )

        groups = jax.tree.map(grouped, (x1 * reciprocal(std1), products < 0, close))
        versines = jax.lax.map(of_group, groups).reshape(-1, len(x2))[: len(x1)]
        return jnp.where(close, most * versines, gap)

    return jax.lax.cond(close.any(), refined, lambda: gap)


def token_block(rows1: Array, rows2: Array) -> Block:
    """The products of one-hot vectors. A row of a table that does not exist is NaN."""
    return Block(jnp.where(rows1 == rows2, 1, 0 * (rows1 + rows2)), jnp.zeros(()))


def mask_block(
    means: Array, spread: Array, key1: Array, key2: Array, *, positions: int, full: bool
) -> Block:
    """Two dropout masks are equal under one key at one position, and else independent."""
    same = (key1 == key2).all(axis=0)
    if full:
        same &= jnp.eye(positions, dtype=bool)[:, :, None, None]
    return Block(means + jnp.where(same, spread, 0), jnp.zeros(()))
