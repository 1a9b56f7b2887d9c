"""The kernel between two batches of factors."""

import functools

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._device.sharding import spread
from .position_sums import position_kernel
from .structure import Factor, Factors
from .tiling import assemble_tiles, count_examples


def contract(
    left: Factors, right: Factors, rows: int, tile: int | None = None
) -> Float[Array, "rows columns"]:
    """The kernel, with `rows` rows an example. It is symmetric if `left` is `right`.

    The factors that have no positions are contracted `tile` examples at a time, or all at once.
    """
    kernels = [
        position_kernel(*pair, rows) for pair in zip(left.repeated, right.repeated, strict=True)
    ]
    if left.single:
        tile = tile or max(count_examples(left), count_examples(right))
        block_of = functools.partial(_block, rows=rows)
        kernels.append(assemble_tiles(block_of, left.single, right.single, tile, rows))
    return sum(kernels[1:], kernels[0])


def _block(left: list[Factor], right: list[Factor], rows: int) -> Array:
    first, *others = (_contribution(*pair, rows) for pair in zip(spread(left), right, strict=True))
    return sum(others, first)


def _contribution(left: Factor, right: Factor, rows: int) -> Array:
    """The kernel of one factor's parameters. With one row an example, its mean over outputs."""
    n1, outputs, size = left.cotangents.shape
    n2, summed = len(right.cotangents), outputs // rows
    a1, a2 = (jnp.concatenate(list(side.inputs.values()), axis=-1) for side in (left, right))
    if a1.ndim == 3:
        grams = jnp.einsum("ick,jck->ijc", a1, a2)
        if rows == 1:
            shares = jnp.einsum("ioc,joc->ijc", left.cotangents, right.cotangents)
            return jnp.sum(grams * shares, axis=2) / outputs
        weighted = grams[:, :, None] * right.cotangents[None]
        product = jnp.einsum("ioc,ijpc->iojp", left.cotangents, weighted)
        return product.reshape(n1 * rows, n2 * rows)
    g1, g2 = (
        side.cotangents.reshape(n * rows, summed * size) for side, n in ((left, n1), (right, n2))
    )
    inputs = jnp.repeat(jnp.inner(a1, a2) / summed, rows, axis=1)
    product = jnp.inner(g1, g2).reshape(n1, rows, n2 * rows) * inputs[:, None, :]
    return product.reshape(n1 * rows, n2 * rows)
