"""Summarise an array of parameters, and tell whether its entries look like independent draws.

An array is refused only for a pattern that is both beyond chance and large. A little training
leaves patterns that a wide array shows beyond any doubt, but that hardly move its kernel.
"""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.core
import numpy as np
from jaxtyping import Float, Int
from scipy import special

from ..._device.precision import WORTH_A_COMPILATION, AnyArray, to_numpy
from ..._errors import InputError
from ..._jaxpr.compiling import jit

# The chance that one test rejects one untouched array.
FALSE_ALARM = 1e-12
_SURPRISE = math.log(2 / FALSE_ALARM)
# The same chance, in standard errors.
PLAINLY = math.sqrt(2 * _SURPRISE)

_SAMPLE = 2**14
# Along each axis, this many slices are compared with each other at this many entries.
_SLICES, _ENTRIES = 48, 512
_PAIRS = 2**11
_HEAD = 2**11
# Two unrelated arrays start in the same order, or its reverse, once in 4·10¹⁰.
_RANKED = 14
# The share of the variance that differences between slices may have.
_LARGE_SHARE = 0.04


class Summary(NamedTuple):
    """What is known of an array's entries, small enough to be on the host."""

    size: int
    least: float
    most: float
    mean: float
    deviation: float
    sample: Float[np.ndarray, " sampled"]
    head: Float[np.ndarray, " first"]


class _Places(NamedTuple):
    """Where to look in a flattened array. Each list has one item per axis."""

    blocks: list[Int[np.ndarray, "slices entries"]]
    neighbours: list[Int[np.ndarray, "2 pairs"]]
    diagonal: Int[np.ndarray, " side"]
    mirrored: Int[np.ndarray, "2 pairs"]


class _Patterns(NamedTuple):
    """Measurements of an array standardised to mean 0 and variance 1, at its `_Places`."""

    kurtosis: Any
    nonzero: Any
    means: list[Any]
    mean_squares: list[Any]
    blocks: list[Any]
    neighbours: list[Any]
    diagonal: Any
    mirrored: Any


def within_reach(values: AnyArray) -> AnyArray:
    """A small array on the host. A large one would take longer to copy than to train."""
    if isinstance(values, jax.Array) and values.size > WORTH_A_COMPILATION:
        return values
    return np.asarray(values)


def summarise(values: AnyArray) -> Summary:
    """The range, the moments, a sorted sample and the first few of the entries."""
    with np.errstate(all="ignore"):
        *numbers, sample, head = _measure(_moments, values, _some(values.size, _SAMPLE))
    least, most, mean, deviation = map(float, numbers)
    if not (math.isfinite(least) and math.isfinite(most)):
        raise InputError("has entries that are NaN or infinite")
    if least == most:
        mean, deviation = least, 0.0
    sample = np.sort(sample).astype(float)
    return Summary(values.size, least, most, mean, deviation, sample, head.astype(float))


def fingerprint(summary: Summary, shape: tuple[int, ...]) -> Hashable | None:
    """The order of the first entries, which depends on the key and not on the scale.

    One key also starts arrays with rows of different lengths alike, but their units do not share
    entries, so the row's shape is part of the fingerprint.
    """
    row = tuple(length for length in shape if length > 1)[1:]
    steps = np.sign(np.diff(summary.head))
    if not steps.any():
        return None
    direction = steps[np.flatnonzero(steps)[0]]
    first = direction * summary.head[:_RANKED]
    if len(np.unique(first)) == _RANKED:
        return row, tuple(np.argsort(first).tolist())
    # Signs and sparse weights have ties, so it takes more of them to tell two draws apart.
    if np.count_nonzero(steps) < 2 * _RANKED:
        return None
    return row, (direction * steps).astype(np.int8).tobytes()


def require_independent(values: AnyArray, summary: Summary) -> None:
    """Raise an `InputError` that completes "it ..." if the entries have a plain pattern."""
    shape = tuple(length for length in values.shape if length > 1)
    if not shape or summary.deviation == 0:
        return
    axes = [axis for axis, length in enumerate(values.shape) if length > 1]
    standard = summary.mean, summary.deviation
    patterns = _measure(_patterns, values, *standard, _places(shape))

    if len(shape) > 1:
        _require_no_diagonal(patterns, shape)
        for index, axis in enumerate(axes):
            _require_like_slices(values, summary, patterns, index, axis)
    carriers = summary.size / patterns.kurtosis
    if carriers < min(50, patterns.nonzero / 30):
        raise InputError(f"has tails so heavy that about {carriers:.0f} entries carry its variance")
    for axis, pairs in zip(axes, patterns.neighbours, strict=True):
        if correlation := _plain_correlation(pairs):
            raise InputError(
                f"varies smoothly or regularly along axis {axis}: neighbouring entries have "
                f"correlation {correlation:.2g}"
            )
    if len(shape) > 1:
        above, below = patterns.mirrored
        if (len(above) >= 10 and (above == below).all()) or _plain_correlation(patterns.mirrored):
            raise InputError("is tied to its own transpose, as an adjacency matrix is")
        for index, axis in enumerate(axes):
            _require_unrelated_slices(patterns.blocks[index], axis)
            _require_no_repeats(values, summary, patterns.means[index], index, axis)


