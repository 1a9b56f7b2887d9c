"""Sampled policy gradients."""

from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from .._device.precision import full_products, is_concrete
from .._errors import InputError
from .._input.validation import one_of, real_array
from .._jaxpr.compiling import filter_jit
from .._network.parameters import as_complex, as_real, join_parameters, split_parameters
from ._actions import Choice, choice_in, log_densities
from ._exact import Flag
from ._mdp import MDP, checked_discount
from ._policies import Policy
from ._rollout import Episodes, rollout
from ._simulator import Simulator

Estimator = Callable[[Any, Episodes, PRNGKeyArray], PyTree]
PerStep = Float[Array, " steps"]

FORMS = ("reward_to_go", "trajectory", "past")


def reinforce(
    policy: Policy,
    episodes: Episodes,
    discount: float | Float[ArrayLike, ""],
    *,
    gamma_t: bool = True,
    form: str = "reward_to_go",
    baseline: Float[ArrayLike, " states"] | Callable[[Any], ArrayLike] | None = None,
    gae_lambda: float | None = None,
    trainable: PyTree | None = None,
) -> PyTree:
    """Estimates the policy gradient from sampled episodes, by REINFORCE.

    The update is the mean over episodes of Σ_t γ^t·Ψ_t·∇log π(a_t|s_t). The weight Ψ_t says how
    good step t turned out. By default it is the reward-to-go, G_t = Σ_k γ^k r_{t+k}.

    **Arguments:**

    - `policy`: the policy that the episodes were drawn from.
    - `episodes`: `Episodes`, as `rollout` returns them.
    - `discount`: γ, from 0 to 1.
    - `gamma_t`: whether step t is weighted by γ^t. The default, `True`, is unbiased for ∇J.
    - `form`: the choice of Ψ_t. `"reward_to_go"`, the default, is G_t. `"trajectory"` is G₀/γ^t, so
      that with γ^t the update is G₀·Σ_t ∇log π. `"past"` is the difference of those two, whose
      update has mean 0.
    - `baseline`: a value V that is subtracted from Ψ_t. It is an array of shape (states,), or a
      function of one state. By default there is none.
    - `gae_lambda`: λ, from 0 to 1, for generalised advantage estimation (Schulman et al. 2016). It
      needs a `baseline` and the default `form`. Then Ψ_t = Σ_k (γλ)^k δ_{t+k}, with δ_t = r_t +
      γV(s_{t+1}) − V(s_t). That is unbiased if V is the true value. It is the only form that makes
      up for the rewards after a cut.
    - `trainable`: an equinox filter spec that selects the policy's parameters. By default, all its
      inexact arrays.

    **Returns:**

    The direction of ascent, as a pytree like the policy. Negate it for an optax optimizer.

    **Example:**

    ```python
    import jax
    from jaxcond import policy

    mdp, start = policy.examples.not_a_gradient()
    drawn = policy.rollout(mdp, start, episodes=100, steps=2, key=jax.random.key(0))
    update = policy.reinforce(start, drawn, mdp.discount)
    print(update.weights.shape)  # (2,)
    ```
    """
    form, discount = one_of("form", form, FORMS), checked_discount(discount)
    if not _is_aligned(episodes):
        raise InputError("`episodes` must be an `Episodes` whose arrays are all (episodes, steps).")
    if baseline is not None and not callable(baseline):
        baseline = _checked_table(baseline, policy, episodes)
    if gae_lambda is not None and (baseline is None or form != "reward_to_go"):
        raise InputError("`gae_lambda` needs a `baseline`, such as `policy.values`, and no `form`.")
    trace = None if gae_lambda is None else checked_discount(gae_lambda, "gae_lambda")
    flag = np.bool_(gamma_t) if is_concrete(gamma_t) else gamma_t
    parts = split_parameters(policy, trainable)
    return as_complex(_reinforce(*parts, episodes, discount, flag, form, baseline, trace))


def _is_aligned(episodes: Any) -> bool:
    if not isinstance(episodes, Episodes) or len(shape := jnp.shape(episodes.mask)) != 2:
        return False
    leading = {jnp.shape(leaf)[:2] for leaf in jax.tree.leaves(episodes)}
    return leading | {jnp.shape(episodes.rewards), jnp.shape(episodes.terminated)} == {shape}


def _are_indices(states: PyTree) -> bool:
    return eqx.is_array(states) and states.ndim == 2 and jnp.issubdtype(states.dtype, jnp.integer)


def _checked_table(baseline: Any, policy: Policy, episodes: Episodes) -> Any:
    if not _are_indices(episodes.states):
        raise InputError("These states are not indices, so `baseline` must be a function of one.")
    table, states = real_array("baseline", baseline), getattr(policy, "states", None)
    if table.ndim != 1 or (isinstance(states, int) and len(table) != states):
        raise InputError(f"`baseline` must have one value for each state, not shape {table.shape}.")
    return table


def _sums_ahead(terms: PerStep, decay: Array) -> PerStep:
    def add(total: Array, term: Array) -> tuple[Array, Array]:
        total = term + decay * total
        return total, total

    return jax.lax.scan(add, jnp.zeros((), terms.dtype), terms, reverse=True)[1]


