"""The trends of each parameter across the runs."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from .._device.precision import epsilon
from ._family import Limit
from ._runs import Run
from ._sizes import Sizes, Use
from ._trend import Trend

Role = Literal["hidden", "readout", "fixed"]

# A count grows with the width if its exponent is above this.
_GROWING = 0.1


class Layer(NamedTuple):
    """One use of a parameter. A hidden one gives more entries as the network widens, a readout
    only takes more, and a fixed one does neither.

    - `first`: its first update that is not 0. No other parameter's update has touched that one.
    - `given_gradient`: the same, if its gradient had the size that each limit gives it.
    - `final`: the largest that its whole change has been.
    - `aligned`: for a readout, `first` and `final` if all terms of its sums had one sign.
    - `follows_gradient`: the update's exponent in the gradient's size, 1 for SGD and 0 for Adam.
    """

    use: Use
    role: Role
    first: Trend | None
    given_gradient: dict[Limit, Trend | None]
    final: Trend | None
    aligned: tuple[Trend | None, Trend | None]
    gain: Trend | None
    input: Trend | None
    input_change: Trend | None
    follows_gradient: float
    starts_at_zero: bool


class Trends(NamedTuple):
    """`still` parameters never moved, and the outputs do not depend on `idle` ones.

    For each attention, `logits` has the trends of its size at the start and when aligned.
    """

    layers: list[Layer]
    output_change: Trend | None
    logits: dict[tuple[str, ...], tuple[Trend | None, Trend | None]]
    still: list[str]
    idle: list[str]


class _Grid:
    def __init__(self, widths: list[int], runs: Sequence[Sequence[Run]], level: float):
        self.widths, self.runs, self.level = widths, runs, level

    def table(self, read: Callable[[Run], Any]) -> np.ndarray:
        return np.array([[read(run) for run in row] for row in self.runs], np.float64)

    def sizes(self, use: Use) -> Any:
        """`Sizes`, each with axes for the width and the seed in front."""
        fields = range(len(Sizes._fields))
        return Sizes._make(self.table(lambda run, i=i: run.sizes[use][i]) for i in fields)

    def trend(self, sizes: np.ndarray) -> Trend | None:
        return Trend.of(self.widths, sizes, self.level)

    def late_trend(self, sizes: np.ndarray) -> Trend | None:
        return self.trend(np.where(self.table(lambda run: run.has_diverged), np.nan, sizes))

    def grows(self, counts: np.ndarray) -> bool:
        return counts[-1, 0] > counts[0, 0] * (self.widths[-1] / self.widths[0]) ** _GROWING


def trends_of(widths: list[int], runs: Sequence[Sequence[Run]], level: float) -> Trends:
    grid, first = _Grid(widths, runs, level), runs[0][0]
    everywhere = [run for row in runs for run in row]
    layers, still, idle = [], [], []
    for use in (use for use in first.sizes if all(use in run.sizes for run in everywhere)):
        sizes = grid.sizes(use)
        has_moved = bool(sizes.update.any())
        if has_moved and np.median(sizes.coherence[0]) < epsilon(first.dtype) ** 0.5 * 3:
            idle.append(use.path)
            continue
        still += [use.path] * (not has_moved)
        with np.errstate(all="ignore"):
            layers.append(_layer(grid, use, sizes))

    def output_change(run: Run) -> float:
        outputs = run.centred.outputs
        return np.sqrt(np.mean((outputs - outputs[:1]) ** 2, axis=1)).max()

    logits = {
        makers: (
            grid.trend(grid.table(lambda run, makers=makers: run.logits[makers].start)),
            grid.trend(grid.table(lambda run, makers=makers: run.logits[makers].aligned)),
        )
        for makers in first.logits
        if all(makers in run.logits for run in everywhere)
    }
    with np.errstate(all="ignore"):
        return Trends(layers, grid.late_trend(grid.table(output_change)), logits, still, idle)


def _layer(grid: _Grid, use: Use, sizes: Any) -> Layer:
    role: Role = "hidden" if grid.grows(sizes.outputs) else "fixed"
    role = (
        "readout" if role == "fixed" and use.kind == "summed" and grid.grows(sizes.inputs) else role
    )
    # After a warm-up, or behind a layer that starts at 0, the first update comes late.
    step = int(np.argmax((sizes.update != 0).any(axis=(0, 1))))
    first, power = sizes.update[..., step], _power_of_gradient(grid.runs[0][0], use, step)
    gain = sizes.signless_gain if role != "hidden" and use.kind == "summed" else sizes.gain
    aligned = sizes.aligned_update * (role == "readout")
    return Layer(
        use,
        role,
        first=grid.trend(first),
        given_gradient={
            "feature_learning": grid.trend(first / sizes.drive_sum[..., step] ** power),
            "kernel": grid.trend(first / sizes.drive_norm[..., step] ** power),
        },
        final=grid.late_trend(sizes.update.max(axis=-1)),
        aligned=(grid.trend(aligned[..., step]), grid.late_trend(aligned.max(axis=-1))),
        gain=grid.trend(gain),
        input=grid.trend(sizes.input) if use.kind == "summed" else None,
        input_change=grid.late_trend(sizes.input_change),
        follows_gradient=power,
        starts_at_zero=not gain.any(),
    )


def _power_of_gradient(run: Run, use: Use, step: int) -> float:
    assert run.doubled is not None
    once, twice = run.sizes[use], run.doubled.get(use, run.sizes[use])
    ratios = twice.update[step] / once.update[step], twice.drive_sum[step] / once.drive_sum[step]
    power = np.log(ratios[0]) / np.log(ratios[1])
    return round(float(np.clip(np.nan_to_num(power), 0, 1)), 1)