def _measure(function: Callable[..., Any], values: AnyArray, *arguments: Any) -> Any:
    """Run `function` where `values` is, even while someone else's program is being traced."""
    if isinstance(values, np.ndarray):
        return function(values, *arguments)
    with jax.core.eval_context():
        return to_numpy(_compiled(function)(values, *arguments))


_compiled = functools.cache(jit)


def _widened(values: AnyArray) -> AnyArray:
    """Without axes of length 1, and in a dtype that can hold sums."""
    is_wide = values.dtype in (np.float32, np.float64)
    return (values if is_wide else values.astype(np.float32)).squeeze()


def _moments(values: AnyArray, sampled: Int[AnyArray, " sampled"]) -> tuple[Any, ...]:
    flat = _widened(values).ravel()
    least, most, mean = flat.min(), flat.max(), flat.mean()
    # In units of the range, no square overflows or underflows.
    scaled = flat - mean
    scaled /= most - least
    scaled *= scaled
    return least, most, mean, (most - least) * scaled.mean() ** 0.5, flat[sampled], flat[:_HEAD]


def _standardised(values: AnyArray, mean: float, deviation: float) -> AnyArray:
    centred = _widened(values) - mean
    centred /= deviation
    return centred


def _slice_means(values: AnyArray) -> list[AnyArray]:
    axes = range(values.ndim)
    return [values.mean(tuple(other for other in axes if other != axis)) for axis in axes]


def _patterns(values: AnyArray, mean: float, deviation: float, places: _Places) -> _Patterns:
    z = _standardised(values, mean, deviation)
    flat, squares = z.ravel(), z * z
    return _Patterns(
        kurtosis=squares.ravel() @ squares.ravel() / z.size,
        nonzero=values.__array_namespace__().count_nonzero(values != 0),
        means=_slice_means(z),
        mean_squares=_slice_means(squares),
        blocks=[flat.take(block) for block in places.blocks],
        neighbours=[flat.take(pairs) for pairs in places.neighbours],
        diagonal=flat.take(places.diagonal),
        mirrored=flat.take(places.mirrored),
    )


@functools.lru_cache(maxsize=256)
def _some(total: int, wanted: int) -> Int[np.ndarray, " chosen"]:
    """Sorted indices, the same each time. A regular stride could fall in step with the rows."""
    if total <= wanted:
        return np.arange(total)
    return np.sort(np.random.default_rng(0).choice(total, wanted, replace=False))


