# %% [markdown]
# # What does a readout keep when the coordinates change?
#
# Responses r(s) have the Jacobian J in the stimulus s, and a readout is a weighted sum wᵀr.
#
# 1. A small change δ of the stimulus changes the readout by wᵀJδ. So wᵀJ is its sensitivity.
# 2. In new coordinates r′ = Tr, the Jacobian is TJ.
# 3. Carry the weights along: w′ = T⁻ᵀw. Then w′ᵀTJ = wᵀJ.
# 4. Only a T that keeps angles is sure to keep the angle between w and the image of J.

# %%
import numpy as np

from jaxcond import probes, readout

response, weights, stimulus = readout.examples.population()
transform = readout.examples.mixing()
carried = np.linalg.solve(transform.T, weights)

# %% [markdown]
# ## The autodiff check
# A unit with Gaussian tuning of width 1 around c has the gradient r·(c − s). Is wᵀJ, written by
# hand in the old coordinates, the gradient of the readout in the new ones?


# %%
def sensitivity(stimulus):
    return (weights * response(stimulus)) @ (response.preferred - stimulus[None])


formula = probes.gradient(lambda s: carried @ transform @ response(s), sensitivity, stimulus)
print(formula)

# %% [markdown]
# ## The real run
# The sensitivity wᵀJ stays, while the angle of step 4 changes.

# %%
inside = readout.check(response, weights, stimulus, transform=transform)
print(inside)

# %%
inside  # noqa: B018  (a notebook shows the plots)

# %% [markdown]
# ## The condition broken
# Keep the old weights in the new coordinates, and the sensitivity changes. Fitting new weights by
# ridge regression does not give the old readout either, if the penalty stays fixed. The second
# report shows that for two units, one of which is magnified tenfold.

# %%
broken = readout.check(response, weights, stimulus, transform=transform, new_weights=weights)
refit = readout.check_refit(np.eye(2), [1, 1], transform=np.diag([10, 1]), ridge=1)
print(broken, refit, sep="\n\n")

# %% [markdown]
# ## Exercises
# 1. Someone carries the weights as w′ = Tw. Show with `probes.gradient` that this is wrong, and
#    find a T other than the identity for which it is right.
# 2. Build a flow of the stimulus that the readout never notices, from the cross product of
#    `sensitivity(s)` with a fixed vector. Check it with `probes.conserved`.
