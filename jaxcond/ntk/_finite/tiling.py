"""A kernel put together from the blocks between tiles of examples."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree

from ..._device.precision import is_floating
from ..._device.tiles import by_device, even_size


class Tiling(NamedTuple):
    """Equal tiles of examples. The last overlaps its neighbour: padding could give NaN."""

    examples: int
    tiles: int
    size: int
    tile_from: Callable[[ArrayLike], PyTree]

    @staticmethod
    def of(arrays: PyTree, tile: int, prepare: Callable = lambda part: part) -> "Tiling":
        """Tiles along the first axis of `arrays`. `prepare` is applied to each when it is used."""
        examples = count_examples(arrays)
        size = even_size(examples, tile)

        def tile_from(start: ArrayLike) -> PyTree:
            return prepare(
                jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, start, size), arrays)
            )

        return Tiling(examples, math.ceil(examples / size), size, tile_from)

    def start(self, index: ArrayLike) -> Array:
        return jnp.minimum(index * self.size, self.examples - self.size)


def count_examples(arrays: PyTree) -> int:
    return len(jax.tree.leaves(arrays)[0])


def block_tile(rows: int) -> int:
    """How many examples, of `rows` rows each, make a block that suits the device."""
    return max(by_device(cpu=320, accelerator=8192) // rows, 1)


def odd_tile(examples: int, most: int) -> int:
    """A size that gives an odd number of tiles, with which `assemble` computes no block twice."""
    return math.ceil(examples / (math.ceil(examples / max(most, 1)) | 1))


def assemble(
    block_of: Callable[[PyTree, PyTree], Array],
    left: Tiling,
    right: Tiling,
    rows: int,
    dtype: jnp.dtype,
) -> Float[Array, "rows columns"]:
    """The kernel, with `rows` rows an example. It is symmetric if `left` is `right`."""
    symmetric = left is right
    if left.tiles == right.tiles == 1:
        whole = left.tile_from(0)
        return block_of(whole, whole if symmetric else right.tile_from(0))

    # The checkpoints keep a gradient of the kernel from storing every tile's factors.
    @jax.checkpoint
    def fill_row(kernel: Array, index: Array) -> tuple[Array, None]:
        start = left.start(index)
        tile = left.tile_from(start)

        @jax.checkpoint
        def fill_block(kernel: Array, offset: Array) -> tuple[Array, None]:
            other = right.start((index + offset) % right.tiles)
            block = block_of(tile, right.tile_from(other))
            corner = start * rows, other * rows
            if symmetric:
                kernel = jax.lax.dynamic_update_slice(kernel, block.T, corner[::-1])
            return jax.lax.dynamic_update_slice(kernel, block, corner), None

        # Going half way round from each tile meets every pair, in a loop of fixed length.
        offsets = right.tiles // 2 + 1 if symmetric else right.tiles
        return jax.lax.scan(fill_block, kernel, jnp.arange(offsets))

    empty = jnp.zeros((left.examples * rows, right.examples * rows), dtype)
    return jax.lax.scan(fill_row, empty, jnp.arange(left.tiles))[0]


def assemble_tiles(
    block_of: Callable[[PyTree, PyTree], Array], left: PyTree, right: PyTree, tile: int, rows: int
) -> Float[Array, "rows columns"]:
    """`assemble` for arrays that are all at hand, in tiles of at most `tile` examples."""
    dtype = jnp.result_type(*filter(is_floating, jax.tree.leaves(left)))
    if left is right:
        tiling = Tiling.of(left, odd_tile(count_examples(left), tile))
        return assemble(block_of, tiling, tiling, rows, dtype)
    return assemble(block_of, Tiling.of(left, tile), Tiling.of(right, tile), rows, dtype)
