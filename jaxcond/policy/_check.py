import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from .._device.precision import coarsest_dtype, on_device
from .._device.tiles import even_size
from .._errors import InputError
from .._input.validation import count, key_or_default, positive
from .._jaxpr.compiling import repeated
from .._network.parameters import split_parameters
from .._training.train import Progress
from ..probes import UnbiasedDetails
from ..probes._samples import Finding
from ..report import Condition, Report
from ._analysis import Analysis
from ._conditions import (
    conservative,
    derivative_rule,
    judge_exact,
    judge_sampled,
    positive_probabilities,
)
from ._episode_length import Length, default_length
from ._estimators import Estimator, Reinforce, SampledUpdate
from ._mdp import MDP, MOST_STEPS
from ._parts import Update
from ._policies import Policy
from ._results import CheckDetails
from ._sampled import Batches, chunk_size
from ._simulated import Simulation
from ._simulator import Simulator

# Our own estimator is judged exactly, so by default it is sampled only for illustration.
_USERS_EPISODES, _OWN_STEPS = 100_000, 2**21
# By default an undecided estimator gets a second round, if this much may settle it.
_SECOND_EPISODES, _SECOND_STEPS, _SECOND_NUMBERS = 2 * 10**6, 10**8, 10**9
_MOST_EPISODES, _MOST_SAMPLED_STEPS = 10**9, 10**12
# A simulator has this many steps in its first round, within the bounds on episodes.
_SIMULATED_STEPS, _FEWEST_SIMULATED = 10**7, 2000
_SAME = 1e-6
_CAUSES = "derivative_rule", "unbiased", "conservative", "ascends"

Round = TypeVar("Round", Batches, Simulation)
Measured = TypeVar("Measured")


