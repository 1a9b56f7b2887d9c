"""The kernels of a network at infinite width."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from .._errors import InputError
from .._memory import require_memory
from .._parameters import split_parameters
from .._precision import MATMUL_PRECISION
from .._validation import count, examples
from ._architecture import read_rules
from ._rules import AbstractRule, DenseRule, Pairs, Side, Tile, reciprocal, root

Stage = list[AbstractRule]

_CPU_TILE, _ACCELERATOR_TILE = 512, 2048
# Where 1 − |correlation| is below this, a matrix product has lost too many of its digits.
_NEARLY_PARALLEL = 2.0**-8


class Kernels(NamedTuple):
    """The tangent kernel of each output, and that output's covariance over initialisations."""

    ntk: Float[Array, "n1 n2"]
    nngp: Float[Array, "n1 n2"]


def analytic(
    model: PyTree,
    x1: Float[ArrayLike, "n1 features"],
    x2: Float[ArrayLike, "n2 features"] | None = None,
    *,
    trainable: PyTree | None = None,
    tile: int | None = None,
) -> Kernels:
    """The infinite-width kernels of an `nn.MLP`, or a `Sequential` of `Dense` and `Activation`.

    From K = x·x′/d and Θ = 0 (Jacot et al. 2018), a `"ntk"` dense layer gives
    K′ = w_std²·K + b_std² and Θ′ = K′ + w_std²·Θ. An activation gives K′ = E[φ(u)φ(v)] and
    Θ′ = E[φ′(u)φ′(v)]·Θ, with (u, v) normal of covariance K. `"standard"` layers give the leading
    order at their real widths. Only the architecture is read, never the weights' values, and
    parameters that `trainable` leaves out add nothing to Θ.

    relu, leaky_relu, abs, erf, gelu and sin have closed forms. Any other elementwise function,
    kinked or smooth, is integrated numerically. It must grow no faster than a polynomial, and
    oscillate no more than about three times per standard deviation of its input.

    The result has the dtype of the inputs, at least float32. It is computed `tile` × `tile` pairs
    at a time; the default suits the device.
    """
    x1 = examples("x1", x1)
    x2 = None if x2 is None else examples("x2", x2)
    columns = x1 if x2 is None else x2
    if columns.shape[1:] != x1.shape[1:]:
        raise InputError(
            f"`x2` holds examples of shape {columns.shape[1:]}, but `x1` of shape {x1.shape[1:]}. "
            "Give both the same features."
        )
    rules = read_rules(model, split_parameters(model, trainable)[0], x1.shape[1:])
    dtype = jnp.promote_types(jnp.result_type(x1, columns, float), jnp.float32)
    require_memory(
        2 * len(x1) * len(columns) * dtype.itemsize,
        f"A pair of {len(x1):,} × {len(columns):,} kernels",
        "Pass fewer examples in `x1` or `x2` at a time.",
    )
    if tile is None:
        tile = _CPU_TILE if jax.default_backend() == "cpu" else _ACCELERATOR_TILE
    return _kernels(rules, x1, x2, dtype, count("tile", tile))


def missing_rule(model: PyTree, x: Any) -> str | None:
    """Why `analytic` is not the limit of this model's own kernel on `x`, or `None` if it is."""
    try:
        rules = read_rules(model, model, np.shape(x)[1:])
    except InputError as error:
        return str(error)
    if not isinstance(rules[-1], DenseRule):
        return "It ends in an activation, so one network's kernel stays random at any width."
    return None


