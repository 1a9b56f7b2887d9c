from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, Shaped

from .._device.memory import require_memory
from .._device.precision import full_products, is_concrete
from .._device.random import uniform
from .._device.sharding import on_all_devices, spread
from .._errors import InputError
from .._input.validation import count, random_key
from .._jaxpr.compiling import filter_jit
from ._mdp import MDP, checked_mdp
from ._policies import Policy, action_probabilities, require_defined, undefined_states
from ._simulator import Simulator, play, state_bytes

# Up to this many choices, comparing with all of them is faster than bisection.
_FEW_CHOICES = 16


class Episodes(NamedTuple):
    """A batch of episodes, padded to one length, as `rollout` returns it and estimators take it.

    Every array begins with the axes (episodes, steps). For an `MDP`, states and actions are
    indices. A `Simulator`'s states and actions keep their own structure after those two axes.

    **Attributes:**

    - `states`: the state before each step.
    - `actions`: the action taken there.
    - `rewards`: the reward for that step, not discounted.
    - `next_states`: the state after the step.
    - `terminated`: true at the step that ended an episode or met the horizon. An episode that only
      ran out of `steps` has no such step.
    - `mask`: true at the steps that happened. After those, rewards are 0 and the state stays.

    **Example:**

    ```python
    import jax
    from jaxcond import policy

    mdp, start = policy.examples.not_a_gradient()
    drawn = policy.rollout(mdp, start, episodes=100, steps=2, key=jax.random.key(0))
    lengths = drawn.mask.sum(axis=1)
    print(lengths.min(), lengths.max())  # 1 2
    ```
    """

    states: PyTree[Shaped[Array, "episodes steps ..."]]
    actions: Shaped[Array, "episodes steps ..."]
    rewards: Float[Array, "episodes steps"]
    next_states: PyTree[Shaped[Array, "episodes steps ..."]]
    terminated: Bool[Array, "episodes steps"]
    mask: Bool[Array, "episodes steps"]


def rollout(
    mdp: MDP | Simulator, policy: Policy, *, episodes: int, steps: int, key: PRNGKeyArray
) -> Episodes:
    """Draws independent episodes by following a policy.

    **Arguments:**

    - `mdp`: the environment, an `MDP` or a `Simulator`.
    - `policy`: a function or module from a state to logits. In a `Simulator`, it may return a tuple
      (mean, log deviation) instead.
    - `episodes`: how many episodes to draw.
    - `steps`: the length of the arrays. A longer episode is cut, and a shorter one is padded.
    - `key`: the random key.

    **Returns:**

    `Episodes`. Their rewards are those of the outcomes that were drawn, and not expected ones.

    **Example:**

    ```python
    import jax
    from jaxcond import policy

    mdp, start = policy.examples.not_a_gradient()
    drawn = policy.rollout(mdp, start, episodes=100, steps=2, key=jax.random.key(0))
    print(drawn.rewards.shape)  # (100, 2)
    ```
    """
    episodes, steps = count("episodes", episodes), count("steps", steps)
    require_memory(
        (32 + (2 * state_bytes(mdp) if isinstance(mdp, Simulator) else 0)) * episodes * steps,
        f"Keeping {episodes:,} episodes of {steps:,} steps",
        "Draw fewer at a time; `policy.check` does so for any number.",
    )
    if isinstance(mdp, Simulator):
        drawn, undefined = _simulate(mdp, policy, episodes, steps, random_key(key))
        if is_concrete(undefined) and undefined:
            raise InputError(
                "In a state that was visited, the policy's output is NaN, or its logits all −∞."
            )
        return drawn
    with on_all_devices(mdp, policy, key):
        drawn, undefined = _rollout(checked_mdp(mdp), policy, episodes, steps, random_key(key))
    require_defined(undefined)
    return drawn


