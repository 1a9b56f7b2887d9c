import dataclasses
from typing import TYPE_CHECKING, final

import numpy as np
from jaxtyping import Float

from .._stats.estimate import Estimate
from ..probes import UnbiasedDetails
from ..report import AbstractDetails, Panel, Table, draw_agreement

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@final
@dataclasses.dataclass(frozen=True, eq=False)
class CheckDetails(AbstractDetails):
    """What `policy.check` measured.

    Vectors are flat, with the policy's parameters in the order of its leaves. A field is `None`
    where it could not be measured. If J is not finite, only `objective` is measured.

    **Attributes:**

    - `objective`: J, the expected discounted return. For a `Simulator`, the mean of 256 episodes.
    - `gradient`: ∇J, shape (size,). For a `Simulator` it is sampled, and its standard error is
      `samples.reference_error`.
    - `update`: the expected update, shape (size,).
    - `is_exact`: whether `update` is exact, as it is for `reinforce` on an `MDP`. Otherwise it is a
      sample mean.
    - `relative_bias`: the gap between `update` and ∇J, which is the report's `error`.
    - `cosine`: the cosine of the angle between the two.
    - `multiple`: an `Estimate` of the update's component along ∇J, in units of ∇J. It is the factor
      that `up_to_scale` leaves free.
    - `cause`: the known mistake that the update matches: `"no_gamma_t"`, `"cut"`, `"multiple"`, or
      `None`.
    - `asymmetry`: |Aᵢⱼ − Aⱼᵢ| for the least symmetric pair in the Jacobian A of the expected
      update. It is 0 for a gradient.
    - `steps`: the step at which sampled episodes were cut.
    - `cut_bias`: how much that cut changes the update, on the scale of `relative_bias`.
    - `samples`: `probes.UnbiasedDetails` on the sampled updates. They are compared with `update` if
      that is exact, and otherwise with ∇J.

    **Example:**

    ```python
    from jaxcond import policy

    mdp, start = policy.examples.not_a_gradient()
    details = policy.check(mdp, start, gamma_t=False).details
    print(details.gradient.round(4), details.update.round(4))  # [0.0625 0.0625] [0.0625 0.125 ]
    ```
    """

    objective: float
    gradient: Float[np.ndarray, " size"] | None = None
    update: Float[np.ndarray, " size"] | None = None
    relative_bias: float | None = None
    cosine: float | None = None
    asymmetry: float | None = None
    cut_bias: float | None = None
    steps: int | None = None
    cause: str | None = None
    samples: UnbiasedDetails | None = None
    is_exact: bool = False
    multiple: Estimate | None = None

    def panels(self) -> list[Panel]:
        if self.samples is None:
            return []
        return [self._draw_updates, *self.samples.panels()]

    def _draw_updates(self, axes: "Axes") -> None:
        draw_agreement(axes, self.gradient, self.update)
        axes.set(title="The update, parameter by parameter", xlabel="∇J", ylabel="expected update")

    def tables(self) -> list[Table]:
        facts = {
            "expected return J": f"{self.objective:.6g}",
            "‖∇J‖": None if self.gradient is None else np.linalg.norm(self.gradient),
            "relative bias from ∇J": self.relative_bias,
            "cosine with ∇J": self.cosine,
            "factor along ∇J": self.multiple if self.is_exact else None,
            "asymmetry of the Jacobian": self.asymmetry,
            "steps in sampled episodes": self.steps,
            "bias from cutting them there": self.cut_bias,
        }
        title = f"The samples, against {'the exact update' if self.is_exact else '∇J'}"
        sampled = self.samples.tables() if self.samples else []
        return [
            Table.of_facts("The update", facts),
            *(dataclasses.replace(table, title=title) for table in sampled),
        ]
