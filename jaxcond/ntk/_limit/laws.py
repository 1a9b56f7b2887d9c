"""The law of an array of parameters: declared by a known layer, or measured from its entries."""

import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree
from scipy import special

from ... import nn
from ..._device.precision import AnyArray, epsilon, is_concrete
from ..._errors import InputError
from . import draws
from .draws import FALSE_ALARM, PLAINLY, Summary

Role = Literal["weights", "added", "multiplied"]


class Law(NamedTuple):
    """The law that each entry of an array was drawn from, independently of the others.

    - `mean`: exactly 0.0 unless the entries plainly have another mean.
    - `variance`: exactly 0.0 for a constant array. It is traced only if the array is.
    - `quantiles`: those of the standardised law at 64 midpoints, or `None` if normal or constant.
    - `fingerprint`: equal for two arrays drawn with one key, or `None` if that cannot be told.
    - `misfit`: a clause on how the array disagrees with the law that its layer declares.
    - `poison`: 0, or NaN where a traced array contradicts what had to be assumed of it.
    """

    mean: float
    variance: Any
    quantiles: tuple[float, ...] | None = None
    fingerprint: Hashable | None = None
    misfit: str | None = None
    poison: Any = 0.0


class _Family(NamedTuple):
    """A symmetric law of variance 1, with a density proportional to exp(−curvature·z²/2)."""

    quantiles: tuple[float, ...] | None
    distribution: Callable[[np.ndarray], np.ndarray]
    reach: float
    kurtosis: float
    peak: float
    curvature: float


_MIDPOINTS = (np.arange(64) + 0.5) / 64
_SIGNS = tuple(np.sign(_MIDPOINTS - 0.5).tolist())
_NORMAL = _Family(None, special.ndtr, math.inf, 3.0, (2 * math.pi) ** -0.5, 1.0)
_UNIFORM = _Family(
    quantiles=tuple((math.sqrt(3) * (2 * _MIDPOINTS - 1)).tolist()),
    distribution=lambda z: (1 + z / math.sqrt(3)) / 2,
    reach=math.sqrt(3),
    kurtosis=1.8,
    peak=12**-0.5,
    curvature=0.0,
)
# JAX cuts a normal law at ±2, which keeps this much of its mass and of its variance.
_KEPT_MASS = math.erf(math.sqrt(2))
_EDGE = _NORMAL.peak * math.exp(-2) / _KEPT_MASS
_KEPT_VARIANCE = 1 - 4 * _EDGE
_SHRINK = math.sqrt(_KEPT_VARIANCE)
_TRUNCATED = _Family(
    quantiles=tuple((special.ndtri(0.5 + _KEPT_MASS * (_MIDPOINTS - 0.5)) / _SHRINK).tolist()),
    distribution=lambda z: 0.5 + (special.ndtr(z * _SHRINK) - 0.5) / _KEPT_MASS,
    reach=2 / _SHRINK,
    kurtosis=(3 - 28 * _EDGE) / _KEPT_VARIANCE**2,
    peak=_NORMAL.peak * _SHRINK / _KEPT_MASS,
    curvature=_KEPT_VARIANCE,
)
_FAMILIES = {family.quantiles: family for family in (_NORMAL, _UNIFORM, _TRUNCATED)}

# The chance that a draw from a usual law is given its measured variance instead.
_MISSED = 1e-4
# The chance that a bias or a gain of mean 0 is given its measured mean.
_STRAY_MEAN = 1e-6

_STOCK_WEIGHTED = (eqx.nn.Linear, eqx.nn.Conv, eqx.nn.ConvTranspose)
_STOCK_NORMS = (eqx.nn.LayerNorm, eqx.nn.RMSNorm, eqx.nn.GroupNorm)
_KNOWN = (nn.Dense, nn.Conv, eqx.nn.Embedding, *_STOCK_WEIGHTED, *_STOCK_NORMS)


def declared_laws(model: PyTree) -> list[Law | None]:
    """For each of `jax.tree.leaves(model)`, the law that its layer draws it from, if known."""
    laws = []
    for node in jax.tree.leaves(model, lambda node: isinstance(node, _KNOWN)):
        by_field = _laws_by_field(node)
        laws += [
            by_field.get(jax.tree_util.keystr(path)) for path, _ in jax.tree.leaves_with_path(node)
        ]
    return laws


