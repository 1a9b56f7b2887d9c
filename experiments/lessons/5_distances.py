# %% [markdown]
# # When do distances give a map?
#
# Let the rows of X be M points, D⁽²⁾ their squared distances, and C = I − 11ᵀ/M.
#
# 1. D⁽²⁾ᵢⱼ = ‖xᵢ‖² + ‖xⱼ‖² − 2xᵢ·xⱼ.
# 2. C removes whatever is constant along a row or a column, so B = −½·C D⁽²⁾ C = (CX)(CX)ᵀ.
# 3. With B = UΛUᵀ and its zero eigenvalues dropped, the rows of UΛ^½ are the points, up to a
#    shift, a rotation and a reflection.
# 4. A matrix (CX)(CX)ᵀ has no negative eigenvalue. If B has one, no points have these distances.

# %%
import jax.numpy as jnp
import numpy as np
from scipy.spatial.distance import pdist

from jaxcond import mds, probes

generator = np.random.default_rng(0)
points = generator.normal(size=(12, 2))
centring = np.eye(12) - 1 / 12

# %% [markdown]
# ## The autodiff check
# If step 2 is right, then for any matrix A the gradient of Σ AᵢⱼBᵢⱼ in the points is C(A + Aᵀ)CX.

# %%
a = generator.normal(size=(12, 12))


def gram(points):
    squares = jnp.sum((points[:, None] - points[None]) ** 2, axis=-1)
    return -centring @ squares @ centring / 2


formula = probes.gradient(
    lambda points: jnp.sum(a * gram(points)),
    lambda points: centring @ (a + a.T) @ centring @ points,
    points,
)
print(formula)

# %% [markdown]
# ## The real run
# Forget the points, keep their distances, and recover them.

# %%
inside = mds.check(pdist(points), kind="distance")
recovered = mds.procrustes(inside.details.coordinates, points)
print(inside)
print(f"After a shift and a turn or reflection, the map is off by {recovered.error:.1e}.")

# %% [markdown]
# ## The condition broken
# Twelve towns on a ring road, with distances along the road. They obey the triangle inequality,
# and the map is a tidy circle. But B has negative eigenvalues, so no map has these distances.

# %%
broken = mds.check(mds.examples.ring_road(), kind="distance")
print(broken)

# %%
broken  # noqa: B018  (a notebook shows the plots)

# %% [markdown]
# ## Exercises
# 1. Move the points by dX/dt = XK. For which 2×2 matrices K does `gram` stay the same? Check
#    one that does and one that does not with `probes.conserved`.
# 2. With B = `gram(points)`, derive the gradient of ¼·‖YYᵀ − B‖² in Y, and check it with
#    `probes.gradient` at a random Y. Why does it vanish at Y = UΛ^½?
