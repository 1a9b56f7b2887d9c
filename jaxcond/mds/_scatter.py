"""The lowest eigenvalue of subjects' common Gram matrix, against the scatter between them."""

import dataclasses
import math
from typing import final

import numpy as np
from jaxtyping import Float
from scipy import linalg, special

from .._input.dissimilarities import Square
from .._stats.estimate import student_quantile
from .._stats.steps import scale_step
from ._gram import centre_in_place

Stack = Float[np.ndarray, "subjects points points"]

_FOLDS = 3


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Average:
    """The subjects' squared distances if `squared`, and else their distances, to be averaged."""

    values: Stack
    squared: bool

    def among(self, subjects: np.ndarray) -> "Average":
        return Average(self.values[subjects], self.squared)

    def squares(self) -> Square:
        """An unbiased estimate. The square of a mean distance is too large by its variance."""
        mean, subjects = self.values.mean(0), len(self.values)
        if self.squared:
            return mean
        return mean**2 - (self.values.var(0) / (subjects - 1) if subjects > 1 else 0)

    def slopes(self) -> Square:
        """How fast each of `squares` changes with its mean."""
        return np.ones(self.values.shape[1:]) if self.squared else 2 * self.values.mean(0)


@final
@dataclasses.dataclass(frozen=True)
class LowestEigenvalue:
    """What one way of averaging says of the lowest eigenvalue.

    `value` is that of all subjects together, which noise alone makes negative. `held_out` is the
    Gram matrix of some subjects along the lowest direction of the others, in the split that tells
    most against Euclidean distances. `p_value` allows for that choice of split. The true eigenvalue
    is above `bound`, but for a chance `level`.
    """

    value: float
    held_out: float
    standard_error: float
    p_value: float
    bound: float


def lowest_eigenvalue(average: Average, rounding: float, level: float) -> LowestEigenvalue:
    """`rounding` is the most that the input's dtype can move an eigenvalue."""
    # Files often list subjects by group, and a fold should not be one group.
    folds = np.random.default_rng(0).permutation(len(average.values)) % _FOLDS
    step = scale_step(average.values)
    excused = rounding + _shared_rounding(average, step)
    p_value, held_out, standard_error = min(
        _test_held_out(average.among(folds == fold), average.among(folds != fold), step, excused)
        for fold in range(_FOLDS)
    )
    value = min(_lowest(centre_in_place(average.squares()))[0], 0.0)
    bound = _lower_bound(average, value, step, level) - rounding
    return LowestEigenvalue(value, held_out, standard_error, min(_FOLDS * p_value, 1.0), bound)


def _shared_rounding(average: Average, step: float) -> float:
    """How far rounding to a rating scale may move an eigenvalue, in all subjects alike.

    Where subjects agree they round alike, with variance step²/12. Once they scatter by half a step,
    their mean is nearly free of it. The result is the norm of a random matrix of such errors.
    """
    scatter = average.values.var(0, ddof=1)
    variances = np.maximum(step**2 / 12 - scatter / 3, 0) * average.slopes() ** 2
    np.fill_diagonal(variances, 0)
    return math.sqrt(variances.sum(1).max())


def _lowest(gram: Square) -> tuple[float, Float[np.ndarray, " points"]]:
    """The lowest eigenpair but for the constant vector, which centring always sends to 0."""
    lifted = gram + (2 * float(np.linalg.norm(gram)) or 1) / len(gram)
    values, vectors = linalg.eigh(lifted, subset_by_index=(0, 0))
    return float(values[0]), vectors[:, 0] - vectors[:, 0].mean()


def _test_held_out(
    choosing: Average, testing: Average, step: float, rounding: float
) -> tuple[float, float, float]:
    """The p-value, estimate and standard error along the direction that other subjects chose."""
    direction = _lowest(centre_in_place(choosing.squares()))[1]
    weights, subjects = -np.outer(direction, direction) / 2, len(testing.values)
    np.fill_diagonal(weights, 0)
    estimate, gradient = float(np.sum(weights * testing.squares())), weights * testing.slopes()
    scatter = np.tensordot(testing.values, gradient, 2).var(ddof=1)
    # On a coarse scale a few subjects can agree by chance, so rounding is the least scatter.
    error = math.sqrt(max(scatter, 2 * np.sum(gradient**2) * step**2 / 12) / subjects)
    p_value = float(special.stdtr(subjects - 1, (estimate + rounding) / error)) if error else 1.0
    return p_value, estimate, error


def _lower_bound(average: Average, lowest: float, step: float, level: float) -> float:
    """Student's bound along the true lowest direction, whichever that is.

    Along a unit vector v the estimate is at least `lowest`, and (vᵀEv)² ≤ vᵀE²v for a subject's
    deviation E. Subjects' own units scatter every eigenvalue in proportion, so they count apart.
    """
    subjects, slopes = len(average.values), average.slopes()
    gram, mean = centre_in_place(average.squares()), average.values.mean(0)
    squared_deviations, units = np.zeros_like(gram), []
    for values in average.values:
        deviation = centre_in_place(slopes * (values - mean))
        units.append(np.vdot(deviation, gram) / (np.vdot(gram, gram) or 1))
        deviation -= units[-1] * gram
        squared_deviations += deviation @ deviation
    scatter = -min(_lowest(-squared_deviations)[0], 0) / (subjects - 1)
    scatter = max(scatter, (slopes.max() * step) ** 2 / 24)
    margin = student_quantile(level, subjects - 1) / math.sqrt(subjects)
    stretch = margin * np.std(units, ddof=1)
    return float(lowest * (1 + stretch) - margin * math.sqrt(scatter)) if stretch < 1 else -math.inf
