# %% [markdown]
# # Is my own formula right?
#
# Take Oja's (1982) rule for a neuron with output y = wᵀx: Δw = η·y·(x − yw).
#
# 1. With C = E[xxᵀ], the mean update is η·(Cw − (wᵀCw)·w).
# 2. Try w = v/‖v‖ with dv/dt = Cv. Then dw/dt = Cw − (wᵀCw)·w, the same field.
# 3. So from a start of length 1, w(t) = exp(Ct)w₀ / ‖exp(Ct)w₀‖. This tends to the first
#    principal component, unless w₀ is orthogonal to it.
# 4. Steps of size η should miss that flow by an error proportional to η.
#
# Each line is a claim that a probe can check.

# %%
import jax
import jax.numpy as jnp
import numpy as np

from jaxcond import probes

variances = jnp.array([3.0, 1.0, 0.5])
start = jnp.array([1.0, 2.0, 2.0]) / 3
times = np.linspace(0, 2, 9)


def flow(t, w):
    return variances * w - (w @ (variances * w)) * w


def solution(t):
    v = jnp.exp(variances * t) * start
    return v / jnp.linalg.norm(v)


# %% [markdown]
# ## The autodiff check
# Line 3 solves the flow. Is the rule also gradient ascent on something? On the unit sphere, where
# that solution stays, it is: the field equals the gradient of the Rayleigh quotient wᵀCw / 2wᵀw.
# The mistake is to say the same of all w. The field's Jacobian is C − (wᵀCw)·I − 2w(Cw)ᵀ, which is
# symmetric only where Cw is parallel to w. So no function has this field as its gradient in a whole
# neighbourhood, even of a point on the sphere.

# %%
formula = probes.solves(solution, flow, times)
ascent = probes.gradient(lambda w: w @ (variances * w) / (2 * w @ w), lambda w: flow(0, w), start)
mistake = probes.conservative(lambda w: flow(0, w), start)
print(formula, ascent, mistake, sep="\n\n")

# %% [markdown]
# ## The real run
# Sample the rule itself for line 1, and take real steps up to t = 1 for line 4.


# %%
def oja(key, mean=0.0):
    x = mean + jnp.sqrt(variances) * jax.random.normal(key, (3,))
    y = start @ x
    return y * (x - y * start)


def miss(steps):
    w = start
    for step in range(steps):
        w = w + flow(step / steps, w) / steps
    return np.linalg.norm(w - np.asarray(solution(1.0)))


inside = probes.unbiased(oja, flow(0, start), samples=200_000, key=jax.random.key(0))
counts = np.array([20, 40, 80, 160, 320])
convergence = probes.order(1 / counts, [miss(steps) for steps in counts], expected=1)
print(inside, convergence, sep="\n\n")

# %%
convergence  # noqa: B018  (a notebook shows the plots)

# %% [markdown]
# ## The condition broken
# `flow` takes C to be the covariance, which is E[xxᵀ] only for centred inputs. Give them a mean.

# %%
broken = probes.unbiased(
    lambda key: oja(key, mean=1.0), flow(0, start), samples=200_000, key=jax.random.key(0)
)
print(broken)

# %% [markdown]
# ## Exercises
# 1. Correct line 1 for inputs of mean 1, and check it with `probes.unbiased`.
# 2. Replace the step in `miss` by the midpoint rule. Predict the exponent, and check it with
#    `probes.order`. Take 20 to 160 steps: with too few, higher-order terms bend the line.
# 3. Ask `probes.gradient` about the Rayleigh quotient at `2 * start`. Why does it break there?
