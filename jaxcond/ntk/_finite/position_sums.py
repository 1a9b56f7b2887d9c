"""The kernel of weights that are applied at many positions, by the cheaper of two sums.

With Jacobians Σₜ gₜ ⊗ aₜ, an entry of the kernel is Σₜₛ (aₜ·a′ₛ)(gₜ·g′ₛ). Summing over pairs of
positions like this costs T²·(inputs + units) for each pair of examples, and forms no Jacobian.
Summing over the Jacobians' entries costs inputs·units, which is less for long sequences.
"""

import functools
import math
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..._device.sharding import spread
from ..._device.tiles import by_device, even_size
from .tiling import assemble_tiles, block_tile

# Costs, in multiply-adds of a large matrix product, as measured on a CPU: that of weighting and
# summing an entry of a Gram matrix, and that of writing and reading an entry of a Jacobian.
_GRAM_ENTRY_COST = 64
_JACOBIAN_ENTRY_COST = 256
# The side of the largest Gram matrix of positions, which bounds the memory that they take.
_MOST_GRAM_ROWS = 4096
# Each slice of a Jacobian is added to the whole kernel, so it must not be too narrow.
_LEAST_SLICE_COLUMNS = 1024


@final
class PositionFactor(eqx.Module):
    """Jacobians Σₜ `cotangents[i]`ₜ ⊗ `inputs`ₜ, where i counts the leaves of the parameters.

    Integer inputs stand for one-hot vectors of `input_size` numbers, and -1 for a zero vector.
    """

    inputs: Float[Array, "*examples positions input"] | Int[Array, "*examples positions"]
    cotangents: dict[int, Float[Array, "*examples outputs positions _"]]
    input_size: int = eqx.field(static=True)

    @property
    def outputs(self) -> int:
        return next(iter(self.cotangents.values())).shape[-3]

    @property
    def positions(self) -> int:
        return next(iter(self.cotangents.values())).shape[-2]

    @property
    def is_lookup(self) -> bool:
        return jnp.issubdtype(self.inputs.dtype, jnp.integer)


