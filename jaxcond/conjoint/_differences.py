"""The difference between each two cells' mean ratings, with its sampling error."""

import dataclasses
import math
from typing import final

import numpy as np
from jaxtyping import Float
from scipy import special

from .._stats.steps import scale_step

Pairs = Float[np.ndarray, "cells cells"]
Ratings = Float[np.ndarray, "subjects cells"]

# The share of a sum of squares that its matrix product may lose.
_ARITHMETIC = 1e-13


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Differences:
    """`rise[a, b]` is cell b's mean minus cell a's, from `sizes[a, b]` ratings of each.

    `step` is that of the rating scale, and `rounding` that of the ratings' dtype.
    """

    rise: Pairs
    variance: Pairs
    sizes: Pairs
    step: float
    rounding: Pairs

    @staticmethod
    def of(ratings: Ratings, epsilon: float) -> "Differences":
        """Within subjects where enough of them rated both cells, so that their offsets cancel.

        Which way a pair is compared depends on the missing ratings alone, never on the values.
        """
        within, between = _within_subjects(ratings), _between_subjects(ratings)
        is_paired = (within[2] >= 2) & (4 * within[2] >= between[2])
        rise, variance, sizes = np.where(is_paired, within, between)
        largest = np.nanmax(np.abs(ratings), axis=0)
        rounding = 4 * epsilon * np.add.outer(largest, largest)
        return Differences(rise, variance, sizes, scale_step(ratings), rounding)

    def margins(self, level: float) -> Pairs:
        """One-sided margins, one for each pair, that all hold but for a chance `level`.

        On a coarse scale a few differences can agree by chance, and their variance is then 0.
        So no margin is less than a step times the share of subjects that may have gone unseen.
        """
        tail = level / math.comb(len(self.rise), 2)
        freedoms, which = np.unique(np.maximum(self.sizes - 1, 1), return_inverse=True)
        errors = -special.stdtrit(freedoms, tail)[which].reshape(self.sizes.shape)
        unseen = self.step * -math.log(tail) / self.sizes
        margins = np.maximum(errors * np.sqrt(self.variance), unseen) + self.rounding
        margins[self.sizes < 2] = np.inf
        np.fill_diagonal(margins, 0)
        return margins


def _within_subjects(ratings: Ratings) -> tuple[Pairs, Pairs, Pairs]:
    """The mean difference, its variance, and the number of subjects who rated both cells."""
    rated = (~np.isnan(ratings)).astype(float)
    # Centred both ways, the sums of squares below lose few digits.
    centred = ratings - np.nanmedian(ratings, axis=1, keepdims=True)
    centres = np.nanmean(centred, axis=0)
    centred = np.nan_to_num(centred - centres)
    shared, sums, squares = rated.T @ rated, centred.T @ rated, (centred**2).T @ rated
    shift, both = (sums.T - sums) / np.maximum(shared, 1), squares + squares.T
    scatter = np.maximum(both - 2 * centred.T @ centred - shared * shift**2, _ARITHMETIC * both)
    variance = scatter / np.maximum(shared * (shared - 1), 1)
    return centres - centres[:, None] + shift, variance, shared


def _between_subjects(ratings: Ratings) -> tuple[Pairs, Pairs, Pairs]:
    """The same for separate groups. The smaller group's size is safe under unequal noise."""
    counts, means = (~np.isnan(ratings)).sum(0), np.nanmean(ratings, axis=0)
    variances = np.nanvar(ratings, axis=0) / np.maximum(counts - 1, 1)
    sizes = np.minimum.outer(counts, counts).astype(float)
    return means - means[:, None], np.add.outer(variances, variances), sizes
