"""A simulator's ∇J, as the mean of an estimator that is unbiased by construction."""

import warnings
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from .._jaxpr.compiling import filter_jit
from .._jaxpr.rewriting import plainly, rules_in
from .._network.parameters import join_parameters
from ._estimators import choices_along, weighted_scores
from ._exact import Flag
from ._policies import Policy
from ._rollout import Episodes, rollout
from ._simulator import Simulator

_BASELINE_EPISODES = 256


def _returns(episodes: Episodes, discount: Array) -> Float[Array, "episodes steps"]:
    def add(total: Array, rewards: Array) -> tuple[Array, Array]:
        total = rewards + discount.astype(rewards.dtype) * total
        return total, total

    rewards = episodes.rewards.T
    return jax.lax.scan(add, jnp.zeros_like(rewards[0]), rewards, reverse=True)[1].T


@filter_jit
def mean_returns(
    simulator: Simulator, policy: Policy, steps: int, key: PRNGKeyArray
) -> Float[Array, " steps"]:
    """The mean reward-to-go at each step, on episodes of its own. As a baseline it adds no bias."""
    episodes = rollout(simulator, policy, episodes=_BASELINE_EPISODES, steps=steps, key=key)
    totals = _returns(episodes, jnp.asarray(simulator.discount)).sum(axis=0)
    return totals / jnp.maximum(episodes.mask.sum(axis=0), 1).astype(totals.dtype)


@final
class Reference(eqx.Module):
    """REINFORCE on a fresh batch, with a baseline for each step and no derivative rule."""

    simulator: Simulator
    parameters: PyTree
    rest: PyTree
    baseline: Float[Array, " steps"]
    gamma_t: Flag
    batch_size: int

    def __call__(self, key: PRNGKeyArray) -> PyTree:
        policy, steps = join_parameters(self.parameters, self.rest), len(self.baseline)
        batch = rollout(self.simulator, policy, episodes=self.batch_size, steps=steps, key=key)
        discount = jnp.asarray(self.simulator.discount, self.baseline.dtype)
        factors = jnp.where(self.gamma_t, discount ** jnp.arange(steps, dtype=discount.dtype), 1)
        weights = factors[None] * (_returns(batch, discount) - self.baseline[None])

        def choices(parameters: PyTree) -> PyTree:
            return choices_along(join_parameters(parameters, self.rest), batch)

        traced, shapes = jax.make_jaxpr(choices, return_shape=True)(self.parameters)
        if not rules_in(traced.jaxpr):
            return weighted_scores(choices, self.parameters, batch, lambda _: weights)

        def plain_choices(parameters: PyTree) -> PyTree:
            outputs = plainly(traced, jax.tree.leaves(parameters))
            return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

        try:
            with warnings.catch_warnings():
                # `plainly` asks for float64, but a real run keeps the policy's own precision.
                warnings.filterwarnings("ignore", "Explicitly requested dtype")
                return weighted_scores(plain_choices, self.parameters, batch, lambda _: weights)
        except (TypeError, ValueError, NotImplementedError):
            # The rule stands in for what autodiff cannot do, such as a callback.
            return jax.tree.map(lambda leaf: jnp.full_like(leaf, jnp.nan), self.parameters)
