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
    """Vectors are flat, in the order of the policy's leaves, and gaps are as a report's `error`.

    `update` is the expected update: exact for ours (`is_exact`), the sample mean for a user's.
    `asymmetry` is |Jᵢⱼ − Jⱼᵢ| for the least symmetric pair in its Jacobian J, and `cut_bias` is
    what cutting episodes at `steps` changes. `cause` is `"no_gamma_t"`, `"multiple"`, `"cut"` or
    `None`. `samples` compares sampled updates with their exact mean, or for a user's estimator with
    ∇J. `multiple` is the update's component along ∇J, in units of ∇J: the factor that
    `up_to_scale` leaves free.

    For a simulator, `gradient` is sampled too, with the error `samples.reference_error`, and
    `objective` is the mean return of 256 episodes.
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
            "J": f"{self.objective:.6g}",
            "‖∇J‖": None if self.gradient is None else np.linalg.norm(self.gradient),
            "relative bias from ∇J": self.relative_bias,
            "cosine with ∇J": self.cosine,
            "factor along ∇J": self.multiple if self.is_exact else None,
            "asymmetry of the Jacobian": self.asymmetry,
            "steps per episode": self.steps,
            "bias from that cut": self.cut_bias,
        }
        title = f"The samples, against {'the exact update' if self.is_exact else '∇J'}"
        sampled = self.samples.tables() if self.samples else []
        return [
            Table.of_facts("The update", facts),
            *(dataclasses.replace(table, title=title) for table in sampled),
        ]
