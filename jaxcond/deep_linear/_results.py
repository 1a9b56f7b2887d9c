import dataclasses
from typing import TYPE_CHECKING, final

import numpy as np
from jaxtyping import Float, Int

from ..report import AbstractDetails, Panel, Table
from ._start import PerMode

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SHOWN_MODES = 12


@final
@dataclasses.dataclass(frozen=True, eq=False)
class CheckDetails(AbstractDetails):
    """What `deep_linear.check` measured.

    Modes are in the order of falling singular value. A gap is a share of its mode's singular value,
    or of the mode's curve where that is higher. The largest gaps are taken over every step, and not
    only over the stored ones.

    **Attributes:**

    - `layers`: the number of weight matrices.
    - `learning_rate`: the rate of the first step.
    - `last_learning_rate`: the rate of the last step. It is higher only in a long default run.
    - `steps`: the steps at which the modes were stored, shape (stored,).
    - `times`: the time at each of those, which is the sum of the earlier steps' rates.
    - `singular_values`: the strength s that each mode should reach, shape (modes,).
    - `modes`: the measured strengths, shape (stored, modes).
    - `predicted`: the strengths on the S-curves, shape (stored, modes).
    - `predicted_half_times`: when each curve reaches s/2, shape (modes,). It is 0 if the curve
      starts there or above, and ∞ if it never gets there.
    - `observed_half_times`: the same for the run. It is ∞ if the run ends first.
    - `mode_errors`: each mode's largest gap from its curve, shape (modes,).
    - `step_gap`: the largest gap between the run and the network's own gradient flow.
    - `flow_gap`: the largest gap between that flow and the curves.
    - `mode_movements`: how far each curve moves in the run, on the scale of a gap, shape (modes,).
    - `movement`: the largest of those.
    - `coupling`: the most that one mode's input drives any other output, as a share of the largest
      singular value. The theory has it at 0.
    - `diverged_at`: the first step at which a mode was not finite, or `None`.

    **Example:**

    ```python
    import jax
    from jaxcond import deep_linear

    x, y = deep_linear.examples.hierarchy(levels=1)
    model = deep_linear.DeepLinear.aligned(x, y, layers=2, a0=0.01, key=jax.random.key(0))
    details = deep_linear.check(model, x, y).details
    print(details.observed_half_times.round(1))  # [2. 3.]
    ```
    """

    layers: int
    learning_rate: float
    last_learning_rate: float
    steps: Int[np.ndarray, " stored"]
    times: Float[np.ndarray, " stored"]
    singular_values: PerMode
    modes: Float[np.ndarray, "stored modes"]
    predicted: Float[np.ndarray, "stored modes"]
    predicted_half_times: PerMode
    observed_half_times: PerMode
    mode_errors: PerMode
    mode_movements: PerMode
    coupling: float
    step_gap: float
    flow_gap: float
    movement: float
    diverged_at: int | None

    def panels(self) -> list[Panel]:
        return [self._draw_modes, self._draw_gaps]

    def _draw_modes(self, axes: "Axes") -> None:
        # Stored steps crowd at the start, where nothing happens yet.
        spaced = np.unique(np.searchsorted(self.times, np.linspace(0, self.times[-1], 60)))
        limit = 2 * max(self.singular_values[0], np.abs(self.predicted).max())
        for index in range(min(len(self.singular_values), _SHOWN_MODES)):
            axes.plot(self.times, self.predicted[:, index], color=f"C{index}", linewidth=1)
            measured = self.modes[spaced, index].clip(-limit, limit)
            axes.plot(self.times[spaced], measured, ".", color=f"C{index}", markersize=4)
        axes.set(
            title="Modes: run (dots) and S-curves",
            xlabel="time = learning rate × steps",
            ylabel="strength",
        )

    def _draw_gaps(self, axes: "Axes") -> None:
        scales = np.maximum(self.singular_values[None], np.abs(self.predicted))
        gaps = ((self.modes - self.predicted) / scales)[:, :_SHOWN_MODES]
        axes.plot(self.times, gaps.clip(-2, 2), linewidth=1)
        axes.set(title="Run minus curve", xlabel="time", ylabel="share of the mode's own size")

    def tables(self) -> list[Table]:
        total = len(self.singular_values)
        columns = {
            "mode": range(1, total + 1),
            "singular value s": self.singular_values,
            "start": self.modes[0],
            "end": self.modes[-1],
            "predicted time to s/2": self.predicted_half_times,
            "observed": self.observed_half_times,
            "largest gap": self.mode_errors,
        }
        rows = list(zip(*columns.values(), strict=True))[:_SHOWN_MODES]
        title = "Modes" if total <= _SHOWN_MODES else f"The first {_SHOWN_MODES} of {total} modes"
        is_raised = self.last_learning_rate > self.learning_rate
        facts = {
            "steps": int(self.steps[-1]) if self.diverged_at is None else None,
            "diverged at step": self.diverged_at,
            "learning rate": self.learning_rate,
            "raised to": self.last_learning_rate if is_raised else None,
            "coupling between modes": self.coupling,
        }
        return [Table.of(title, columns, rows), Table.of_facts("The run", facts)]
