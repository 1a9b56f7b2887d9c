import dataclasses
import functools
import math

import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from .. import probes
from .._errors import InputError
from .._parameters import split_parameters
from .._precision import coarsest_dtype, on_device
from .._training import Progress
from .._validation import count, key_or_default, positive
from ..report import Condition, Report
from ._analysis import Analysis, relative_gap
from ._conditions import conservative, judge_exact, judge_sampled, positive_probabilities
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
    key = key_or_default(key)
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
    } | {"positive_probabilities": positive_probabilities(exact.least_probability)}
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
    own = Reinforce(mdp.discount, np.bool_(gamma_t), trainable)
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
        verdict, reason, details, found = judge_exact(details, update, gamma_t, tolerance)
        is_cut = steps is not None or infinite is not None
        symmetry = exact.symmetry(gamma_t, length if is_cut else None)
    else:
        dropped = exact.update(False, length)[0]
        verdict, reason, details, found = judge_sampled(details, sampled, cut, dropped, level)
        symmetry = exact.symmetry(False, length) if details.cause == "no_gamma_t" else None

    conditions |= found | {"conservative": conservative(symmetry)}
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
