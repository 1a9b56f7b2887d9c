"""One pass over an estimator's samples, and what it measures of their mean.

The first half of the samples chooses a few suspicious directions and the second half tests them, so
the false-alarm rate does not grow with the number of coordinates.
"""

import dataclasses
import functools
import math
from typing import final

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import special

from ..._device.precision import epsilon
from ..._stats.estimate import Estimate, student_quantile
from ..._stats.moments import Moments, PerCoordinate
from ..._stats.norms import norm
from ..._training.train import Progress, log_spaced
from .._vectors import Layout
from .sampler import Source

PerLeaf = Float[np.ndarray, " leaves"]

_CURVE_POINTS = 30
_ROUNDINGS = 4
# How often noise alone may make some coordinate look suspect.
_SUSPICION = 0.01
# The columns of `Survey.along`. The first four are tested, and one for each leaf follows the last.
_APPARENT, _SCALED, _DIFFUSE, _CLEAREST, _EXACT, _LEAVES = range(6)
# `_SCALED` has either sign.
_TAILS = 5


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    """The `exact` mean, known to the rounding of `dtype` and to `resolution`.

    Each coordinate may be off by `tolerance` of its entry in `sizes`. A sample is the mean of
    `pooled` independent draws.

    Where `exact` is itself sampled, `heading` stands in for it as a direction to test along.
    `own_spread` is the estimator's spread without the reference's, which must loosen no bound.
    """

    layout: Layout
    exact: PerCoordinate
    dtype: np.dtype
    sizes: PerCoordinate
    tolerance: float
    resolution: PerCoordinate | float = 0.0
    pooled: int = 1
    heading: PerCoordinate | None = None
    own_spread: PerCoordinate | float = math.inf

    @functools.cached_property
    def leaf_starts(self) -> Int[np.ndarray, " leaves"]:
        """Of the leaves that are not empty."""
        return np.unique(self.layout.bounds)[:-1]

    def leaf_name(self, leaf: int) -> str:
        return self.layout.paths[self.layout.leaf_of(self.leaf_starts[leaf])]

    def leaf_norms(self, vector: PerCoordinate) -> PerLeaf:
        return np.hypot.reduceat(np.abs(vector), self.leaf_starts)

    def norms_of_own_leaf(self, vector: PerCoordinate) -> PerCoordinate:
        return np.repeat(self.leaf_norms(vector), np.diff(self.leaf_starts, append=vector.size))

    def unit_in_each_leaf(self, vector: PerCoordinate) -> PerCoordinate:
        norms = self.norms_of_own_leaf(vector)
        return vector / np.where(norms > 0, norms, 1)


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Gaps:
    """Each coordinate's distance from the target, and what of it `rounding` may account for."""

    target: Target
    moments: Moments
    rounding: PerCoordinate

    @staticmethod
    def of(sampler: Source, target: Target, moments: Moments) -> "Gaps":
        step = max(epsilon(sampler.dtype), epsilon(target.dtype))
        magnitudes = np.hypot(moments.mean, moments.spread)
        underflow = np.finfo(np.result_type(sampler.dtype, np.float32)).tiny / epsilon(np.float32)
        rounding = _ROUNDINGS * step * np.abs(target.exact) + target.resolution + underflow
        rounding += _ROUNDINGS * min(step, epsilon(np.float32)) * magnitudes
        gaps = Gaps(target, moments, rounding)
        # A tiny coordinate may be real, or what is left where large terms cancel.
        is_tiny = np.maximum(magnitudes, target.sizes) <= math.sqrt(step) * magnitudes.max()
        is_unsettled = gaps.is_suspect | ~moments.is_informative
        if not np.any(is_tiny & is_unsettled & (magnitudes > 0) & (gaps.excess > 0)):
            return gaps
        measured = _ROUNDINGS * step / epsilon(sampler.dtype) * sampler.rounding
        return Gaps(target, moments, rounding + np.where(is_tiny, measured, 0))

    @functools.cached_property
    def offset(self) -> PerCoordinate:
        return self.moments.mean - self.target.exact

    @functools.cached_property
    def allowance(self) -> PerCoordinate:
        return self.target.tolerance * self.target.sizes + self.rounding

    @functools.cached_property
    def excess(self) -> PerCoordinate:
        return np.maximum(np.abs(self.offset) - self.allowance, 0)

    @functools.cached_property
    def scores(self) -> PerCoordinate:
        return np.abs(self.moments.scores(self.target.exact, self.allowance))

    @functools.cached_property
    def is_suspect(self) -> Bool[np.ndarray, " size"]:
        """Too far off for a "holds". The correction for skewness is cautious, so it has a cap."""
        limit = student_quantile(_SUSPICION / (2 * self.offset.size), math.inf)
        is_far = self.excess > (limit + 2) * self.moments.standard_error
        return self.moments.is_informative & ((self.scores > limit) | is_far)

    @functools.cached_property
    def may_be_lucky(self) -> Bool[np.ndarray, " size"]:
        """Where most of a leaf shows rare events, a calm coordinate may just not have had one."""
        moments, in_leaf = self.moments, self.target.norms_of_own_leaf
        is_wild = (moments.spread > 0) & ~moments.is_informative
        is_outnumbered = in_leaf(1.0 * is_wild) > in_leaf(1.0 * moments.is_informative)
        return is_outnumbered & (self.excess < moments.spread)

    def directions(self) -> Float[np.ndarray, "5 size"]:
        """Unit vectors, by the columns' names. The tested ones keep to informative coordinates."""
        usable, heading = self.moments.is_informative, self.target.heading
        exact = self.target.exact if heading is None else heading
        errors = np.where(usable, self.moments.standard_error, np.inf)
        # In standard errors, a coordinate counts the same whatever its unit.
        weights = np.sign(self.offset) * self.excess * ~self.may_be_lucky / errors / errors
        is_clearest = np.arange(exact.size) == np.argmax(self.scores * ~self.may_be_lucky)
        rows = [self.offset * usable, exact * usable, weights, weights * is_clearest, exact]
        return np.stack([row / (norm(row) or 1) for row in rows])


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Survey:
    """`whole` is of all samples, and `along` of the second half's offsets along `directions`.

    `running` has the distance from the target by the number of samples.
    """

    sampler: Source
    target: Target
    whole: Moments
    along: Moments
    directions: Float[np.ndarray, "5 size"]
    running: dict[int, float]
    gaps: Gaps

    @staticmethod
    @np.errstate(all="ignore")
    def of(sampler: Source, target: Target, progress: Progress | None = None) -> "Survey":
        samples, exact = sampler.samples, target.exact
        marks, running = log_spaced(samples, _CURVE_POINTS), {}

        def record(whole: Moments | None, drawn: np.ndarray) -> Moments:
            seen, total = (0, 0.0) if whole is None else (whole.count, whole.count * whole.mean)
            for mark in marks[(seen < marks) & (marks <= seen + len(drawn))].tolist():
                mean = (total + drawn[: mark - seen].sum(axis=0, dtype=np.float64)) / mark
                running[mark] = norm(mean - exact)
            if progress is not None:
                progress(seen + len(drawn), samples)
            return Moments.of(drawn) if whole is None else whole.including(drawn)

        whole = along = None
        for drawn in sampler.between(0, samples // 2):
            whole = record(whole, drawn)
        assert whole is not None
        first = Gaps.of(sampler, target, whole)
        directions, in_leaves = first.directions(), target.unit_in_each_leaf(first.offset)
        for drawn in sampler.between(samples // 2, samples):
            whole, offsets = record(whole, drawn), drawn - exact[None]
            # Not a BLAS product, which may round equal samples differently.
            columns = np.einsum("sn,dn->sd", offsets, directions)
            if len(target.leaf_starts) > 1:
                offsets *= in_leaves[None]
                columns = np.hstack([columns, np.add.reduceat(offsets, target.leaf_starts, axis=1)])
            along = Moments.of(columns) if along is None else along.including(columns)
        assert along is not None
        gaps = Gaps.of(sampler, target, whole)
        return Survey(sampler, target, whole, along, directions, running, gaps)

    @functools.cached_property
    def scale(self) -> float:
        spread, size = norm(self.whole.spread), norm(self.target.exact)
        return (size if size > math.sqrt(epsilon(np.float64)) * spread else spread) or 1.0

    @property
    def error(self) -> float:
        return norm(self.gaps.offset) / self.scale

    @property
    def noise(self) -> float:
        return norm(self.whole.standard_error) / self.scale

    @property
    def is_stuck(self) -> Bool[np.ndarray, " size"]:
        """Coordinates that are off and never varied: wrong, or waiting for a rare event."""
        return (self.whole.spread == 0) & (self.gaps.excess > 0)

    @property
    def _doubtful_spreads(self) -> PerCoordinate:
        """Coordinates with few events may vary more than they showed."""
        return math.sqrt(3) * self.whole.spread * ~self.whole.is_informative

    @property
    def widest_error(self) -> float:
        """The standard error along the bias, at most. The bias is within the error plus that."""
        widest = max(self.along.spread[:_LEAVES].max(), self.whole.spread.max())
        spread = math.hypot(widest, norm(self._doubtful_spreads))
        return spread / math.sqrt(self.whole.count) / self.scale

    @property
    def widest_leaf_errors(self) -> PerLeaf:
        """The same for each of several leaves, and not as a share of any scale."""
        largest = np.maximum.reduceat(self.whole.spread, self.target.leaf_starts)
        widest = np.maximum(self.along.spread[_LEAVES:], largest)
        spreads = np.hypot(widest, self.target.leaf_norms(self._doubtful_spreads))
        return spreads / math.sqrt(self.whole.count)

    @functools.cached_property
    @np.errstate(all="ignore")
    def p_values(self) -> tuple[float, float]:
        """Of no bias in the whole, and of none beyond its tolerance in any coordinate.

        Both allow for all the tests, so the smaller is a p-value too.
        """
        weights, allowed = np.abs(self.directions), np.zeros(len(self.along.mean))
        allowed[[_APPARENT, _SCALED]] = weights[[_APPARENT, _SCALED]] @ self.gaps.rounding
        allowed[[_DIFFUSE, _CLEAREST]] = weights[[_DIFFUSE, _CLEAREST]] @ self.gaps.allowance
        scores = self.along.scores(0.0, allowed)
        best = max(scores[_APPARENT], abs(scores[_SCALED])), scores[[_DIFFUSE, _CLEAREST]].max()
        in_whole, in_part = np.fmin(1, _TAILS * special.ndtr(-np.array(best))).tolist()
        return in_whole, in_part

    @functools.cached_property
    @np.errstate(all="ignore")
    def clearest(self) -> int:
        """The coordinate that is most clearly beyond its tolerance, or else the furthest off."""
        gaps, errors = self.gaps, self.whole.standard_error
        ranks = np.where(self.whole.is_informative, gaps.excess / errors, 0)
        ranks *= ~gaps.may_be_lucky
        return int(np.argmax(ranks if ranks.any() else np.abs(gaps.offset)))

    @property
    @np.errstate(all="ignore")
    def multiple(self) -> Estimate | None:
        along, length = self.along, norm(self.target.exact)
        if not along.is_informative[_EXACT]:
            return None
        error = along.standard_error[_EXACT] / length
        return Estimate.around(1 + along.mean[_EXACT] / length, error, along.count - 1)
