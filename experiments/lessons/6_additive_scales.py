# %% [markdown]
# # Do two factors add, on some scale?
#
# Suppose that a response is f(a, p) = g(φ(a) + ψ(p)), for an unknown increasing g.
#
# 1. ψ(p) cancels between two cells of a column, so all columns order the rows alike: independence.
# 2. Suppose f(a,q) ≤ f(b,p) and f(b,r) ≤ f(c,q). Undo g and add the two. Then φ(b) and ψ(q) cancel,
#    which leaves f(a,r) ≤ f(c,p): double cancellation.
# 3. Both are necessary, but a table can pass them and not be additive. A linear program decides.
# 4. For a smooth f, g′ cancels in h = log(∂f/∂a) − log(∂f/∂p) = log φ′(a) − log ψ′(p). So
#    ∂²h/∂a∂p = 0.

# %%
import jax
import jax.numpy as jnp
import numpy as np

from jaxcond import conjoint, probes

point = np.array([1.3, 0.8])

# %% [markdown]
# ## The autodiff check
# The field (∂h/∂a, 0) is a gradient exactly when ∂²h/∂a∂p = 0. A product passes, since its
# logarithm is a sum. The response ap + a + p² does not.


# %%
def slope_field(f):
    def h(point):
        along_a, along_p = jax.grad(f, argnums=(0, 1))(*point)
        return jnp.log(along_a / along_p)

    return lambda point: jax.grad(h)(point).at[1].set(0)


def product(a, p):
    return a * p**2


formula = probes.conservative(slope_field(product), point)
mistake = probes.conservative(slope_field(lambda a, p: a * p + a + p**2), point)
print(formula, mistake, sep="\n\n")

# %% [markdown]
# ## The real run
# From the order of the product's cells alone, find scales whose sums have that order.

# %%
table = product(*np.meshgrid([1, 2, 3, 5], [1, 2, 3, 4], indexing="ij"))
inside = conjoint.check(table)
print(inside)

# %%
inside  # noqa: B018  (a notebook shows the plots)

# %% [markdown]
# ## The condition broken
# The first table fails double cancellation. The second passes both necessary conditions and is
# still not additive: its certificate lists comparisons that sum to 0 < 0.

# %%
broken = conjoint.check([[1, 2, 6], [3, 4, 7], [5, 8, 9]])
hidden = conjoint.check(conjoint.examples.beyond_cancellation())
print(broken, hidden, sep="\n\n")

# %% [markdown]
# ## Exercises
# 1. a + p + ap has an interaction term. Is it additive on some scale? Ask `probes.conservative`
#    with `slope_field`, and then find g, φ and ψ.
# 2. The Minkowski length (a^r + p^r)^(1/r) of positive a and p is additive for every r > 0. Derive
#    the direction of its contours at r = 3, and check with `probes.conserved` that the length is
#    constant along it.
