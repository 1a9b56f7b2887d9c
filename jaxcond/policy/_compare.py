"""Both updates side by side: at one policy, around it, and through training."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from .._device.precision import float64_scope, on_device
from .._input.validation import count, key_or_default, positive
from .._jaxpr.compiling import filter_jit, repeated
from .._network.parameters import join_parameters, split_parameters
from .._training.optimizers import PlainDescent
from ..report import Report
from ._actions import Choice
from ._analysis import Analysis, Field
from ._chain import weighing_searches
from ._check import check
from ._compare_results import ComparisonDetails
from ._estimators import choices_along, step_weights, weighted_scores
from ._mdp import MDP
from ._parts import flat
from ._policies import Policy
from ._rollout import Episodes, rollout
from ._sampled import chunk_size
from ._train import MOST_UPDATES, train

_NAMES = {True: "with γ^t", False: "without γ^t"}
_GRID, _REACH = 13, 3.0
_VARIANCE_EPISODES = 2000
_GAE_LAMBDA = 0.9

_fold_in = filter_jit(jax.random.fold_in)


@repeated()
def compare(
    mdp: MDP,
    policy: Policy,
    *,
    gamma_t: bool = True,
    training_steps: int = 300,
    learning_rate: float | None = None,
    key: PRNGKeyArray | None = None,
    **options: Any,
) -> Report:
    """Shows the policy gradient with and without γ^t side by side, in one report.

    It runs `check` on both updates. Then it trains under each, by plain ascent on the exact update.
    It also measures the variance of each form of `reinforce`.

    **Arguments:**

    - `mdp`: an `MDP`.
    - `policy`: the policy at which the updates are judged, and from which training starts.
    - `gamma_t`: which update the verdict is on. By default, the one with γ^t.
    - `training_steps`: how many updates each training run takes. The default is 300.
    - `learning_rate`: the rate of both runs. By default each gets its own, so that its first step
      has a length of at most 0.1.
    - `key`: the random key. By default a fixed one.
    - `**options`: further arguments for `check`. If an `estimator` is among them, the verdict is on
      it.

    **Returns:**

    A `Report` whose `details` are `ComparisonDetails`. If J is not finite, there is nothing to
    compare, and the result is the undecided report of `check`.

    **Example:**

    ```python
    from jaxcond import policy

    mdp, start = policy.examples.not_a_gradient()
    report = policy.compare(mdp, start)
    print(report.details.verdicts)  # {'with γ^t': 'holds', 'without γ^t': 'breaks'}
    ```
    """
    key = key_or_default(key)
    training_steps = count("training_steps", training_steps, most=MOST_UPDATES)
    learning_rate = None if learning_rate is None else positive("learning_rate", learning_rate)
    trainable, estimator = options.get("trainable"), options.pop("estimator", None)
    reports = {
        flag: check(mdp, policy, gamma_t=flag, key=_fold_in(key, np.uint32(flag)), **options)
        for flag in _NAMES
    }
    chosen, other = reports[bool(gamma_t)], reports[not gamma_t]
    if estimator is not None:
        chosen = check(mdp, policy, estimator=estimator, key=key, **options)
    if chosen.details.update is None:
        return chosen
    finite = [flag for flag in _NAMES if np.isfinite(reports[flag].details.cut_bias)] or [True]
    rates, runs = {}, {}
    for flag in finite:
        # Where updates start tiny they may not stay so.
        length = max(np.linalg.norm(reports[flag].details.update), 0.01 * np.abs(mdp.rewards).max())
        rate = 0.1 / (length or 1) if learning_rate is None else learning_rate
        rates[_NAMES[flag]] = float(rate)
        with weighing_searches(mdp):
            runs[flag] = train(
                mdp,
                policy,
                PlainDescent(float(rate)),
                steps=training_steps,
                gamma_t=flag,
                trainable=trainable,
            )
    exact = Analysis.of(mdp, policy, trainable)
    points, fields = _fields(exact, finite)
    details = ComparisonDetails(
        updates={_NAMES[flag]: report.details for flag, report in reports.items()},
        verdicts={_NAMES[flag]: report.verdict for flag, report in reports.items()},
        failed={_NAMES[flag]: report.failed for flag, report in reports.items()},
        learning_rates=rates,
        steps=runs[finite[0]].steps,
        objectives={_NAMES[flag]: run.objectives for flag, run in runs.items()},
        variances=_variances(mdp, policy, exact, reports[True].details.steps, key, trainable),
        points=points,
        fields=fields,
    )
    judged = "the estimator" if estimator else _NAMES[bool(gamma_t)]
    reason = (
        f"{judged.capitalize()}: {chosen.reason} {_NAMES[not gamma_t].capitalize()}: {other.reason}"
    )
    return chosen.with_details(details, reason=reason)


def _fields(exact: Analysis, flags: list[bool]) -> tuple[np.ndarray | None, dict[str, np.ndarray]]:
    centre = flat(exact.parameters)
    if centre.size != 2 or not np.isfinite(centre).all():
        return None, {}
    axis = np.linspace(-_REACH, _REACH, _GRID)
    offsets = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    displacements = jax.tree.map(
        lambda *leaves: np.stack(leaves), *map(exact.layout.unflatten, offsets)
    )
    fields = {}
    with float64_scope():
        for flag in flags:
            field = dataclasses.replace(exact.field(flag), gamma_t=np.bool_(flag))
            leaves = jax.tree.leaves(_at_each(field, displacements))
            fields[_NAMES[flag]] = np.hstack([np.reshape(leaf, (_GRID**2, -1)) for leaf in leaves])
    return centre[None] + offsets, fields


@filter_jit
def _at_each(field: Field, displacements: Any) -> Any:
    return jax.vmap(field)(displacements)


def _variances(
    mdp: MDP, policy: Policy, exact: Analysis, steps: int, key: PRNGKeyArray, trainable: Any
) -> dict[str, dict[str, float]]:
    """On the same episodes, of the length that the update with γ^t needs."""
    baseline = np.where(np.isfinite(exact.values), exact.values, 0)
    # Each has the `form`, the `baseline` and the `gae_lambda` of `reinforce`.
    forms = {
        "whole trajectory": ("trajectory", None, None),
        "reward-to-go": ("reward_to_go", None, None),
        "with the true values as baseline": ("reward_to_go", baseline, None),
        f"GAE({_GAE_LAMBDA})": ("reward_to_go", baseline, np.asarray(_GAE_LAMBDA)),
        "past rewards alone (mean 0)": ("past", None, None),
    }
    chunk = min(chunk_size(steps, exact.layout.size), _VARIANCE_EPISODES)
    chunks = max(2, min(_VARIANCE_EPISODES, 2**20 // steps) // chunk)
    problem = on_device((mdp, *split_parameters(policy, trainable)))
    with repeated(chunks):
        parts = [
            np.asarray(_total_variances(*problem, [*forms.values()], chunk, steps, part))
            for part in _split(key, chunks)
        ]
    totals = np.nan_to_num(np.mean(parts, axis=0), nan=np.inf, posinf=np.inf)
    return {
        form: dict(zip(_NAMES.values(), row.tolist(), strict=True))
        for form, row in zip(forms, totals, strict=True)
    }


@filter_jit
def _total_variances(
    mdp: MDP,
    parameters: PyTree,
    rest: PyTree,
    variants: list[tuple],
    episodes: int,
    steps: int,
    key: PRNGKeyArray,
) -> Float[Array, "variants 2"]:
    policy = join_parameters(parameters, rest)
    drawn = rollout(mdp, policy, episodes=max(episodes, 2), steps=steps, key=key)
    singles = jax.tree.map(lambda part: part[:, None], drawn)
    discount = jnp.asarray(mdp.discount, drawn.rewards.dtype)

    def weights_of(variant: tuple, gamma_t: Any) -> Float[Array, "episodes steps"]:
        return jax.vmap(lambda episode: step_weights(episode, discount, gamma_t, *variant))(drawn)

    def update(single: Episodes, weights: Float[Array, " steps"]) -> PyTree:
        def choices(parameters: PyTree) -> Choice:
            return choices_along(join_parameters(parameters, rest), single)

        return weighted_scores(choices, parameters, single, lambda _: weights)

    def total(weights: Float[Array, "episodes steps"]) -> Float[Array, ""]:
        leaves = jax.tree.leaves(jax.vmap(update)(singles, weights))
        return jnp.stack([leaf.var(axis=0, ddof=1).sum() for leaf in leaves]).sum()

    # The forms differ only in their weights, so one loop body serves them all.
    flags = np.array([*_NAMES])
    weights = [jax.vmap(functools.partial(weights_of, variant))(flags) for variant in variants]
    return jax.lax.map(total, jnp.concatenate(weights)).reshape(len(variants), -1)


@filter_jit
def _split(key: PRNGKeyArray, parts: int) -> list[PRNGKeyArray]:
    return list(jax.random.split(key, parts))
