# %% [markdown]
# # Why does a learning rate that suits a narrow network fail in a wide one?
#
# Take a layer W·h with n inputs, each of size about 1, and one example.
#
# 1. The gradient in W is δ·hᵀ, where δ is the gradient in the layer's output.
# 2. Adam's first step is ΔW = −η·sign(δ)·sign(h)ᵀ, where the gradient is well above Adam's ε.
# 3. So ΔW·h = −η·sign(δ)·Σ|h|. The step was made from h, so the n terms add up and none cancel.
# 4. So ΔW·h, which we call the layer's own update, grows as η·n. To keep its size, η must fall as
#    1/n. The first layer and the biases keep their rate, since their number of inputs does not
#    grow (Yang and Hu 2021).

# %%
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxcond import probes, scaling

RATE = 1e-3
adam = optax.adam(RATE)
x, y = scaling.examples.regression()
widths = [64, 128, 512]


def make_model(width, key):
    return eqx.nn.MLP(8, 1, width, 2, key=key)


# %% [markdown]
# ## The autodiff check
# Take Adam's real first step on one layer. Does ΔW·h grow as n? It does. A step of the same size
# with random signs has an effect that grows only as √n. That law sets the size of the initial
# weights, which are random, but it is the wrong guide to a rate.
#
# `probes.order` fits any power law. Here what it calls the error is the size of ΔW·h.

# %%
sizes = [16, 64, 256, 1024]
random = np.random.default_rng(0)
inputs = [random.normal(size=n) for n in sizes]


@jax.jit
def first_step(h):
    weights = jnp.zeros((256, len(h)))
    gradient = jax.grad(lambda weights: jnp.sum((weights @ h - 1) ** 2) / 2)(weights)
    return adam.update(gradient, adam.init(weights))[0]


def effect(step, h):
    return np.sqrt(np.mean((np.asarray(step) @ h) ** 2))


real = [effect(first_step(h), h) for h in inputs]
unrelated = [effect(random.choice([-RATE, RATE], (256, len(h))), h) for h in inputs]
formula = probes.order(sizes, real, expected=1)
mistake = probes.order(sizes, unrelated, expected=1)
print(formula, mistake, sep="\n\n")

# %% [markdown]
# ## The real run
# `parameterize` applies step 4 to each parameter of the model. It also starts the readout smaller,
# at 1/n in place of 1/√n, because the features' changes line up with it and add up in the same way.
# At width 64 it changes nothing. Every own update now has an exponent near 0.

# %%
scaled = scaling.parameterize(make_model, x[0], base_width=64)
inside = scaling.check(
    scaled.model, x, y, widths=widths, optimizer=lambda width: scaled.optimizer(adam, width)
)
print(inside)

# %%
inside  # noqa: B018  (a notebook shows the plots)

# %% [markdown]
# ## The condition broken
# Give the same model plain Adam. The two weights whose inputs grow have an exponent near 1, as in
# step 4, and the report names them. The first layer and the biases stay at 0.

# %%
broken = scaling.check(scaled.model, x, y, widths=widths, optimizer=adam)
print(broken)

# %% [markdown]
# ## Exercises
# 1. Divide the whole rate by the width, with `lambda width: optax.adam(RATE * 64 / width)`. Predict
#    each exponent from step 4, and compare with `scaling.check`. Which parameters stop learning?
#    (The report does not blame the output's bias: a parameter whose shape does not grow is at
#    fault only if its update grows.)
# 2. Repeat steps 2 and 3 for plain descent. Let every entry of δ be 1/n, which is its size in a
#    hidden layer under a readout of size 1/n. Which power of n does ΔW·h follow at a fixed rate?
#    Check it on `inputs` with `effect` and `probes.order`.