@functools.partial(jax.jit, static_argnums=(3, 4))
def _kernels(
    rules: list[AbstractRule], x1: Array, x2: Array | None, dtype: np.dtype, tile: int
) -> Kernels:
    symmetric = x2 is None
    shape = len(x1), len(x1 if x2 is None else x2)
    x = jnp.concatenate([part.astype(dtype) for part in (x1, x2) if part is not None])
    x /= math.sqrt(x.shape[1])
    std = root((x**2).sum(axis=1))
    runs = jax.tree.map(lambda scale: scale.astype(dtype), _runs(rules))
    input_std, sides = std, []
    for run in runs:
        std, run_sides = jax.lax.scan(_stage_examples, std, run)
        sides.append(run_sides)

    (height, tops), (width, lefts) = (_cover(size, tile) for size in shape)
    corners = [(top, left) for top in tops for left in lefts if top <= left or not symmetric]
    rows, columns = jnp.arange(height)[:, None], jnp.arange(width)[None]

    @jax.checkpoint
    def compute(top: Array, left: Array) -> Kernels:
        left += 0 if symmetric else shape[0]
        cut = jax.lax.dynamic_slice_in_dim
        leaves = input_std, std, sides
        first1, last1, ones = jax.tree.map(lambda a: cut(a, top, height, -1)[..., :, None], leaves)
        first2, last2, twos = jax.tree.map(lambda a: cut(a, left, width, -1)[..., None, :], leaves)
        same = top + rows == left + columns
        gap = _input_gap(cut(x, top, height), cut(x, left, width), first1, first2, same)
        pairs = Pairs(gap, jnp.zeros_like(gap))
        for run in zip(runs, ones, twos, strict=True):
            # Always true. XLA cannot fuse across a branch, as it would across a loop of one turn.
            pairs = jax.lax.cond(top >= 0, _run_pairs, lambda pairs, _: pairs, pairs, run)
        return Kernels(pairs.ntk, last1 * last2 - pairs.gap)

    def fill(kernels: Kernels, corner: Array) -> tuple[Kernels, None]:
        top, left = corner

        def place(kernel: Array, block: Tile) -> Array:
            if symmetric:
                block = jnp.where((top == left) & (rows > columns), block.T, block)
                kernel = jax.lax.dynamic_update_slice(kernel, block.T, (left, top))
            return jax.lax.dynamic_update_slice(kernel, block, (top, left))

        return jax.tree.map(place, kernels, compute(top, left)), None

    empty = jnp.zeros(shape, dtype)
    return jax.lax.scan(fill, Kernels(empty, empty), jnp.array(corners, jnp.int32))[0]


def _runs(rules: list[AbstractRule]) -> list[Stage]:
    """The rules in stages that end with a dense layer, and like neighbours stacked for `scan`.

    Unrolled, XLA recomputes all earlier layers inside each later one, and compiles every copy.
    """
    ends = [index + 1 for index, rule in enumerate(rules) if isinstance(rule, DenseRule)]
    stages = [rules[a:b] for a, b in itertools.pairwise([0, *ends, len(rules)]) if a < b]
    return [
        jax.tree.map(lambda *leaves: jnp.stack(leaves), *run)
        for _, run in itertools.groupby(stages, key=jax.tree.structure)
    ]


def _stage_examples(std: Array, stage: Stage) -> tuple[Array, list[Side]]:
    sides = []
    for rule in stage:
        sides.append(Side(std, *rule.examples(std)))
        std = sides[-1].new_std
    return std, sides


def _run_pairs(pairs: Pairs, run: tuple[Stage, list[Side], list[Side]]) -> Pairs:
    def stage(pairs: Pairs, item: tuple[Stage, list[Side], list[Side]]) -> tuple[Pairs, None]:
        for rule, one, two in zip(*item, strict=True):
            pairs = rule.pairs(one, two, pairs)
        return pairs, None

    return jax.lax.scan(stage, pairs, run)[0]


def _cover(length: int, tile: int) -> tuple[int, list[int]]:
    """The size and the starts of equal tiles over `length`. The last two may overlap."""
    size = math.ceil(length / math.ceil(length / tile))
    return size, [min(start, length - size) for start in range(0, length, size)]


def _input_gap(
    x1: Array, x2: Array, std1: Array, std2: Array, same: Bool[Array, "rows columns"]
) -> Tile:
    """‖x₁‖‖x₂‖ − x₁·x₂, taken from differences of directions where the subtraction cancels."""
    most = std1 * std2
    products = jnp.matmul(x1, x2.T, precision=MATMUL_PRECISION)
    gap = jnp.where(same, 0, most - products)
    close = (jnp.abs(products) > (1 - _NEARLY_PARALLEL) * most) & ~same

    def refined() -> Tile:
        directions = x2.T * reciprocal(std2)

        @jax.checkpoint
        def row(item: tuple[Array, Array, Array]) -> Array:
            direction, opposed, needed = item

            def versine() -> Array:
                aligned = jnp.where(opposed[None], -directions, directions)
                folded = ((aligned - direction[:, None]) ** 2).sum(axis=0) / 2
                return jnp.where(opposed, 2 - folded, folded)

            return jax.lax.cond(needed, versine, lambda: jnp.zeros(len(x2), gap.dtype))

        versines = jax.lax.map(row, (x1 * reciprocal(std1), products < 0, close.any(axis=1)))
        return jnp.where(close, most * versines, gap)

    return jax.lax.cond(close.any(), refined, lambda: gap)
