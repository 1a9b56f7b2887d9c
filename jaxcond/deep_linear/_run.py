"""Training a linear network beside its curves and its own gradient flow."""

import numpy as np

from .._device.precision import coarsest_dtype, float64_scope, on_device, to_float64
from .._device.threads import fewer_blas_threads
from .._jaxpr.compiling import repeated
from .._training.loop import run_chunks
from .._training.optimizers import PlainDescent
from .._training.train import Progress, Recorder, log_spaced
from ._curve import s_curve
from ._data import Statistics
from ._dynamics import Dynamics
from ._flow import Flow
from ._model import DeepLinear
from ._results import CheckDetails
from ._schedule import Schedule, times_to
from ._start import Start

_CHUNK_STEPS, _CHUNK_NUMBERS = 2048, 2**18
_EVEN_STEPS = 200


@fewer_blas_threads()
def run(
    model: DeepLinear, data: Statistics, start: Start, schedule: Schedule, progress: Progress | None
) -> CheckDetails:
    values, layers, steps = data.singular_values, model.layers, schedule.steps
    moments = data.input_moment, data.cross_moment
    precise = Dynamics(*moments, start.left, start.right, schedule.doublings)
    real, descent = on_device(precise, coarsest_dtype(model)), PlainDescent(schedule.learning_rate)
    length = int(np.clip(_CHUNK_NUMBERS // len(values), 2, _CHUNK_STEPS))
    started = start.strengths[start.strengths > start.zero]
    smallest = float(started.min(initial=values[-1]) ** (1 / layers))

    even = np.linspace(0, steps, _EVEN_STEPS).astype(int)
    recorder = Recorder(np.union1d(log_spaced(steps), even))
    flow, diverged_at = Flow(precise, to_float64(model), smallest), None
    half_steps, previous = np.full(len(values), np.inf), None
    for chunk in run_chunks(real, model, descent, steps, length=length):
        (modes, coupling), size = to_float64(chunk.records), len(chunk.steps)
        times = schedule.times(chunk.steps[0] + np.arange(length + 1))
        with float64_scope(), repeated(steps // length + 1):
            curves = np.asarray(s_curve(times[:, None], values, start.strengths, layers=layers))
            flowed = flow.advance(times)
        curves, flowed = curves[:size], flowed[:size]
        with np.errstate(all="ignore"):
            scales = np.maximum(values[None], np.abs(curves))
            gaps = {
                "error": np.abs(modes - curves) / scales,
                "coupling": coupling / values[0],
                "step_gap": (np.abs(modes - flowed) / scales).max(axis=1),
                "flow_gap": (np.abs(flowed - curves) / scales).max(axis=1),
            }
            crossings = chunk.steps[0] + _crossings(modes, previous, values / 2)
        recorder.add(chunk.steps, {"modes": modes, "curves": curves, **gaps})
        half_steps, previous = np.minimum(half_steps, crossings), modes[-1]
        is_finite = np.isfinite(modes).all(axis=1)
        if not is_finite.all():
            diverged_at = int(chunk.steps[np.argmin(is_finite)])
            break
        if progress is not None:
            progress(int(chunk.steps[-1]), steps)

    stored_steps, stored = recorder.stored()
    worst = {name: np.where(np.isnan(gap), np.inf, gap) for name, gap in recorder.maxima.items()}
    last = stored["curves"][-1]
    movements = np.abs(last - start.strengths) / np.maximum(values, np.abs(last))
    return CheckDetails(
        layers=layers,
        learning_rate=schedule.learning_rate,
        last_learning_rate=schedule.last_rate,
        steps=stored_steps,
        times=schedule.times(stored_steps),
        singular_values=values,
        modes=stored["modes"],
        predicted=stored["curves"],
        predicted_half_times=times_to(values / 2, values, start),
        observed_half_times=schedule.times(half_steps),
        mode_errors=worst["error"],
        mode_movements=movements,
        **{name: float(worst[name]) for name in ("coupling", "step_gap", "flow_gap")},
        movement=float(movements.max()),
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
