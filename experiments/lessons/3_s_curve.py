# %% [markdown]
# # Why does a deep linear network learn in stages?
#
# Train W₂W₁ on ½·mean‖y − W₂W₁x‖², and let s be a singular value of E[yxᵀ]. Its pair of singular
# directions is a mode.
#
# 1. Let the inputs be whitened, E[xxᵀ] = I, and let W₁ and W₂ carry each mode separately, with
#    the gains u and v. Then each mode has its own loss ½·(s − uv)².
# 2. Gradient flow gives du/dt = v(s − uv) and dv/dt = u(s − uv).
# 3. A balanced start u = v stays balanced, so a = uv obeys da/dt = 2a(s − a).
# 4. That is the logistic equation: a(t) = s / (1 + (s/a₀ − 1)·exp(−2st)) (Saxe et al. 2014).
#
# A mode waits for about log(s/a₀)/(2s) and then rises quickly, so strong modes come first.

# %%
import jax
import jax.numpy as jnp
import numpy as np

from jaxcond import deep_linear, probes

s, a0 = 3.0, 0.005
times = np.linspace(0, 2, 9)

# %% [markdown]
# ## The autodiff check
# Does the curve of step 4 solve the equation of step 3?


# %%
def curve(t):
    return s / (1 + (s / a0 - 1) * jnp.exp(-2 * s * t))


formula = probes.solves(curve, lambda t, a: 2 * a * (s - a), times)
print(formula)

# %% [markdown]
# ## The real run
# Eight items in a binary tree. Broad distinctions are learned before fine ones.

# %%
x, y = deep_linear.examples.hierarchy()
model = deep_linear.DeepLinear.aligned(x, y, layers=2, a0=a0, key=jax.random.key(0))
inside = deep_linear.check(model, x, y)
print(inside)

# %%
inside  # noqa: B018  (a notebook shows the plots)

# %% [markdown]
# ## A small random start
# Now u and v are random vectors, with one entry for each hidden unit, and a = u·v. With p = u + v
# and q = u − v, step 2 near zero gives dp/dt = sp and dq/dt = −sq. Only p grows, so the layers
# balance themselves. In a wide network, the p of different modes are also nearly orthogonal. So
# it follows the same curves, with a₀ = ‖p/2‖² in place of the first u·v, which may be negative.

# %%
small = deep_linear.DeepLinear.random([8, 256, 15], scale=1e-3, key=jax.random.key(0))
print(deep_linear.check(small, x, y))

# %% [markdown]
# ## The condition broken
# Scale the inputs by 1.3. Then E[xxᵀ] = 1.69·I, and each mode stops at s/1.69, where s is now a
# singular value of the scaled data.

# %%
broken = deep_linear.check(model, 1.3 * x, y)
print(broken)

# %% [markdown]
# ## Exercises
# 1. Step 3 says that balance lasts. Find a function of u and v that the flow of step 2 keeps from
#    any start, and check it with `probes.conserved`.
# 2. Derive da/dt for three balanced layers. Check it with `probes.solves` against
#    `lambda t: deep_linear.s_curve(t, s, a0, layers=3)`.
