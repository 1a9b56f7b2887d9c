"""Training a linear network beside its curves and its own gradient flow."""

import math

import jax
import numpy as np

from .._precision import coarsest_dtype, float64_scope, to_float64
from .._training import PlainDescent, Progress, Recorder, log_spaced, run_chunks
from ._curve import s_curve, time_to
from ._data import Statistics
from ._dynamics import Dynamics, flow
from ._model import DeepLinear
from ._results import CheckDetails
from ._start import Start

_CHUNK_STEPS, _CHUNK_NUMBERS = 2048, 2**18
_EVEN_STEPS = 200
_FEWEST_STEPS, _MOST_STEPS = 100, 200_000
# A mode weaker than this share of the strongest does not prolong a default run.
_NEGLIGIBLE = 0.05


def _times_to(share: float, data: Statistics, start: Start, layers: int) -> np.ndarray:
    """When each mode reaches a share of its target, or 0 if it starts beyond."""
    values = data.singular_values
    with float64_scope():
        times = np.asarray(time_to(share * values, values, start.strengths, layers=layers))
    return np.where(start.strengths >= share * values, 0, times)


def default_learning_rate(data: Statistics, start: Start, layers: int) -> float:
    """Small enough that steps lag the strongest mode's curve by about half a percent of it."""
    top = max(data.singular_values[0], start.strengths.max())
    # The lag adds up over every doubling on the way.
    doublings = math.log(top / max(start.strengths[0], 1e-12 * top)) if layers > 1 else 0
    stiffness = layers * top ** (2 - 2 / layers) * np.linalg.norm(data.input_moment, 2)
    return float(0.025 / (stiffness * max(doublings, 1) * max(layers - 1, 1)))


def default_steps(data: Statistics, start: Start, layers: int, learning_rate: float) -> int:
    times = _times_to(0.95, data, start, layers)
    matters = (data.singular_values >= _NEGLIGIBLE * data.singular_values[0]) & np.isfinite(times)
    relaxation = 3 / (layers * data.singular_values[0] ** (2 - 2 / layers))
    duration = 1.25 * times[matters].max(initial=relaxation)
    return int(np.clip(duration / learning_rate, _FEWEST_STEPS, _MOST_STEPS))


def run(
    model: DeepLinear,
    data: Statistics,
    start: Start,
    learning_rate: float,
    steps: int,
    progress: Progress | None,
) -> CheckDetails:
    values, layers = data.singular_values, model.layers
    precise = Dynamics(data.input_moment, data.cross_moment, start.left, start.right)
    dtype = coarsest_dtype(model)
    real = jax.tree.map(lambda array: jax.device_put(array.astype(dtype)), precise)
    length = int(np.clip(_CHUNK_NUMBERS // len(values), 2, _CHUNK_STEPS))
    offsets = learning_rate * np.arange(length + 1)
    started = start.strengths[start.strengths > start.zero]
    smallest = np.asarray(started.min(initial=values[-1]) ** (1 / layers))

    even = np.linspace(0, steps, _EVEN_STEPS).astype(int)
    recorder = Recorder(np.union1d(log_spaced(steps), even))
    flowing, diverged_at = to_float64(model), None
    half_times, previous = np.full(len(values), np.inf), None
    for chunk in run_chunks(real, model, PlainDescent(learning_rate), steps, length=length):
        (modes, coupling), size = to_float64(chunk.records), len(chunk.steps)
        with float64_scope():
            times = learning_rate * chunk.steps[0] + offsets[:, None]
            curves = np.asarray(s_curve(times, values, start.strengths, layers=layers))[:size]
            flowing, flowed = to_float64(flow(precise, flowing, offsets, smallest))
        with np.errstate(all="ignore"):
            gaps = {
                "error": np.abs(modes - curves),
                "coupling": coupling,
                "step_gap": np.abs(modes - flowed[:size]).max(axis=1),
                "flow_gap": np.abs(flowed[:size] - curves).max(axis=1),
                "movement": np.abs(curves - start.strengths[None]).max(axis=1),
            }
            crossings = chunk.steps[0] + _crossings(modes, previous, values / 2)
        recorder.add(chunk.steps, {"modes": modes, "curves": curves, **gaps})
        half_times, previous = np.minimum(half_times, learning_rate * crossings), modes[-1]
        is_finite = np.isfinite(modes).all(axis=1)
        if not is_finite.all():
            diverged_at = int(chunk.steps[np.argmin(is_finite)])
            break
        if progress is not None:
            progress(int(chunk.steps[-1]), steps)

    stored_steps, stored = recorder.stored()
    worst = {
        name: np.where(np.isnan(size), np.inf, size) / values[0]
        for name, size in recorder.maxima.items()
    }
    return CheckDetails(
        layers=layers,
        learning_rate=learning_rate,
        steps=stored_steps,
        times=learning_rate * stored_steps,
        singular_values=values,
        modes=stored["modes"],
        predicted=stored["curves"],
        predicted_half_times=_times_to(0.5, data, start, layers),
        observed_half_times=half_times,
        mode_errors=worst["error"],
        **{name: float(worst[name]) for name in ("coupling", "step_gap", "flow_gap", "movement")},
        diverged_at=diverged_at,
    )


def _crossings(modes: np.ndarray, previous: np.ndarray | None, levels: np.ndarray) -> np.ndarray:
    """The fractional row at which each mode first reaches its level, or ∞."""
    reached = modes >= levels[None]
    row, column = reached.argmax(axis=0), np.arange(len(levels))
    before = np.vstack([modes[0] if previous is None else previous, modes])[row, column]
    after = modes[row, column]
    overshoot = np.where(before < levels, (after - levels) / (after - before), 0)
    return np.where(reached.any(axis=0), row - np.nan_to_num(overshoot), np.inf)
