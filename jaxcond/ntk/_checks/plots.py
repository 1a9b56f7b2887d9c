"""The plots of one checked run."""

from typing import TYPE_CHECKING

import numpy as np

from ...report import as_label, draw_agreement

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from .results import CheckDetails, Directions

TERM_COLOURS = {
    "error": "black",
    "initial_kernel": "tab:blue",
    "step_size": "tab:green",
    "kernel_drift": "tab:orange",
}
SHARE_LABEL = "share of the predicted movement"


def drawable(values: np.ndarray) -> np.ndarray:
    """What a logarithmic axis can show; the rest becomes a gap."""
    return np.where((values > 1e-100) & (values < 1e100), values, np.nan)


def log_scale(axes: "Axes") -> None:
    if any(np.isfinite(np.asarray(line.get_ydata(), float)).any() for line in axes.lines):
        axes.set_yscale("log")


def _step_axis(axes: "Axes") -> None:
    axes.set_xscale("symlog", linthresh=1, linscale=0.3)
    axes.set(xlabel="step", xlim=(0, None))


def losses(run: "CheckDetails", axes: "Axes") -> None:
    curves = {
        "network": (run.losses, "-", "black"),
        "prediction": (run.predicted_losses, "--", "C0"),
    }
    for label, (values, line, colour) in curves.items():
        if values is not None:
            shown = np.where(np.abs(values) < 1e100, values, np.nan)
            axes.plot(run.steps, shown, line, color=colour, label=label)
    axes.legend(frameon=False, fontsize="small")
    if not np.any(run.losses <= 0):
        log_scale(axes)
    _step_axis(axes)
    axes.set(title="Training loss", ylabel="loss")


def gaps(run: "CheckDetails", axes: "Axes") -> None:
    for name, colour in TERM_COLOURS.items():
        if name in run.gaps and run.gaps[name].any():
            style = {"color": colour, "label": name, "linewidth": 3 if name == "error" else 1.5}
            axes.plot(run.steps[1:], drawable(run.gaps[name][1:]), **style)
    log_scale(axes)
    _step_axis(axes)
    axes.set(title="One run's gap from the prediction, by cause", ylabel=SHARE_LABEL)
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


def sharpness(run: "CheckDetails", axes: "Axes") -> None:
    if run.step_sizes is None:
        over_time(
            run.sharpness_steps, "Sharpness of the kernel, λmax", {"λmax": run.sharpness}, axes
        )
    else:
        lines = {"η·λmax": run.step_sizes}
        over_time(run.sharpness_steps, "η·λmax against its limit", lines, axes, run.stability_limit)


def over_time(
    steps: np.ndarray,
    title: str,
    lines: dict[str, np.ndarray],
    axes: "Axes",
    limit: float | None = None,
    limit_name: str = "limit",
) -> None:
    """The ten largest of `lines`."""
    shown = {name: np.where(np.abs(line) < 1e100, line, np.nan) for name, line in lines.items()}
    for name in sorted(shown, key=lambda name: -np.nan_to_num(shown[name]).max())[:10]:
        axes.plot(steps, shown[name], ".-", label=as_label(name))
    if limit is not None:
        axes.axhline(limit, color="tab:red", linestyle=":", label=limit_name)
    axes.update_datalim([(steps[0], 0)])
    axes.autoscale_view()
    axes.set(title=title, xlabel="step", ylim=(0, None))
    axes.legend(frameon=False, fontsize="small")
