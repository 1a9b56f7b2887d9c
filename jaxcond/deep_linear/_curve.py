"""One mode's strength a under τ·da/dt = L·a^(2 − 2/L)·(s − a)."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._device.memory import require_memory
from .._device.precision import is_concrete, working_dtype
from .._errors import InputError
from .._input.validation import count, entry, real_array
from .._jaxpr.compiling import jit
from ._lerch import lerch, solve, split_logit

Values = Float[ArrayLike, "*#shape"]

_MOST_LAYERS = 10_000
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(8)


def s_curve(
    t: Values, s: Values, a0: Values, *, layers: int = 2, tau: Values = 1.0
) -> Float[Array, "*shape"]:
    """Predicts a mode's strength over time, as it moves from `a0` towards its singular value `s`.

    The curve solves τ·da/dt = L·a^(2 − 2/L)·(s − a), for L weight matrices (Saxe et al. 2014). At L
    = 2 it is a(t) = s/(1 + (s/a₀ − 1)·exp(−2st/τ)). All arguments but `layers` broadcast, and the
    result is differentiable in them.

    **Arguments:**

    - `t`: the time, which is the learning rate times the number of steps. It may be infinite.
    - `s`: the mode's singular value in E[yxᵀ], at least 0.
    - `a0`: the strength at t = 0. It may be negative only for one layer.
    - `layers`: L, at most 10,000. The default is 2.
    - `tau`: the time constant τ, by default 1. With τ = 1/learning rate, `t` counts steps.

    **Returns:**

    The strength a(t), in the shape to which the arguments broadcast.

    **Example:**

    ```python
    from jaxcond import deep_linear

    print(f"{deep_linear.s_curve(2.0, s=1.0, a0=0.01):.3f}")  # 0.355
    ```
    """
    layers = count("layers", layers, most=_MOST_LAYERS)
    return _s_curve(*_checked(layers, t=t, s=s, a0=a0, tau=tau), layers)


def time_to(
    a: Values, s: Values, a0: Values, *, layers: int = 2, tau: Values = 1.0
) -> Float[Array, "*shape"]:
    """Predicts when a mode reaches the strength `a`. It is the inverse of `s_curve`.

    All arguments but `layers` broadcast, and the result is differentiable in them.

    **Arguments:**

    - `a`: the strength to reach.
    - `s`: the mode's singular value in E[yxᵀ], at least 0.
    - `a0`: the strength at t = 0. Like `a`, it may be negative only for one layer.
    - `layers`: the number of weight matrices, at most 10,000. The default is 2.
    - `tau`: the time constant τ, by default 1. With τ = 1/learning rate, the result counts steps.

    **Returns:**

    The time, in the shape to which the arguments broadcast. It is ∞ if the curve never gets to `a`.
    A curve only approaches `s`, and with two or more layers it never leaves 0.

    **Example:**

    ```python
    from jaxcond import deep_linear

    print(f"{deep_linear.time_to(0.5, s=1.0, a0=0.01):.2f}")  # 2.30
    ```
    """
    layers = count("layers", layers, most=_MOST_LAYERS)
    return _time_to(*_checked(layers, a=a, s=s, a0=a0, tau=tau), layers)


def _checked(layers: int, **arguments: Any) -> list[Any]:
    arrays = []
    for name, value in arguments.items():
        array = real_array(name, value, finite=name != "t")
        if is_concrete(array) and not (layers == 1 and name in ("a", "a0")):
            host = np.asarray(array)
            allowed = host > 0 if name == "tau" else host >= 0
            if not allowed.all():
                index = np.argwhere(~allowed)[0]
                raise InputError(
                    f"`{entry(name, index)}` is {host[tuple(index)]}, but it must be "
                    f"{'above' if name == 'tau' else 'at least'} 0."
                )
        # A Python number keeps its weak type, and so follows the other arguments' dtype.
        arrays.append(float(value) if type(value) in (int, float) else array)
    shapes = {name: np.shape(array) for name, array in zip(arguments, arrays, strict=True)}
    try:
        size = math.prod(np.broadcast_shapes(*shapes.values()))
    except ValueError:
        raise InputError(f"The arguments' shapes do not broadcast: {shapes}.") from None
    require_memory(8 * size, f"A result of {size:,} values", "Ask for fewer at a time.")
    return arrays


def _aligned(*arrays: Array) -> list[Array]:
    """One dtype and one rank, but not one shape: work per mode need not be repeated per time."""
    dtype = working_dtype(*arrays)
    rank = max(array.ndim for array in arrays)
    return [jax.lax.broadcast_to_rank(array.astype(dtype), rank) for array in arrays]


def _guarded(is_safe: Array, value: Array, substitute: float = 1.0) -> Array:
    """A branch that `where` discards must stay finite, or its gradient turns the other's to NaN."""
    return jnp.where(is_safe, value, substitute)


@functools.partial(jit, static_argnums=4)
def _s_curve(t: Array, s: Array, a0: Array, tau: Array, layers: int) -> Array:
    t, s, a0, tau = _aligned(t, s, a0, tau)
    is_finite = jnp.isfinite(t)
    t = _guarded(is_finite, t) / tau
    if layers == 1:
        return jnp.where(is_finite, a0 * jnp.exp(-t) - s * jnp.expm1(-t), s)
    curve = _sigmoid(t, s, a0) if layers == 2 else _deep_curve(t, s, a0, layers)
    return jnp.where(is_finite, curve, jnp.where(a0 > 0, s, 0))


