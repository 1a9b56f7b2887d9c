"""The plots of sweeps and maps."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ...report import as_label
from .._checks.plots import SHARE_LABEL, TERM_COLOURS, drawable, log_scale

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from .map_results import MapDetails
    from .sweep_results import SweepDetails

_PHASE_COLOURS = {
    "lazy": "#9ecae1",
    "drifting": "#fee391",
    "catapult": "#fd8d3c",
    "diverged": "#737373",
    "unknown": "#f0f0f0",
}


def _width_axis(axes: "Axes", sweep: "SweepDetails") -> None:
    axes.axhline(sweep.tolerance, color="tab:red", linestyle=":", label="tolerance")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.set(xlabel="width", yscale="log", ylabel=SHARE_LABEL)
    axes.yaxis.set_major_formatter("{x:g}")
    low, high = axes.get_ylim()
    if high < 100 * low:
        axes.yaxis.set_minor_formatter(lambda y, _: f"{y:g}" if f"{y:e}"[0] in "25" else "")
    axes.legend(frameon=False, fontsize="small")


def errors(sweep: "SweepDetails", axes: "Axes") -> None:
    widths = np.repeat(sweep.widths, sweep.errors.shape[1])
    axes.plot(widths, drawable(sweep.errors.ravel()), ".", color="black", alpha=0.5, label="runs")
    if sweep.has_forecast:
        needed = sweep.width_needed
        reach = np.clip(needed.value if needed else 0, sweep.widths[-1], 64 * sweep.widths[-1])
        grid = np.geomspace(sweep.widths[0], 2 * reach, 40)
        fitted = [sweep.error_at(width) for width in grid]
        values = drawable(np.array([item.value for item in fitted]))
        axes.plot(grid, values, label="typical error, 95% band")
        band = np.array([(item.low, item.high) for item in fitted])
        axes.fill_between(grid, *drawable(band).T, alpha=0.2)
    axes.set_title("Error against width")
    _width_axis(axes, sweep)


def budget(sweep: "SweepDetails", axes: "Axes") -> None:
    for name, sizes in sweep.budget.items():
        if sizes.any():
            slope = f" ∝ width^{sweep.slopes[name].value:.2f}" if name in sweep.slopes else ""
            means = np.exp(np.log(drawable(sizes)).mean(axis=1))
            axes.plot(sweep.widths, means, "o-", color=TERM_COLOURS[name], label=name + slope)
    if sweep.reference_errors is not None:
        means = np.exp(np.log(drawable(sweep.reference_errors)).mean(axis=1))
        axes.plot(sweep.widths, means, "o--", color="grey", label="reference's own error")
    axes.set_title("The error budget")
    # Room for the legend.
    axes.set_ymargin(0.25)
    _width_axis(axes, sweep)


def _edges(centres: np.ndarray) -> np.ndarray:
    """Cell boundaries for a logarithmic axis."""
    logs = np.log(centres)
    ends = 2 * logs[[0, -1]] - logs[[1, -2]] if len(logs) > 1 else logs + np.array([-1, 1])
    padded = np.concatenate([ends[:1], logs, ends[1:]])
    return np.exp((padded[1:] + padded[:-1]) / 2)


def _cells(found: "MapDetails", axes: "Axes", values: Any, title: str, **style: Any) -> Any:
    mesh = axes.pcolormesh(_edges(found.widths), _edges(found.values), values, **style)
    axes.set(title=title, xlabel="width", ylabel=found.axis, xscale="log", yscale="log")
    axes.set_xticks(found.widths, map(str, found.widths))
    axes.set_yticks(found.values, [f"{value:.2g}" for value in found.values])
    axes.minorticks_off()
    if found.axis == "learning rate":
        limits = axes.get_ylim()
        axes.plot(found.widths, found.critical_rates[0], "o--", color="black", label="2/λmax")
        axes.set_ylim(limits)
        axes.legend(loc="lower right", fontsize="small")
    return mesh


def phases(found: "MapDetails", axes: "Axes") -> None:
    from matplotlib.colors import ListedColormap

    names = list(_PHASE_COLOURS)
    codes = [[names.index(phase) for phase in row] for row in found.phases]
    style = {"cmap": ListedColormap(list(_PHASE_COLOURS.values())), "vmin": -0.5, "vmax": 4.5}
    mesh = _cells(found, axes, codes, "Phases", edgecolors="white", **style)
    axes.figure.colorbar(mesh, ax=axes).set_ticks(range(len(names)), labels=names)


def error_map(found: "MapDetails", axes: "Axes") -> None:
    from matplotlib.colors import LogNorm

    norm = LogNorm(found.tolerance / 30, found.tolerance * 30, clip=True)
    title = "Typical error: blue within the tolerance"
    mesh = _cells(found, axes, found.errors.clip(1e-30, 1e30), title, cmap="RdBu_r", norm=norm)
    axes.figure.colorbar(mesh, ax=axes, label=SHARE_LABEL)


def layer_map(found: "MapDetails", axes: "Axes") -> None:
    lines = {name: grid[:, -1] for name, grid in found.layer_changes.items()}
    _by_layer(axes, found.values, lines)
    axes.set(title=f"Each layer's kernel, at width {found.widths[-1]}", xlabel=found.axis)


def layers(sweep: "SweepDetails", axes: "Axes") -> None:
    lines = {
        name: np.exp(np.log(drawable(grid)).mean(axis=1))
        for name, grid in sweep.layer_changes.items()
    }
    _by_layer(axes, sweep.widths, lines)
    axes.set(title="Each layer's kernel", xlabel="width")


def _by_layer(axes: "Axes", places: np.ndarray, lines: dict[str, np.ndarray]) -> None:
    largest = sorted(lines, key=lambda name: -np.nan_to_num(drawable(lines[name])).max())[:10]
    for name in filter(largest.__contains__, lines):
        axes.plot(places, drawable(lines[name]), "o-", label=as_label(name))
    log_scale(axes)
    axes.set(xscale="log", ylabel="‖Θ_end − Θ₀‖/‖Θ₀‖")
    axes.set_xticks(places, [f"{place:.4g}" if place >= 1 else f"{place:.2g}" for place in places])
    axes.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
    axes.tick_params(axis="x", labelsize="small")
    if axes.lines:
        axes.legend(frameon=False, fontsize="small")
