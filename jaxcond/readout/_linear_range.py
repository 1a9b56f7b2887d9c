"""How far a stimulus can move before wᵀJδ stops describing the readout."""

import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._device.precision import AnyArray
from .._jaxpr.compiling import filter_jit
from ._sensitivity import Response, respond

Scope = Callable[[], AbstractContextManager]

_RADII = np.geomspace(1e-7, 1e3, 81)
_AXES, _RANDOM_DIRECTIONS = 16, 8


def departures(
    response: Response,
    weights: Float[np.ndarray, "units readouts"],
    stimulus: Float[np.ndarray, " dimensions"],
    slopes: Float[np.ndarray, "readouts dimensions"],
    scope: Scope,
) -> tuple[Float[np.ndarray, " radii"], Float[np.ndarray, " radii"]]:
    """Step lengths, and at each the worst gap from wᵀJδ over the largest predicted change."""
    size, steepest = len(stimulus), np.linalg.svd(slopes, full_matrices=False)
    random = np.random.default_rng(0).normal(size=(_RANDOM_DIRECTIONS, size))
    random /= np.linalg.norm(random, axis=1, keepdims=True)
    directions = np.vstack([steepest.Vh[:1], np.eye(min(size, _AXES), size), random])
    radii = _RADII * (np.abs(stimulus).max() or 1.0)
    steps = radii[:, None, None] * np.vstack([directions, -directions])[None]
    with scope():
        changes = np.asarray(_changes(response, weights, stimulus, steps))
    with np.errstate(all="ignore"):
        gaps = np.linalg.norm(changes - steps @ slopes.T, axis=2).max(axis=1)
        return radii, np.nan_to_num(gaps / (steepest.S[0] * radii), nan=np.inf, posinf=np.inf)


@filter_jit
def _changes(response: Response, weights: AnyArray, stimulus: AnyArray, steps: AnyArray) -> Array:
    def changes(steps: Array) -> Array:
        # The stimulus itself is in the same batch, so that it is rounded as the others are.
        points = jnp.pad(steps, ((1, 0), (0, 0))) + stimulus[None]
        responses = jax.vmap(functools.partial(respond, response))(points)
        return (responses[1:] - responses[:1]) @ weights

    return jax.lax.map(changes, steps)


def linear_range(radii: np.ndarray, gaps: np.ndarray, allowance: float) -> float:
    """0 at a kink, and ∞ if no step departs. The shortest steps may depart by rounding alone."""
    is_within = gaps <= allowance
    if not is_within.any():
        return 0.0
    beyond = np.flatnonzero(~is_within & (np.arange(len(gaps)) > is_within.argmax()))
    if not len(beyond):
        return math.inf
    pair = slice(beyond[0] - 1, beyond[0] + 1)
    levels = np.log(np.clip(gaps[pair], 1e-300, 1e300))
    return float(np.exp(np.interp(math.log(allowance), levels, np.log(radii[pair]))))
