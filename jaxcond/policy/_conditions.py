"""The verdict on an expected update, and its conditions."""

import dataclasses
import math

import numpy as np

from .. import probes
from .._estimate import CONFIDENCE, student_quantile
from ..report import Condition, Report, Verdict
from ._analysis import Vector, cosine, relative_gap
from ._diagnosis import likely_cause
from ._results import CheckDetails

Judgement = tuple[Verdict, str, CheckDetails, dict[str, Condition]]


def judge_exact(
    details: CheckDetails, update: Vector, gamma_t: bool, tolerance: float
) -> Judgement:
    gradient = np.asarray(details.gradient)
    if not (gradient.any() or update.any()):
        reason = (
            "∇J and the update are both zero here, so any multiple would pass. Move the policy."
        )
        nothing = {name: Condition.undecided(reason) for name in ("unbiased", "ascends")}
        return "undecided", reason, dataclasses.replace(details, update=update), nothing
    bias = relative_gap(update, gradient, float(np.linalg.norm(gradient)))
    angle = cosine(update, gradient)
    cause = "cut" if gamma_t else "no_gamma_t"
    remedy = "Without γ^t, states count by their undiscounted visits. Weight step t's term by γ^t."
    conditions = {
        "unbiased": Condition.at_most(
            bias,
            tolerance,
            "exact",
            holds="The expected update is close to ∇J.",
            fails="The cut biases the update. Raise `steps`." if gamma_t else remedy,
        ),
        "ascends": _ascends(None if angle is None else angle > 0, angle),
    }
    details = dataclasses.replace(
        details,
        update=update,
        relative_bias=bias,
        cosine=angle,
        cause=cause if bias > tolerance else None,
    )
    reason = f"The exact expected update differs from ∇J by {bias:.3g} of its norm."
    if math.isinf(bias):
        reason = (
            "The update is not finite." if gradient.any() else "∇J is zero, and the update is not."
        )
    return ("holds" if bias <= tolerance else "breaks"), reason, details, conditions


def judge_sampled(
    details: CheckDetails, sampled: Report, cut: Vector, dropped: Vector, level: float
) -> Judgement:
    samples: probes.UnbiasedDetails = sampled.details
    gradient, condition = np.asarray(details.gradient), sampled.conditions["unbiased"]
    cause, reason = None, sampled.reason
    if sampled.verdict == "breaks" and np.isfinite(samples.mean).all():
        noise = samples.noise * samples.scale
        cause, sentence = likely_cause(samples.mean, noise, gradient, cut, dropped)
        condition = dataclasses.replace(condition, message=f"The update is biased. {sentence}")
        reason = f"{reason} {sentence}"
    angle, rises = cosine(samples.mean, gradient), None
    if samples.multiple is not None:
        margin = samples.multiple.high - samples.multiple.value
        spread = margin / student_quantile((1 - CONFIDENCE) / 2, math.inf)
        if abs(samples.multiple.value) > student_quantile(level, samples.samples - 1) * spread:
            rises = samples.multiple.value > 0
    details = dataclasses.replace(
        details, update=samples.mean, relative_bias=sampled.error, cosine=angle, cause=cause
    )
    conditions = {"unbiased": condition, "ascends": _ascends(rises, angle)}
    return sampled.verdict, reason, details, conditions


def _ascends(holds: bool | None, angle: float | None) -> Condition:
    message = {
        True: "A small step along the expected update raises J.",
        False: "A small step along the expected update lowers J: training makes the policy worse.",
        None: "The sign of the update along ∇J is not known.",
    }[holds]
    return Condition(holds, angle, 0.0, "necessary", message)


def conservative(symmetry: Report | None) -> Condition:
    if symmetry is None:
        message = "Samples at one policy do not show whether the update is a gradient."
        return Condition.undecided(message, "necessary")
    condition = symmetry.conditions["symmetric_jacobian"]
    message = {
        True: "The expected update has a symmetric Jacobian, so it is the gradient of something.",
        False: "The Jacobian of the expected update is not symmetric: it optimises no objective.",
        None: condition.message,
    }[condition.holds]
    return dataclasses.replace(condition, role="necessary", message=message)


def positive_probabilities(least: float) -> Condition:
    message = "Every action in a visited state can be taken."
    if least == 0:
        message = (
            "An action has probability 0. It is never tried, so the gradient cannot show what it "
            "would pay. That is harmless if you masked it on purpose."
        )
    return Condition(least > 0, least, 0.0, "assumption", message)
