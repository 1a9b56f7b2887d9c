# %% [markdown]
# # What does a policy gradient lose without γ^t?
#
# A policy π with parameters θ earns J = E[G₀], where G_t = Σ_k γ^k r_{t+k} is the return from t on.
#
# 1. Only the policy depends on θ, so ∇J = E[G₀·Σ_t ∇log π(a_t|s_t)].
# 2. The score ∇log π(a_t|s_t) has mean zero given the past, so rewards before t drop out in
#    expectation.
# 3. What is left of G₀ at time t is γ^t·G_t. So ∇J = E[Σ_t γ^t G_t ∇log π(a_t|s_t)].
#
# Take two choices in a row, made with probabilities p = σ(θ₀) and q = σ(θ₁). Making both pays 1
# at t = 1, so J = γpq. Only the second choice carries a factor γ^t = γ.

# %%
import jax
import jax.numpy as jnp
import numpy as np

from jaxcond import policy, probes

gamma = 0.5
theta = np.array([0.3, -0.2])

# %% [markdown]
# ## The autodiff check
# Step 3 gives the gradient. Without γ^t the update has a curl, so it is the gradient of nothing
# (Nota and Thomas 2020).


# %%
def objective(theta):
    return gamma * jnp.prod(jax.nn.sigmoid(theta))


def update(theta, second_weight=gamma):
    p, q = jax.nn.sigmoid(theta)
    return jnp.array([gamma * p * q * (1 - p), second_weight * p * q * (1 - q)])


formula = probes.gradient(objective, update, theta)
mistake = probes.conservative(lambda theta: update(theta, second_weight=1), theta)
print(formula, mistake, sep="\n\n")

# %% [markdown]
# ## The real run
# Play episodes of that process, and compare REINFORCE with the gradient of the exact J.

# %%
mdp, start = policy.examples.not_a_gradient(gamma)
inside = policy.check(mdp, start, key=jax.random.key(0))
print(inside)

# %% [markdown]
# ## The condition broken
# Drop γ^t. The report asks three questions of the expected update. It is not ∇J (`unbiased`), and
# it is not a gradient (`conservative`), but here it still raises J (`ascends`).
#
# The first table compares the exact update with ∇J: that is the bias. The second compares sampled
# episodes with the exact update, and shows only noise.

# %%
broken = policy.check(mdp, start, gamma_t=False)
print(broken)

# %%
broken  # noqa: B018  (a notebook shows the plots)

# %% [markdown]
# ## Exercises
# 1. For which `second_weight` is `update` the gradient of some function? Predict it, and check it
#    with `probes.conservative`.
# 2. Write `estimator(key)`, which plays the two choices once and returns step 1's
#    G₀·Σ∇log π. Check it against `update(theta)` with `probes.unbiased` and 100,000 samples.
