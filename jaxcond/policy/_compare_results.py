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
    """What `compare` measured for the two updates.

    The dictionaries are keyed by the update's name, `"with γ^t"` or `"without γ^t"`. An update that
    is infinite is left out of `learning_rates`, `objectives` and `fields`.

    **Attributes:**

    - `updates`: the `CheckDetails` of each update.
    - `verdicts`: whether each is ∇J: `"holds"`, `"breaks"` or `"undecided"`.
    - `failed`: the names of the conditions that each fails.
    - `learning_rates`: the rate at which each was trained.
    - `steps`: the training steps at which J was stored, shape (stored,).
    - `objectives`: J at those steps under each update, shape (stored,).
    - `variances`: the variance of one episode's update, summed over the parameters. It is keyed
      first by the form of the estimator, such as `"reward-to-go"`, and then by the update.
    - `points`: a grid of parameter values around the policy, shape (points, 2). It is `None` unless
      the policy has exactly two parameters, both finite.
    - `fields`: each expected update at those points, shape (points, 2). It is empty without them.

    **Example:**

    ```python
    from jaxcond import policy

    mdp, start = policy.examples.not_a_gradient()
    details = policy.compare(mdp, start).details
    print(details.failed["without γ^t"])  # ('unbiased', 'conservative')
    ```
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
        axes.set(title="The two updates around the policy", xlabel="θ₁", ylabel="θ₂")
        axes.legend(loc="lower left", fontsize="small")

    def _draw_training(self, axes: "Axes") -> None:
        for name, curve in self.objectives.items():
            axes.plot(self.steps, curve, label=name)
        axes.set(title="Training by exact updates", xlabel="step", ylabel="expected return J")
        axes.legend(frameon=False)

    def _draw_samples(self, axes: "Axes") -> None:
        for name, details in self.updates.items():
            if details.samples is not None:
                axes.loglog(*details.samples.convergence(), label=name)
        axes.set(
            title="Sample mean against its exact value",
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
            row("failed conditions", lambda name: ", ".join(self.failed[name]) or None),
            field("relative bias", "relative_bias"),
            field("cosine with ∇J", "cosine"),
            field("asymmetry of the Jacobian", "asymmetry"),
            field("steps in sampled episodes", "steps"),
            field("bias from cutting them there", "cut_bias"),
            row("J at the start", lambda name: f"{self.updates[name].objective:.6g}"),
            row(f"J after {self.steps[-1]} exact updates", ends.get),
            row("their learning rate", self.learning_rates.get),
        ]
        forms = [[form, *by_name.values()] for form, by_name in self.variances.items()]
        return [
            Table.of("The two updates", ["", *self.updates], rows),
            Table.of("Variance of one episode's update", ["form", *self.updates], forms),
        ]