@functools.lru_cache(maxsize=64)
def _places(shape: tuple[int, ...]) -> _Places:
    size = math.prod(shape)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    blocks, neighbours = [], []
    for length, stride in zip(shape, strides, strict=True):
        before, after = np.divmod(_some(size // length, _ENTRIES), stride)
        blocks.append(stride * _some(length, _SLICES)[:, None] + before * length * stride + after)
        first = _some(size, _PAIRS)
        first = first[first // stride % length < length - 1]
        neighbours.append(np.stack([first, first + stride]))
    if len(shape) == 1:
        return _Places([], neighbours, np.zeros(0, int), np.zeros((2, 0), int))

    # The matrix of a convolution or of a stack of layers lies along its two longest axes.
    short, long = np.argsort(shape)[-2:]
    side = shape[short]
    rows, columns = np.divmod(_some(side**2, 2 * _PAIRS), side)
    kept = (rows < columns) & (side == shape[long])
    pairs = np.stack([rows[kept], columns[kept]])
    mirrored = pairs * strides[short] + pairs[::-1] * strides[long]
    diagonal = np.arange(side) * (strides[short] + strides[long])
    return _Places(blocks, neighbours, diagonal, mirrored)


def _require_no_diagonal(patterns: _Patterns, shape: tuple[int, ...]) -> None:
    diagonal, size = patterns.diagonal.astype(float), math.prod(shape)
    side, on_diagonal = len(diagonal), np.sum(diagonal**2)
    elsewhere = math.sqrt(max(0, size - on_diagonal) / (size - side))
    # The median, since a single entry of a sparse array can be as large by chance.
    typical = np.median(np.abs(diagonal))
    stands_out = typical > elsewhere * (1 + 2 * PLAINLY / math.sqrt(side))
    if side >= 4 and stands_out and on_diagonal > _LARGE_SHARE * size:
        raise InputError("has a diagonal that stands out, as an identity matrix does")
    if side >= 3 and patterns.nonzero <= side:
        raise InputError("has no more nonzero entries than a diagonal matrix")


def _clipped_slice_means(values: AnyArray, mean: float, deviation: float) -> list[Any]:
    """Of the entries and then of their sizes. Clipped, they obey one bound whatever their law."""
    clipped = _standardised(values, mean, deviation).clip(-2, 2)
    return [(_slice_means(entries), entries.var()) for entries in (clipped, abs(clipped))]


def _require_like_slices(
    values: AnyArray, summary: Summary, patterns: _Patterns, index: int, axis: int
) -> None:
    means, squares = patterns.means[index], patterns.mean_squares[index]
    means_differ = np.var(means) > _LARGE_SHARE or np.abs(means).max() > 1
    scales_differ = np.var(squares) > _LARGE_SHARE or squares.min() < 1 / 3 or squares.max() > 3
    if not (means_differ or scales_differ):
        return
    entries, sizes = _measure(_clipped_slice_means, values, summary.mean, summary.deviation)
    count = summary.size // len(means)
    if means_differ and _beyond_chance(entries[0][index], entries[1], count):
        low, high = summary.mean + summary.deviation * np.array([means.min(), means.max()])
        raise InputError(
            f"has slices of different means along axis {axis}, from {low:.3g} to {high:.3g}"
        )
    if scales_differ and _beyond_chance(sizes[0][index], sizes[1], count):
        low, high = summary.deviation * np.sqrt([squares.min(), squares.max()])
        raise InputError(
            f"has slices of different scales along axis {axis}, from {low:.3g} to {high:.3g}"
        )


def _beyond_chance(means: Float[np.ndarray, " slices"], variance: float, count: int) -> bool:
    """Whether means of `count` clipped entries scatter too much, all together or one alone."""
    if variance < 1e-6:
        return False
    scores = (means - means.mean()).astype(float) ** 2 * count / variance
    surprise = _SURPRISE + math.log(len(means))
    # Bernstein's term: a mean of few or of sparse entries has longer tails than a normal law.
    excess = 2 * surprise / (3 * math.sqrt(count * variance))
    return bool(
        scores.sum() > special.chdtri(len(means) - 1, FALSE_ALARM) + excess**2
        or scores.max() > (math.sqrt(2 * surprise) + excess) ** 2
    )


def _plain_correlation(pairs: Float[np.ndarray, "2 pairs"]) -> float:
    """The correlation within the pairs if it is large and beyond chance, and otherwise 0."""
    first, second = pairs.astype(float)
    products = first * second
    # The signs of independent products are coin flips, so Hoeffding's bound holds for any sizes.
    if abs(products.sum()) <= PLAINLY * math.sqrt(products @ products):
        return 0.0
    correlation = products.sum() / math.sqrt((first @ first) * (second @ second))
    return correlation if abs(correlation) > math.sqrt(_LARGE_SHARE) else 0.0


def _require_unrelated_slices(block: Float[np.ndarray, "slices entries"], axis: int) -> None:
    slices, entries = block.shape
    squares = block * block
    # Each product of two slices, squared, over its variance given the sizes of the entries. The
    # floor is for sparse slices that never meet, whose entries are all the array's small mean.
    scores = (block @ block.T) ** 2 / (squares @ squares.T + 0.05 * entries)
    pairs = slices * (slices - 1) // 2
    score = (scores.sum() - scores.trace()) / (2 * pairs)
    by_chance = special.chdtri(pairs, FALSE_ALARM) / pairs
    # Short slices have few directions to point in, so their products rise and fall together.
    by_chance += 2 * _SURPRISE / (slices * math.sqrt(entries))
    # At rank r the score is about 1 + entries / r.
    if score > by_chance + 1:
        raise InputError(f"has slices along axis {axis} that are correlated, as at low rank")


def _require_no_repeats(
    values: AnyArray, summary: Summary, means: Float[np.ndarray, " slices"], index: int, axis: int
) -> None:
    """Equal or opposite slices, as in a mirrored initialisation, wherever they lie."""
    length = len(means)
    count = summary.size // length
    sums = np.sort(np.abs(means.astype(float) + summary.mean / summary.deviation))
    if length < 8 or np.mean(np.diff(sums) < 1e-6 / math.sqrt(count)) < 1 / 5:
        return
    # Short slices of a law with few values repeat by chance.
    ties = np.unique(np.abs(summary.sample), return_counts=True)[1] / len(summary.sample)
    signs_tie = 1 if summary.least >= 0 or (summary.sample == 0).any() else 1 / 2
    if length * (signs_tie * (ties @ ties)) ** count > 1e-3:
        return
    mixture = np.random.default_rng(0).normal(size=count).astype(np.float32)
    mixed = _measure(_mixed_slices(index), values, mixture)
    repeats = length - len(np.unique(np.abs(mixed)))
    if repeats >= length / 5 and length < 2**20:
        raise InputError(f"has {repeats} slices along axis {axis} that repeat others, up to sign")


@functools.cache
def _mixed_slices(axis: int) -> Callable[[AnyArray, AnyArray], AnyArray]:
    """A function that gives each slice one number, which only an equal slice shares."""

    def mix(values: AnyArray, mixture: AnyArray) -> AnyArray:
        slices = _widened(values).swapaxes(0, axis)
        return (slices.reshape(len(slices), -1) * mixture[None]).sum(1)

    return mix
