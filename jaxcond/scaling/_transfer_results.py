"""What a grid of rates found, with its table and plot."""

import dataclasses
from typing import TYPE_CHECKING, final

import numpy as np
from jaxtyping import Float

from .._stats.estimate import Estimate
from ..report import AbstractDetails, Panel, Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@final
@dataclasses.dataclass(frozen=True, eq=False)
class TransferDetails(AbstractDetails):
    """The `details` of a report from `scaling.transfer`.

    **Attributes:**

    - `widths`, `rates`: the widths and the learning rates that were run, in rising order.
    - `best_rates`: for each width, the rate with the lowest typical loss. It is NaN if some run
      diverged at every rate.
    - `exponent`: p in best rate ∝ width^p, as an `Estimate`. It is fitted to the centres of the
      valleys of the loss, and is `None` unless every width has a clear minimum inside the grid.
    - `loss_given_up`: what tuning at the narrowest width costs at the widest. It is the typical
      loss there at the narrowest's best rate, minus that at its own best rate. It is `None` if
      either width has no best rate.
    - `losses`: the losses after training, of shape (widths, seeds, rates). A run that diverged has
      an infinite loss.
    - `typical_losses`: their geometric means over the seeds, of shape (widths, rates). If a loss is
      negative, they are plain means.
    - `initial_losses`: the losses before training, of shape (widths, seeds).

    **Example:**

    ```python
    import equinox as eqx
    import optax
    from jaxcond import scaling

    report = scaling.transfer(
        lambda width, key: eqx.nn.MLP(8, 1, width, 1, key=key),
        *scaling.examples.regression(),
        widths=[16, 64, 256],
        rates=[2.0**-power for power in range(4, 13)],
        optimizer=lambda rate, width: optax.sgd(rate),
        steps=10,
    )
    narrow, _, wide = report.details.best_rates
    print(narrow > wide, report.details.losses.shape)  # True (3, 3, 9)
    ```
    """

    widths: tuple[int, ...]
    rates: tuple[float, ...]
    best_rates: Float[np.ndarray, " widths"]
    exponent: Estimate | None
    loss_given_up: float | None
    losses: Float[np.ndarray, "widths seeds rates"]
    typical_losses: Float[np.ndarray, "widths rates"]
    initial_losses: Float[np.ndarray, "widths seeds"]

    def tables(self) -> list[Table]:
        typical, has_diverged = self.typical_losses, np.isinf(self.typical_losses)
        columns = {
            "width": self.widths,
            "best rate": [None if np.isnan(rate) else rate for rate in self.best_rates],
            "its loss": typical.min(axis=1),
            "loss at the narrowest's rate": typical[:, typical[0].argmin()],
            "diverges from rate": [
                self.rates[row.argmax()] if row.any() else None for row in has_diverged
            ],
        }
        return [Table.of("The best rates", columns, zip(*columns.values(), strict=True))]

    def panels(self) -> list[Panel]:
        return [self._draw_losses]

    def _draw_losses(self, axes: "Axes") -> None:
        # Far above the start, a loss would squeeze the valleys out of sight.
        start = self.initial_losses.max()
        shown = np.where(self.typical_losses <= start + 9 * abs(start), self.typical_losses, np.nan)
        for index, (width, losses) in enumerate(zip(self.widths, shown, strict=True)):
            axes.plot(self.rates, losses, ".-", color=f"C{index}", label=str(width))
            best = self.best_rates[index], self.typical_losses[index].min()
            axes.plot(*best, "*", color=f"C{index}", markersize=13)
        axes.set(title="Loss against rate (★ best)", xlabel="learning rate", ylabel="final loss")
        axes.set_xlim(self.rates[0] / 1.3, self.rates[-1] * 1.3)
        is_positive = np.isfinite(shown).any() and np.nanmin(shown) > 0
        axes.set(xscale="log", yscale="log" if is_positive else "linear")
        axes.legend(title="width", fontsize="small", title_fontsize="small")
