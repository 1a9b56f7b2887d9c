import dataclasses
from typing import TYPE_CHECKING, Any, final

import numpy as np
from jaxtyping import Float, Int

from ..report import AbstractDetails, Panel, Table
from ._results import CheckDetails

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@final
@dataclasses.dataclass(frozen=True, eq=False)
class ComparisonDetails(AbstractDetails):
    """Everything by the name of its update, `"with γ^t"` or `"without γ^t"`.

    `objectives` is J at `steps` of exact ascent. `variances` is one episode's total variance for
    each form of the estimator. `fields` has, for two parameters, the update at each of `points`.
    """

    updates: dict[str, CheckDetails]
    verdicts: dict[str, str]
    failed: dict[str, tuple[str, ...]]
    learning_rates: dict[str, float]
    steps: Int[np.ndarray, " stored"]
    objectives: dict[str, Float[np.ndarray, " stored"]]
    variances: dict[str, dict[str, float]]
    points: Float[np.ndarray, "points 2"] | None
    fields: dict[str, Float[np.ndarray, "points 2"]]

    def panels(self) -> list[Panel]:
        return [self._draw_fields] * bool(self.fields) + [self._draw_training, self._draw_samples]

    def _draw_fields(self, axes: "Axes") -> None:
        longest = max(np.linalg.norm(field, axis=1).max() for field in self.fields.values())
        style = {"angles": "xy", "scale_units": "xy", "scale": 2 * longest or 1, "width": 0.004}
        # The arrows with γ^t are the shorter, so they go on top.
        for index, (name, field) in reversed([*enumerate(self.fields.items())]):
            axes.quiver(
                *np.asarray(self.points).T, *field.T, color=f"C{index}", label=name, **style
            )
        axes.set(title="The two vector fields", xlabel="θ₁", ylabel="θ₂")
        axes.legend(loc="lower left", fontsize="small")

    def _draw_training(self, axes: "Axes") -> None:
        for name, curve in self.objectives.items():
            axes.plot(self.steps, curve, label=name)
        axes.set(title="J under exact updates", xlabel="step", ylabel="J")
        axes.legend(frameon=False)

    def _draw_samples(self, axes: "Axes") -> None:
        for name, details in self.updates.items():
            if details.samples is not None:
                axes.loglog(*details.samples.convergence(), label=name)
        axes.set(
            title="Sample means close on their exact values",
            xlabel="episodes",
            ylabel="relative error",
        )
        axes.legend(frameon=False)

    def tables(self) -> list[Table]:
        def row(label: str, read: Any) -> list[Any]:
            return [label, *(read(name) for name in self.updates)]

        def field(label: str, attribute: str) -> list[Any]:
            return row(label, lambda name: getattr(self.updates[name], attribute))

        ends = {name: f"{curve[-1]:.6g}" for name, curve in self.objectives.items()}
        rows = [
            row("is it ∇J?", self.verdicts.get),
            row("failed", lambda name: ", ".join(self.failed[name]) or None),
            field("relative bias", "relative_bias"),
            field("cosine with ∇J", "cosine"),
            field("asymmetry of the Jacobian", "asymmetry"),
            field("steps per sampled episode", "steps"),
            field("bias from that cut", "cut_bias"),
            row("J at the start", lambda name: f"{self.updates[name].objective:.6g}"),
            row(f"J after {self.steps[-1]} exact steps", ends.get),
            row("their learning rate", self.learning_rates.get),
        ]
        forms = [[form, *by_name.values()] for form, by_name in self.variances.items()]
        return [
            Table.of("The two updates", ["", *self.updates], rows),
            Table.of("Variance of one episode's update", ["form", *self.updates], forms),
        ]
