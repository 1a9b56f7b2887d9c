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
    """What `check` measured, as `report.details`.

    **Attributes:**

    - `sensitivity`, `new_sensitivity`: wᵀJ before and after the transform, of shape (dimensions,)
      or (readouts, dimensions).
    - `new_weights`: the weights that read the transformed responses.
    - `angle_before`, `angle_after`: the angle in degrees between the weights and the image of J,
      which is the space of response changes that the stimulus can cause. With several readouts it
      is the largest.
    - `condition_number`: that of T as given. It is infinite if T is singular.
    - `blind_directions`: the stimulus directions that the readout does not notice, as orthonormal
      columns.
    - `linear_range`: the length of a stimulus change δ up to which wᵀJδ is within the allowance. It
      is 0 if no length is, and infinite if no length that was tried leaves it.
    - `radii`, `departures`: the lengths that were tried, and the relative error of wᵀJδ at each.

    **Example:**

    ```python
    from jaxcond import readout

    response, weights, stimulus = readout.examples.population()
    report = readout.check(response, weights, stimulus, transform=readout.examples.mixing())
    print(f"{report.details.angle_before:.1f} {report.details.angle_after:.1f}")  # 80.6 82.5
    ```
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
        bars = axes.bar(["before", "after"], [self.angle_before, self.angle_after])
        axes.bar_label(bars, fmt="%.1f°", padding=2)
        axes.set(title="The angle between w and the image of J", ylabel="degrees", ylim=(0, 99))
        axes.set_yticks(range(0, 91, 15))

    def _draw_range(self, axes: "Axes") -> None:
        axes.loglog(self.radii, self.departures.clip(1e-12, 1e3))
        if 0 < self.linear_range < np.inf:
            axes.axvline(self.linear_range, color="tab:red", linestyle=":", label="linear range")
            axes.legend(frameon=False)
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
    """What `check_refit` measured, as `report.details`.

    **Attributes:**

    - `before`, `after`: the fitted targets of the first and of the second fit, shaped like
      `targets`.
    - `restored`: the fitted targets of a second fit with the carried penalty TTᵀ.
    - `weights_before`, `weights_after`: the weights of the two fits. Both are in the original
      coordinates, so they can be compared.
    - `restored_error`: ‖restored − before‖ / ‖before‖, for the worst readout.

    **Example:**

    ```python
    import numpy as np
    from jaxcond import readout

    report = readout.check_refit(np.eye(2), [1, 1], transform=np.diag([10, 1]), ridge=1)
    print(report.details.after.round(2).tolist())  # [0.99, 0.5]
    print(report.details.restored.round(2).tolist())  # [0.5, 0.5]
    ```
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
            "in the fitted targets": relative_gap(self.after, self.before),
            "in the weights": relative_gap(self.weights_after, self.weights_before),
            "in the fitted targets, with the penalty TTᵀ": self.restored_error,
        }
        return [Table.of_facts("Relative change as a whole", facts)]
