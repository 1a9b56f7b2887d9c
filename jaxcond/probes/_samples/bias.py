"""The verdict on a sampled mean: the whole, each leaf and each coordinate on its own scale."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple, final

import numpy as np
from jaxtyping import Bool

from ..._device.precision import epsilon
from ..._stats.estimate import student_quantile
from ..._stats.moments import FEWEST_EVENTS
from ...report import Condition, Verdict
from .survey import Survey

# A coordinate with few events is trusted only to this many times its margin.
DOUBT = 4
# A leaf whose exact value is this many roundings of its spread is zero.
_ZERO_ROUNDINGS = 64


@final
@dataclasses.dataclass(frozen=True)
class Finding:
    """`coordinate` is the one that breaks, where the whole does not. `needed` counts samples."""

    verdict: Verdict
    reason: str
    error: float
    coordinate: int | None = None
    needed: float = math.inf

    def as_condition(self, tolerance: float, fails: str) -> Condition:
        return Condition.of_verdict(self.verdict, self.error, tolerance, self.reason, fails=fails)


class _Bound(NamedTuple):
    """The bias of `name` is at most `gap` + `margin`, and must be within `limit`.

    All are shares of its scale, as is the `noise` that sampling alone puts into the gap.
    """

    name: str
    gap: float
    margin: float
    noise: float
    limit: float


@np.errstate(all="ignore")
def judge(
    survey: Survey, level: float, *, settled: Bool[np.ndarray, " size"] | bool = False
) -> Finding:
    """`settled` marks coordinates for which no rare event is waiting, if the caller knows."""
    error, samples = survey.error, survey.whole.count
    if not math.isfinite(error + survey.noise):
        return Finding(
            "breaks", "Some samples are not finite, so the estimator has no mean.", math.inf
        )
    if broken := _break(survey, level, settled):
        return broken
    if not survey.whole.spread.any() and survey.sampler.is_constant.all():
        reason = f"The estimator does not use its key, and is off by {error:.3g} of the scale."
        if error <= survey.target.tolerance:
            return Finding("holds", reason, error)
        return Finding("undecided", f"{reason} Rounding could account for that.", error)
    if not survey.whole.is_informative.any():
        reason = (
            f"No coordinate showed {FEWEST_EVENTS} effective events in {samples} samples, so a "
            "rare event may have been missed. Draw more."
        )
        return Finding("undecided", reason, error)
    quantile = student_quantile(level, samples - 1)
    bounds = list(_bounds(survey, quantile))
    if loose := [bound for bound in bounds if not bound.gap + bound.margin <= bound.limit]:
        worst = max(loose, key=lambda bound: (bound.margin + bound.noise) / bound.limit)
        needed = samples * max(2, (1.5 * (worst.margin + worst.noise) / worst.limit) ** 2)
        reason = (
            f"{samples} samples bound the bias{worst.name} only by "
            f"{100 * (worst.gap + worst.margin):.3g}%. About {needed:.2g} may settle it."
        )
        return Finding("undecided", reason, error, needed=needed)
    if doubt := _doubt(survey, quantile):
        return Finding("undecided", f"{doubt} Draw more.", error, needed=4 * samples)
    reason = (
        f"The bias is below {100 * (bounds[0].gap + bounds[0].margin):.3g}%, at level {level:g}."
    )
    if survey.target.exact.size > 1:
        reason += " No coordinate is off by more than its own tolerance and sampling error."
    return Finding("holds", reason, error)


def _break(survey: Survey, level: float, settled: np.ndarray | bool) -> Finding | None:
    gaps, target, error = survey.gaps, survey.target, survey.error
    (in_whole, in_part), stuck = survey.p_values, survey.is_stuck
    if in_whole <= level and error > target.tolerance:
        reason = (
            f"The mean is off by {100 * error:.3g}%, where noise explains about "
            f"{100 * survey.noise:.2g}% (p = {in_whole:.2g})."
        )
        return Finding("breaks", reason, error)
    index = survey.clearest
    if in_part <= level and gaps.scores[index] > 0 and not gaps.may_be_lucky[index]:
        evidence = f"± {survey.whole.standard_error[index]:.2g} (p = {in_part:.2g})"
    elif stuck.any() and np.any(stuck := stuck & (survey.sampler.is_constant | settled)):
        index, evidence = int(np.argmax(stuck * gaps.excess)), "in every sample"
    else:
        return None
    reason = (
        f"For {target.layout.coordinate(index)} = {target.exact[index]:.4g}, the estimator gives "
        f"{survey.whole.mean[index]:.4g} {evidence}."
    )
    gap, size = abs(gaps.offset[index]), target.sizes[index]
    own_error = gap / (size if size > gaps.rounding[index] else gap)
    return Finding("breaks", reason, error if error > target.tolerance else own_error, index)


def _bounds(survey: Survey, quantile: float) -> Iterator[_Bound]:
    """The whole, the leaves, and the loosest coordinate."""
    whole, gaps, target = survey.whole, survey.gaps, survey.target
    tolerance, errors = target.tolerance, whole.standard_error
    yield _Bound("", survey.error, quantile * survey.widest_error, survey.noise, tolerance)
    offsets = np.maximum(np.abs(gaps.offset) - gaps.rounding, 0)
    is_real = np.maximum(target.sizes, whole.spread) > gaps.rounding
    if len(target.leaf_starts) > 1:
        sizes, norms = target.leaf_norms(target.sizes * is_real), target.leaf_norms
        zero = max(_ZERO_ROUNDINGS * min(epsilon(target.dtype), 1e-6), epsilon(np.float64) ** 0.5)
        parts = np.stack([norms(offsets), quantile * survey.widest_leaf_errors, norms(errors)])
        for leaf in np.flatnonzero(sizes > zero * norms(whole.spread)).tolist():
            gap, margin, noise = parts[:, leaf] / sizes[leaf]
            yield _Bound(f" of {target.leaf_name(leaf)}", gap, margin, noise, tolerance)
    # Among many coordinates, some are near zero by chance. No number of samples bounds those by a
    # share of their value, so their noise is their scale.
    spread = np.minimum(whole.spread, target.own_spread)
    scales = np.maximum(target.sizes, math.sqrt(target.pooled) * spread)
    scales = np.where(is_real & whole.is_informative, scales, np.inf)
    index = int(np.argmax((offsets + quantile * errors) / scales))
    gap, error = offsets[index] / scales[index], errors[index] / scales[index]
    noise = error * math.sqrt(2 * math.log(2 * errors.size))
    name = f" of {target.layout.coordinate(index)}"
    yield _Bound(name, gap, quantile * error, noise, 2 * tolerance)


def _doubt(survey: Survey, quantile: float) -> str | None:
    """Why some coordinate stands in the way of "holds", although none breaks."""
    whole, gaps, target = survey.whole, survey.gaps, survey.target
    reach = np.abs(gaps.offset) + DOUBT * quantile * whole.standard_error
    is_unseen = ~whole.is_informative & (reach > 2 * gaps.allowance) | survey.is_stuck
    for doubted, remark in (
        (gaps.is_suspect, "which is suspect, but not significant"),
        (is_unseen, f"but from fewer than {FEWEST_EVENTS} effective events"),
    ):
        if doubted.any():
            index = int(np.argmax(np.where(doubted, reach, -1)))
            return (
                f"For {target.layout.coordinate(index)} = {target.exact[index]:.4g}, the samples "
                f"give {whole.mean[index]:.4g}, {remark}."
            )
    return None
