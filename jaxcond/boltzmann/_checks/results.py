import dataclasses
import functools
from typing import TYPE_CHECKING, final

import numpy as np
from jaxtyping import Float

from ...report import AbstractDetails, Panel, Table, draw_agreement, name_ticks
from .._machines.machine import AbstractMachine
from .._machines.patterns import Patterns
from .population import Population, compare_population, joins_all_pairs

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@final
@dataclasses.dataclass(frozen=True, eq=False)
class CheckDetails(AbstractDetails):
    """What `check` and `check_fit` measured, as `report.details`.

    **Attributes:**

    - `clamped`, `free`: the moments in the data and in the model, in the order of
      `model.to_vector()`. In `clamped`, hidden units follow the model given each row.
    - `standard_errors`: those of `clamped - free`, or `None` if both are exact.
    - `where`: the unit or the edge with the largest scaled gap, in words.
    - `names`: each unit's name. That is its column's name if the data are a frame, and otherwise
      its number from 0.
    - `kl`, `log_likelihood`: KL(q‖p) from the data q to the model p, and the mean log p of a row.
      Both are in nats, and are `None` if any moments were sampled.
    - `pythagorean_residual`: KL(q‖u) − KL(q‖p) − KL(p‖u) for the uniform distribution u, which is 0
      at the best fit without a penalty. It is `None` with hidden units or sampled moments.
    - `model`: the machine that was checked.
    - `weights`, `biases`: its weight matrix, and the biases of all its units.
    - `penalty`: the L2 penalty that was checked.
    - `history`: steps of the fit in row 0, and the KL at each in row 1. `check_fit` records it up
      to 24 units, or for an RBM of like cost. Otherwise it is `None`.
    - `population`: the covariances (`pairs`), the numbers of units on (`active`) and the third
      moments (`triplets`), with the data in row 0 and the model in row 1. It is computed when first
      used.

    **Example:**

    ```python
    from jaxcond import boltzmann

    pair = boltzmann.BoltzmannMachine([[0, 1], [1, 0]], [0, 0])
    rows, counts = [[0, 0], [0, 1], [1, 0], [1, 1]], [40, 10, 10, 40]
    details = boltzmann.check(pair, rows, weights=counts).details
    print(details.clamped.round(2).tolist())  # [0.4, 0.5, 0.5]
    print(details.free.round(2).tolist())  # [0.48, 0.65, 0.65]
    ```
    """

    clamped: Float[np.ndarray, " parameters"]
    free: Float[np.ndarray, " parameters"]
    standard_errors: Float[np.ndarray, " parameters"] | None
    where: str
    names: tuple[str, ...]
    kl: float | None
    log_likelihood: float | None
    pythagorean_residual: float | None
    weights: Float[np.ndarray, "rows columns"]
    biases: Float[np.ndarray, " units"]
    penalty: float
    _model: AbstractMachine
    _data: Patterns
    history: Float[np.ndarray, "2 points"] | None = None

    @property
    def model(self) -> AbstractMachine:
        return self._model

    @functools.cached_property
    def population(self) -> Population:
        return compare_population(self._model, self._data, self.free)

    def panels(self) -> list[Panel]:
        training = [] if self.history is None else [self._draw_history]
        together = [self._draw_pairs, self._draw_active, self._draw_triplets]
        shown = together if self._model.visible >= 3 else []
        return [self._draw_moments, *training, self._draw_weights, *shown]

    @property
    def _source(self) -> str:
        return "model" if self.population.is_exact else "model, by chains from the data"

    def _draw_pairs(self, axes: "Axes") -> None:
        draw_agreement(axes, *self.population.pairs)
        axes.locator_params(nbins=4)
        source = "model" if joins_all_pairs(self._model) else self._source
        axes.set(title="Pair covariances", xlabel="data", ylabel=source)

    def _draw_active(self, axes: "Axes") -> None:
        active = self.population.active
        seen, predicted = np.where(active > 0, active, np.nan)
        axes.semilogy(seen, "o", markersize=4, label="data")
        axes.semilogy(predicted, ".-", markersize=2, label=self._source)
        floor = np.nanmin(seen) / 100
        last = np.flatnonzero(active.max(axis=0) >= floor)[-1]
        axes.set(xlim=(-0.5, last + 0.5), ylim=(floor, 1.5))
        axes.locator_params(axis="x", integer=True)
        axes.set(title="Number of active units", xlabel="units on", ylabel="chance")
        axes.legend()

    def _draw_triplets(self, axes: "Axes") -> None:
        # Unrounded, triplets that are all 0 would be drawn as a disagreement of 1e-12.
        draw_agreement(axes, *self.population.triplets.round(9))
        axes.locator_params(nbins=4)
        axes.set(title="Triplet correlations, not fitted", xlabel="data", ylabel=self._source)

    def _draw_moments(self, axes: "Axes") -> None:
        draw_agreement(axes, self.clamped, self.free)
        axes.set(title="Moments", xlabel="data (clamped)", ylabel="model (free)")

    def _draw_history(self, axes: "Axes") -> None:
        axes.plot(*np.asarray(self.history))
        axes.set_xscale("symlog", linthresh=1)
        axes.set(title="KL from the data during training", xlabel="step", ylabel="nats")
        axes.set(xlim=(0, None), ylim=(0, None))

    def _draw_weights(self, axes: "Axes") -> None:
        reach = float(np.abs(self.weights).max()) or 1.0
        image = axes.imshow(self.weights, cmap="RdBu_r", vmin=-reach, vmax=reach, aspect="auto")
        axes.figure.colorbar(image, ax=axes)
        name_ticks(axes.yaxis, self.names[: self.weights.shape[0]])
        name_ticks(axes.xaxis, self.names[-self.weights.shape[1] :])
        axes.set(title="Weights", xlabel="unit", ylabel="unit")

    def tables(self) -> list[Table]:
        errors = self.standard_errors
        facts = {
            "moments": "exact" if errors is None else f"sampled, to ±{errors.max():.2g} or better",
            "L2 penalty": self.penalty or None,
            "furthest apart": self.where,
            "KL(data ‖ model)": self.kl,
            "log-likelihood per row": self.log_likelihood,
            "Pythagorean residual": self.pythagorean_residual,
            "largest weight": float(np.abs(self.weights).max()),
        }
        return [Table.of_facts("The fit", facts)]
