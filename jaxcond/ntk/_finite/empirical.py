"""The tangent kernel of a finite network."""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree

from ..._device.memory import device_bytes, require_memory
from ..._device.precision import full_products
from ..._device.sharding import on_all_devices, spread
from ..._device.tiles import by_device
from ..._errors import InputError
from ..._input.validation import count, one_of
from ..._jaxpr.compiling import filter_jit, jit
from ..._network.inputs import InputTable, checked_inputs
from ..._network.network import Apply, Form, Network, flatten_network
from .contraction import contract
from .structure import Factors, Structure
from .tiling import Tiling, assemble, assemble_tiles, block_tile, odd_tile

# The share of the device's memory that a tile's factors may take, and its products as well.
_MEMORY_SHARE = 1 / 32
# The share that the factors of all examples may take, so that none is computed twice.
_KEPT_SHARE = 1 / 8
# What a CPU differentiates at once in a convolutional network, whose patches outgrow the cache.
_CPU_CHUNK_BYTES = 4 * 2**20
# The same in any other network that has positions.
_CPU_SEQUENCE_CHUNK_BYTES = 96 * 2**20
# A large weight is read once for each chunk, which only so many positions make worthwhile.
_CPU_CHUNK_POSITIONS = 512


def empirical(
    model: PyTree,
    x1: PyTree,
    x2: PyTree | None = None,
    *,
    outputs: str = "full",
    trainable: PyTree | None = None,
    apply: Apply | None = None,
    batched: bool = False,
    tile: int | None = None,
) -> Float[Array, "rows columns"]:
    """Computes a real network's own tangent kernel.

    The kernel is Θ(x₁, x₂) = J(x₁)·J(x₂)ᵀ, where J is the Jacobian of the outputs in the
    parameters.

    It avoids forming J where it can. A weight matrix that is used once per example, on a vector,
    needs only the Gram matrices of its inputs and of its output cotangents (Novak, Sohl-Dickstein
    and Schoenholz 2022, "Fast finite width neural tangent kernel"). A weight that is applied at
    many positions, as in a transformer or a convolution, is summed over pairs of positions, unless
    its Jacobian costs less. Other parameters are differentiated a tile of examples at a time.

    **Arguments:**

    - `model`: maps one example to O outputs, in an array of any shape. Each floating-point array in
      it is a parameter of its own, as for `jax.grad`.
    - `x1`: the N1 examples of the kernel's rows, along the leading axis. It may be a tuple or dict
      of such arrays.
    - `x2`: the N2 examples of its columns. The default is `x1`.
    - `outputs`: `"full"`, the default, gives a row for each example and output, in the order of
      `y.reshape(-1)`. `"mean"` gives a row for each example, and averages each output's kernel with
      itself.
    - `trainable`: an equinox filter spec that selects the parameters. By default they are all the
      floating-point arrays.
    - `apply`: a function `apply(model, example)`, for a model that needs state or other arguments.
      By default the model itself is called.
    - `batched`: whether the model, or `apply`, maps a whole batch at once, as under batch norm.
      `x1` and `x2` are then one batch each. The default is `False`.
    - `tile`: how many examples are differentiated at once. The default is as many as memory allows.
      It changes the time and the memory, and not the result.

    **Returns:** the kernel, of shape `(N1·O, N2·O)` for `"full"` and `(N1, N2)` for `"mean"`. It
    has the dtype of the parameters and outputs, and at least float32.

    **Example:**

    ```python
    import jax
    from jaxcond import nn, ntk

    x, y = ntk.examples.smooth_regression(16)
    model = nn.MLP(6, 3, width=16, depth=1, key=jax.random.key(0))
    print(ntk.empirical(model, x).shape)  # (48, 48)
    print(ntk.empirical(model, x, outputs="mean").shape)  # (16, 16)
    ```
    """
    table, (x1, x2) = checked_inputs(batched, x1=x1, x2=x2)
    one_of("outputs", outputs, ("full", "mean"))
    tile = None if tile is None else count("tile", tile)
    arrays, form = flatten_network(model, trainable, apply)
    with on_all_devices(arrays, x1, x2, table):
        return _kernel_of_arrays(arrays, table, x1, x2, form, outputs, tile)


@functools.partial(jit, static_argnums=(4, 5, 6))
def _kernel_of_arrays(
    arrays: list,
    table: InputTable | None,
    x1: Array,
    x2: Array | None,
    form: Form,
    outputs: str,
    tile: int | None,
) -> Array:
    return kernel_of(form.network(arrays, table), x1, x2, outputs=outputs, tile=tile)


