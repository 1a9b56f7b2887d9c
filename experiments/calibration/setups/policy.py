"""A corridor of choices with a closed-form gradient, and estimators with a planted bias.

A fault in one coordinate is at least twice the tolerance of that coordinate's scale, which for a
sampled mean is the larger of its value and its spread. One in a leaf is so of the leaf's norm.
"""

import dataclasses
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from harness import Family, Trial, draw_key, log_uniform
from jax.tree_util import Partial
from scipy import special

from jaxcond import policy

TOLERANCE, LEVEL = 0.05, 0.01
STATES, HALF = 24, 12


class Corridor(eqx.Module):
    """One parameter for each state, in two leaves, and each in a unit of 10^`powers`, if used."""

    early: jax.Array
    late: jax.Array
    powers: jax.Array
    is_used: jax.Array

    def __call__(self, state):
        weights = jnp.concatenate([self.early, self.late])
        logit = (self.is_used * weights * 10 ** jnp.asarray(self.powers, weights.dtype))[state]
        return jnp.stack([logit, jnp.zeros_like(logit)])


class Weighted(eqx.Module):
    """REINFORCE by hand, with step t's term times `factors[t]`."""

    discount: jax.Array
    factors: jax.Array

    def __call__(self, actor, batch, key):
        rewards = (
            batch.rewards * self.discount ** jnp.arange(STATES, dtype=self.discount.dtype)[None]
        )
        weights = batch.mask * self.factors[None] * jax.lax.cumsum(rewards, 1, reverse=True)

        def surrogate(actor):
            logs = jax.nn.log_softmax(jax.vmap(actor)(jnp.arange(STATES)))
            return jnp.sum(weights * logs[batch.states % STATES, batch.actions]) / len(weights)

        return eqx.filter_grad(surrogate)(actor)


@dataclasses.dataclass
class Problem:
    mdp: policy.MDP
    actor: Corridor
    choices: np.ndarray
    gradient: np.ndarray
    spread: np.ndarray
    rarest: float


def corridor(rng, discount, choices, dtype):
    """State t comes at step t. At the `choices` the first action pays, and elsewhere none does."""
    pays = np.zeros(STATES)
    pays[choices] = rng.choice([-1, 1], len(choices)) * log_uniform(rng, 1e-4, 1e4, len(choices))
    if rng.random() < 0.7:
        # Each reward outweighs the later ones, which are its noise.
        pays[choices] = pays[choices][np.argsort(-np.abs(pays[choices]))]
    onward, logits = 1 - log_uniform(rng, 1e-3, 0.1), rng.normal(0, 0.7, STATES)
    transitions = np.zeros((STATES + 1, 2, STATES + 1))
    transitions[:, :, -1] = 1 - onward
    transitions[np.arange(STATES), :, np.arange(STATES) + 1] += onward
    rewards = np.stack([np.append(pays, 0), np.zeros(STATES + 1)], axis=1)
    first, last = np.eye(STATES + 1)[[0, -1]]
    mdp = policy.MDP(transitions, rewards, first, discount, terminal=last)
    powers = rng.integers(-3, 4, STATES) * rng.integers(2)
    is_used = np.isin(np.arange(STATES), choices) | (rng.random() < 0.25)
    logits *= is_used
    actor = Corridor(
        *(logits / 10.0**powers).astype(dtype).reshape(2, -1), powers.astype(np.int32), is_used
    )

    chance, reach = special.expit(logits), onward ** np.arange(STATES)
    mean = square = 0.0
    squares = np.zeros(STATES)
    for t in reversed(range(STATES)):
        mean, square, p = onward * discount * mean, onward * discount**2 * square, chance[t]
        paid = pays[t] ** 2 + 2 * pays[t] * mean + square
        squares[t] = p * (1 - p) * ((1 - p) * paid + p * square)
        mean, square = mean + p * pays[t], p * paid + (1 - p) * square
    units = is_used * discount ** np.arange(STATES) * 10.0**powers
    gradient = units * reach * chance * (1 - chance) * pays
    spread = np.sqrt(units**2 * reach * squares - gradient**2)
    rarest = float(np.min(reach * chance * (1 - chance)))
    return Problem(mdp, actor, choices, gradient, spread, rarest)


def some_choices(rng, last):
    return np.union1d(rng.integers(last + 1, size=rng.integers(5)), [last])


def is_quiet(exact, spread, samples):
    """Whether six standard errors are within the tolerance, or the part is zero."""
    return (
        not exact.any()
        or 6 * np.linalg.norm(spread) <= TOLERANCE * np.linalg.norm(exact) * samples**0.5
    )


def exact_update(function, rng, faulty):
    kind = rng.choice(["no γ^t", "cut"] if faulty else ["γ^t", "γ^t", "γ = 1", "first step only"])
    last = 0 if kind == "first step only" else rng.integers(HALF if kind == "cut" else 1, STATES)
    discount = 1.0 if kind == "γ = 1" else rng.uniform(0.2, 1)
    if kind == "no γ^t":
        discount = max(0.2, (1 + log_uniform(rng, 2 * TOLERANCE, 1e6)) ** (-1 / last))
    dtype = rng.choice([np.float32, np.float64])
    problem = corridor(rng, discount, some_choices(rng, last), dtype)
    report = function(
        problem.mdp,
        problem.actor,
        gamma_t=kind in ("γ^t", "cut"),
        steps=HALF if kind == "cut" else None,
        episodes=200,
        key=draw_key(rng),
    )
    label = f"{kind}, γ = {discount:.3g}, choices at {problem.choices}, {dtype.__name__}"
    return Trial(report, label, ("horizon" if kind == "cut" else "unbiased",))


