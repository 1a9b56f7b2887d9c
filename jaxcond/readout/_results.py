import dataclasses
from typing import TYPE_CHECKING, final

import numpy as np
from jaxtyping import Float

from ..report import AbstractDetails, Panel, Table, draw_agreement
from ._transform import relative_gap

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@final
@dataclasses.dataclass(frozen=True, eq=False)
class CheckDetails(AbstractDetails):
    """wᵀJ before and after, and the angle in degrees between w and the image of J.

    With several readouts the angle is the largest. `departures` is the linear approximation's
    relative error at each of `radii`, and `linear_range` is where it passes the allowance.
    """

    sensitivity: Float[np.ndarray, "*readouts dimensions"]
    new_sensitivity: Float[np.ndarray, "*readouts dimensions"]
    new_weights: Float[np.ndarray, "new_units *readouts"]
    angle_before: float
    angle_after: float
    condition_number: float
    blind_directions: Float[np.ndarray, "dimensions blind"]
    linear_range: float
    radii: Float[np.ndarray, " radii"]
    departures: Float[np.ndarray, " radii"]

    def panels(self) -> list[Panel]:
        return [self._draw_sensitivities, self._draw_angles, self._draw_range]

    def _draw_sensitivities(self, axes: "Axes") -> None:
        draw_agreement(axes, self.sensitivity, self.new_sensitivity)
        axes.set(title="The sensitivity wᵀJ", xlabel="before", ylabel="after")

    def _draw_angles(self, axes: "Axes") -> None:
        axes.bar(["before", "after"], [self.angle_before, self.angle_after])
        axes.set(title="The angle between w and the image of J", ylabel="degrees", ylim=(0, 90))

    def _draw_range(self, axes: "Axes") -> None:
        axes.loglog(self.radii, self.departures.clip(1e-12, 1e3))
        if 0 < self.linear_range < np.inf:
            axes.axvline(self.linear_range, color="tab:red", linestyle=":")
        axes.set(
            title="The linear range", xlabel="length of the step", ylabel="relative error of wᵀJδ"
        )

    def tables(self) -> list[Table]:
        facts = {
            "angle before, in degrees": self.angle_before,
            "angle after": self.angle_after,
            "condition number of T": self.condition_number,
            "blind directions": "{1} of {0}".format(*self.blind_directions.shape),
            "linear range": self.linear_range,
        }
        return [Table.of_facts("The readout", facts)]


Fitted = Float[np.ndarray, "examples *readouts"]


@final
@dataclasses.dataclass(frozen=True, eq=False)
class RefitDetails(AbstractDetails):
    """Fitted targets: `before` the transform, `after` it, and `restored` by the penalty TTᵀ.

    The weights are all in the original coordinates.
    """

    before: Fitted
    after: Fitted
    restored: Fitted
    weights_before: Float[np.ndarray, "units *readouts"]
    weights_after: Float[np.ndarray, "units *readouts"]
    restored_error: float

    def panels(self) -> list[Panel]:
        return [self._draw]

    def _draw(self, axes: "Axes") -> None:
        draw_agreement(axes, self.before, self.after, label="refitted")
        draw_agreement(axes, self.before, self.restored, label="with the penalty TTᵀ")
        axes.set(title="Fitted targets", xlabel="before the transform", ylabel="after")
        axes.legend(frameon=False)

    def tables(self) -> list[Table]:
        facts = {
            "change in the fitted targets": relative_gap(self.after, self.before),
            "change in the weights": relative_gap(self.weights_after, self.weights_before),
            "change with the penalty TTᵀ": self.restored_error,
        }
        return [Table.of_facts("The refit", facts)]
