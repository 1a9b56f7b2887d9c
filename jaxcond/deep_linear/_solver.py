"""Dormand and Prince's adaptive method of order 5, read between its steps at order 4.

A general library's solver takes longer to trace than the rest of a small check takes altogether.
The coefficients are in Hairer, Nørsett and Wanner (1993), sections II.5 and II.6.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

Point = Float[Array, " size"]

# Each stage's weights on the slopes before it. The last stage is the step's end.
_STAGES = np.array(
    [
        [1 / 5, 0, 0, 0, 0, 0, 0],
        [3 / 40, 9 / 40, 0, 0, 0, 0, 0],
        [44 / 45, -56 / 15, 32 / 9, 0, 0, 0, 0],
        [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729, 0, 0, 0],
        [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656, 0, 0],
        [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84, 0],
    ]
)
_ERROR = np.array([71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40])
_BULGE = np.array(
    [
        -12715105075 / 11282082432,
        0,
        87487479700 / 32700410799,
        -10690763975 / 1880347072,
        701980252875 / 199316789632,
        -1453857185 / 822651844,
        69997945 / 29380423,
    ]
)
_FIRST, _LAST = np.eye(7)[[0, -1]]
# The weights part of the way through a step: Hermite's cubic, and a quartic that is 0 at both ends.
_BETWEEN = np.array(
    [
        _FIRST,
        3 * _STAGES[-1] - 2 * _FIRST - _LAST + _BULGE,
        _FIRST + _LAST - 2 * _STAGES[-1] - 2 * _BULGE,
        _BULGE,
    ]
)
_TOLERANCE = 1e-8
_TRIES_PER_TIME = 16


class _Step(NamedTuple):
    """The latest try. It began at `start`, and reached `time` and `end` if it was accepted."""

    start: Point
    length: Float[Array, ""]
    slopes: Float[Array, "7 size"]
    time: Float[Array, ""]
    end: Point
    end_slope: Point
    next_length: Float[Array, ""]
    tries: Int[Array, ""]


def integrate(
    field: Callable[[Point], Point],
    measure: Callable[[Point], Array],
    start: Point,
    times: Float[Array, " times"],
    smallest: Float[Array, ""],
) -> tuple[Point, Float[Array, "times ..."]]:
    """The point at the last of `times`, which rise from 0, and `measure` at each of them.

    Both are infinite where the solver gave up. Entries down to `smallest` are followed accurately.
    """

    def attempt(step: _Step) -> _Step:
        length = jnp.minimum(step.next_length, times[-1] - step.time)

        def stage(index: Array, carry: tuple[Point, Array]) -> tuple[Point, Array]:
            point = step.end + length * (jnp.asarray(_STAGES)[index] @ carry[1])
            return point, carry[1].at[index + 1].set(field(point))

        slopes = jnp.zeros_like(step.slopes).at[0].set(step.end_slope)
        end, slopes = jax.lax.fori_loop(0, len(_STAGES), stage, (step.end, slopes))
        allowed = _TOLERANCE * (smallest + jnp.maximum(jnp.abs(step.end), jnp.abs(end)))
        error = jnp.sqrt(jnp.mean((length * (_ERROR @ slopes) / allowed) ** 2))
        time = jnp.where(length < step.next_length, times[-1], step.time + length)
        time, end, slope = (
            jnp.where(error <= 1, new, old)
            for new, old in ((time, step.time), (end, step.end), (slopes[-1], step.end_slope))
        )
        # `fmax` shortens a step that overflowed to NaN, too.
        factor = jnp.minimum(jnp.fmax(0.9 * error**-0.2, 0.2), 10)
        return _Step(step.end, length, slopes, time, end, slope, length * factor, step.tries + 1)

    def read(step: _Step, time: Array) -> tuple[_Step, Array]:
        step = jax.lax.while_loop(
            lambda step: (step.time < time) & (step.tries < _TRIES_PER_TIME * len(times)),
            attempt,
            step,
        )
        share = 1 - (step.time - time) / step.length
        weights = step.length * (share ** np.arange(1.0, 5) @ _BETWEEN)
        measured = measure(step.start + weights @ step.slopes)
        return step, jnp.where(step.time < time, jnp.inf, measured)

    still = jnp.zeros((len(_ERROR), len(start)), start.dtype)
    first = _Step(start, times[1], still, times[0], start, field(start), times[1], jnp.int32(0))
    last, measured = jax.lax.scan(read, first, times)
    return jnp.where(last.time < times[-1], jnp.inf, last.end), measured
