"""How a size changes with the width, and whether that is as a limit needs it."""

from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float

from .._stats.estimate import Estimate
from .._stats.power_law import PowerLaw

ByRun = Float[np.ndarray, "widths seeds"]


class Trend(NamedTuple):
    """size ∝ width^exponent. `strict` has the interval at the check's level, and `last` is the
    same between the two widest widths."""

    exponent: Estimate
    strict: Estimate
    last: Estimate
    sizes: ByRun

    @staticmethod
    def of(widths: list[int], sizes: ByRun, level: float) -> "Trend | None":
        """`None` unless three widths have a size that is finite and not 0."""
        is_usable = (np.isfinite(sizes) & (sizes > 0)).any(axis=1)
        if is_usable.sum() < 3:
            return None
        grid, kept = (
            np.broadcast_to(np.array(widths)[:, None], sizes.shape)[is_usable],
            sizes[is_usable],
        )
        whole, last = (
            PowerLaw.fit(grid[rows].ravel(), kept[rows].ravel()) for rows in np.s_[:, -2:]
        )
        assert whole and last
        return Trend(whole.exponent, whole.exponent_at(level), last.exponent_at(level), sizes)


class Demand(NamedTuple):
    """A trend's exponent should be `target`, or at most that. One that `is_needed` must be shown
    to be so. Of any other, it is enough that nothing else is shown."""

    trend: Trend | None
    target: float
    tolerance: float
    sides: Literal["equal", "at most"] = "equal"
    is_needed: bool = True

    @property
    def excess(self) -> float:
        return self._excess(self.trend.exponent.value) if self.trend else 0.0

    @property
    def round_excess(self) -> float:
        """The nearest half, if the measurement is close to that or cannot tell them apart."""
        nearest = round(2 * self.excess) / 2
        margin = self.trend.strict.high - self.trend.strict.value if self.trend else 0.0
        return (
            nearest
            if nearest and abs(self.excess - nearest) < max(margin, 0.2)
            else round(self.excess, 1)
        )

    def _excess(self, exponent: float) -> float:
        excess = exponent - self.target
        return excess if self.sides == "equal" else max(excess, 0.0)

    def _is_beyond(self, estimate: Estimate) -> bool:
        return bool(self._excess(estimate.value)) and estimate.is_beyond(
            self.tolerance, self.target
        )

    @property
    def holds(self) -> bool | None:
        if self.trend and self._is_beyond(self.trend.strict):
            return False
        if not self.is_needed:
            return True
        if self.trend is None or self._is_beyond(self.trend.last):
            return None
        ends = self.trend.exponent.low, self.trend.exponent.high
        return all(abs(self._excess(end)) <= self.tolerance for end in ends) or None

    @property
    def is_above(self) -> bool:
        return self.holds is False and self.excess > 0

    @property
    def is_below(self) -> bool:
        return self.holds is False and self.excess < 0
