"""An optimizer's gains and its limit of stability, measured from its response to gradients."""

import dataclasses
import math
from typing import final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..._device.precision import float64_scope, is_floating
from ..._jaxpr.compiling import filter_jit
from ..._training.optimizers import PlainDescent
from .linear_part import LinearPart
from .sharpness import watched_steps

# Enough for a momentum of 0.999 to fade.
_LAGS = 2**14
_FREQUENCIES = 2**17
# A gain that falls this much at once is a correction of the start, as in an unbiased average.
_START_CORRECTION = 0.9


@final
@dataclasses.dataclass(frozen=True)
class Response:
    """The linear part's gains, at the peak of its schedule.

    Steps are stable while learning_rate·λ < `stability_limit`. A steady gradient moves the
    parameters by `steady_rate` per step. `is_plain` means one rate throughout, and no memory.
    `schedule` is the rate at each of the run's `watched_steps`, as a share of the peak.
    """

    learning_rate: float
    stability_limit: float
    steady_rate: float
    is_plain: bool
    schedule: Float[np.ndarray, " watched"] | float = 1.0

    @staticmethod
    def of(linear: LinearPart | PlainDescent, steps: int) -> "Response | None":
        """`None` for an optimizer that needs more than gradients, such as a line search."""
        if isinstance(linear, PlainDescent):
            rate = float(linear.learning_rate)
            return Response(rate, 2.0, rate, True)
        with float64_scope():
            try:
                probed = _probe(linear, np.int32(steps), watched_steps(steps))
                *gains, watched, impulse = map(np.asarray, probed)
            except Exception:
                # If the real parameters fail too, the run says why.
                return None
        lowest, peak, steady, first, second = map(float, gains)
        if not (peak > 0 and impulse[0] > 0 and np.isfinite(impulse).all() and impulse.sum() > 0):
            return Response(peak, 2.0, peak, lowest == peak and not impulse[1:].any())
        # What never fades is a sum of gradients, which a counter would have emptied.
        memory = impulse / impulse[0] if impulse[-1] < impulse[0] / 2 else np.ones(1)
        # Updates that wait for several gradients give a steady one more than the peak's gain.
        gain = steady / float(memory[:steps].sum())
        if second >= _START_CORRECTION * first and gain < peak * (1 + 1e-9):
            gain = peak
        schedule = watched / peak if gain == peak else 1.0
        if not memory[1:].any():
            return Response(gain, 2.0, gain, lowest == peak == gain, schedule)
        beta = float(memory[2] / memory[1]) if memory[1] else 0
        is_nesterov = beta > 0 and math.isclose(memory[1], beta**2 / (1 + beta), rel_tol=1e-5)
        rate = peak / (1 + beta if is_nesterov else 1)
        limit = rate / gain * _critical_gain(memory)
        return Response(rate, limit, gain * float(memory.sum()), False, schedule)


def _critical_gain(memory: Float[np.ndarray, " lags"]) -> float:
    """The least g at which x ← x − g·Σ memory[k]·x[t − k] has an oscillation that never fades."""
    turns = np.exp(1j * np.linspace(0, np.pi, _FREQUENCIES // 2 + 1))
    with np.errstate(divide="ignore", invalid="ignore"):
        gains = ((1 - turns) / np.fft.rfft(memory, _FREQUENCIES))[1:]
        before, after = gains[:-2], gains[1:-1]
        between = before + (after - before) * before.imag / (before.imag - after.imag)
    real = np.append(between[before.imag * after.imag < 0], gains[-1]).real
    return float(real[real > 0].min(initial=np.inf))


@filter_jit
def _probe(linear: LinearPart, steps: np.int32, marks: np.ndarray) -> tuple[Array, ...]:
    """The lowest and the highest gain on a new gradient, and the highest on a steady one.

    Then the gains of the first two steps and of the marked ones, and the response to one gradient
    with the schedule held at its peak.
    """

    def measure(step: Array, carry: tuple) -> tuple:
        state, at_peak, lowest, peak, steady, first, second, marked = carry
        gain = -linear.update(jnp.array([1.0, 0.0]), state)[0][0]
        at_peak = jax.lax.cond(gain > peak, lambda: state, lambda: at_peak)
        update, state = linear.update(jnp.array([0.0, 1.0]), state)
        extremes = jnp.minimum(lowest, gain), jnp.maximum(peak, gain)
        marked = jnp.where(step <= marks, gain, marked)
        early = jnp.where(step == 0, gain, first), jnp.where(step <= 1, gain, second)
        return state, at_peak, *extremes, jnp.maximum(steady, -update[1]), *early, marked

    def fade(state: object, size: Array) -> tuple[object, Array]:
        update, later = linear.update(jnp.array([size, 0.0]), state)
        # Counters are whole numbers.
        held = jax.tree.map(lambda new, old: new if is_floating(new) else old, later, state)
        return held, -update[0]

    state = jax.tree.map(jnp.asarray, linear.init(jnp.zeros(2)))
    start = (state, state, jnp.inf, -jnp.inf, -jnp.inf, 0.0, 0.0, jnp.zeros(len(marks)))
    _, at_peak, *gains = jax.lax.fori_loop(jnp.int32(0), steps, measure, start)
    return *gains, jax.lax.scan(fade, at_peak, jnp.zeros(_LAGS).at[0].set(1))[1]