def planted_factors(rng, problem, discount):
    while True:
        kind = rng.choice(["all", "leaf", "one", "flipped", "zero", "no γ^t"])
        factors, state = np.ones(STATES), rng.choice(problem.choices)
        change = rng.choice([-1, 1]) * log_uniform(rng, 2 * TOLERANCE, 2)
        if kind in ("all", "leaf"):
            factors[(np.arange(STATES) // HALF == state // HALF) | (kind == "all")] += change
            return kind, factors
        if kind == "no γ^t":
            factors[state:] = discount ** -np.arange(state, STATES)
        else:
            noisiness = max(1, problem.spread[state] / abs(problem.gradient[state]))
            factors[state] = {"one": 1 + change * noisiness, "flipped": -1, "zero": 0}[kind]
        scales = np.maximum(np.abs(problem.gradient), problem.spread)
        if np.any(np.abs((factors - 1) * problem.gradient) > 2 * TOLERANCE * scales):
            return f"{kind} at step {state}", factors


def users_estimator(rng, faulty):
    discount, dtype = rng.uniform(0.2, 1), rng.choice([np.float32, np.float64])
    problem = corridor(rng, discount, some_choices(rng, rng.integers(STATES)), dtype)
    kind, factors = planted_factors(rng, problem, discount) if faulty else ("", np.ones(STATES))
    episodes = int(rng.choice([100, 8192, 131_072], p=[0.15, 0.15, 0.7]))
    with jax.enable_x64(dtype is np.float64):
        estimator = Weighted(np.asarray(discount, dtype), factors.astype(dtype))
        report = policy.check(
            problem.mdp, problem.actor, estimator=estimator, episodes=episodes, key=draw_key(rng)
        )
    parts = [slice(None), slice(HALF), slice(HALF, None)]
    is_ample = episodes * problem.rarest > 300 and all(
        is_quiet(problem.gradient[part], problem.spread[part], episodes) for part in parts
    )
    label = f"{kind}, γ = {discount:.3g}, choices at {problem.choices}, {episodes} episodes"
    return Trial(report, f"{label}, {dtype.__name__}", ("unbiased",), is_ample)


HORIZON = 4


def regulator_step(decay, cost, state, push, key):
    return decay * state + push, -cost * (state**2 + 0.1 * push**2), False


class Controller(eqx.Module):
    """A gain and a log deviation, each in a unit of its own."""

    weights: jax.Array
    powers: jax.Array

    def __call__(self, state):
        gain, log_deviation = self.weights * 10 ** self.powers.astype(self.weights.dtype)
        return -gain * state, log_deviation


def rescaled(discount, factors, actor, batch, key):
    return factors * policy.reinforce(actor, batch, discount).weights


def regulator_gradient(gain, log_deviation, decay, discount):
    """Of the linear-quadratic return, by a complex step through the recursion of the variance."""
    gain, log_deviation = np.array([gain, log_deviation])[:, None] + 1e-20j * np.eye(2)
    noise, variance, total = np.exp(2 * log_deviation), 1.0, 0.0
    for time in range(HORIZON):
        total -= discount**time * (variance + 0.1 * (gain**2 * variance + noise))
        variance = (decay - gain) ** 2 * variance + noise
    return np.imag(total) * 1e20


def simulated(rng, faulty):
    decay, discount = rng.uniform(0.8, 1), rng.uniform(0.6, 1)
    weights, powers = rng.uniform([0, -0.5], [0.3, 0]), rng.integers(-3, 4, 2) * rng.integers(2)
    gradient = regulator_gradient(*weights, decay, discount) * 10.0**powers
    tolerance, up_to_scale = 2 * TOLERANCE, bool(rng.integers(2))
    factors = np.full(2, log_uniform(rng, 1e-3, 1e3) if up_to_scale else 1.0)
    kind = rng.choice(["all", "one"]) if faulty else ""
    if kind == "all":
        factors *= -1 if up_to_scale else 1 + log_uniform(rng, 2 * tolerance, 2)
    elif kind:
        # The larger entry fixes the factor, and the smaller is left at least half of its change.
        factors[np.argmin(np.abs(gradient))] *= 1 - log_uniform(rng, 6 * tolerance, 2)
    episodes = int(rng.choice([200, 65_536], p=[0.2, 0.8]))
    step = Partial(regulator_step, *np.float32([decay, log_uniform(rng, 1e-4, 1e4)]))
    report = policy.check(
        policy.Simulator(jax.random.normal, step, discount, HORIZON),
        Controller((weights / 10.0**powers).astype(np.float32), powers.astype(np.int32)),
        estimator=Partial(rescaled, np.float32(discount), factors.astype(np.float32)),
        up_to_scale=up_to_scale,
        episodes=episodes,
        tolerance=tolerance,
        key=draw_key(rng),
    )
    label = f"{kind} {factors}, up to scale: {up_to_scale}, {episodes} episodes"
    return Trial(report, label, ("unbiased",), episodes > 200)


FAMILIES = {
    "policy.check": Family(functools.partial(exact_update, policy.check)),
    "policy.check(estimator)": Family(users_estimator, LEVEL),
    "policy.check(simulator)": Family(simulated, LEVEL),
    "policy.compare": Family(
        functools.partial(exact_update, functools.partial(policy.compare, training_steps=2))
    ),
}
