from typing import TYPE_CHECKING

import numpy as np

from ..report import draw_agreement

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from ._results import CheckDetails, Directions
    from ._sweep_results import SweepDetails

_COLOURS = {
    "error": "black",
    "initial_kernel": "tab:blue",
    "step_size": "tab:green",
    "kernel_drift": "tab:orange",
}
_SHARE = "share of the predicted movement"


def _drawable(values: np.ndarray) -> np.ndarray:
    """What a logarithmic axis can show; the rest becomes a gap."""
    return np.where((values > 1e-100) & (values < 1e100), values, np.nan)


def _log_scale(axes: "Axes") -> None:
    if any(np.isfinite(np.asarray(line.get_ydata(), float)).any() for line in axes.lines):
        axes.set_yscale("log")


def _step_axis(axes: "Axes") -> None:
    axes.set_xscale("symlog", linthresh=1, linscale=0.3)
    axes.set(xlabel="step", xlim=(0, None))


def _width_axis(axes: "Axes", sweep: "SweepDetails") -> None:
    axes.axhline(sweep.tolerance, color="tab:red", linestyle=":", label="tolerance")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.set(xlabel="width", yscale="log", ylabel=_SHARE)
    axes.yaxis.set_major_formatter("{x:g}")
    low, high = axes.get_ylim()
    if high < 100 * low:
        axes.yaxis.set_minor_formatter(lambda y, _: f"{y:g}" if f"{y:e}"[0] in "25" else "")
    axes.legend(frameon=False, fontsize="small")


def losses(run: "CheckDetails", axes: "Axes") -> None:
    axes.plot(run.steps, np.where(np.abs(run.losses) < 1e100, run.losses, np.nan), color="black")
    if not np.any(run.losses <= 0):
        _log_scale(axes)
    _step_axis(axes)
    axes.set(title="Training loss", ylabel="loss")


def gaps(run: "CheckDetails", axes: "Axes") -> None:
    for name, colour in _COLOURS.items():
        if name in run.gaps and run.gaps[name].any():
            axes.plot(run.steps[1:], _drawable(run.gaps[name][1:]), color=colour, label=name)
    _log_scale(axes)
    _step_axis(axes)
    axes.set(title="One run's gap from the prediction, by cause", ylabel=_SHARE)
    if axes.lines:
        axes.legend(frameon=False, fontsize="small")


def directions(steps: np.ndarray, along: "Directions", axes: "Axes") -> None:
    for index, value in enumerate(along.eigenvalues):
        colour = f"C{index}"
        axes.plot(
            steps, along.predicted[:, index].clip(-3, 3), color=colour, label=f"λ = {value:.3g}"
        )
        axes.plot(steps, along.measured[:, index].clip(-3, 3), ".", color=colour, markersize=4)
    _step_axis(axes)
    axes.set(title="Residual by eigen-direction: run (dots), formula", ylabel="share remaining")
    if axes.lines:
        axes.legend(frameon=False, fontsize="small")


def kernel_entries(entries: np.ndarray, axes: "Axes") -> None:
    draw_agreement(axes, *entries, markersize=3, alpha=0.5)
    axes.set(title="A sample of kernel entries", xlabel="before", ylabel="after")


def errors(sweep: "SweepDetails", axes: "Axes") -> None:
    widths = np.repeat(sweep.widths, sweep.errors.shape[1])
    axes.plot(widths, _drawable(sweep.errors.ravel()), ".", color="black", alpha=0.5, label="runs")
    if sweep.has_forecast:
        needed = sweep.width_needed
        reach = np.clip(needed.value if needed else 0, sweep.widths[-1], 64 * sweep.widths[-1])
        grid = np.geomspace(sweep.widths[0], 2 * reach, 40)
        fitted = [sweep.error_at(width) for width in grid]
        axes.plot(grid, [item.value for item in fitted], label="typical error, 95% band")
        band = np.array([(item.low, item.high) for item in fitted])
        axes.fill_between(grid, *_drawable(band).T, alpha=0.2)
    axes.set_title("Error against width")
    _width_axis(axes, sweep)


def budget(sweep: "SweepDetails", axes: "Axes") -> None:
    for name, sizes in sweep.budget.items():
        if sizes.any():
            slope = f" ∝ width^{sweep.slopes[name].value:.2f}" if name in sweep.slopes else ""
            means = np.exp(np.log(_drawable(sizes)).mean(axis=1))
            axes.plot(sweep.widths, means, "o-", color=_COLOURS[name], label=name + slope)
    axes.set_title("The error budget")
    _width_axis(axes, sweep)