def position_kernel(
    left: PositionFactor, right: PositionFactor, rows: int
) -> Float[Array, "rows columns"]:
    """The kernel between two batches. With one row an example, its mean over outputs."""
    kernel_by = _by_pairs if _pairs_are_cheaper(left, right, rows) else _by_jacobians
    return kernel_by(left, right, rows) / (left.outputs // rows)


def _pairs_are_cheaper(left: PositionFactor, right: PositionFactor, rows: int) -> bool:
    n1, n2, outputs, positions = len(left.inputs), len(right.inputs), left.outputs, left.positions
    units = sum(cotangents.shape[-1] for cotangents in left.cotangents.values())
    if rows * positions > _MOST_GRAM_ROWS:
        return False
    read = 1 if left.is_lookup else left.input_size
    grams = read + rows * outputs * units + rows**2 * _GRAM_ENTRY_COST
    forming = outputs * units * (positions * read + left.input_size * _JACOBIAN_ENTRY_COST)
    contracting = rows * outputs * units * left.input_size
    formed = n1 if left is right else n1 + n2
    return n1 * n2 * positions**2 * grams <= formed * forming + n1 * n2 * contracting


def _by_pairs(left: PositionFactor, right: PositionFactor, rows: int) -> Array:
    tile = by_device(cpu=256, accelerator=_MOST_GRAM_ROWS) // (rows * left.positions)
    block_of = functools.partial(_block_of_pairs, rows=rows)
    first = _without_offset(left)
    second = first if left is right else _without_offset(right)
    return assemble_tiles(block_of, first, second, tile, rows)


def _without_offset(factor: PositionFactor) -> PositionFactor:
    """The same Jacobians, as (Σₜ gₜ) ⊗ aₚ + Σₜ gₜ ⊗ (aₜ − aₚ), with aₚ the shortest input.

    An offset that all inputs share cancels where a model normalises over positions. Left in the
    Gram matrix, it would multiply the rounding error by its square.
    """
    if factor.is_lookup:
        return factor
    shortest = jnp.argmin(jnp.sum(factor.inputs**2, axis=2), axis=1)[:, None, None]
    is_shortest = jnp.arange(factor.positions)[None, :, None] == shortest
    offset = jnp.take_along_axis(factor.inputs, shortest, axis=1)
    cotangents = {
        leaf: jnp.where(is_shortest[:, None], each.sum(axis=2, keepdims=True), each)
        for leaf, each in factor.cotangents.items()
    }
    inputs = jnp.where(is_shortest, offset, factor.inputs - offset)
    return PositionFactor(inputs, cotangents, factor.input_size)


def _block_of_pairs(left: PositionFactor, right: PositionFactor, rows: int) -> Array:
    left = spread(left)
    n1, n2, positions = len(left.inputs), len(right.inputs), left.positions

    def gram(first: Array, second: Array) -> Float[Array, "n1 _ positions n2 _ positions"]:
        product = jnp.inner(*(side.reshape(-1, side.shape[-1]) for side in (first, second)))
        return product.reshape(*first.shape[:-1], *second.shape[:-1])

    def by_row(cotangents: Array) -> Float[Array, "examples rows positions _"]:
        # For their mean, the outputs are summed along with the units.
        ordered = cotangents.swapaxes(1, 2) if rows == 1 else cotangents
        return ordered.reshape(len(cotangents), rows, positions, -1)

    if left.is_lookup:
        tokens = left.inputs.reshape(n1, 1, positions, 1, 1, 1)
        inputs = (tokens == right.inputs.reshape(1, 1, 1, n2, 1, positions)) & (tokens >= 0)
    else:
        inputs = gram(left.inputs[:, None], right.inputs[:, None])
    first, *others = (
        gram(by_row(left.cotangents[leaf]), by_row(right.cotangents[leaf]))
        for leaf in left.cotangents
    )
    cotangents = sum(others, first)
    products = inputs.astype(cotangents.dtype) * cotangents
    # One axis at a time, so that the larger sum runs along whole rows.
    products = products.reshape(n1 * rows, positions, -1).sum(axis=1)
    return products.reshape(n1 * rows, n2 * rows, positions).sum(axis=2)


def _by_jacobians(left: PositionFactor, right: PositionFactor, rows: int) -> Array:
    first, *others = (_by_slices(left, right, leaf, rows) for leaf in left.cotangents)
    return sum(others, first)


def _by_slices(left: PositionFactor, right: PositionFactor, leaf: int, rows: int) -> Array:
    """One weight's kernel, from its Jacobians for a few units at a time."""
    n1, outputs, _, units = left.cotangents[leaf].shape
    n2 = len(right.inputs)
    numbers = by_device(cpu=2**22, accelerator=2**26)
    columns = max(numbers // (max(n1, n2) * outputs), _LEAST_SLICE_COLUMNS)
    size = even_size(units, columns // left.input_size)
    tile = block_tile(rows) if left is right else max(n1, n2)

    def jacobian(side: PositionFactor, index: Array) -> Array:
        start = jnp.minimum(index * size, units - size)
        cotangents = jax.lax.dynamic_slice_in_dim(side.cotangents[leaf], start, size, axis=3)
        # The last slice may overlap its neighbour.
        is_new = start + jnp.arange(size) >= index * size
        cotangents = jnp.where(is_new[None, None, None], cotangents, 0)
        return _jacobians(side, cotangents).reshape(len(cotangents), rows, -1)

    def block_of(first: Array, second: Array) -> Array:
        first, second = (part.reshape(len(part) * rows, -1) for part in (spread(first), second))
        return jnp.inner(first, second)

    @jax.checkpoint
    def add_slice(kernel: Array, index: Array) -> tuple[Array, None]:
        part = jacobian(left, index)
        other = part if left is right else jacobian(right, index)
        return kernel + assemble_tiles(block_of, part, other, tile, rows), None

    empty = jnp.zeros((n1 * rows, n2 * rows), left.cotangents[leaf].dtype)
    return jax.lax.scan(add_slice, empty, jnp.arange(math.ceil(units / size)))[0]


def _jacobians(
    side: PositionFactor, cotangents: Float[Array, "examples outputs positions units"]
) -> Float[Array, "examples outputs _ _"]:
    if not side.is_lookup:
        return jnp.einsum("notu,nti->noui", cotangents, side.inputs)
    # It drops the positions that are marked -1.
    add_rows = functools.partial(jax.ops.segment_sum, num_segments=side.input_size)
    return jax.vmap(jax.vmap(add_rows, (0, None)))(cotangents, side.inputs)
