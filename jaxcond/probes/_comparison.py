"""The verdict that the deterministic probes share: two sides of an identity, compared."""

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, final

import numpy as np
from jaxtyping import Float

from ..report import AbstractDetails, Condition, Panel, Report, Table, draw_agreement
from ._slopes import Derivative

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SHOWN = 1000
# What a comparison and the probe that fills it in keep for each entry.
BYTES_PER_ENTRY = 100


@final
@dataclasses.dataclass(frozen=True, eq=False)
class ComparisonDetails(AbstractDetails):
    """Where the two sides of an identity differ most, for their size.

    These are the details of `gradient`, `conservative`, `solves` and `conserved`. An entry is one
    number that was compared, such as one coordinate of a gradient.

    **Attributes:**

    - `sides`: the names of the two sides, such as `("true", "claimed")`.
    - `where`: the name of the entry with the largest error, such as `"x[1]"`.
    - `largest_gap`: the absolute difference between the sides at that entry.
    - `scale`: the size by which that gap is divided to give the error.
    - `values`: the values of both sides at up to 1000 entries, shape (2, shown). The worst entry is
      among them.

    **Example:**

    ```python
    import jax.numpy as jnp
    from jaxcond import probes

    details = probes.gradient(lambda w: w @ w, lambda w: w, jnp.array([1.0, 2.0])).details
    print(details.where, details.largest_gap, details.scale)  # x[1] 2.0 4.0
    ```
    """

    sides: tuple[str, str]
    largest_gap: float
    scale: float
    where: str
    values: Float[np.ndarray, "2 shown"]

    def panels(self) -> list[Panel]:
        return [self._draw]

    def _draw(self, axes: "Axes") -> None:
        draw_agreement(axes, *self.values)
        axes.set(title="The two sides", xlabel=self.sides[0], ylabel=self.sides[1])

    def tables(self) -> list[Table]:
        facts = {"at": self.where, "gap": self.largest_gap, "scale": self.scale}
        return [Table.of_facts("The worst entry", facts)]


def worst_of(errors: np.ndarray, gaps: np.ndarray) -> int:
    """A flat index. Of entries that are equally wrong, it is that of the largest gap."""
    return int(np.where(errors >= errors.max() * (1 - 1e-9), gaps, -1).argmax())


@final
@dataclasses.dataclass(eq=False)
class Comparison:
    """Two sides, entry by entry. Each may differ by `tolerance` of its scale, or by its allowance.

    An allowance is what rounding or a kink can account for. An entry `is_open` where the true side
    could not be established. All arrays have one shape, and `where` names an index into it.
    """

    true: np.ndarray
    claimed: np.ndarray
    scale: np.ndarray
    tolerance: float
    where: Callable[..., str]
    allowance: np.ndarray = dataclasses.field(init=False)
    is_open: np.ndarray = dataclasses.field(init=False)

    def __post_init__(self):
        self.allowance, self.is_open = np.zeros(self.true.shape), np.zeros(self.true.shape, bool)

    def gaps(self, index: Any = ...) -> np.ndarray:
        gaps = np.abs(self.true[index] - self.claimed[index])
        return np.where(np.isfinite(self.true[index]), np.where(np.isnan(gaps), np.inf, gaps), 0)

    def scales(self, index: Any = ...) -> np.ndarray:
        """An entry within its allowance is given the scale at which that is the tolerance."""
        gaps, allowance, scale = self.gaps(index), self.allowance[index], self.scale[index]
        excused = np.fmax(scale, allowance / self.tolerance)
        return np.where(gaps <= allowance, excused, np.where(scale > allowance, scale, gaps))

    def errors(self, index: Any = ...) -> np.ndarray:
        gaps = self.gaps(index)
        return np.where(gaps > 0, np.nan_to_num(gaps / self.scales(index), nan=np.inf), 0)

    def differs(self, index: Any = ...) -> np.ndarray:
        return self.errors(index) > self.tolerance

    def report(
        self,
        *,
        topic: str,
        claim: str,
        sides: tuple[str, str],
        condition: str,
        remedy: str,
        derivative: Derivative,
        is_informative: Any,
        vacuous: str,
        unfinished: str = "",
    ) -> Report:
        """Agreement counts only if some entry `is_informative`; `vacuous` says why none is."""
        errors, gaps = np.where(self.is_open, 0, self.errors()), self.gaps()
        details = self._details(sides, worst_of(errors, gaps))
        error, verdict = float(errors.max()), "undecided"
        reason = f"The worst entry is off by {error:.3g} times its own scale, at {details.where}."
        is_close = gaps <= self.tolerance * self.scale
        if error > self.tolerance:
            verdict = "breaks"
        elif not np.isfinite(self.true).all():
            place = self._name(int(np.isfinite(self.true).argmin()))
            reason = f"There is no finite derivative at {place}. Choose a point inside the domain."
        elif self.is_open.any():
            reason = (
                "Autodiff cannot be relied on here, and the function's values do not settle "
                f"the derivative at {self._name(int(self.is_open.argmax()))}."
            )
        elif not np.any(is_informative):
            reason = vacuous
        elif not np.any(is_informative & is_close):
            reason = f"Rounding in {derivative.dtype}, or a kink, could account for the gap."
        elif unfinished:
            reason = unfinished
        else:
            verdict = "holds"
        measured = None if verdict == "undecided" else error
        judged = Condition.of_verdict(
            verdict, measured, self.tolerance, reason, holds="The two sides agree.", fails=remedy
        )
        excused = np.count_nonzero(~is_close) if verdict == "holds" else 0
        note = f"{excused:,} of {gaps.size:,} entries agree only up to their rounding, or a kink."
        return Report.of(
            topic=f"probes.{topic}",
            claim=claim,
            verdict=verdict,
            reason=reason,
            error=measured,
            tolerance=self.tolerance,
            conditions={condition: judged, **derivative.conditions()},
            details=details,
            dtype=derivative.dtype,
            causes=(condition,),
            notes=[note] if excused else [],
        )

    def _name(self, flat_index: int) -> str:
        return self.where(*map(int, np.unravel_index(flat_index, self.true.shape)))

    def _details(self, sides: tuple[str, str], worst: int) -> ComparisonDetails:
        size = self.true.size
        shown = np.union1d(np.arange(0, size, math.ceil(size / (_SHOWN - 1))), [worst])
        values = np.stack([self.true.ravel()[shown], self.claimed.ravel()[shown]])
        index = np.unravel_index(worst, self.true.shape)
        gap, scale = float(self.gaps(index)), float(self.scales(index))
        return ComparisonDetails(sides, gap, scale, self._name(worst), values)
