# %% [markdown]
# # Where does a Boltzmann machine stop learning?
#
# Units are 0 or 1, and p(s) = exp(θ·T(s)) / Z, where T lists sᵢsⱼ for each edge and then each sᵢ.
#
# 1. Z = Σ exp(θ·T(s)), so ∇log Z = E_p[T]: the model's moments.
# 2. The mean log-likelihood of data q is θ·E_q[T] − log Z, with gradient E_q[T] − E_p[T].
# 3. So learning stops at a p* whose moments are the data's, if finite parameters can give them.
# 4. log(p*/p) is linear in T, so q and p* give it the same mean: KL(q‖p) = KL(q‖p*) + KL(p*‖p).

# %%
import jax
import jax.numpy as jnp
import numpy as np

from jaxcond import boltzmann, probes

start = boltzmann.BoltzmannMachine.random(3, key=jax.random.key(0))
theta = np.linspace(-1, 1, 6)

# %% [markdown]
# ## The autodiff check
# Is the gradient of log Z the vector of moments?


# %%
def log_z(theta):
    return boltzmann.log_partition(start.with_vector(theta))


def moments(theta):
    pairs = boltzmann.moments(start.with_vector(theta))
    return jnp.concatenate([pairs[np.triu_indices(3, 1)], jnp.diag(pairs)])


formula = probes.gradient(log_z, moments, theta)
print(formula)

# %% [markdown]
# ## The real run
# Fit the four patterns with an even number of units on, seen 1, 2, 3 and 4 times. The moments
# match, yet the KL is not 0, because edges join only pairs and cannot express the parity of three
# units. The report's Pythagorean residual is the difference between the two sides of step 4.

# %%
data, counts = boltzmann.examples.parity(3), np.array([1, 2, 3, 4])
inside = boltzmann.check(boltzmann.fit(start, data, weights=counts), data, weights=counts)
print(inside)

# %%
inside  # noqa: B018  (a notebook shows the plots)

# %% [markdown]
# ## The condition broken
# Let the first unit be always on. No finite bias gives it probability 1, so there is no p*. The
# unfitted machine fails two conditions, `finite_optimum` and `moments_match`.
#
# A fit brings the moments within the tolerance, so its verdict is "holds". But it gets there by
# making the first unit's bias huge, and `finite_optimum` still fails.

# %%
stuck = np.array([[1, 0, 0], [1, 0, 1], [1, 1, 0], [1, 1, 1]])
broken = boltzmann.check(start, stuck, weights=counts)
fitted = boltzmann.fit(start, stuck, weights=counts)
chased = boltzmann.check(fitted, stuck, weights=counts)
print(broken, chased, sep="\n\n")
print(f"The first unit's bias has grown to {fitted.biases[0]:.0f}.")

# %% [markdown]
# ## Exercises
# 1. Write the gradient of `moments(theta)[0]` as a covariance. Check it with `probes.gradient`,
#    and compare it with the first row of `boltzmann.fisher(start.with_vector(theta))`.
# 2. A learning rule updates the biases twice as fast as the edges. Is it still the gradient of
#    some function? Scale `moments` that way, and ask `probes.conservative`.
