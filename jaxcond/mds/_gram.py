"""Double centring."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._device.precision import is_concrete, working_dtype
from .._input.dissimilarities import Square, as_square, count_points, input_dtype
from .._input.validation import one_of, real_array
from .._jaxpr.compiling import filter_jit

KINDS = ("distance", "squared")


def is_squared(kind: str) -> bool:
    return one_of("kind", kind, KINDS) == "squared"


def gram(d: Any, *, kind: str) -> Float[Array, "points points"]:
    """Turns the distances between points into the inner products of the centred points.

    This Gram matrix is −½·C D⁽²⁾ C, where D⁽²⁾ has the squared distances between the M points, and
    C = I − 11ᵀ/M centres them (Torgerson 1952). It works under `jit`, `vmap` and `grad`.

    **Arguments:**

    - `d`: the dissimilarities between M points. This is an M×M array, a pandas frame with the
      points' labels, or a condensed vector: the M(M − 1)/2 values above the diagonal, row by row.
    - `kind`: `"distance"`, or `"squared"` if the values are squared distances. It is never guessed.

    **Returns:** an M×M JAX array, whose dtype follows JAX's rules.

    **Example:**

    ```python
    from jaxcond import mds

    # Two points that are 2 apart lie at −1 and 1.
    print(mds.gram([2.0], kind="distance").tolist())  # [[1.0, -1.0], [-1.0, 1.0]]
    ```
    """
    squared = is_squared(kind)
    if is_concrete(d):
        d = as_square("d", d, squared=squared)[0].astype(input_dtype(d), copy=False)
    return _gram(real_array("d", d, finite=False), squared)


@filter_jit
def _gram(d: Any, squared: bool) -> Array:
    points = count_points("d", d.shape)
    # Squares overflow in short integers and in half precision.
    d = jnp.asarray(d, working_dtype(d))
    if d.ndim == 1:
        upper = jnp.zeros((points, points), d.dtype).at[jnp.triu_indices(points, 1)].set(d)
        d = upper + upper.T
    squares = d if squared else d * d
    squares = squares - squares.mean(0, keepdims=True)
    return (squares.mean(1, keepdims=True) - squares) / 2


def centre_in_place(squares: Square) -> Square:
    """The same on the host, in the memory of its symmetric argument."""
    means = squares.mean(1)
    means -= means.mean() / 2
    for row, mean in zip(squares, means, strict=True):
        np.subtract(means + mean, row, out=row)
        row /= 2
    return squares
