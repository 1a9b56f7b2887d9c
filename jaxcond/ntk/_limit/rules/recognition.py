"""Choosing the rule of an elementwise function from its values, however it was written."""

import functools
from typing import NamedTuple

import jax
import numpy as np

from .activations import CLOSED_FORMS, EXP, RectifierRule
from .base import AbstractRule
from .kinks import Elementwise, find_kinks, probe
from .quadrature import NumericalRule

# Close together where functions bend, and then far out, where they may be clipped.
_SIZES = np.concatenate(
    [np.linspace(0.004, 32, 4000) + 1 / np.pi**5, np.geomspace(1e-9, 1e12, 400)]
)
_POINTS = np.concatenate([_SIZES, -_SIZES])
# Constants in the function may have been rounded to float32.
_ROUNDING = 1e-6


class Recognised(NamedTuple):
    """The function is `scale` times that of the `rule`, at `sign` times the argument.

    `function` is the rule's own, and has these `kinks`. Without a rule it is the identity.
    """

    rule: AbstractRule | None
    function: Elementwise
    kinks: tuple[float, ...] = ()
    scale: float = 1.0
    sign: float = 1.0

    @property
    def is_exp(self) -> bool:
        """It grows too fast to be integrated numerically."""
        return self.rule is EXP


class _Rectifier(NamedTuple):
    slope: float

    def __call__(self, t: jax.Array) -> jax.Array:
        return jax.nn.leaky_relu(t, self.slope)


@functools.lru_cache(maxsize=256)
def recognise(function: Elementwise) -> Recognised:
    """The `InputError` for a function that cannot be integrated completes "it …"."""
    found = probe(function, _POINTS)

    def equals(expected: tuple[np.ndarray, np.ndarray]) -> bool:
        return np.allclose(
            found, expected, rtol=_ROUNDING, atol=_ROUNDING * np.abs(_POINTS).clip(max=1)
        )

    above, below = float(found[1, 0]), float(found[1, len(_SIZES)])
    slopes = np.where(_POINTS > 0, above, below)
    with np.errstate(over="ignore", invalid="ignore"):
        if np.allclose(found, (slopes * _POINTS, slopes), rtol=_ROUNDING, atol=0):
            return _rectifier(above, below)
        for known, rule in CLOSED_FORMS:
            if equals(known(_POINTS)):
                return Recognised(rule, function)
        fading = np.exp(np.minimum(_POINTS, 0))
        if equals((np.maximum(_POINTS, 0) + fading - 1, fading)):
            function = jax.nn.elu
    kinks = find_kinks(function)
    return Recognised(NumericalRule(function, kinks), function, kinks)


def _rectifier(above: float, below: float) -> Recognised:
    if above == below:
        return Recognised(None, _Rectifier(1.0), scale=above)
    scale, slope, sign = (above, below / above, 1.0) if above else (-below, 0.0, -1.0)
    return Recognised(RectifierRule(slope), _Rectifier(slope), (0.0,), scale, sign)