def _laws_by_field(layer: Any) -> dict[str, Law]:
    """Read from static fields alone, so that stacked and abstract layers declare the same."""
    if isinstance(layer, nn.Dense | nn.Conv):
        return {
            ".weight": Law(0.0, layer.scaling.weight_deviation**2),
            ".bias": Law(0.0, layer.scaling.bias_deviation**2),
        }
    if isinstance(layer, eqx.nn.Embedding):
        return {".weight": Law(0.0, 1.0)}
    if isinstance(layer, _STOCK_NORMS):
        return {".weight": Law(1.0, 0.0), ".bias": Law(0.0, 0.0)}
    if not isinstance(layer, _STOCK_WEIGHTED):
        return {}
    if isinstance(layer, eqx.nn.Linear):
        fan_in = 1 if layer.in_features == "scalar" else layer.in_features
    else:
        fan_in = layer.in_channels // layer.groups * math.prod(layer.kernel_size)
    # Equinox draws weights and biases uniformly within ±1/√fan_in.
    law = Law(0.0, 1 / (3 * max(1, int(fan_in))), _UNIFORM.quantiles)
    return {".weight": law, ".bias": law}


def law_of(values: AnyArray, declared: Law | None, *, role: Role, fan_in: int, fan_out: int) -> Law:
    """The declared law if `values` agrees with it, else a usual law that fits, else its own.

    `role` says whether the array is summed against its input, added, or multiplied entry by entry.
    An added array has the fans of the weights before it. If the entries plainly are not independent
    draws from one law, the text of the `InputError` completes the sentence "it ...".
    """
    if values.size == 0:
        return Law(0.0, 0.0)
    if jnp.issubdtype(values.dtype, jnp.complexfloating):
        raise InputError("has complex entries")
    # Weights may have been drawn in float32 and widened since.
    is_float = jnp.issubdtype(values.dtype, jnp.floating)
    rounding = 4 * max(epsilon(values.dtype) if is_float else 0, epsilon(np.float32))
    if not is_concrete(values):
        return _traced_law(jnp.asarray(values), declared, role, fan_in, rounding)

    values = draws.within_reach(values)
    summary = draws.summarise(values)
    is_constant = _is_constant(summary, role, declared, rounding)
    draws.require_independent(values, summary)
    if role == "weights":
        _require_mean_zero(summary, is_constant, fan_in, declared)

    misfit = None if declared is None else _misfit(summary, declared, is_constant, rounding)
    if declared is not None and misfit is None:
        law = declared
    elif is_constant:
        law = Law(summary.mean + 0.0, 0.0)
    else:
        usual = list(_usual_laws(role, max(1, fan_in), fan_out, declared))
        law = _measured_law(summary, role, usual, rounding)
    return law._replace(fingerprint=draws.fingerprint(summary, values.shape), misfit=misfit)


def _is_constant(summary: Summary, role: Role, declared: Law | None, rounding: float) -> bool:
    if summary.size > 1:
        return summary.least == summary.most
    # A single entry is a draw, unless it is a gain or a number that someone would type.
    value = summary.mean
    if declared is not None and declared.variance > 0:
        return value == 0 or (rounding < 1e-5 and _is_round(value))
    return role == "multiplied" or _is_round(value)


def _is_round(value: float) -> bool:
    return math.isclose(value, float(f"{value:.2g}"), rel_tol=epsilon(np.float32) / 2)


def _mean_is_off(mean: Any, deviation: Any, size: int, chance: float) -> Any:
    """Student's test of a mean against 0. It works on traced numbers too."""
    if size == 1:
        return False
    score = -float(special.stdtrit(size - 1, chance / 2))
    return abs(mean) * math.sqrt(size - 1) > score * deviation


def _mean_matters(mean: Any, deviation: Any, fan_in: int, declared: Law | None) -> Any:
    """Whether the mean shows in a sum over `fan_in` inputs of one sign.

    A few steps of Adam move it that far. A known layer reports that as a misfit, so its mean has to
    show in single entries.
    """
    return abs(mean) * math.sqrt(fan_in if declared is None else 1) > deviation / 4


