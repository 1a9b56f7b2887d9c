# %% [markdown]
# # Can a network's training be predicted before it starts?
#
# Let f be the outputs on all training examples, J their Jacobian in the parameters, and Θ = JJᵀ
# the tangent kernel.
#
# 1. Gradient flow on ½·Σ(f − y)² is dθ/dt = −Jᵀ(f − y).
# 2. By the chain rule, df/dt = J·dθ/dt = −Θ(f − y).
# 3. If Θ stays constant, as in the kernel limit of infinite width (Jacot et al. 2018), this
#    equation is linear.
# 4. So f(t) = y + exp(−Θt)(f(0) − y): each eigen-direction of the residual f − y decays at a
#    rate equal to its eigenvalue.

# %%
import jax
import jax.numpy as jnp
import numpy as np

from jaxcond import nn, ntk, probes

x, y = ntk.examples.smooth_regression(examples=16)
y = 5 * y


def network(parameterization):
    key = jax.random.key(0)
    return nn.MLP(6, 1, 16384, 1, activation="erf", parameterization=parameterization, key=key)


model = network("ntk")

# %% [markdown]
# ## The autodiff check
# Does the residual f − y of step 4 solve step 2? It does with the matrix exponential, and not
# with the elementwise one.

# %%
kernel = np.asarray(ntk.empirical(model, x), float)
kernel = (kernel + kernel.T) / 2
rates, directions = np.linalg.eigh(kernel)
first = np.asarray(jax.jit(jax.vmap(model))(x), float).ravel() - y.ravel()
times = np.linspace(0, 1, 5)


def residual(t):
    return directions @ (jnp.exp(-rates * t) * (directions.T @ first))


def flow(t, residual):
    return -kernel @ residual


formula = probes.solves(residual, flow, times)
mistake = probes.solves(lambda t: jnp.exp(-kernel * t) @ first, flow, times)
print(formula, mistake, sep="\n\n")

# %% [markdown]
# ## The real run
# Train the network. Its gap from the prediction has three sources, and the whole report measures
# each as a condition. The network's own kernel is not quite the infinite-width kernel
# (`initial_kernel`), its steps are not a flow (`small_step`), and its kernel drifts
# (`constant_kernel`).

# %%
inside = ntk.check(model, x, y, steps=200)
print(inside.text(verbose=True))

# %%
inside  # noqa: B018  (a notebook shows the plots)

# %% [markdown]
# ## The condition broken
# Width is not enough. Under muP a network of the same width starts with the same kernel, but the
# kernel drifts far during training.

# %%
broken = ntk.check(network("mup"), x, y, steps=200)
print(broken)

# %% [markdown]
# ## Exercises
# 1. With a mean in place of the sum, the flow is −Θ(f − y)/16. Write its solution, and check it
#    with `probes.solves`.
# 2. Does the direction of the residual stay fixed while it shrinks? Give `probes.conserved` the
#    quantity r/‖r‖, with `flow` and `first`. Then find a start from which it does, and check that
#    solution with `probes.solves`. (`probes.conserved` still breaks there, because it tries nearby
#    starts too.)
