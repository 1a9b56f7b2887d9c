import itertools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
import scipy.stats

from jaxcond import InputError, policy
from jaxcond.policy import MDP, Episodes, TabularPolicy, examples

KEY = jax.random.key(0)


def every_episode(mdp, table, steps):
    """All episodes of a process with two live states, and their probabilities."""
    chances, transitions = scipy.special.softmax(table.logits, axis=1), mdp.transitions
    rows, weights = [], []
    for length in range(1, steps + 1):
        for path in itertools.product(itertools.product(range(2), range(3)), repeat=length):
            actions, targets = zip(*path, strict=True)
            if 2 in targets[:-1] or (length < steps and targets[-1] != 2):
                continue
            states = (0, *targets[:-1])
            weights.append(
                np.prod(chances[states, actions] * transitions[states, actions, targets])
            )
            columns = states, actions, mdp.rewards[states, actions], targets
            columns += np.equal(targets, 2), np.ones(length, bool)
            rows.append([np.pad(column, (0, steps - length))[None] for column in columns])
    return Episodes(*map(np.array, zip(*rows, strict=True))), np.array(weights)


@pytest.mark.parametrize("gamma_t", [True, False])
def test_every_form_has_the_exact_mean_over_all_trajectories(x64, gamma_t):
    mdp, table = examples.random_mdp(0.6, states=3, actions=2, key=KEY)
    episodes, weights = every_episode(mdp, table, 4)
    assert weights.sum() == pytest.approx(1)

    def updates(**options):
        def one(episode):
            return policy.reinforce(table, episode, 0.6, gamma_t=gamma_t, **options).logits

        return np.asarray(jax.vmap(one)(episodes))

    def mean(**options):
        return np.tensordot(weights, updates(**options), 1)

    exact = policy.exact_gradient(mdp.cut_at(4), table, gamma_t=gamma_t).logits
    for options in ({}, {"form": "trajectory"}, {"baseline": [3.0, -1, 7]}):
        np.testing.assert_allclose(mean(**options), exact, atol=1e-12)
    np.testing.assert_allclose(mean(form="past"), 0, atol=1e-12)
    assert np.abs(updates(form="past")).max() > 0.1

    # With the true values, GAE has the same mean for every λ: that of the first four true terms.
    values = policy.values(mdp, table)
    chances, mass, wanted = scipy.special.softmax(table.logits, axis=1), mdp.start, 0
    advantages = mdp.rewards + 0.6 * mdp.transitions @ np.asarray(values) - values[:, None]
    for _ in range(4):
        wanted += mass[:, None] * chances * advantages
        mass = (0.6 if gamma_t else 1) * np.einsum("s,sa,san->n", mass, chances, mdp.transitions)
    for trace in (0, 0.5, 1):
        np.testing.assert_allclose(mean(baseline=values, gae_lambda=trace), wanted, atol=1e-12)


@pytest.mark.parametrize("states", [4, 23])
def test_rollouts_follow_the_policy_and_the_process(states):
    mdp, table = examples.random_mdp(states=states, key=KEY)
    table = TabularPolicy(np.where(np.arange(3)[None] == 1, -np.inf, table.logits))
    drawn = policy.rollout(mdp, table, episodes=40_000, steps=6, key=KEY)
    drawn = Episodes(*map(np.asarray, drawn))
    counts = np.zeros((states, 3, states))
    np.add.at(counts, tuple(part[drawn.mask] for part in (drawn[0], drawn[1], drawn[3])), 1)
    chances = scipy.special.softmax(table.logits, axis=1)[:, :, None] * mdp.transitions
    expected = counts.sum(axis=(1, 2), keepdims=True) * chances
    assert not counts[expected == 0].any()
    cells = expected > 10
    statistic = np.sum((counts - expected)[cells] ** 2 / expected[cells])
    assert scipy.stats.chi2.sf(statistic, cells.sum()) > 1e-4

    np.testing.assert_array_equal(drawn.states[:, 1:], drawn.next_states[:, :-1])
    np.testing.assert_array_equal(drawn.mask[:, 1:], (drawn.mask & ~drawn.terminated)[:, :-1])
    np.testing.assert_allclose(drawn.rewards, drawn.mask * mdp.rewards[drawn[:2]], rtol=1e-6)
    assert np.isfinite(policy.reinforce(table, drawn, 0.9).logits).all()


def test_each_outcome_keeps_its_reward():
    # Slipping into the cliff and bumping into the wall both lead to the start, at different costs.
    mdp = MDP.from_gymnasium(gymnasium.make("CliffWalking-v1", is_slippery=True), 1)
    drawn = policy.rollout(mdp, TabularPolicy(np.zeros((48, 4))), episodes=500, steps=1, key=KEY)
    assert set(np.asarray(drawn.rewards)[drawn.next_states == 36].tolist()) == {-1, -100}


def test_a_horizon_ends_an_episode_and_a_step_limit_does_not():
    mdp, table = examples.random_mdp(stop=0, key=KEY)
    assert not policy.rollout(mdp, table, episodes=3, steps=4, key=KEY).terminated.any()
    drawn = policy.rollout(mdp.cut_at(2), table, episodes=1, steps=4, key=KEY)
    assert drawn.terminated.tolist() == [[False, True, False, False]]
    assert drawn.mask.tolist() == [[True, True, False, False]] and not drawn.rewards[0, 2:].any()


def test_sampled_training_approaches_the_optimum():
    mdp, start = examples.not_a_gradient()
    run = policy.train(mdp, start, optax.adam(0.1), steps=200, episodes=16, key=KEY)
    assert run.objectives[0] == 1 / 8 and 0.48 < run.objectives[-1] <= 0.5
    assert run.objectives[-1] == pytest.approx(policy.objective(mdp, run.policy))


def test_bad_input():
    mdp, start = examples.not_a_gradient()
    drawn = policy.rollout(mdp, start, episodes=2, steps=2, key=KEY)
    for options, message in [
        ({"form": "all"}, "form"),
        ({"gae_lambda": 0.9}, "baseline"),
        ({"baseline": jnp.zeros(2)}, "each state"),
        ({"baseline": jnp.zeros(3), "gae_lambda": 2}, "gae_lambda"),
    ]:
        with pytest.raises(InputError, match=message):
            policy.reinforce(start, drawn, 0.5, **options)
    with pytest.raises(InputError, match="GB"):
        policy.rollout(mdp, start, episodes=10**9, steps=1000, key=KEY)
