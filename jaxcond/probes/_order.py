import dataclasses
from typing import TYPE_CHECKING, final

import numpy as np
from jaxtyping import ArrayLike, Float

from .._errors import InputError
from .._estimate import Estimate, PowerLaw
from .._validation import positive, real_array
from ..report import AbstractDetails, Condition, Panel, Report, Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@final
@dataclasses.dataclass(frozen=True, eq=False)
class OrderDetails(AbstractDetails):
    """`exponent` is the fitted p in error ∝ size^p, or `None` where there is no fit."""

    sizes: Float[np.ndarray, " points"]
    errors: Float[np.ndarray, " points"]
    expected: float
    exponent: Estimate | None

    def panels(self) -> list[Panel]:
        return [self._draw] if self.exponent else []

    def _draw(self, axes: "Axes") -> None:
        sizes = np.sort(self.sizes)
        level = np.exp(np.mean(np.log(self.errors) - self.expected * np.log(self.sizes)))
        axes.loglog(self.sizes, self.errors, "o", label="measured")
        axes.loglog(sizes, level * sizes**self.expected, label=f"size^{self.expected:g}")
        axes.set(title="Error against size", xlabel="size", ylabel="error")
        axes.legend(frameon=False)

    def tables(self) -> list[Table]:
        return [Table.of_facts("The fit", {"expected": self.expected, "fitted": self.exponent})]


def order(
    sizes: Float[ArrayLike, " sizes"],
    errors: Float[ArrayLike, "sizes *repeats"],
    *,
    expected: float,
    tolerance: float = 0.15,
) -> Report:
    """Does the error go as size^`expected`? `errors` may have a trailing axis of repeats.

    `error` is the distance between the fitted and the expected exponent. The claim holds when the
    fit's whole 95% interval is within `tolerance` of `expected`. It breaks when the fit is further
    than that and its interval excludes `expected`.
    """
    tolerance, expected = positive("tolerance", tolerance), float(real_array("expected", expected))
    given = np.asarray(real_array("sizes", sizes), np.float64)
    measured = np.asarray(real_array("errors", errors, finite=False), np.float64)
    if given.ndim != 1 or measured.shape[:1] != given.shape or np.unique(given).size < 2:
        raise InputError(
            "`sizes` must list at least two different sizes, and `errors` one entry or row for "
            f"each, but their shapes are {given.shape} and {measured.shape}."
        )
    if np.any(given <= 0) or np.any(measured < 0):
        raise InputError("`sizes` must be positive, and `errors` must be magnitudes.")
    given, measured = np.repeat(given, measured[0].size), measured.ravel()
    law = PowerLaw.fit(given, measured) if np.all((measured > 0) & (measured < np.inf)) else None

    fitted = None if law is None else law.exponent
    error = None if fitted is None else abs(fitted.value - expected)
    verdict = "undecided"
    if fitted is None or error is None:
        reason = "Some errors are zero or not finite, so they follow no power law."
    else:
        reason = f"The fitted exponent is {fitted}."
        if expected - tolerance <= fitted.low and fitted.high <= expected + tolerance:
            verdict = "holds"
        elif error > tolerance and not fitted.low <= expected <= fitted.high:
            verdict = "breaks"
        else:
            reason += " That is too uncertain: add sizes or repeats, over a wider range."
    remedy = "The error goes at another order. Rounding or a second source of error can hide it."
    return Report.of(
        topic="probes.order",
        claim=f"The error is proportional to size^{expected:g}.",
        verdict=verdict,
        reason=reason,
        error=error,
        tolerance=tolerance,
        conditions={
            "exponent": Condition.of_verdict(verdict, error, tolerance, reason, fails=remedy)
        },
        details=OrderDetails(given, measured, expected, fitted),
        dtype=np.float64,
    )
