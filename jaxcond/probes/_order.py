import dataclasses
import math
from typing import TYPE_CHECKING, final

import numpy as np
from jaxtyping import ArrayLike, Float

from .._errors import InputError
from .._input.validation import positive, real_array
from .._stats.estimate import Estimate
from .._stats.power_law import PowerLaw
from ..report import AbstractDetails, Condition, Panel, Report, Table
from ._vectors import listed

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The second look adds little to the false alarms of the first.
_LIMIT_LEVEL = 0.002


@final
@dataclasses.dataclass(frozen=True, eq=False)
class OrderDetails(AbstractDetails):
    """The power law that `order` fitted.

    **Attributes:**

    - `sizes`: the size of each measurement, shape (points,). A size appears once for each repeat.
    - `errors`: the error of each measurement, shape (points,).
    - `expected`: the exponent that was claimed.
    - `exponent`: an `Estimate` of p in error ∝ size^p. It is `None` if an error is zero or not
      finite.

    **Example:**

    ```python
    from jaxcond import probes

    details = probes.order([0.1, 0.2, 0.4], [0.01, 0.04, 0.16], expected=1).details
    print(f"{details.exponent.value:.1f}")  # 2.0
    ```
    """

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
    """Checks that measured errors go as size^`expected`, as a method of that order promises.

    It fits a line to the logarithms. The report's `error` is the distance between the fitted
    exponent and the expected one. The claim holds if the fit's whole 95% interval is within
    `tolerance` of `expected`. It breaks if the fit is further off than that, and its interval
    excludes `expected`.

    An order describes a limit. So with five sizes or more, the quarter of them where the error
    should be smallest is fitted too. If that part leaves the law, the claim breaks. If it alone
    follows the law, the verdict is "undecided".

    **Arguments:**

    - `sizes`: positive numbers such as step sizes, widths or sample counts, shape (sizes,). To
      hold, a claim needs at least three measurements.
    - `errors`: the magnitude of the error at each size, shape (sizes,) or (sizes, repeats).
    - `expected`: the claimed exponent, such as 2 for a second-order solver against its step, or
      −0.5 for a mean against its number of samples.
    - `tolerance`: how far the exponent may be from `expected`. The default is 0.15.

    **Returns:**

    A `Report` whose `details` are `OrderDetails`.

    **Example:**

    ```python
    from jaxcond import probes

    print(probes.order([0.1, 0.2, 0.4], [0.01, 0.04, 0.16], expected=2).verdict)  # holds
    ```
    """
    tolerance, expected = positive("tolerance", tolerance), float(real_array("expected", expected))
    given = np.asarray(listed("sizes", sizes), np.float64)
    measured = np.asarray(listed("errors", errors, finite=False), np.float64)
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
        if fitted.is_within(tolerance, of=expected):
            verdict = "holds"
        elif fitted.is_beyond(tolerance, of=expected):
            verdict = "breaks"
        else:
            reason += " That is too uncertain: add sizes or repeats, over a wider range."
        last = _exponent_at_the_limit(given, measured, expected)
        if last is not None:
            if verdict != "breaks" and last.is_beyond(tolerance, of=expected):
                verdict, error = "breaks", abs(last.value - expected)
                reason = f"Where the error should be smallest, the exponent is {last.value:.3g}."
            elif verdict == "breaks" and last.is_within(tolerance, of=expected):
                verdict = "undecided"
                reason += f" Towards the limit it is {last.value:.3g}: drop the coarsest sizes."
    remedy = (
        "The error goes at another order. Rounding or a second source of error can hide the true "
        "one, so look at the plot for a floor. If there is none, check the method."
    )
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


def _exponent_at_the_limit(
    sizes: np.ndarray, errors: np.ndarray, expected: float
) -> Estimate | None:
    """The exponent over the last quarter of the sizes, with the scatter about a bend there."""
    distinct = np.unique(sizes)[:: 1 if expected > 0 else -1]
    if distinct.size < 5 or not expected:
        return None
    x = np.log(sizes / distinct[max(1, distinct.size // 4)]) * math.copysign(1, expected)
    # The square takes up the higher-order terms at the coarse end.
    design = np.stack([np.minimum(x, 0), np.maximum(x, 0), np.maximum(x, 0) ** 2, x**0], axis=1)
    solver, freedom = np.linalg.pinv(design), x.size - design.shape[1]
    fit = solver @ np.log(errors)
    scatter = np.linalg.norm(np.log(errors) - design @ fit) / math.sqrt(freedom)
    slope, error = fit[0] * math.copysign(1, expected), scatter * np.linalg.norm(solver[0])
    return Estimate.around(slope, float(error), freedom, _LIMIT_LEVEL)