def _require_mean_zero(
    summary: Summary, is_constant: bool, fan_in: int, declared: Law | None
) -> None:
    mean, deviation = summary.mean, summary.deviation
    if is_constant and mean != 0:
        raise InputError(f"has every entry equal to {mean:.3g}, where weights need mean 0")
    # As in a small adjacency matrix, which has too few entries for Student's test.
    is_one_sided = summary.size > 8 and deviation > 0 and 0 in (summary.least, summary.most)
    is_off = _mean_is_off(mean, deviation, summary.size, FALSE_ALARM)
    if is_one_sided or (is_off and _mean_matters(mean, deviation, fan_in, declared)):
        raise InputError(
            f"has mean {mean:.3g} beside a standard deviation of {deviation:.3g}, where weights "
            "need mean 0"
        )


def _misfit(summary: Summary, declared: Law, is_constant: bool, rounding: float) -> str | None:
    if declared.variance == 0:
        farthest = max(summary.least, summary.most, key=lambda entry: abs(entry - declared.mean))
        if farthest == declared.mean:
            return None
        return f"an entry is {farthest:.6g}, not {declared.mean:.3g}"
    if is_constant:
        return f"every entry is {summary.mean:.3g}"
    if _mean_is_off(summary.mean - declared.mean, summary.deviation, summary.size, FALSE_ALARM):
        return f"its mean is {summary.mean:.3g}, not {declared.mean:.3g}"
    family = _FAMILIES[declared.quantiles]
    return _disagreement(summary, declared.mean, declared.variance, family, FALSE_ALARM, rounding)


def _mean_square(summary: Summary, mean: float) -> float:
    return summary.deviation**2 + (summary.mean - mean) ** 2


def _square_range(family: _Family, size: int, chance: float, rounding: float) -> tuple[Any, Any]:
    """The least and the most that the mean square of `size` standardised draws should be."""
    if family is _NORMAL:
        most, least = special.chdtri(size, [chance / 2, 1 - chance / 2]) / size
    else:
        # Bernstein's inequality: z² has variance kurtosis − 1, and is at most reach².
        rate = math.log(2 / chance) / size
        margin = math.sqrt(2 * (family.kurtosis - 1) * rate) + 2 * (family.reach**2 - 1) * rate / 3
        most, least = 1 + margin, 1 - margin
    return float(least) - rounding, float(most) + rounding


def _disagreement(
    summary: Summary, mean: float, variance: float, family: _Family, chance: float, rounding: float
) -> str | None:
    """A clause on the first sign that the entries are not from this law, if there is one."""
    deviation, square = math.sqrt(variance), _mean_square(summary, mean)
    least, most = _square_range(family, summary.size, chance, rounding)
    if not least <= square / variance <= most:
        return f"its root mean square is {math.sqrt(square):.3g}, not {deviation:.3g}"

    largest = max(summary.most - mean, mean - summary.least)
    reach = -special.ndtri(chance / 2 / summary.size) if family is _NORMAL else family.reach
    if largest > reach * deviation * (1 + rounding):
        return f"an entry has size {largest:.3g}"
    beyond = 2 * family.distribution(np.array(-largest / deviation * (1 + rounding)))
    if summary.size * beyond > -math.log(chance):
        return f"no entry is larger than {largest:.3g}"

    # The Kolmogorov-Smirnov distance, against the Dvoretzky-Kiefer-Wolfowitz bound (Massart 1990).
    # A few hundred of the sorted entries show nearly all of it.
    count = len(summary.sample)
    ranks = np.arange(0, count, math.ceil(count / 512))
    shares = family.distribution((summary.sample[ranks] - mean) / deviation)
    distance = np.abs(shares - (ranks + 0.5) / count).max() + 0.5 / count
    if distance > math.sqrt(math.log(2 / chance) / (2 * count)) + rounding:
        return f"its distribution function is off by {distance:.2g}"
    return None


