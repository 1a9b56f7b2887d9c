"""Examining a user's activation: where it is not smooth, and whether it can be integrated."""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ...._device.precision import float64_scope
from ...._errors import InputError
from ...._jaxpr.compiling import jit

Elementwise = Callable[[Array], Array]
# The mean of φ(t), of φ′(t), or of t·φ(t).
Moment = Literal["value", "slope", "product"]

_REACH = 64.0
_CELLS = 512
_ORDER = 8
_HALVINGS = 38
# Smooth features are resolved well before cells are this narrow.
_KINK_WIDTH = 2e-4
_MOST_KINKS = 16
_HIGHEST_POWER = 12


def value_and_slope(function: Elementwise, t: Array) -> tuple[Array, Array]:
    def on_vector(t: Array) -> Array:
        return function(t.ravel()).reshape(t.shape).astype(t.dtype)

    return jax.jvp(on_vector, (t,), (jnp.ones_like(t),))


def term_of_mean(function: Elementwise, t: Array, moment: Moment) -> Array:
    value, slope = value_and_slope(function, t)
    return {"value": value, "slope": slope, "product": value * t}[moment]


@functools.lru_cache(maxsize=256)
def find_kinks(function: Elementwise) -> tuple[float, ...]:
    """Where the function or one of its first two derivatives jumps.

    The `InputError` for a function that cannot be integrated completes "it …".
    """
    kinks = _bisect(functools.partial(probe, function))
    near, far = (
        np.abs(probe(function, np.linspace(-t, t, 101))).max() for t in (_REACH / 2, _REACH)
    )
    if far > 2**_HIGHEST_POWER * (1 + near):
        raise InputError("grows faster than a polynomial, and is not `exp` itself")
    return kinks


_value_and_slope = jit(
    lambda function, t: jnp.stack(value_and_slope(function, t)), static_argnums=0
)


def probe(function: Elementwise, t: np.ndarray) -> np.ndarray:
    """Values and slopes in float64. The points are padded to one shape, which compiles once."""
    with float64_scope(), jax.core.eval_context():
        padded = np.asarray(_value_and_slope(function, np.resize(t, _CELLS * 4 * (_ORDER + 1))))
    return padded[:, : t.size].reshape(2, *t.shape)


def _bisect(evaluate: Callable[[np.ndarray], np.ndarray]) -> tuple[float, ...]:
    """Halve every cell on which a polynomial does not fit. Only those with a kink stay rough."""
    width = 2 * _REACH / _CELLS
    # The offset keeps round numbers, where kinks are, off the edges of the cells.
    starts = width * (np.arange(_CELLS) + 1 / np.pi) - _REACH
    narrow: list[float] = []
    for _ in range(_HALVINGS):
        if not 0 < len(starts) <= _CELLS * 4:
            break
        samples = evaluate(starts[:, None] + np.linspace(0, width, _ORDER + 1))
        if not np.isfinite(samples).all():
            raise InputError("is not finite, with a finite derivative, on the whole real line")
        roughness = np.abs(np.diff(samples, _ORDER))[..., 0]
        starts = starts[(roughness > 1e-10 * (1 + np.abs(samples).max(axis=2))).any(axis=0)]
        width /= 2
        if width < _KINK_WIDTH:
            narrow += (starts + width).tolist()
        starts = np.concatenate([starts, starts + width])
    kinks: list[float] = []
    for place in reversed(narrow):
        if all(abs(place - kink) > 4 * _KINK_WIDTH for kink in kinks):
            kinks.append(place)
    if len(kinks) > _MOST_KINKS or len(starts) > _CELLS * 4:
        raise InputError(
            f"is too rough to integrate: over {_MOST_KINKS} kinks, or rapid oscillation"
        )
    return tuple(sorted(round(kink, 10) for kink in kinks))