def _sigmoid(t: Array, s: Array, a0: Array) -> Array:
    exponent = 2 * s * t
    is_early = exponent < 1e-4
    series = (
        2
        * t
        * jnp.polyval(jnp.array([-1 / 24, 1 / 6, -1 / 2, 1], t.dtype), _guarded(is_early, exponent))
    )
    grown = jnp.where(is_early, series, -jnp.expm1(-exponent) / _guarded(~is_early, s))
    # Dividing through by a₀ keeps a tiny start from underflowing in the derivatives.
    unit = jax.lax.stop_gradient(_guarded(a0 > 0, a0))
    decay = jnp.exp(-jnp.where(a0 > 0, exponent, jnp.minimum(exponent, 30)) - jnp.log(unit))
    return a0 / unit / (decay + a0 / unit * grown)


def _potential(a: Array, s: Array, layers: int) -> Array:
    """K/s^p, which grows by `layers` per unit of time and stays finite as s → 0."""
    below, power = a < s, 2 - 2 / layers
    larger = jnp.where(below, s, a)
    z, rest = jnp.where(below, a, s) / larger, jnp.abs(s - a) / larger
    value = lerch(layers, below, z, rest, jnp.log(_guarded(z > 0.25, z)), jnp.log(rest))
    # In this order, the derivative of the power does not overflow for a tiny a.
    unit = jax.lax.stop_gradient(a)
    return value * unit ** (1 - power) * (a / unit) ** (1 - power) / larger


def _deep_curve(t: Array, s: Array, a0: Array, layers: int) -> Array:
    power = 2 - 2 / layers
    moves = (a0 > 0) & (a0 != s)
    start, target = _guarded(moves, a0, 2.0), _guarded(moves, s)
    below, has_target = start < target, target > 0
    potential = _potential(start, target, layers) + layers * t
    safe_target = _guarded(has_target, target)
    log_potential = jnp.log(_guarded(~below, potential))
    level = jnp.where(
        below, safe_target**power * potential, log_potential + power * jnp.log(safe_target)
    )
    z = split_logit(solve(layers, below, level))[0]
    # With no target the mode falls freely, and a tiny target adds to that at first order.
    free = jnp.exp(-(log_potential + np.log(power).item()) / power)
    is_free = ~below & (target <= jnp.finfo(t.dtype).eps ** 0.5 * free)
    falling = jnp.where(
        is_free, free + target / (power + 1), target / _guarded(~is_free & ~below, z)
    )
    resting = s + (a0 - s) * jnp.exp(-layers * _guarded(s > 0, s) ** power * t)
    # Early on a long plateau s − a is s to rounding, and derivatives through z would underflow.
    is_tiny = below & (8 * start < jnp.finfo(t.dtype).eps * target)
    woken = (layers - 2) * target * start ** (power - 1) * t
    is_dormant = is_tiny & (woken < 0.5)
    dormant = start * (1 - _guarded(is_dormant, woken, 0.0)) ** (1 / (1 - power))
    rising = jnp.where(is_dormant, dormant, target * z)
    return jnp.where(moves, jnp.where(below, rising, falling), jnp.where(a0 > 0, resting, a0))


@functools.partial(jit, static_argnums=4)
def _time_to(a: Array, s: Array, a0: Array, tau: Array, layers: int) -> Array:
    a, s, a0, tau = _aligned(a, s, a0, tau)
    is_there = a == a0
    arrives = jnp.where(a0 < s, (a0 <= a) & (a < s), (s < a) & (a <= a0)) & (
        (a0 > 0) | (layers == 1)
    )
    a, s, a0 = _guarded(arrives, a), _guarded(arrives, s, 2.0), _guarded(arrives, a0, 0.5)
    if layers == 1:
        time = jnp.log1p((a - a0) / (s - a))
    elif layers == 2:
        # log1p(s·stretch)/(2s), without the 0/0 at s = 0.
        stretch = (a - a0) / a0 / (s - a)
        is_small = s * stretch < 1e-4
        small = _guarded(is_small, s * stretch)
        series = stretch * (1 - small / 2 + small**2 / 3 - small**3 / 4)
        time = jnp.where(is_small, series, jnp.log1p(s * stretch) / _guarded(~is_small, s)) / 2
    else:
        # Two close potentials would cancel, but over so short a way a quadrature is exact.
        is_short = 4 * jnp.abs(a - a0) < jnp.minimum(jnp.minimum(a, a0), jnp.abs(s - a))
        way = _guarded(is_short, a - a0, 0.0)
        slowness = sum(
            weight / 2 / ((a0 + share * way) ** (2 - 2 / layers) * (s - a0 - share * way))
            for share, weight in zip(((_NODES + 1) / 2).tolist(), _WEIGHTS.tolist(), strict=True)
        )
        far = _potential(a, s, layers) - _potential(a0, s, layers)
        time = jnp.where(is_short, way * slowness, far) / layers
    return jnp.where(arrives, tau * time, jnp.where(is_there, 0, jnp.inf))