def _usual_laws(
    role: Role, fan_in: int, fan_out: int, declared: Law | None
) -> Iterator[tuple[float, _Family, float]]:
    """Variances and families that people choose, with the log of how rarely they do.

    The rarity decides only where an array is too small to, as between He's and Glorot's variance
    for a layer with one output.
    """
    rarities = {2 / (fan_in + fan_out): 3, 1 / (3 * fan_in): 3, 0.02**2: 2}
    if role != "weights":
        rarities[0.1**2] = 1
    rarities |= {1 / fan_in: 1, 2 / fan_in: 1, 1.0: 0}
    if declared is not None and declared.variance > 0:
        rarities.setdefault(declared.variance, 1)
    yield 1 / (3 * fan_in), _UNIFORM, 1
    for variance, rarity in rarities.items():
        yield variance, _NORMAL, rarity
        yield variance, _UNIFORM, rarity + 3
        yield variance, _TRUNCATED, rarity + 5
        # Some initialisers do not make up for the variance that the cut removes.
        yield variance * _KEPT_VARIANCE, _TRUNCATED, rarity + 9


def _measured_law(
    summary: Summary, role: Role, usual: list[tuple[float, _Family, float]], rounding: float
) -> Law:
    mean = _measured_mean(summary, role)
    square = _mean_square(summary, mean)
    sizes = np.abs(summary.sample - mean)
    if summary.size > 8 and np.ptp(sizes) <= rounding * sizes.max():
        exact = (variance for variance, *_ in usual if abs(square / variance - 1) < 2 * rounding)
        return Law(mean, next(exact, square), _SIGNS)

    def improbability(law: tuple[float, _Family, float]) -> float:
        variance, family, rarity = law
        per_entry = math.log(variance / family.peak**2) + family.curvature * square / variance
        return rarity + summary.size * per_entry / 2

    for variance, family, _ in sorted(usual, key=improbability):
        if not _disagreement(summary, mean, variance, family, _MISSED, rounding):
            return Law(mean, variance, family.quantiles)

    # A bounded law's edge is now known only as well as the variance is.
    slack = rounding + PLAINLY / 4 / math.sqrt(summary.size)
    unusual = [(square, _NORMAL, 0), (square, _UNIFORM, 3), (square, _TRUNCATED, 5)]
    for _, family, _ in sorted(unusual, key=improbability):
        if not _disagreement(summary, mean, square, family, _MISSED, slack):
            return Law(mean, square, family.quantiles)
    quantiles = np.quantile((summary.sample - mean) / math.sqrt(square), _MIDPOINTS)
    return Law(mean, square, tuple(quantiles.tolist()))


def _measured_mean(summary: Summary, role: Role) -> float:
    mean, deviation, size = summary.mean, summary.deviation, summary.size
    if role == "weights" or not _mean_is_off(mean, deviation, size, _STRAY_MEAN):
        return 0.0
    return mean if _mean_is_off(mean - 1, deviation, size, _MISSED) else 1.0


def _traced_law(
    values: Float[Array, "..."], declared: Law | None, role: Role, fan_in: int, rounding: float
) -> Law:
    """Nothing can be raised on traced values, so a contradiction makes the kernel NaN."""
    values = jax.lax.stop_gradient(values).astype(jnp.result_type(float))
    is_random = declared is not None and declared.variance > 0
    if role == "multiplied" and not is_random:
        gain = 1.0 if declared is None else declared.mean
        # A little training moves a gain by less.
        is_kept = jnp.mean((values - gain) ** 2) <= 0.01**2
        return Law(gain, 0.0, poison=jnp.where(is_kept, 0.0, jnp.nan))

    mean = 0.0 if declared is None or role == "weights" else declared.mean
    shift, deviation = jnp.mean(values) - mean, jnp.std(values)
    variance = jnp.mean((values - mean) ** 2)
    is_off = _mean_is_off(shift, deviation, values.size, FALSE_ALARM)
    is_off &= _mean_matters(shift, deviation, fan_in if role == "weights" else 1, declared)
    poison = jnp.where(is_off | ~jnp.isfinite(variance), jnp.nan, 0.0)
    if declared is None or not is_random:
        return Law(mean, variance + poison, poison=poison)

    family = _FAMILIES[declared.quantiles]
    least, most = _square_range(family, values.size, FALSE_ALARM, rounding)
    ratio = variance / declared.variance
    agrees = (ratio > 0) & (least <= ratio) & (ratio <= most)
    variance = jnp.where(agrees, declared.variance, variance)
    return Law(mean, variance + poison, declared.quantiles, poison=poison)
