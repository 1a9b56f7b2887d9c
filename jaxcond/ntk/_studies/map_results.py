"""What a map of the breakdown found."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import final

import numpy as np
from jaxtyping import Float, Int

from ..._stats.estimate import typical
from ...report import AbstractDetails, Panel, Table
from .._checks.results import CheckDetails
from . import plots
from .study import Runs

Grid = Float[np.ndarray, "values widths"]

PHASES = ("lazy", "drifting", "catapult", "diverged", "unknown")


def phase_of(run: CheckDetails, tolerance: float) -> str:
    """Lazy means that the frozen kernel predicts the run, which a stable step does not ensure."""
    is_unstable = (run.learning_rate or 0) * run.curvature >= (run.stability_limit or math.inf)
    if run.diverged_at is not None or (is_unstable and not run.losses[-1] < run.losses[0]):
        return "diverged"
    if is_unstable:
        return "catapult"
    if run.error is None:
        return "unknown"
    return "lazy" if run.budget["kernel_drift"] <= tolerance else "drifting"


@final
@dataclasses.dataclass(frozen=True, eq=False)
class MapDetails(AbstractDetails):
    """What a map found. It is the `details` of `map_learning_rate`, `map_depth` and `map_scale`.

    A *grid* is an array of shape `(values, widths)`. Each entry is the geometric mean over the
    seeds of one cell.

    **Attributes:**

    - `axis`: what the rows vary: `"learning rate"`, `"depth"` or `"output scale"`.
    - `values`: that setting in each row, in increasing order.
    - `widths`: the width in each column, in increasing order.
    - `tolerance`: the tolerance of the report.
    - `errors`: the grid of errors.
    - `kernel_changes`: the grid of ‖Θ_end − Θ₀‖/‖Θ₀‖, for the tangent kernel Θ.
    - `layer_changes`: a dict from each layer's name to the same grid for its own part of the
      kernel. An entry is NaN where the network has no such layer.
    - `critical_rates`: the grid of 2/λmax at the start, for the networks' own kernels. Above this
      rate, plain descent starts unstable.
    - `phases`: the commonest phase among each cell's seeds, as `phases[row][column]`.

    The phases:

    - `"lazy"`: the steps start stable, and the term `kernel_drift` is within the tolerance.
    - `"drifting"`: the steps start stable, but that term exceeds the tolerance.
    - `"catapult"`: the rate is past the limit of stability, and yet the loss ends lower.
    - `"diverged"`: the outputs are not finite, or the rate is past the limit and the loss ends no
      lower.
    - `"unknown"`: nothing could be compared, as when the prediction does not move.

    **Example:**

    ```python
    from jaxcond import nn, ntk


    def make_model(width, key):
        return nn.MLP(6, 1, width, depth=1, activation="erf", key=key)


    x, y = ntk.examples.smooth_regression(16)
    report = ntk.map_learning_rate(make_model, x, y, widths=[16], rates=[0.01, 100], seeds=2)
    details = report.details
    print(details.axis, details.errors.shape)  # learning rate (2, 1)
    print(details.values > details.critical_rates[:, 0])  # [False  True]
    ```
    """

    axis: str
    values: Float[np.ndarray, " values"]
    widths: Int[np.ndarray, " widths"]
    tolerance: float
    errors: Grid
    kernel_changes: Grid
    critical_rates: Grid
    phases: list[list[str]]
    layer_changes: dict[str, Grid]

    @staticmethod
    def of(
        axis: str, values: Sequence[float], rows: Sequence[Runs], tolerance: float
    ) -> "MapDetails":
        cells = [list(row.values()) for row in rows]

        def grid(read) -> Grid:
            return np.array([[typical([*map(read, cell)]) for cell in row] for row in cells])

        def commonest(cell: list[CheckDetails]) -> str:
            found = [phase_of(run, tolerance) for run in cell]
            return max(reversed(PHASES), key=found.count)

        names = dict.fromkeys(
            name for row in cells for cell in row for run in cell for name in run.layer_changes
        )
        return MapDetails(
            axis=axis,
            values=np.asarray(values),
            widths=np.array(list(rows[0])),
            tolerance=tolerance,
            errors=grid(lambda run: run.error),
            kernel_changes=grid(lambda run: run.kernel_change),
            critical_rates=grid(lambda run: 2 / run.curvature if run.curvature else math.inf),
            phases=[[commonest(cell) for cell in row] for row in cells],
            layer_changes={
                name: grid(lambda run, name=name: run.layer_changes.get(name)) for name in names
            },
        )

    def panels(self) -> list[Panel]:
        drawn = (plots.phases, plots.error_map, plots.layer_map)
        return [functools.partial(plot, self) for plot in drawn]

    def tables(self) -> list[Table]:
        header = [self.axis, *(f"width {width}" for width in self.widths)]
        rows = [
            [value, *(f"{phase} {error:.2g}" for phase, error in zip(phases, errors, strict=True))]
            for value, phases, errors in zip(
                self.values.tolist(), self.phases, self.errors, strict=True
            )
        ]
        leaders = [
            [value, *(self._most_changed(row, column) for column in range(len(self.widths)))]
            for row, value in enumerate(self.values.tolist())
        ]
        return [
            Table.of("The phase, and the typical error", header, rows),
            Table.of("The layer whose kernel changed most", header, leaders),
        ]

    def _most_changed(self, row: int, column: int) -> str | None:
        changes = {name: grid[row, column] for name, grid in self.layer_changes.items()}
        finite = [name for name in changes if np.isfinite(changes[name])]
        name = max(finite, key=changes.__getitem__, default=None)
        return name and f"{name} {changes[name]:.2g}"
