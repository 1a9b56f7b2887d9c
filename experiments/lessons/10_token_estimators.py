# %% [markdown]
# # Which estimators for token sequences follow the gradient?
#
# A policy writes a sequence y and gets a reward r(y). With the score s = ∇log π(y), J = E[r] has
# ∇J = E[r·s]. Draw a group of G sequences, and update by the mean of Aᵢ·sᵢ.
#
# 1. **Leave one out**: Aᵢ = rᵢ − the mean of the others. They are independent of sᵢ, and E[s] = 0,
#    so the update is unbiased.
# 2. **Group mean**: Aᵢ = rᵢ − the mean of all. That is (1 − 1/G) times the first, in every group.
# 3. **Divide by the group's deviation**. If rewards are 0 or 1, the deviation depends only on the
#    number of successes. Given that number, the expected update is along E[s | success], as ∇J is.
#    So one prompt's gradient is only rescaled. But the factor depends on the chance of success,
#    so a sum over prompts turns, though only a little in small groups. With three or more reward
#    values, one prompt's gradient can turn too.
# 4. **Divide by the length**. Then short sequences count for more, and the update turns. The
#    baseline no longer drops out either, since E[s/length] is not 0.
#
# Our policy writes a, b or the end token, twice at most. That makes 7 sequences and 7⁴ groups of
# four, so every expectation is a finite sum.

# %%
import itertools

import jax
import jax.numpy as jnp
import numpy as np

from jaxcond import probes

GROUP, END = 4, 2
sequences = [(END,), *itertools.product(range(2), range(3))]
lengths = np.array([len(sequence) for sequence in sequences], np.float32)
groups = np.array(list(itertools.product(range(len(sequences)), repeat=GROUP)))

# Row 0 has the first token's logits, and rows 1 and 2 the second's, after a and after b.
theta = jnp.array([[0.5, 0.0, -0.3], [0.2, -0.4, 0.1], [-0.5, 0.3, 0.0]])
# The rewards of the sequences: end, aa, ab, a end, ba, bb, b end.
easy = jnp.array([1.0, 1, 0, 1, 1, 1, 1])
hard = jnp.array([0.0, 0, 0, 1, 0, 1, 0])
graded = jnp.array([0.0, 1, 0, 1, 10, 0, 2])


def log_probabilities(theta):
    table = jax.nn.log_softmax(theta)
    return jnp.append(table[0, END], table[0, :END, None] + table[1:])


chances, scores = jnp.exp(log_probabilities(theta)), jax.jacobian(log_probabilities)(theta)


def objective(theta, rewards=hard):
    return jnp.exp(log_probabilities(theta)) @ rewards


def group_mean(rewards, lengths):
    return rewards - rewards.mean()


def leave_one_out(rewards, lengths):
    return rewards - (rewards.sum() - rewards) / (GROUP - 1)


def by_deviation(rewards, lengths):
    return group_mean(rewards, lengths) / (rewards.std() + 1e-6)


def by_length(rewards, lengths):
    return leave_one_out(rewards, lengths) / lengths


def update(advantages, rewards, group):
    weights = advantages(rewards[group], jnp.asarray(lengths)[group])
    return jnp.tensordot(weights, scores[group], 1) / GROUP


def expected_update(advantages, rewards):
    updates = jax.vmap(lambda group: update(advantages, rewards, group))(groups)
    return jnp.tensordot(chances[groups].prod(axis=1), updates, 1)


# %% [markdown]
# ## The autodiff check
# First the formula ∇J = E[r·s].


# %%
def score_formula(theta):
    weights = jnp.exp(log_probabilities(theta)) * hard
    return jnp.tensordot(weights, jax.jacobian(log_probabilities)(theta), 1)


formula = probes.gradient(objective, score_formula, theta)
print(formula)

# %% [markdown]
# ## Every estimator, exactly
# Sum over all groups. The factor is the expected update's component along ∇J, in units of ∇J.


# %%
def factor_and_angle(advantages, *prompts):
    mean = np.ravel(sum(expected_update(advantages, rewards) for rewards in prompts))
    gradient = np.ravel(jax.grad(objective)(theta, sum(prompts)))
    factor = mean @ gradient / (gradient @ gradient)
    across = np.linalg.norm(mean - factor * gradient)
    return factor, np.degrees(np.arctan2(across, factor * np.linalg.norm(gradient)))


exact = {
    "leave one out": factor_and_angle(leave_one_out, hard),
    "group mean": factor_and_angle(group_mean, hard),
    "deviation, a hard prompt": factor_and_angle(by_deviation, hard),
    "deviation, an easy prompt": factor_and_angle(by_deviation, easy),
    "deviation, both prompts": factor_and_angle(by_deviation, easy, hard),
    "deviation, graded rewards": factor_and_angle(by_deviation, graded),
    "length": factor_and_angle(by_length, hard),
}
for name, (factor, angle) in exact.items():
    print(f"{name:26} factor {factor:.3f}, turned by {angle:.2f}°")

# %% [markdown]
# ## The real run
# A real policy cannot be enumerated, so find the same by sampling groups. Leaving one out is
# unbiased. The group mean gives 3/4 of ∇J, so it breaks. Dividing by the deviation keeps the
# direction for rewards of 0 or 1, and the direction is all that `up_to_scale=True` asks about.


# %%
def sampled(advantages, rewards, **options):
    def estimator(key):
        group = jax.random.choice(key, len(sequences), (GROUP,), p=chances)
        return update(advantages, rewards, group)

    gradient = jax.grad(objective)(theta, rewards)
    return probes.unbiased(estimator, gradient, samples=100_000, key=jax.random.key(0), **options)


inside = sampled(leave_one_out, hard)
shrunk = sampled(group_mean, hard)
rescaled = sampled(by_deviation, hard, up_to_scale=True)
print(inside, shrunk, rescaled, sep="\n\n")

# %% [markdown]
# ## The condition broken
# No learning rate makes up for these two: the deviation with graded rewards, and the length.

# %%
turned = sampled(by_deviation, graded, up_to_scale=True)
broken = sampled(by_length, hard, up_to_scale=True)
print(turned, broken, sep="\n\n")

# %% [markdown]
# ## Exercises
# 1. With `GROUP = 2`, dividing by the deviation leaves only the sign of r₁ − r₂. Show that the
#    expected update is then exactly ∇J for rewards of 0 or 1. Is it the gradient of anything for
#    `graded`? Write it as a function of θ, and ask `probes.conservative`.
# 2. Divide by the longest possible length, 2, in place of each sequence's own. Predict the factor
#    and the angle, and check them with `factor_and_angle`.