@filter_jit
def kernel_of(
    network: Network,
    x1: ArrayLike,
    x2: ArrayLike | None = None,
    *,
    outputs: str = "full",
    tile: int | None = None,
) -> Float[Array, "rows columns"]:
    """`empirical` without the checks of values."""
    symmetric = x2 is None
    x1, x2 = jnp.asarray(x1), jnp.asarray(x1 if x2 is None else x2)
    if x1.shape[1:] != x2.shape[1:]:
        raise InputError(
            f"Examples in `x1` have shape {x1.shape[1:]} and those in `x2` have {x2.shape[1:]}. "
            "Give both a leading axis of examples, and the same shape after it."
        )
    dtype = jnp.result_type(x1, x2)
    x1, x2 = x1.astype(dtype), x2.astype(dtype)
    network.output_shape("x1", x1)
    with full_products():
        structure = Structure(network, jax.ShapeDtypeStruct(x1.shape[1:], dtype))
        rows = structure.outputs if outputs == "full" else 1
        tile, factors_fit = _plan(structure, len(x1), len(x2), rows, symmetric, tile)
        factors = functools.partial(_factors, structure)
        block_of = functools.partial(contract, rows=rows, tile=block_tile(rows))
        if factors_fit:
            left = factors(x1)
            return assemble_tiles(block_of, left, left if symmetric else factors(x2), tile, rows)

        def tiling(x: Array) -> Tiling:
            if len(x) <= tile:
                return Tiling.of(factors(x), tile)
            return Tiling.of(x, tile, prepare=factors)

        left = tiling(x1)
        return assemble(block_of, left, left if symmetric else tiling(x2), rows, structure.dtype)


def _plan(
    structure: Structure, n1: int, n2: int, rows: int, symmetric: bool, tile: int | None
) -> tuple[int, bool]:
    """Examples per tile, and whether all factors can be kept. `rows` counts those of an example."""
    itemsize = structure.dtype.itemsize
    kernel_bytes = n1 * n2 * rows**2 * itemsize
    require_memory(
        kernel_bytes,
        f"A kernel of {n1 * rows:,} × {n2 * rows:,} entries",
        "Use fewer examples" + (', or `outputs="mean"`.' if rows > 1 else "."),
    )
    factor_bytes = structure.numbers_in_factors() * itemsize
    pair_bytes = structure.numbers_per_pair(rows) * itemsize
    budget = int(_MEMORY_SHARE * device_bytes())
    total = n1 if symmetric else n1 + n2
    room = max(budget, _KEPT_SHARE * (device_bytes() - kernel_bytes))
    factors_fit = tile is None and total * factor_bytes <= room
    if tile is None:
        tile = max(math.isqrt(budget // pair_bytes), 1)
        if not factors_fit:
            tile = max(min(tile, budget // (2 * factor_bytes)), 1)
            tile = odd_tile(n1, tile) if symmetric else tile
        elif not structure.repeated:
            # Sums over positions choose their own blocks, within tiles as large as memory allows.
            tile = min(tile, block_tile(rows))
    size1, size2 = min(tile, n1), min(tile, n2)
    held = total if factors_fit else min(size1 + size2, total)
    passes_bytes = min(held, _chunk(structure)) * structure.numbers_per_example() * itemsize
    require_memory(
        kernel_bytes + held * factor_bytes + passes_bytes + size1 * size2 * pair_bytes,
        f"The kernel, with the derivatives of {held:,} examples at a time,",
        "Use a smaller `tile` or fewer examples, or select fewer parameters with `trainable`.",
    )
    return tile, factors_fit


def _chunk(structure: Structure) -> int:
    """How many examples go through the forward and backward passes together."""
    example_bytes = structure.numbers_per_example() * structure.dtype.itemsize
    fitting = max(int(_MEMORY_SHARE * device_bytes()) // example_bytes, 1)
    if not (structure.has_convolutions or structure.has_positions):
        return fitting
    cache_bytes = _CPU_CHUNK_BYTES if structure.has_convolutions else _CPU_SEQUENCE_CHUNK_BYTES
    cached = max(cache_bytes // example_bytes, structure.examples_for(_CPU_CHUNK_POSITIONS))
    return by_device(cpu=min(cached, fitting), accelerator=fitting)


def _factors(structure: Structure, x: Array) -> Factors:
    factors = jax.vmap(structure.factors)
    chunks = Tiling.of(x, _chunk(structure), prepare=lambda part: factors(spread(part)))
    if chunks.tiles == 1:
        return chunks.tile_from(0)

    def fill(whole: Factors, index: Array) -> tuple[Factors, None]:
        start = chunks.start(index)
        place = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(place, whole, chunks.tile_from(start)), None

    empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(factors, x))
    return jax.lax.scan(jax.checkpoint(fill), empty, jnp.arange(chunks.tiles))[0]
