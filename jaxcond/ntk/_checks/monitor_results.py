"""What a monitor's records show."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, final

import numpy as np
from jaxtyping import Bool, Float, Int

from ..._device.precision import epsilon
from ...report import AbstractDetails, Condition, Panel, Report, Table
from . import plots
from .conditions import ROUNDING_MARGIN
from .output_groups import groups_by_size
from .results import layer_table

_PLOTTED_LAYERS = 9


class MonitorRecord(NamedTuple):
    """The squares are summed over the examples."""

    step: int
    squared_gaps: Float[np.ndarray, " outputs"]
    squared_movements: Float[np.ndarray, " outputs"]
    kernel_change: float
    layer_changes: Float[np.ndarray, " layers"]
    sharpness: float
    alignment: float | None


@final
@dataclasses.dataclass(frozen=True, eq=False)
class MonitorDetails(AbstractDetails):
    """What a `Monitor` measured. It is the `details` of the monitor's report.

    Each array has one entry for each record. Below, θ is the parameters, J the Jacobian and Θ the
    tangent kernel on the monitor's examples. θ₀ and Θ₀ are those before training.

    **Attributes:**

    - `steps`: the recorded steps.
    - `gaps`: ‖f(θ) − f(θ₀) − J(θ − θ₀)‖, over the largest movement ‖f(θ) − f(θ₀)‖ of all records.
      Outputs whose sizes differ over tenfold are also judged apart, and the worst counts.
    - `left_at`: the first step whose gap exceeds the tolerance, or `None`. Where rounding is large,
      only a gap well beyond it counts.
    - `tolerance`: the tolerance of the report.
    - `kernel_changes`: ‖Θ − Θ₀‖/‖Θ₀‖ in the Frobenius norm, or the same for a group of much smaller
      outputs if that is worse.
    - `layer_changes`: a dict from each layer's name to the same ratios for its own part of the
      kernel, on up to 128 examples.
    - `sharpness`: the largest eigenvalue of Θ. It has no factor of your loss in it.
    - `alignments`: the cosine between Θ and yyᵀ, or `None` without `y`. It grows as the kernel
      adapts to the targets.

    **Example:**

    ```python
    import jax
    from jaxcond import nn, ntk

    x, y = ntk.examples.smooth_regression(16)
    model = nn.MLP(6, 1, width=16, depth=1, activation="erf", key=jax.random.key(0))
    monitor = ntk.Monitor(model, x, y)
    for step, growth in [(10, 1.001), (20, 1.5)]:
        monitor.record(step, jax.tree.map(lambda weight: growth * weight, model))
    details = monitor.report().details
    print(details.steps, details.gaps > details.tolerance)  # [10 20] [False  True]
    ```
    """

    steps: Int[np.ndarray, " records"]
    gaps: Float[np.ndarray, " records"]
    left_at: int | None
    tolerance: float
    kernel_changes: Float[np.ndarray, " records"]
    layer_changes: dict[str, Float[np.ndarray, " records"]]
    sharpness: Float[np.ndarray, " records"]
    alignments: Float[np.ndarray, " records"] | None

    def panels(self) -> list[Panel]:
        over_time = functools.partial(functools.partial, plots.over_time, self.steps)
        layers = sorted(self.layer_changes.items(), key=lambda layer: -layer[1].max())
        changes = {"whole kernel": self.kernel_changes, **dict(layers[:_PLOTTED_LAYERS])}
        panels: list[Panel] = [
            over_time(
                "Gap to the linearisation",
                {"gap": self.gaps},
                limit=self.tolerance,
                limit_name="tolerance",
            ),
            over_time("Change of the kernel, ‖Θ − Θ₀‖/‖Θ₀‖", changes),
            over_time("Sharpness, λmax", {"λmax": self.sharpness}),
        ]
        if self.alignments is not None:
            panels.append(over_time("Alignment with the targets", {"alignment": self.alignments}))
        return panels

    def tables(self) -> list[Table]:
        columns = {"gap": self.gaps, "kernel change": self.kernel_changes, "λmax": self.sharpness}
        if self.alignments is not None:
            columns["alignment"] = self.alignments
        shown = np.unique(np.linspace(0, len(self.steps) - 1, 10).round().astype(int))
        rows = [[self.steps[row], *(column[row] for column in columns.values())] for row in shown]
        last = {name: float(changes[-1]) for name, changes in self.layer_changes.items()}
        return [Table.of("The run", ["step", *columns], rows), layer_table(last)]


class _Gaps(NamedTuple):
    """Of all outputs, or of a group of them if that is worse, over its largest movement."""

    shares: Float[np.ndarray, " records"]
    is_finite: Bool[np.ndarray, " records"]
    is_outside: Bool[np.ndarray, " records"]
    rounding: float
    has_moved: bool


def _measured_gaps(
    records: Sequence[MonitorRecord],
    f0: Float[np.ndarray, "examples outputs"],
    squared_rounding: Float[np.ndarray, " outputs"],
    dtype: np.dtype,
    tolerance: float,
) -> _Gaps:
    squares = np.array([(each.squared_gaps, each.squared_movements) for each in records])
    with np.errstate(over="ignore"):
        is_finite = np.isfinite(squares.sum(axis=(1, 2)))
    squares[~is_finite] = 0
    groups = groups_by_size(np.sqrt(np.sum(f0**2, axis=0) + squares[:, 1].max(axis=0)))
    groups = np.column_stack([groups, np.ones(len(groups), bool)])
    gaps, movements = np.sqrt(squares @ groups).swapaxes(0, 1)
    scales = movements.max(axis=0)
    rounding = np.sqrt(squared_rounding @ groups) + epsilon(dtype) * scales
    # Where rounding is large, only a gap well beyond it counts.
    margins = np.where(rounding > tolerance / 2 * scales, ROUNDING_MARGIN * rounding, 0)
    is_outside = gaps > tolerance * scales + margins
    # Outputs that stood still, as far as can be seen, take the scale of all.
    is_still = (scales == 0) & ~is_outside.any(axis=0)
    scales = np.where(is_still, scales[-1] or np.inf, scales)
    with np.errstate(divide="ignore", invalid="ignore"):
        shares = np.where(gaps > 0, gaps / scales, 0).max(axis=1)
        worst_rounding = np.where(rounding > 0, rounding / scales, 0).max()
    return _Gaps(
        shares=np.where(is_finite, shares, np.inf),
        is_finite=is_finite,
        is_outside=is_outside.any(axis=1) | ~is_finite,
        rounding=float(worst_rounding),
        has_moved=bool(movements.any()),
    )


def _judge(gaps: _Gaps, steps: Int[np.ndarray, " records"], tolerance: float) -> tuple[Any, str]:
    gap = f"The largest gap is {100 * gaps.shares.max():.3g}% of the largest movement"
    if not gaps.is_finite.all():
        return "breaks", f"The run diverged: it is not finite at step {steps[~gaps.is_finite][0]}."
    if gaps.is_outside.any():
        if np.isinf(gaps.shares).any():
            gap = "Some outputs stood still where the linearisation moved"
        return "breaks", f"{gap}. It is outside the tolerance by step {steps[gaps.is_outside][0]}."
    if not gaps.has_moved:
        return "undecided", "The outputs have not moved, so there is nothing to compare."
    if gaps.rounding > tolerance / 2 or gaps.shares.max() > tolerance:
        return "undecided", (
            f"{gap}, but rounding alone could make {100 * gaps.rounding:.3g}%. Train for longer, "
            "or record the model in a higher precision."
        )
    return "holds", f"{gap}."


def _constant_kernel(verdict: str, gaps: _Gaps, change: float) -> Condition:
    message = f"The kernel changed by up to {100 * change:.3g}% of its norm."
    if math.isinf(change):
        message = "The kernel overflowed, or it began at zero."
    if verdict != "breaks":
        return Condition(True if verdict == "holds" else None, change, None, "assumption", message)
    # A gap beside a kernel that has not moved has another cause.
    if change > 1e-4 * min(gaps.shares.max(), 1):
        holds, remedy = False, "A wider network or a smaller learning rate moves it less."
    else:
        holds = None
        remedy = (
            "That cannot explain the gap. Look for a wrong or stopped derivative, or for arrays "
            "that changed and are not `trainable`."
        )
    return Condition(holds, change, None, "assumption", f"{message} {remedy}")


def monitor_report(
    records: Sequence[MonitorRecord],
    f0: Float[np.ndarray, "examples outputs"],
    squared_rounding: Float[np.ndarray, " outputs"],
    layers: list[str],
    dtype: np.dtype,
    tolerance: float,
) -> Report:
    """`squared_rounding` is the part of a record's `squared_gaps` that rounding could make."""
    steps, _, _, changes, by_layer, sharpness, alignments = map(
        np.array, zip(*records, strict=True)
    )
    gaps = _measured_gaps(records, f0, squared_rounding, dtype, tolerance)
    verdict, reason = _judge(gaps, steps, tolerance)
    outside = steps[gaps.is_outside]
    details = MonitorDetails(
        steps,
        gaps.shares,
        int(outside[0]) if len(outside) else None,
        tolerance,
        changes,
        dict(zip(layers, by_layer.T, strict=True)),
        sharpness,
        None if alignments[0] is None else alignments,
    )
    return Report.of(
        topic="ntk",
        compared="the recorded checkpoints against their own linearisation",
        claim=f"At each of {len(steps)} recorded steps, the outputs on {len(f0)} examples are "
        f"those of the initial model's linearisation, to within {100 * tolerance:.3g}% of their "
        "largest movement.",
        verdict=verdict,
        reason=reason,
        error=float(gaps.shares.max()) if gaps.has_moved or len(outside) else None,
        tolerance=tolerance,
        conditions={"constant_kernel": _constant_kernel(verdict, gaps, float(changes.max()))},
        details=details,
        dtype=dtype,
    )
