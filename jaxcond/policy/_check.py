import dataclasses
import functools
import math

import jax
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from .. import probes
from .._errors import InputError
from .._estimate import student_quantile
from .._parameters import split_parameters
from .._precision import coarsest_dtype, on_device
from .._training import Progress
from .._validation import count, positive, random_key
from ..report import Condition, Report, Verdict
from ._analysis import Analysis, Vector, cosine, relative_gap
from ._diagnosis import likely_cause
from ._episode_length import default_steps
from ._estimators import Estimator, Reinforce, SampledUpdate
from ._mdp import MDP
from ._policies import Policy
from ._results import CheckDetails

_CHUNK_STEPS, _CHUNK_NUMBERS = 2**18, 2**22
# Our own estimator is judged exactly, so by default it is sampled only for illustration.
_USERS_EPISODES, _OWN_STEPS = 100_000, 2**21


def check(
    mdp: MDP,
    policy: Policy,
    *,
    gamma_t: bool = True,
    estimator: Estimator | None = None,
    episodes: int | None = None,
    batch_size: int = 1,
    steps: int | None = None,
    key: PRNGKeyArray | None = None,
    tolerance: float = 0.05,
    level: float = 0.01,
    trainable: PyTree | None = None,
    progress: Progress | None = None,
) -> Report:
    """Is the update unbiased for ∇J? Is it a gradient at all? Does it still raise J?

    Without an `estimator` the update is `reinforce`, with or without γ^t, and the answers are
    exact. `estimator(policy, episodes, key)` gets `batch_size` episodes at a time and returns the
    ascent direction. It is judged by sampling, at the false-alarm rate `level`.

    `error` is ‖expected update − ∇J‖/‖∇J‖. Episodes are cut at `steps`, by default late enough not
    to matter. `episodes` counts all that are drawn: by default 100,000 for a user's estimator.
    """
    tolerance, batch_size = positive("tolerance", tolerance), count("batch_size", batch_size)
    key = jax.random.key(0) if key is None else random_key(key)
    if estimator is not None and not callable(estimator):
        raise InputError("`estimator` must be a function of (policy, episodes, key).")
    exact = Analysis.of(mdp, policy, trainable)
    parameters, rest = on_device(split_parameters(policy, trainable))
    subject = f"REINFORCE {'with' if gamma_t else 'without'} γ^t"
    report = functools.partial(
        Report.of,
        topic="policy",
        claim=f"At this policy, the expected update of {'the estimator' if estimator else subject} "
        f"is ∇J, to within {100 * tolerance:.3g}% of its norm.",
        tolerance=tolerance,
        dtype=coarsest_dtype(parameters),
        causes=("horizon", "unbiased", "conservative", "ascends"),
    )
    conditions = {
        name: Condition.undecided("J is not finite.")
        for name in ("unbiased", "conservative", "ascends")
    } | {"positive_probabilities": _positive(exact.least_probability)}
    if exact.endless:
        conditions["horizon"] = Condition(False, math.inf, tolerance, "assumption", exact.endless)
        details = CheckDetails(exact.objective)
        return report(
            verdict="undecided",
            reason=exact.endless,
            error=None,
            conditions=conditions,
            details=details,
        )

    gamma_t = bool(gamma_t) or estimator is not None
    length = default_steps(mdp, policy, gamma_t) if steps is None else count("steps", steps)
    gradient = exact.gradient
    scale = float(np.linalg.norm(gradient))
    if scale <= exact.resolution:
        gradient, scale = np.zeros_like(gradient), 0.0
    (whole, infinite), cut = exact.update(gamma_t), exact.update(gamma_t, length)[0]
    whole, cut = (part * (np.linalg.norm(part) > exact.resolution) for part in (whole, cut))
    cut_bias = relative_gap(cut, whole, scale)

    if episodes is None:
        episodes = _USERS_EPISODES if estimator else int(np.clip(_OWN_STEPS // length, 500, 20_000))
    if count("episodes", episodes) < 2 * batch_size:
        raise InputError(f"`episodes` must make at least two batches of {batch_size}.")
    own = Reinforce(mdp.discount, {"gamma_t": gamma_t, "trainable": trainable})
    sampled = probes.unbiased(
        SampledUpdate(on_device(mdp), parameters, rest, estimator or own, batch_size, length),
        exact.as_tree(gradient if estimator else cut),
        samples=episodes // batch_size,
        key=key,
        tolerance=tolerance,
        level=level,
        chunk=chunk_size(batch_size * length, gradient.size),
        progress=progress,
    )
    details = CheckDetails(
        exact.objective, gradient, cut_bias=cut_bias, steps=length, samples=sampled.details
    )
    if estimator is None:
        update = whole if steps is None else cut
        verdict, reason, details, found = _judge_own(details, update, gamma_t, tolerance)
        is_cut = steps is not None or infinite is not None
        symmetry = exact.symmetry(gamma_t, length if is_cut else None)
    else:
        dropped = exact.update(False, length)[0]
        verdict, reason, details, found = _judge_sampled(details, sampled, cut, dropped, level)
        symmetry = exact.symmetry(False, length) if details.cause == "no_gamma_t" else None

    conditions |= found | {"conservative": _conservative(symmetry)}
    conditions["horizon"] = Condition.at_most(
        cut_bias,
        tolerance,
        holds=f"Cutting episodes at {length} steps changes the update little.",
        fails=infinite
        or f"An episode cut at {length} steps has not ended, and its later rewards are missing. "
        "Raise `steps`, bootstrap with GAE, or make the `horizon` part of the MDP.",
    )
    if symmetry is not None:
        details = dataclasses.replace(details, asymmetry=symmetry.details.largest_gap)
    notes = []
    if estimator is None and sampled.verdict == "breaks":
        notes.append(f"The samples disagree with the exact update. {sampled.reason}")
        # Far beyond a false alarm: the real estimator does not do what its formula says.
        if verdict == "holds" and not sampled.details.p_value > level**3:
            verdict, reason = "undecided", notes.pop()
    return report(
        verdict=verdict,
        reason=f"{reason} {infinite or ''}".strip(),
        error=details.relative_bias,
        conditions=conditions,
        details=details,
        notes=notes,
    )


def chunk_size(steps_per_sample: int, parameters: int) -> int:
    return max(1, min(_CHUNK_STEPS // steps_per_sample, _CHUNK_NUMBERS // parameters, 4096))


Judgement = tuple[Verdict, str, CheckDetails, dict[str, Condition]]


def _judge_own(details: CheckDetails, update: Vector, gamma_t: bool, tolerance: float) -> Judgement:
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


def _judge_sampled(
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
        spread = (samples.multiple.high - samples.multiple.value) / student_quantile(
            0.025, math.inf
        )
        if abs(samples.multiple.value) > student_quantile(level, samples.samples - 1) * spread:
            rises = samples.multiple.value > 0
    details = dataclasses.replace(
        details, update=samples.mean, relative_bias=sampled.error, cosine=angle, cause=cause
    )
    return (
        sampled.verdict,
        reason,
        details,
        {"unbiased": condition, "ascends": _ascends(rises, angle)},
    )


def _ascends(holds: bool | None, angle: float | None) -> Condition:
    message = {
        True: "A small step along the expected update raises J.",
        False: "A small step along the expected update lowers J: training makes the policy worse.",
        None: "The sign of the update along ∇J is not known.",
    }[holds]
    return Condition(holds, angle, 0.0, "necessary", message)


def _conservative(symmetry: Report | None) -> Condition:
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


def _positive(least: float) -> Condition:
    message = "Every action in a visited state can be taken."
    if least == 0:
        message = (
            "An action has probability 0. It is never tried, so the gradient cannot show what it "
            "would pay. That is harmless if you masked it on purpose."
        )
    return Condition(least > 0, least, 0.0, "assumption", message)