@repeated()
def check(
    mdp: MDP | Simulator,
    policy: Policy,
    *,
    gamma_t: bool = True,
    estimator: Estimator | None = None,
    up_to_scale: bool = False,
    episodes: int | None = None,
    batch_size: int = 1,
    steps: int | None = None,
    key: PRNGKeyArray | None = None,
    tolerance: float = 0.05,
    level: float = 0.01,
    trainable: PyTree | None = None,
    progress: Progress | None = None,
) -> Report:
    """Checks whether a policy-gradient update is, on average, the gradient of the objective J.

    J = E[Σ_t γ^t r_t] is the expected discounted return. The report also says whether the update is
    the gradient of anything, and whether it still raises J.

    Without an `estimator`, the update is `reinforce`, and on an `MDP` the answers are exact. Your
    own estimator is judged by sampling. On a `Simulator`, ∇J is sampled too, and its noise enters
    the verdict.

    The report's `error` is ‖expected update − ∇J‖/‖∇J‖. Each parameter must be within the tolerance
    as well. If only one parameter is too far off, `error` is that parameter's.

    **Arguments:**

    - `mdp`: the environment, an `MDP` or a `Simulator`.
    - `policy`: the policy at which the update is judged. It maps a state to logits. In a
      `Simulator`, it may return a tuple (mean, log deviation) instead.
    - `gamma_t`: whether `reinforce` weights step t by γ^t. The default is `True`. It is ignored if
      you give an `estimator`.
    - `estimator`: your own update, `estimator(policy, episodes, key)`. It gets `Episodes`, and
      returns the direction of ascent as a pytree like the policy. JAX must be able to trace it.
    - `up_to_scale`: if `True`, any positive multiple of ∇J holds. `error` is then the sine of the
      angle between the two. The default is `False`.
    - `episodes`: how many episodes are drawn in all. For your estimator on an `MDP` the default is
      100,000, and a second round draws up to about 2,000,000 if those leave it undecided. On a
      `Simulator`, the first round has 2,000 to 100,000.
    - `batch_size`: how many episodes the estimator gets in one call. The default is 1.
    - `steps`: the step at which episodes are cut. By default it is late enough not to matter.
    - `key`: the random key. By default a fixed one, so that a check repeats exactly.
    - `tolerance`: the largest error that still holds. The default is 0.05.
    - `level`: how often a sampled verdict may be "breaks" wrongly. The default is 0.01.
    - `trainable`: an equinox filter spec that selects the policy's parameters. By default, all its
      inexact arrays.
    - `progress`: a function that is called with the number of batches drawn and their total.

    **Returns:**

    A `Report` whose `details` are `CheckDetails`.

    **Example:**

    ```python
    from jaxcond import policy

    mdp, start = policy.examples.not_a_gradient()
    report = policy.check(mdp, start, gamma_t=False)
    print(report.verdict, report.details.cause)  # breaks no_gamma_t
    ```
    """
    tolerance, level = positive("tolerance", tolerance), positive("level", level, below=0.5)
    batch_size = count("batch_size", batch_size, most=_MOST_EPISODES)
    steps = None if steps is None else count("steps", steps, most=MOST_STEPS)
    episodes = None if episodes is None else count("episodes", episodes, most=_MOST_EPISODES)
    key = key_or_default(key)
    if estimator is not None and not callable(estimator):
        raise InputError("`estimator` must be a function of (policy, episodes, key).")
    exact = None if isinstance(mdp, Simulator) else Analysis.of(mdp, policy, trainable)
    parameters, rest = on_device(split_parameters(policy, trainable))
    subject = f"REINFORCE {'with' if gamma_t else 'without'} γ^t"
    wanted = "a positive multiple of ∇J" if up_to_scale else "∇J"
    report = functools.partial(
        Report.of,
        topic="policy",
        claim=f"At this policy, the expected update of {'the estimator' if estimator else subject} "
        f"is {wanted}, to within {100 * tolerance:.3g}%. J is the expected discounted return.",
        tolerance=tolerance,
        dtype=coarsest_dtype(parameters),
        causes=("horizon", *_CAUSES),
    )
    if isinstance(mdp, Simulator):
        judged = estimator or Reinforce(mdp.discount, np.bool_(gamma_t), trainable)
        steps = steps or mdp.horizon
        draw = SampledUpdate(on_device(mdp), parameters, rest, judged, batch_size, steps)
        longest = max(steps, mdp.horizon)
        usual = int(np.clip(_SIMULATED_STEPS // longest, _FEWEST_SIMULATED, _USERS_EPISODES))
        samples = _batch_count(episodes or usual, batch_size, longest, False)
        first = Simulation(mdp, draw, samples, key, tolerance, bool(up_to_scale), progress)
        last, comparison, finding = _in_rounds(
            first, Simulation.judge, draw, longest, level, episodes is None
        )
        verdict, reason, details, conditions = last.conclude(comparison, finding, level)
        return report(
            verdict=verdict,
            reason=reason,
            error=finding.error if math.isfinite(finding.error) or verdict == "breaks" else None,
            conditions=conditions,
            details=details,
        )

    assert exact is not None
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
    length = (
        Length(steps, True)
        if steps
        else default_length(mdp, exact.probabilities, None if estimator else gamma_t)
    )
    gradient = exact.gradient
    whole, cut = exact.update(gamma_t), exact.update(gamma_t, length.steps)
    cut_bias = _cut_bias(cut, whole, gradient, tolerance if steps or not length.is_enough else None)
    own = Reinforce(mdp.discount, np.bool_(gamma_t), trainable)
    draw = SampledUpdate(on_device(mdp), parameters, rest, own, batch_size, length.steps)
    samples = _batch_count(episodes, batch_size, length.steps, estimator is None)
    batches = Batches(draw, cut, samples, key, tolerance, progress, bool(up_to_scale))
    details = CheckDetails(
        exact.objective,
        gradient.vector * (not gradient.is_zero),
        cut_bias=cut_bias,
        steps=length.steps,
    )
    notes, is_gradient = [], False
    if estimator is None:
        survey = batches.own_survey()
        details = dataclasses.replace(details, samples=UnbiasedDetails.of(survey))
        verdict, reason, details, found = judge_exact(
            details, exact, gamma_t, steps, tolerance, bool(up_to_scale)
        )
        is_cut = steps is not None or whole.infinite is not None
        # An update that was measured to be ∇J needs no second test of being a gradient.
        is_gradient = gamma_t and whole.bias_from(gradient, _SAME)[0] <= _SAME
        symmetry = (
            None if is_gradient else exact.symmetry(gamma_t, length.steps if is_cut else None)
        )
        p_value = survey.p_values[0] if math.isfinite(survey.error) else 0.0
        if p_value <= level and not survey.error <= tolerance:
            notes.append(
                f"The samples' mean is {100 * survey.error:.3g}% from the exact update "
                f"(p = {p_value:.2g})."
            )
            # Far beyond a false alarm: a rare reward was missed, or the real run rounds it away.
            if verdict == "holds" and p_value <= level**3:
                verdict, reason = "undecided", notes.pop()
    else:
        if steps is None:
            # The cut is then our choice, and no fault of the estimator.
            rounding = gradient.rounding + np.abs(cut.vector - whole.vector)
            gradient = dataclasses.replace(gradient, rounding=rounding)
        _, measured, finding = _in_rounds(
            batches,
            lambda batches, level: batches.judge(estimator, gradient, level),
            draw,
            length.steps,
            level,
            episodes is None,
        )
        if finding.verdict == "holds" and not length.is_enough:
            reason = f"Episodes are not over after {length.steps} steps. Raise `steps`."
            finding = Finding("undecided", reason, finding.error)
        verdict, reason, details, found = judge_sampled(
            details, exact, length.steps, measured, finding, level
        )
        symmetry = exact.symmetry(False, length.steps) if details.cause == "no_gamma_t" else None

    conditions |= (
        found
        | {"conservative": conservative(symmetry, is_gradient)}
        | derivative_rule(exact, tolerance)
    )
    conditions["horizon"] = Condition.at_most(
        cut_bias,
        tolerance,
        holds=f"Cutting episodes at {length.steps} steps changes the update little.",
        fails=whole.infinite
        or f"An episode cut at {length.steps} steps has not ended, and its later rewards are "
        "missing. Raise `steps`, bootstrap with GAE, or make the `horizon` part of the MDP.",
    )
    if symmetry is not None or is_gradient:
        asymmetry = 0.0 if symmetry is None else symmetry.details.largest_gap
        details = dataclasses.replace(details, asymmetry=asymmetry)
    if verdict == "breaks" and details.cause != "cut" and whole.infinite is None:
        report = functools.partial(report, causes=_CAUSES)
    return report(
        verdict=verdict,
        reason=f"{reason} {whole.infinite or ''}".strip(),
        error=details.relative_bias,
        conditions=conditions,
        details=details,
        notes=notes,
    )


def _cut_bias(cut: Update, whole: Update, gradient: Update, tolerance: float | None) -> float:
    """What the cut changes, on the scales of ∇J. With a `tolerance`, each parameter counts."""
    if whole.infinite:
        return math.inf
    vector, rounding = gradient.vector + cut.vector - whole.vector, cut.rounding + whole.rounding
    moved = Update(vector, cut.sizes, rounding)
    return moved.gap_to(gradient) if tolerance is None else moved.bias_from(gradient, tolerance)[0]


def _batch_count(episodes: int | None, batch_size: int, steps: int, is_own: bool) -> int:
    if episodes is None:
        episodes = int(np.clip(_OWN_STEPS // steps, 500, 20_000)) if is_own else _USERS_EPISODES
    if episodes < 2 * batch_size:
        raise InputError(f"`episodes` must make at least two batches of {batch_size}.")
    if episodes * steps > _MOST_SAMPLED_STEPS:
        raise InputError(
            f"{episodes:,} `episodes` of {steps:,} `steps` are too many. The limit is "
            f"{_MOST_SAMPLED_STEPS:.0e} steps in all."
        )
    return episodes // batch_size


def _in_rounds(
    first: Round,
    judge: Callable[[Round, float], tuple[Measured, Finding]],
    draw: SampledUpdate,
    steps: int,
    level: float,
    may_grow: bool,
) -> tuple[Round, Measured, Finding]:
    """The last round and what it found. Two rounds share the level."""
    level = level / 2 if may_grow else level
    measured, finding = judge(first, level)
    size = sum(leaf.size for leaf in jax.tree.leaves(draw.parameters))
    most = min(
        min(_SECOND_EPISODES, _SECOND_STEPS // steps) // draw.batch_size, _SECOND_NUMBERS // size
    )
    # `needed` has a safety factor, so half of it is worth a try.
    if not (may_grow and max(finding.needed / 2, 2 * first.samples) <= most):
        return first, measured, finding
    # A whole number of the first round's chunks, so that nothing compiles again.
    chunk = even_size(math.ceil(first.samples / 2), chunk_size(draw.batch_size * steps, size))
    more = dataclasses.replace(
        first,
        samples=math.ceil(min(finding.needed, most) / (2 * chunk)) * 2 * chunk,
        chunk=chunk,
        key=jax.random.fold_in(first.key, 2**32 - 1),
    )
    return more, *judge(more, level)