@filter_jit
def _simulate(
    simulator: Simulator, policy: Policy, episodes: int, steps: int, key: PRNGKeyArray
) -> tuple[Episodes, Array]:
    keys = jax.random.split(key, episodes)
    fields, undefined = jax.vmap(lambda key: play(simulator, policy, steps, key))(keys)
    return Episodes(*fields), undefined.any()


def _thresholds(probabilities: Float[Array, "rows choices"]) -> Float[Array, "rows choices"]:
    """Cumulative sums that end at exactly 1, and never leave room for an impossible choice."""
    sums = jax.lax.cummax(
        jnp.where(probabilities > 0, jnp.cumsum(probabilities, axis=1), 0), axis=1
    )
    return jnp.where(sums == sums[:, -1:], 1, sums).astype(jnp.float32)


def _choose(
    thresholds: Float[Array, "rows choices"], rows: Int[Array, " n"], draws: Float[Array, " n"]
) -> Int[Array, " n"]:
    """The flat index of each row's first threshold above its draw."""
    choices, flat = thresholds.shape[1], thresholds.ravel()
    first = rows * choices
    if choices <= _FEW_CHOICES:
        passed = (_take(flat, first + choice) <= draws for choice in range(choices - 1))
        return sum((flag.astype(jnp.int32) for flag in passed), first)
    while choices > 1:
        half = choices // 2
        first += jnp.where(_take(flat, first + half - 1) <= draws, half, 0).astype(jnp.int32)
        choices -= half
    return first


def _take(table: Array, index: Array) -> Array:
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


@filter_jit
def _rollout(
    mdp: MDP, policy: Policy, episodes: int, steps: int, key: PRNGKeyArray
) -> tuple[Episodes, Array]:
    with full_products():
        probabilities = jax.lax.stop_gradient(action_probabilities(mdp, policy))
    size, outcomes = mdp.states, mdp.outcomes
    # An action and its outcome are one draw. Rows from `size` on are the states after the end.
    joint = (probabilities[:, :, None] * outcomes.probabilities).reshape(size, -1)
    choices = joint.shape[1]
    thresholds = jnp.vstack([_thresholds(joint), jnp.ones(joint.shape, jnp.float32)])
    own = jnp.repeat(jnp.arange(size, dtype=jnp.int32), choices)

    def table(before: Array, after: Array | int) -> Array:
        return jnp.append(before, jnp.full(own.shape, after, before.dtype))

    next_rows = table(
        jnp.asarray(outcomes.next_states + size * outcomes.ends, jnp.int32), own + size
    )
    draws = spread(uniform(key, (steps + 1, episodes)), 1)
    rows = _choose(
        _thresholds(jnp.asarray(mdp.start)[None]), jnp.zeros(episodes, jnp.int32), draws[0]
    )
    rows += size * _take(jnp.asarray(mdp.terminal), rows)
    last = min(mdp.horizon or steps, steps)

    def advance(rows: Array, draw: Array) -> tuple[Array, Array]:
        chosen = _choose(thresholds, rows, draw)
        return _take(next_rows, chosen), chosen

    rows, chosen = jax.lax.scan(advance, rows, draws[1 : last + 1])
    beyond = jnp.broadcast_to((size + rows % size)[None] * choices, (steps - last, episodes))
    chosen = jnp.concatenate([chosen, beyond]).T

    actions = jnp.arange(own.size, dtype=jnp.int32) % choices // outcomes.ends.shape[2]
    mask = chosen < own.size
    terminated = _take(table(jnp.asarray(outcomes.ends), False), chosen)
    if mdp.horizon is not None:
        terminated |= mask & (jnp.arange(steps) == mdp.horizon - 1)[None]
    drawn = Episodes(
        states=_take(table(own, own), chosen),
        actions=_take(table(actions, 0), chosen),
        rewards=_take(table(jnp.asarray(outcomes.rewards, probabilities.dtype), 0), chosen),
        next_states=_take(next_rows % size, chosen),
        terminated=terminated,
        mask=mask,
    )
    return drawn, undefined_states(probabilities)
