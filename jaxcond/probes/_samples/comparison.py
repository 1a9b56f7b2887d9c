"""An estimator against a reference that is itself sampled, or only up to a positive factor.

Both come down to a survey of differences, sample by sample. The reference's noise and the fitted
factor's are then part of every standard error.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import final

import numpy as np
from jaxtyping import Bool, Float

from ..._device.precision import epsilon
from ..._stats.estimate import Estimate, student_quantile
from ..._stats.moments import FEWEST_EVENTS, Moments, PerCoordinate
from ..._stats.norms import norm
from ..._training.train import Progress
from .bias import DOUBT, Finding, judge
from .sampler import Sampler
from .survey import Survey, Target

Chunk = Float[np.ndarray, "chunk size"]
Mask = Bool[np.ndarray, " size"]

# Up to this many numbers are kept for the second pass. More are drawn again.
_KEPT_NUMBERS = 2**24
# A reference with more relative noise than this has no direction to fit a factor along.
_MOST_NOISE = 1 / 3
# How often noise may hide a true match.
_MISSED = 1e-3


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Draws:
    """A first pass over a sampler: the moments of all its samples, and of their first half."""

    sampler: Sampler
    whole: Moments
    first_half: Moments
    _kept: dict[tuple[int, int], list[Chunk]]

    @staticmethod
    @np.errstate(all="ignore")
    def of(sampler: Sampler, progress: Progress | None = None) -> "Draws":
        samples, moments, halves, kept = sampler.samples, None, [], {}
        for span in (0, samples // 2), (samples // 2, samples):
            for drawn in sampler.between(*span):
                moments = Moments.of(drawn) if moments is None else moments.including(drawn)
                if samples * drawn.shape[1] <= _KEPT_NUMBERS:
                    kept.setdefault(span, []).append(drawn)
                if progress is not None:
                    progress(moments.count, samples)
            halves.append(moments)
        return Draws(sampler, halves[1], halves[0], kept)

    def between(self, start: int, stop: int) -> Iterator[Chunk]:
        return iter(self._kept.get((start, stop)) or self.sampler.between(start, stop))

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.whole.mean + self.whole.spread).all())

    @functools.cached_property
    def is_trusted(self) -> Mask:
        """Where the standard error means what it says: many events were seen, or none can come."""
        seen = self.whole.is_informative
        return seen if seen.all() else seen | self.sampler.is_constant

    def as_target(self, tolerance: float, pooled: int = 1) -> Target:
        mean, layout = self.whole.mean, self.sampler.draw.layout
        return Target(layout, mean, self.sampler.dtype, np.abs(mean), tolerance, pooled=pooled)


@final
@dataclasses.dataclass(eq=False)
class _Differences:
    """Samples of `exact` + (estimator − `factor`·reference)/`unit`.

    `weights` measure a vector along `exact`. `excess` gathers that measure of the differences,
    which is then taken out of them if `is_projected`.
    """

    draws: Draws
    reference: Draws | None
    exact: PerCoordinate
    weights: PerCoordinate
    factor: float
    unit: float
    is_projected: bool
    excess: Moments | None = None

    @property
    def samples(self) -> int:
        return self.draws.sampler.samples

    @property
    def dtype(self) -> np.dtype:
        sides = [self.draws, self.reference or self.draws]
        return max((side.sampler.dtype for side in sides), key=epsilon)

    @property
    def is_constant(self) -> Mask:
        own = self.draws.sampler.is_constant
        return own if self.reference is None else own & self.reference.sampler.is_constant

    @property
    def rounding(self) -> PerCoordinate:
        other = 0.0 if self.reference is None else self.reference.sampler.rounding
        return (self.draws.sampler.rounding + abs(self.factor) * other) / self.unit

    def between(self, start: int, stop: int) -> Iterator[Chunk]:
        others = None if self.reference is None else self.reference.between(start, stop)
        for drawn in self.draws.between(start, stop):
            other = self.exact[None] if others is None else next(others).astype(np.float64)
            differences = drawn - self.factor * other
            along = np.einsum("sn,n->s", differences, self.weights)[:, None]
            self.excess = Moments.of(along) if self.excess is None else self.excess.including(along)
            if self.is_projected:
                differences -= along * self.exact[None]
            yield self.exact[None] + differences / self.unit


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Comparison:
    """`factor` is the estimator's mean along the target, in units of the target.

    It is `None` where the target has no clear direction. With `up_to_scale`, the survey's error is
    the sine of the angle between the two means.
    """

    draws: Draws
    reference: Draws | None
    up_to_scale: bool
    survey: Survey
    factor: float | None
    factor_error: float

    @staticmethod
    @np.errstate(all="ignore")
    def of(
        draws: Draws, target: Target, reference: Draws | None, *, up_to_scale: bool
    ) -> "Comparison":
        """With a `reference`, `target` must be its `as_target`."""
        exact, mean, length = target.exact, draws.whole.mean, norm(target.exact)
        noise = 0.0 if reference is None else norm(reference.whole.standard_error)
        factor, weights = None, np.zeros_like(exact)
        if noise < _MOST_NOISE * length:
            weights = exact / length / length
            # Noise lengthens the reference, and would so shrink the factor.
            factor = float(weights @ mean) / (1 - (noise / length) ** 2)
        fitted, unit = 1.0, 1.0
        if up_to_scale and factor is not None:
            fitted, unit = factor, norm(mean) / length or 1.0
        differences = _Differences(draws, reference, exact, weights, fitted, unit, up_to_scale)
        # A direction to test along must not depend on the samples that test it.
        heading = None if reference is None or up_to_scale else reference.first_half.mean
        target = dataclasses.replace(target, heading=heading, own_spread=draws.whole.spread / unit)
        survey = Survey.of(differences, target)
        assert differences.excess is not None
        # The reference's share of that spread was measured at `fitted`, and grows with the factor.
        error = differences.excess.standard_error[0] * max(1, abs((factor or 0) / (fitted or 1)))
        return Comparison(draws, reference, up_to_scale, survey, factor, float(error))

    @property
    def multiple(self) -> Estimate | None:
        if self.factor is None or not self.draws.is_trusted.any():
            return None
        return Estimate.around(self.factor, self.factor_error, self.survey.whole.count - 1)

    def explains(self, broken: "Comparison") -> bool:
        """Whether the estimator fits this target, to well within its gap from `broken`'s."""
        survey = self.survey
        is_close = survey.error + 2 * survey.widest_error < broken.survey.error / 2
        has_factor = self.factor is not None or not self.up_to_scale
        return bool(has_factor and is_close and min(survey.p_values) > _MISSED)

    @np.errstate(all="ignore")
    def judge(self, level: float, *, settled: Mask | bool = False) -> Finding:
        """`settled` marks the estimator's coordinates for which no rare event is waiting."""
        survey, reference = self.survey, self.reference
        if reference is not None and not reference.is_finite:
            reason = "Some samples of the reference are not finite, so it has no mean."
            return Finding("undecided", reason, math.inf)
        if not self.draws.is_finite:
            return judge(survey, level)
        finding = self._of_direction(level) if self.up_to_scale else judge(survey, level)
        is_trusted = self.draws.is_trusted | settled
        if reference is not None:
            is_trusted = is_trusted & reference.is_trusted
        if (index := self._doubted(finding, is_trusted, level)) is not None:
            is_own = reference is None or reference.is_trusted[index]
            reason = (
                f"For {survey.target.layout.coordinate(index)}, the "
                f"{'estimator' if is_own else 'reference'} showed fewer than {FEWEST_EVENTS} "
                "effective events, so a rare one may have been missed. Draw more."
            )
            return Finding("undecided", reason, finding.error, needed=4 * survey.whole.count)
        if reference is not None and finding.verdict == "undecided":
            share = norm(reference.whole.standard_error) / (norm(survey.target.exact) or math.nan)
            if math.isfinite(share):
                reason = f"{finding.reason} The reference's own noise is {100 * share:.3g}% of it."
                return dataclasses.replace(finding, reason=reason)
        return finding

    def _of_direction(self, level: float) -> Finding:
        survey, factor, samples = self.survey, self.factor, self.survey.whole.count
        if factor is None:
            reason = "The reference cannot be told from zero, so it has no direction to compare."
            needed = math.inf if self.reference is None else 16 * samples
            return Finding("undecided", reason, survey.error, needed=needed)
        quantile = student_quantile(level, samples - 1)
        margin, shown = quantile * self.factor_error, f"{self.multiple or factor:.3g}"
        if factor + margin <= 0:
            return Finding("breaks", f"The factor is {shown}, which is not positive.", 1.0)
        finding = judge(survey, level)
        gaps = survey.gaps
        if np.all(np.abs(gaps.offset) + survey.whole.spread <= gaps.rounding):
            # As in one dimension. Nothing is left to vary, so there are no events to count.
            finding = Finding("holds", "Every sample lies along the reference.", survey.error)
        reason = f"The factor is {shown}. With it divided out: {finding.reason}"
        # The smaller the true factor, the wider the angle that the same gap makes.
        bound = survey.error + quantile * survey.widest_error
        if finding.verdict == "holds" and (
            factor <= margin or bound * factor > survey.target.tolerance * (factor - margin)
        ):
            reason = f"The factor is {shown}, too uncertain to fix the direction. Draw more."
            return Finding("undecided", reason, finding.error, needed=4 * samples)
        return dataclasses.replace(finding, reason=reason)

    def _doubted(self, finding: Finding, is_trusted: Mask, level: float) -> int | None:
        """A coordinate with too few events on one side, if the verdict rests on it.

        In the differences, the other side's noise hides that.
        """
        survey, gaps = self.survey, np.abs(self.survey.gaps.offset)
        if finding.verdict == "undecided" or is_trusted.all():
            return None
        exact, worst = survey.target.exact, int(np.argmax(np.where(is_trusted, -1, gaps)))
        if not is_trusted.any():
            return worst
        if finding.verdict == "holds":
            quantile = student_quantile(level, survey.whole.count - 1)
            reach = gaps + DOUBT * quantile * survey.whole.standard_error
            is_unseen = ~is_trusted & (reach > 2 * survey.gaps.allowance)
            return int(np.argmax(is_unseen * reach)) if is_unseen.any() else None
        # A coordinate that is off moves the factor, and with it all the others.
        pull = (np.abs(exact) * ~is_trusted) @ gaps
        if self.up_to_scale and pull > survey.target.tolerance / 2 * (exact @ exact):
            return worst
        if finding.coordinate is not None:
            return None if is_trusted[finding.coordinate] else finding.coordinate
        return worst if norm(gaps * ~is_trusted) > norm(gaps * is_trusted) else None
