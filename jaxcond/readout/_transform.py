"""A change of coordinates r′ = Tr, and how far it can be undone."""

import dataclasses
import math
from typing import Any, final

import numpy as np
from jaxtyping import Float

from .._errors import InputError
from .._precision import coarsest_dtype, epsilon, to_float64
from .._validation import floating_array, positive
from ..report import Condition, Verdict


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Transform:
    """`condition_number` is infinite where T loses a direction, to rounding.

    Above `limit`, inverting T would magnify the inputs' rounding past the `tolerance`.
    """

    matrix: Float[np.ndarray, "new_units units"]
    dtype: np.dtype
    tolerance: float
    condition_number: float
    limit: float

    @staticmethod
    def of(transform: Any, units: int, tolerance: float | None, *others: Any) -> "Transform":
        given = floating_array("transform", transform)
        if given.ndim != 2 or given.shape[1] != units or not given.size:
            raise InputError(
                f"`transform` must be a matrix with {units} columns, not of shape {given.shape}."
            )
        dtype = coarsest_dtype(given, others)
        rounding = epsilon(dtype)
        tolerance = math.sqrt(rounding) if tolerance is None else positive("tolerance", tolerance)
        matrix = np.asarray(to_float64(given))
        values = np.linalg.svd(matrix, compute_uv=False)
        is_singular = len(values) < units or values[-1] <= 2 * rounding * values[0]
        condition_number = math.inf if is_singular else float(values[0] / values[-1])
        return Transform(matrix, dtype, tolerance, condition_number, max(tolerance / rounding, 10))

    def carry(self, weights: np.ndarray) -> np.ndarray:
        """T⁻ᵀw, or the nearest thing where T is singular."""
        return np.linalg.lstsq(self.matrix.T, weights, rcond=2 * epsilon(self.dtype))[0]

    def invertible(self) -> Condition:
        fails = "T is so ill-conditioned that its inverse magnifies rounding past the tolerance."
        if math.isinf(self.condition_number):
            fails = "T is singular: it discards responses, which no weights can bring back."
        return Condition.at_most(
            self.condition_number,
            self.limit,
            holds="T can be inverted accurately.",
            fails=f"{fails} Use a better-conditioned transform.",
        )

    def judge(self, error: float, subject: str) -> tuple[Verdict, str]:
        reason = f"{subject} changes by {error:.3g} of its norm"
        is_doubtful = self.limit < self.condition_number < math.inf
        if is_doubtful and error <= 100 * self.condition_number * epsilon(self.dtype):
            return "undecided", (
                f"{reason}, but T has condition number {self.condition_number:.3g}, so rounding "
                "alone could do more than the tolerance."
            )
        return ("holds" if error <= self.tolerance else "breaks"), f"{reason}."


def relative_gap(after: np.ndarray, before: np.ndarray) -> float:
    """The worst over columns, so that a weak readout counts as much as a strong one."""
    gaps, sizes = (
        np.linalg.norm(part.reshape(len(part), -1), axis=0) for part in (after - before, before)
    )
    return float(np.max(gaps / np.where(sizes > 0, sizes, sizes.max() or np.finfo(float).eps)))
