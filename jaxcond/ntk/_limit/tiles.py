"""Filling both kernels of a schedule, a tile at a time."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._device.memory import require_memory
from ..._device.precision import is_floating
from ..._device.sharding import spread
from ..._device.tiles import by_device, cover, even_size
from ..._jaxpr.compiling import jit
from .passes import Sides, sides_of, tile_of
from .rules.base import Block
from .schedule import Schedule

_LEAST_COLUMNS = 32
_LEAST_LANES = 8
_MOST_EXAMPLES_AT_ONCE = 8192
# Up to this many numbers, what the pairs need of each example is computed once and kept.
_KEPT_ENTRIES = 2**27
_TILE_ENTRIES = 2**24
_LIVE_ARRAYS = 10

_cut = jax.lax.dynamic_slice_in_dim


def require_room(schedule: Schedule, dtype: np.dtype) -> None:
    entries = max(schedule.entries(own=True), schedule.entries(own=False))
    require_memory(
        _LIVE_ARRAYS * entries * dtype.itemsize,
        f"The kernel of one pair of examples, with {entries:,} pairs of positions,",
        "Use smaller examples, or flatten them in place of pooling.",
    )


def _pairs_at_once(schedule: Schedule, *, own: bool) -> int:
    room, entries = by_device(cpu=2**17, accelerator=2**24), schedule.entries(own=own)
    # A few lanes would fill no vector register. With one, the positions of a large image do.
    return max(room // entries, _LEAST_LANES) if entries <= room else 1


@functools.partial(jit, static_argnums=(0, 4, 5))
def fill_kernels(
    schedule: Schedule,
    numbers: list,
    x1: list[Array],
    x2: list[Array] | None,
    dtype: np.dtype,
    tile: int,
) -> Block:
    """`x1` and `x2` are the arrays of an example, each with a leading axis of examples."""
    is_symmetric = x2 is None
    shape = len(x1[0]), len((x2 or x1)[0])
    x = x1 if x2 is None else [jnp.concatenate(pair) for pair in zip(x1, x2, strict=True)]
    numbers = jax.tree.map(lambda leaf: leaf.astype(dtype) if is_floating(leaf) else leaf, numbers)
    sides_at, tile = _side_source(schedule, numbers, x, dtype, tile)
    (height, tops), (width, lefts) = (cover(size, tile) for size in shape)
    corners = [(top, left) for top in tops for left in lefts if top <= left or not is_symmetric]

    @jax.checkpoint
    def compute(top: Array, left: Array) -> Block:
        left += 0 if is_symmetric else shape[0]
        ones, twos = sides_at(top, height), sides_at(left, width)
        return _square(schedule, numbers, spread(ones, -1), twos, (height, width), dtype, top, left)

    def fill(kernels: Block, corner: Array) -> tuple[Block, None]:
        top, left = corner
        blocks = compute(top, left)
        kernels = _placed(kernels, blocks, top, left)
        if is_symmetric:
            # The branch also keeps the transpose inside the cache, apart from the write.
            flipped = jax.lax.cond(top == left, _mirrored, _transposed, blocks)
            kernels = _placed(kernels, flipped, left, top)
        return kernels, None

    empty = jnp.zeros(shape, dtype)
    return jax.lax.scan(fill, Block(empty, empty), jnp.array(corners, jnp.int32))[0]


def _side_source(
    schedule: Schedule, numbers: list, x: list[Array], dtype: np.dtype, tile: int
) -> tuple[Callable[[Array, int], Sides], int]:
    """A function of the first example and their number, and the largest tile that it allows."""
    examples = len(x[0])
    most = min(_MOST_EXAMPLES_AT_ONCE, _pairs_at_once(schedule, own=True))

    @functools.partial(jax.jit, static_argnums=1)
    def batch(start: Array, size: int) -> Sides:
        index = start + jnp.arange(size, dtype=jnp.int32)
        return sides_of(schedule, dtype, numbers, index, [_cut(array, start, size) for array in x])

    def computed(start: Array, count: int) -> Sides:
        size, starts = cover(count, most)
        if len(starts) == 1:
            return batch(start, size)

        def join(batches: Array) -> Array:
            whole = jnp.moveaxis(batches[:-1], 0, -2).reshape(*batches.shape[1:-1], -1)
            return jnp.concatenate([whole[..., : count - size], batches[-1]], axis=-1)

        each = jax.checkpoint(lambda start: batch(start, size))
        return jax.tree.map(join, jax.lax.map(each, start + jnp.array(starts, jnp.int32)))

    size = even_size(examples, most)
    sample = batch.eval_shape(jnp.int32(0), size)
    entries = max(1, sum(leaf.size for leaf in jax.tree.leaves(sample)) // size)
    tile = min(tile, max(1, _TILE_ENTRIES // entries))
    if entries * examples > _KEPT_ENTRIES:
        return computed, tile
    kept = computed(jnp.int32(0), examples)
    return lambda start, count: jax.tree.map(lambda a: _cut(a, start, count, -1), kept), tile


def _square(
    schedule: Schedule,
    numbers: list,
    ones: Sides,
    twos: Sides,
    shape: tuple[int, int],
    dtype: np.dtype,
    top: Array,
    left: Array,
) -> Block:
    """One tile. On the diagonal, only its upper triangle need be right."""
    pairs, always = _pairs_at_once(schedule, own=False), top >= 0

    def block(ones: Sides, twos: Sides, *lanes: int) -> Block:
        return tile_of(schedule, numbers, ones, twos, jax.ShapeDtypeStruct(lanes, dtype), always)

    def crossed(ones: Sides, twos: Sides, height: int, width: int) -> Block:
        rows, columns = (
            jax.tree.map(lambda a: a[..., None], ones),
            jax.tree.map(lambda a: a[..., None, :], twos),
        )
        return block(rows, columns, height, width)

    if schedule.entries(own=False) == 1:
        return crossed(ones, twos, *shape)
    if schedule.crosses_positions:
        return _by_pairs(block, ones, twos, shape, dtype, pairs, top == left)
    # Whole vectors along the columns, even if the last two blocks then overlap.
    width = min(shape[1], pairs, max(_LEAST_COLUMNS, 2 ** math.ceil(math.log2(pairs) / 2)))
    lefts = np.minimum(np.arange(0, shape[1], width), shape[1] - width)
    height, tops = cover(shape[0], pairs // width)

    @jax.checkpoint
    def compute(row: Array, column: Array) -> Block:
        first = jax.tree.map(lambda a: _cut(a, row, height, -1), ones)
        return crossed(
            first, jax.tree.map(lambda a: _cut(a, column, width, -1), twos), height, width
        )

    def fill(kernels: Block, corner: Array) -> tuple[Block, None]:
        is_needless = (top == left) & (corner[0] >= corner[1] + width)
        blocks = jax.lax.cond(
            is_needless, lambda *_: _zeros((height, width), dtype), compute, *corner
        )
        return _placed(kernels, blocks, *corner), None

    corners = np.stack(np.meshgrid(tops, lefts), axis=-1).reshape(-1, 2).astype(np.int32)
    return jax.lax.scan(fill, _zeros(shape, dtype), jnp.asarray(corners))[0]


def _by_pairs(
    block: Callable[..., Block],
    ones: Sides,
    twos: Sides,
    shape: tuple[int, int],
    dtype: np.dtype,
    most: int,
    is_diagonal: Array,
) -> Block:
    """From a list of pairs, which wastes none. Gathering them costs little beside P² entries."""
    rows, columns = np.indices(shape, np.int32).reshape(2, -1)
    upper = int((rows <= columns).sum())
    order = np.argsort(rows > columns, kind="stable")
    lanes = min(most, upper)
    order = np.pad(order, (0, -len(order) % lanes), "edge")
    places = np.stack([rows, columns], axis=1)[order].reshape(-1, lanes, 2)

    def gathered(sides: Sides, index: Array) -> Sides:
        return jax.tree.map(lambda a: jnp.take(a, index, -1, mode="clip")[..., None, :], sides)

    def fill(kernels: Block, item: tuple[Array, Array]) -> tuple[Block, None]:
        (rows, columns), is_lower = item[0].T, item[1]
        # The branch also keeps XLA from gathering once for every entry.
        found = jax.lax.cond(
            is_diagonal & is_lower,
            lambda *_: _zeros((1, lanes), dtype),
            jax.checkpoint(lambda first, second: block(first, second, 1, lanes)),
            gathered(ones, rows),
            gathered(twos, columns),
        )
        return jax.tree.map(lambda k, new: k.at[rows, columns].set(new[0]), kernels, found), None

    is_lower = np.arange(len(places)) * lanes >= upper
    return jax.lax.scan(fill, _zeros(shape, dtype), (jnp.asarray(places), jnp.asarray(is_lower)))[0]


def _zeros(shape: tuple[int, ...], dtype: np.dtype) -> Block:
    return Block(*[jnp.zeros(shape, dtype)] * 2)


def _placed(kernels: Block, blocks: Block, *corner: Array) -> Block:
    place = functools.partial(jax.lax.dynamic_update_slice, start_indices=corner)
    return jax.tree.map(place, kernels, blocks)


def _transposed(blocks: Block) -> Block:
    return jax.tree.map(jnp.transpose, blocks)


def _mirrored(blocks: Block) -> Block:
    # As one `where` between a block and its transpose, this can take 30 s to compile.
    return jax.tree.map(lambda block: jnp.triu(block) + jnp.triu(block, 1).T, blocks)
