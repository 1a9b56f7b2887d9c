"""The verdict that the deterministic probes share: two sides of an identity, compared."""

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, final

import numpy as np
from jaxtyping import Float

from .._precision import epsilon
from .._validation import positive
from ..report import AbstractDetails, Condition, Panel, Report, Table, draw_agreement

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SHOWN = 1000
# Inputs are moved by this many roundings, to see how much of a result is rounding.
_JITTER = 16


@final
@dataclasses.dataclass(frozen=True, eq=False)
class ComparisonDetails(AbstractDetails):
    """The `largest_gap` between the two `sides`, `where` it is, and the `scale` that divides it.

    `values` has up to 1000 pairs of the sides' values, the worst among them.
    """

    sides: tuple[str, str]
    largest_gap: float
    scale: float
    where: str
    values: Float[np.ndarray, "2 shown"]

    @staticmethod
    def of(
        sides: tuple[str, str], first: Any, second: Any, scale: float, where: Any
    ) -> "ComparisonDetails":
        """`where` names a flat index."""
        values = np.stack([np.ravel(first), np.ravel(second)])
        with np.errstate(invalid="ignore"):
            gaps = np.nan_to_num(np.abs(values[0] - values[1]), nan=np.inf, posinf=np.inf)
        worst = int(gaps.argmax())
        shown = np.union1d(np.arange(0, gaps.size, math.ceil(gaps.size / (_SHOWN - 1))), [worst])
        return ComparisonDetails(sides, float(gaps[worst]), scale, where(worst), values[:, shown])

    def panels(self) -> list[Panel]:
        return [self._draw]

    def _draw(self, axes: "Axes") -> None:
        draw_agreement(axes, *self.values)
        axes.set(title="The two sides", xlabel=self.sides[0], ylabel=self.sides[1])

    def tables(self) -> list[Table]:
        facts = {"largest gap": self.largest_gap, "at": self.where, "scale": self.scale}
        return [Table.of_facts("The comparison", facts)]


def jittered(vector: np.ndarray, dtype: Any) -> np.ndarray:
    signs = np.random.default_rng(0).uniform(-2, 2, vector.shape)
    return vector * (1 + _JITTER * epsilon(dtype) * signs)


def coarsest(*dtypes: Any) -> np.dtype:
    return max(dtypes, key=epsilon)


def _chosen(tolerance: float | None, dtype: Any) -> float:
    return math.sqrt(epsilon(dtype)) if tolerance is None else positive("tolerance", tolerance)


def worst_near(
    compared: Sequence[ComparisonDetails], tolerance: float | None, dtype: Any
) -> ComparisonDetails:
    """The user's own point if it settles the matter, or else the worst inside the domain."""
    own = compared[0]
    if not math.isfinite(own.scale) or own.largest_gap > _chosen(tolerance, dtype) * own.scale:
        return own
    inside = [item for item in compared if 0 < item.scale < math.inf]
    return max(inside, key=lambda item: item.largest_gap / item.scale, default=own)


def compare(
    *,
    topic: str,
    claim: str,
    condition: str,
    remedy: str,
    details: ComparisonDetails,
    tolerance: float | None,
    dtype: np.dtype,
    resolution: float = 0.0,
    vacuous: str = "",
) -> Report:
    """`resolution` is the gap that rounding could make, and `vacuous` says why a scale is 0."""
    tolerance = _chosen(tolerance, dtype)
    gap, scale = details.largest_gap, details.scale
    error: float | None = gap / scale if scale > 0 else math.inf if gap else 0.0
    if not math.isfinite(scale):
        verdict, error = "undecided", None
        reason = "Autodiff gave values that are not finite. Choose a point inside the domain."
    elif gap <= resolution and scale <= resolution:
        verdict, reason, error = "undecided", vacuous, None
    elif tolerance * scale < gap <= resolution:
        verdict, reason = "undecided", f"Rounding in {dtype.name} could account for the gap."
    else:
        verdict = "holds" if error <= tolerance else "breaks"
        reason = f"The largest gap is {error:.3g} of the scale, at {details.where}."
    judged = Condition.of_verdict(
        verdict, error, tolerance, reason, holds="The two sides agree.", fails=remedy
    )
    return Report.of(
        topic=f"probes.{topic}",
        claim=claim,
        verdict=verdict,
        reason=reason,
        error=error,
        tolerance=tolerance,
        conditions={condition: judged},
        details=details,
        dtype=dtype,
    )
