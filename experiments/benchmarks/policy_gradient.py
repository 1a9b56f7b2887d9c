"""Rollouts against gymnax, the exact gradient against jaxdp, and memory against episodes.

The peers run in this process: pip install gymnax jaxdp.
"""

import importlib.util
import resource

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from timing import show, timed

from jaxcond import policy

EPISODES, STEPS, KEY = 10_000, 100, jax.random.key(0)


def by_gymnax(logits):
    import gymnax

    env, parameters = gymnax.make("FrozenLake-misc")

    def episode(key, logits):
        def step(carry, key):
            observation, state = carry
            action_key, step_key = jax.random.split(key)
            action = jax.random.categorical(action_key, logits[observation])
            after, state, reward, *ends, _ = env.step(step_key, state, action, parameters)
            return (after, state), (observation, action, reward, after, ends)

        keys = jax.random.split(key, STEPS + 1)
        return jax.lax.scan(step, env.reset(keys[0], parameters), keys[1:])[1]

    run = jax.jit(
        lambda key, logits: jax.vmap(episode, (0, None))(jax.random.split(key, EPISODES), logits)
    )
    return timed(lambda: run(KEY, logits))


def by_jaxdp(mdp, logits, ours):
    import jaxdp

    rewards = np.broadcast_to(mdp.rewards.T[:, :, None], (mdp.actions, mdp.states, mdp.states))
    arrays = mdp.transitions.transpose(1, 2, 0), rewards, mdp.start, mdp.terminal
    names = "transition", "reward", "initial", "terminal"
    theirs = jaxdp.MDP(
        **{name: jnp.asarray(a, float) for name, a in zip(names, arrays, strict=True)}
    )

    def objective(logits, mdp):
        return mdp.initial @ jaxdp.policy_eval.v(mdp, jax.nn.softmax(logits).T, 0.99)

    gradient = jax.jit(jax.grad(objective))
    timing = timed(lambda: gradient(logits, theirs), repeats=31)
    np.testing.assert_allclose(gradient(logits, theirs), ours, atol=1e-3 * np.abs(ours).max())
    return timing


has_peers = all(importlib.util.find_spec(name) for name in ("gymnax", "jaxdp"))
if has_peers:
    import chex

    # jaxdp's checks of values would otherwise need a slower wrapper around jit.
    chex.disable_asserts()

lake = policy.MDP.from_gymnasium(gymnasium.make("FrozenLake-v1"), 0.99)
table = policy.TabularPolicy(jnp.zeros((16, 4)))
for episodes in (100_000, 1_000_000):
    policy.check(lake, table, episodes=episodes, steps=STEPS)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"peak memory after a check on {episodes:,} episodes: {peak:.0f} MB")

own = timed(lambda: policy.rollout(lake, table, episodes=EPISODES, steps=STEPS, key=KEY))
show("10,000 FrozenLake episodes", own, {"gymnax": by_gymnax(table.logits)} if has_peers else {})

taxi_id = next(name for name in gymnasium.registry if name.startswith("Taxi"))
taxi = policy.MDP.from_gymnasium(gymnasium.make(taxi_id), 0.99)
table = policy.TabularPolicy(jax.random.normal(KEY, (500, 6)))
own = timed(lambda: policy.exact_gradient(taxi, table), repeats=31)
exact = np.asarray(policy.exact_gradient(taxi, table).logits)
show(
    "The gradient on Taxi", own, {"jaxdp": by_jaxdp(taxi, table.logits, exact)} if has_peers else {}
)
