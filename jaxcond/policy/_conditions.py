"""The verdict on an expected update, and its conditions."""

import dataclasses
import math

import numpy as np

from .._stats.estimate import Estimate, errors_in_margin, student_quantile
from .._stats.norms import cosine
from ..probes import UnbiasedDetails
from ..probes._samples import Comparison, Finding, Survey
from ..report import Condition, Report, Verdict
from ._analysis import Analysis
from ._diagnosis import matching_cause, matching_direction
from ._parts import Update
from ._results import CheckDetails

Judgement = tuple[Verdict, str, CheckDetails, dict[str, Condition]]


def judge_exact(
    details: CheckDetails,
    exact: Analysis,
    gamma_t: bool,
    steps: int | None,
    tolerance: float,
    up_to_scale: bool,
) -> Judgement:
    gradient, update = exact.gradient, exact.update(gamma_t, steps)
    details = dataclasses.replace(
        details, update=update.vector * (not update.is_zero), is_exact=True
    )
    if gradient.is_zero and update.is_zero:
        reason = (
            "∇J and the update are both zero here, so any multiple would pass. Move the policy."
        )
        nothing = {name: Condition.undecided(reason) for name in ("unbiased", "ascends")}
        return "undecided", reason, details, nothing
    gap = Update.turn_from if up_to_scale else Update.bias_from
    (bias, coordinate), factor = gap(update, gradient, tolerance), update.factor_along(gradient)
    if factor is not None:
        details = dataclasses.replace(details, multiple=Estimate(factor, factor, factor))
    angle = None if gradient.is_zero or update.is_zero else cosine(update.vector, gradient.vector)
    cause, remedy = None, "The expected update is not ∇J."
    if (
        bias > tolerance
        and not gamma_t
        and gap(exact.update(False), exact.update(True), tolerance)[0] > tolerance
    ):
        cause = "no_gamma_t"
        remedy = (
            "Without γ^t, late steps count for more than they do in J. Weight step t's term by γ^t."
        )
    elif bias > tolerance and (details.cut_bias or 0) > tolerance / 2 and steps is not None:
        cause, remedy = "cut", "The cut biases the update. Raise `steps`."
    conditions = {
        "unbiased": Condition.at_most(
            bias, tolerance, "exact", holds="The expected update is close to ∇J.", fails=remedy
        ),
        "ascends": _ascends(None if angle is None else angle > 0, angle),
    }
    details = dataclasses.replace(details, relative_bias=bias, cosine=angle, cause=cause)
    reason = f"The exact expected update is {100 * bias:.3g}% away from ∇J."
    if up_to_scale and factor is not None:
        where = "" if coordinate is None else f" at {exact.layout.coordinate(coordinate)}"
        rest = f". With it divided out, the exact expected update is off by {bias:.3g}{where}."
        reason = f"The factor is {factor:.3g}{rest if factor > 0 else ', which is not positive.'}"
    elif coordinate is not None:
        reason = (
            f"For {exact.layout.coordinate(coordinate)} = "
            f"{gradient.vector[coordinate]:.4g}, the exact expected update has "
            f"{update.vector[coordinate]:.4g}."
        )
    elif math.isinf(bias):
        reason = (
            "∇J is zero, and the update is not."
            if gradient.is_zero
            else "The update is not finite."
        )
    return ("holds" if bias <= tolerance else "breaks"), reason, details, conditions


def judge_sampled(
    details: CheckDetails,
    exact: Analysis,
    steps: int,
    measured: Survey | Comparison,
    finding: Finding,
    level: float,
) -> Judgement:
    if isinstance(measured, Comparison):
        survey, samples = measured.survey, UnbiasedDetails.of_comparison(measured)
    else:
        survey, samples = measured, UnbiasedDetails.of(measured)
    cause, sentence = None, ""
    if finding.verdict == "breaks" and math.isfinite(finding.error):
        cut, dropped = (exact.update(gamma_t, steps).vector for gamma_t in (True, False))
        if isinstance(measured, Comparison):
            cause, sentence = matching_direction(measured, cut, dropped)
        else:
            cause, sentence = matching_cause(survey, cut, dropped, steps)
        if cause == "cut" and (details.cut_bias or 0) <= survey.target.tolerance / 2:
            cause, sentence = None, "It matches the update by the policy's own autodiff."
    remedy = f"The update is biased. {sentence or finding.reason}"
    condition = finding.as_condition(survey.target.tolerance, remedy)
    angle = cosine(samples.mean, survey.target.exact)
    details = dataclasses.replace(
        details,
        update=samples.mean,
        relative_bias=finding.error,
        cosine=angle,
        cause=cause,
        samples=samples,
        multiple=samples.multiple,
    )
    conditions = {"unbiased": condition, "ascends": ascends_by_samples(samples, angle, level)}
    return finding.verdict, f"{finding.reason} {sentence}".strip(), details, conditions


def ascends_by_samples(samples: UnbiasedDetails, angle: float | None, level: float) -> Condition:
    rises = None
    if samples.multiple is not None:
        margin = samples.multiple.high - samples.multiple.value
        spread = margin / errors_in_margin(math.inf)
        if abs(samples.multiple.value) > student_quantile(level, samples.samples - 1) * spread:
            rises = samples.multiple.value > 0
    return _ascends(rises, angle)


def _ascends(holds: bool | None, angle: float | None) -> Condition:
    message = {
        True: "A small step along the expected update raises J.",
        False: "A small step along the expected update lowers J: training makes the policy worse. "
        "Check its sign, and remove its bias.",
        None: "The sign of the update along ∇J is not known.",
    }[holds]
    return Condition(holds, angle, 0.0, "necessary", message)


def derivative_rule(exact: Analysis, tolerance: float) -> dict[str, Condition]:
    """The condition, for a policy that sets a rule."""
    if exact.own_rule is None:
        return {}
    rule, plain = exact.own_rule
    condition = Condition.at_most(
        exact.update(True).bias_from(exact.gradient, tolerance)[0],
        tolerance,
        holds=f"In the policy, {rule} agrees with the logits' values.",
        fails=f"In the policy, {rule} does not give the derivative of the logits' values. Mend it, "
        "or leave fixed arrays out with `trainable`.",
    )
    if condition.holds and not np.isfinite(plain).all():
        condition = Condition.undecided(f"In the policy, {rule} is taken on trust.")
    return {"derivative_rule": condition}


def conservative(symmetry: Report | None, is_gradient: bool) -> Condition:
    if is_gradient:
        message = "The expected update is the gradient of the return that its episodes collect."
        return Condition(True, 0.0, None, "necessary", message)
    if symmetry is None:
        message = "Samples at one policy do not show whether the update is a gradient."
        return Condition.undecided(message, "necessary")
    condition = symmetry.conditions["symmetric_jacobian"]
    message = {
        True: "The expected update has a symmetric Jacobian, so it is the gradient of something.",
        False: "The Jacobian of the expected update is not symmetric, so it is the gradient of no "
        "objective. Remove its bias.",
        None: condition.message,
    }[condition.holds]
    return dataclasses.replace(condition, role="necessary", message=message)


def positive_probabilities(least: float) -> Condition:
    message = "Every action in a visited state can be taken."
    if least == 0:
        message = (
            "An action has probability 0. It is never tried, so the gradient cannot show what it "
            "would pay. Give it a moderate logit, unless you masked it on purpose."
        )
    return Condition(least > 0, least, 0.0, "assumption", message)
