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
    """The `details` of `scaling.transfer`. Widths and rates are in rising order.

    - `best_rates`: for each width, the rate with the lowest typical loss. It is NaN if some run
      diverged at every rate.
    - `exponent`: p in best rate ∝ width^p, fitted to the centres of the valleys of the loss. It is
      `None` unless every width has a clear minimum inside the grid.
    - `loss_given_up`: at the widest width, the typical loss at the narrowest's best rate minus
      that at its own. It is `None` if either has no best rate.
    - `losses`: after training, by width, seed and rate. A run that diverged has an infinite loss.
    - `typical_losses`: their geometric means over the seeds, or plain means if a loss is negative.
    - `initial_losses`: before training, by width and seed.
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
            "loss at the narrowest's": typical[:, typical[0].argmin()],
            "diverges from": [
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
