"""Comparing a biased estimator's mean with the wrong updates that are known exactly."""

import dataclasses
import math

import numpy as np

from .._stats.estimate import student_quantile
from .._stats.norms import Vector, norm
from ..probes._samples import Comparison, Survey

# How often noise may hide a true match, and how close two updates are when they are the same.
_MISSED, _SAME = 1e-3, 1e-3
CUT = "It matches the gradient on cut episodes: raise `steps`, or bootstrap."
NO_GAMMA_T = "It matches the update without γ^t: weight step t's term by γ^t."


@np.errstate(all="ignore")
def matching_cause(
    survey: Survey, cut: Vector, dropped: Vector, steps: int
) -> tuple[str | None, str]:
    """A name and a sentence. A cause is named only if its update fits in every coordinate.

    `cut` and `dropped` are the updates with and without γ^t, on episodes of `steps` steps.
    """
    whole, gradient, batch = survey.whole, survey.target.exact, survey.target.pooled
    mean, errors = whole.mean, whole.standard_error
    limit = student_quantile(_MISSED / (2 * mean.size), whole.count - 1)
    weights = np.where(whole.is_informative, 1 / errors, 0)

    def misfit(candidate: Vector) -> float:
        return norm((mean - candidate) * weights)

    def matches(candidate: Vector) -> bool:
        slack = _SAME * np.abs(candidate) + survey.gaps.rounding
        scores = whole.scores(candidate, slack)
        is_near = norm(mean - candidate) <= limit * norm(errors) + norm(slack)
        # It must also fit clearly better than the gradient does.
        is_better = misfit(gradient) ** 2 - misfit(candidate) ** 2 > limit**2 / 2
        return bool(is_near and is_better and np.abs(scores).max() <= limit)

    known = [("cut", CUT, cut), ("no_gamma_t", NO_GAMMA_T, dropped)]
    if found := [item for item in known if matches(item[2])]:
        # Where γ is 1, or hardly matters, dropping γ^t explains nothing that the cut does not.
        is_tie = abs(misfit(cut) ** 2 - misfit(dropped) ** 2) < 1
        return min(found, key=lambda item: 0 if is_tie else misfit(item[2]))[:2]

    factors = [
        (-1.0, "a wrong sign, such as the gradient of a loss"),
        (1 / steps, f"a mean over steps, all {steps} of them, in place of the sum"),
    ]
    if batch > 1:
        factors += [
            (
                1 - 1 / batch,
                "a baseline that is the batch's mean, the episode's own return included",
            ),
            (float(batch), "a sum over the batch in place of the mean"),
        ]
    bases = ("∇J", gradient), ("the update without γ^t", dropped)
    for label, base in bases:
        length = norm(base * weights)
        factor = float((mean * weights) @ (base * weights / length) / length)
        if not (math.isfinite(factor) and matches(factor * base)):
            continue
        sentence = f"It is about {factor:.3g} times {label}."
        if causes := [cause for value, cause in factors if matches(value * base)]:
            sentence += f" That factor fits {', or '.join(causes)}."
        return "multiple", sentence
    return None, (
        "The cause is not known: it is not the update without γ^t, the gradient on cut episodes, "
        "or a multiple of ∇J."
    )


def matching_direction(broken: Comparison, cut: Vector, dropped: Vector) -> tuple[str | None, str]:
    """The same, where only the direction counts."""
    for name, sentence, vector in ("cut", CUT, cut), ("no_gamma_t", NO_GAMMA_T, dropped):
        target = dataclasses.replace(broken.survey.target, exact=vector)
        candidate = Comparison.of(broken.draws, target, None, up_to_scale=True)
        if (candidate.factor or 0) > 0 and candidate.explains(broken):
            return name, sentence
    return None, "The cause is not known."