def step_weights(
    episode: Episodes, discount: Array, gamma_t: Flag, form: str, baseline: Any, trace: Any
) -> PerStep:
    rewards = jnp.where(episode.mask, episode.rewards, 0).astype(discount.dtype)
    powers = discount ** jnp.arange(len(rewards), dtype=discount.dtype)
    factors = jnp.where(gamma_t, powers, 1)

    def value(states: PyTree) -> Array:
        if callable(baseline):
            values = jnp.asarray(jax.vmap(baseline)(states), discount.dtype)
            if values.size != len(rewards):
                raise InputError("`baseline(state)` must return one number.")
            return values.ravel()
        # A baseline that is too short gives NaN, and not its last entry.
        return baseline.astype(discount.dtype).at[states].get(mode="fill")

    if trace is not None:
        onward = jnp.where(episode.terminated, 0, value(episode.next_states))
        errors = jnp.where(episode.mask, rewards + discount * onward - value(episode.states), 0)
        return factors * _sums_ahead(errors, discount * trace.astype(discount.dtype))
    weights = (
        jnp.zeros_like(rewards) if form == "past" else factors * _sums_ahead(rewards, discount)
    )
    if form != "reward_to_go":
        past = jnp.concatenate([jnp.zeros(1, rewards.dtype), jnp.cumsum(powers * rewards)[:-1]])
        weights += past / jnp.where(gamma_t | (past == 0), 1, powers)
    return weights if baseline is None else weights - factors * value(episode.states)


@filter_jit
def _reinforce(
    parameters: PyTree,
    rest: PyTree,
    episodes: Episodes,
    discount: Any,
    gamma_t: Flag,
    form: str,
    baseline: Any,
    trace: Any,
) -> PyTree:
    def choices(parameters: PyTree) -> Choice:
        return choices_along(join_parameters(parameters, rest), episodes)

    def weights(dtype: np.dtype) -> Array:
        options = discount.astype(dtype), gamma_t, form, baseline, trace
        return jax.vmap(lambda episode: step_weights(episode, *options))(episodes)

    return weighted_scores(choices, parameters, episodes, weights)


def choices_along(policy: Policy, episodes: Episodes) -> Choice:
    """The policy's output at every step of every episode, along one axis."""

    def visited(leaf: Array) -> Array:
        if not _are_indices(episodes.states):
            # The state that ended an episode may be one where the policy has no derivative.
            mask = episodes.mask.reshape(episodes.mask.shape + (1,) * (leaf.ndim - 2))
            leaf = jnp.where(mask, leaf, leaf[:, :1])
        return leaf.reshape(episodes.mask.size, *leaf.shape[2:])

    return jax.vmap(lambda state: choice_in(policy, state))(jax.tree.map(visited, episodes.states))


def weighted_scores(
    choices: Callable[[PyTree], Choice],
    parameters: PyTree,
    episodes: Episodes,
    weights: Callable[[np.dtype], Float[Array, "episodes steps"]],
) -> PyTree:
    """The mean over episodes of Σ_t weight·∇log π. `weights` takes the policy's dtype."""
    mask = episodes.mask.ravel()
    actions = episodes.actions.reshape(mask.size, *episodes.actions.shape[2:])
    with full_products():
        logs, pull_back = jax.vjp(lambda at: log_densities(choices(at), actions, mask), parameters)
        # Through the pull-back, so that a masked action's −∞ never meets a weight.
        terms = jnp.where(mask, weights(logs.dtype).ravel(), 0).astype(logs.dtype)
        return pull_back(terms / len(episodes.mask))[0]


@final
class Reinforce(eqx.Module):
    """`reinforce` as an estimator, with its options as data."""

    discount: Any
    gamma_t: Any
    trainable: PyTree | None

    def __call__(self, policy: Policy, episodes: Episodes, key: PRNGKeyArray) -> PyTree:
        options = {"gamma_t": self.gamma_t, "trainable": self.trainable}
        return reinforce(policy, episodes, self.discount, **options)


@final
class SampledUpdate(eqx.Module):
    """One batch of episodes and an estimator's update from it, shaped like the parameters."""

    mdp: MDP | Simulator
    parameters: PyTree
    rest: PyTree
    estimator: Estimator
    batch_size: int
    steps: int

    def __call__(self, key: PRNGKeyArray) -> PyTree:
        policy, keys = join_parameters(self.parameters, self.rest), jax.random.split(key)
        batch = rollout(self.mdp, policy, episodes=self.batch_size, steps=self.steps, key=keys[0])
        update = as_real(self.estimator(policy, batch, keys[1]))
        wanted = jax.tree.leaves_with_path(self.parameters)
        found = dict(jax.tree.leaves_with_path(update))
        if len(wanted) == 1 and eqx.is_array(update):
            found = {wanted[0][0]: update}
        if any(jnp.shape(found.get(path, ())) != leaf.shape for path, leaf in wanted):
            raise InputError(
                "`estimator(policy, episodes, key)` must return the ascent direction as a pytree "
                f"like the policy, as `eqx.filter_grad` does, not {eqx.tree_pformat(update)}."
            )
        leaves = [found[path] for path, _ in wanted]
        return jax.tree.unflatten(jax.tree.structure(self.parameters), leaves)
