from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from .._errors import InputError
from .._precision import coarsest_dtype, float64_scope
from ..report import Report
from ._comparison import ComparisonDetails, coarsest, compare, jittered
from ._vectors import Point, Vector, traced_dtype


def gradient(
    f: Callable[[PyTree], Float[Array, ""]],
    claimed: Callable[[PyTree], PyTree],
    x: PyTree,
    *,
    tolerance: float | None = None,
) -> Report:
    """Is `claimed(x)` the gradient of the scalar function `f` at `x`?

    `error` is the largest gap in any coordinate, over the largest entry of the true gradient. The
    default tolerance is √ε of the coarsest dtype in `x` and `f`. `claimed` need not be traceable.
    """
    point = Point.of("x", x)

    def value(vector: Vector) -> Array:
        result = f(point.tree(vector))
        if jnp.shape(result) != ():
            raise InputError(f"`f` must return a scalar, not shape {jnp.shape(result)}.")
        return jnp.asarray(result, float)

    with float64_scope():
        vector = jnp.asarray(point.vector)
        supposed = claimed(point.tree(vector))
        dtype = coarsest(point.dtype, traced_dtype("f", value, vector), coarsest_dtype(supposed))
        slope = jax.jit(jax.grad(value))
        true, nearby = np.asarray(slope(vector)), np.asarray(slope(jittered(point.vector, dtype)))
        found = np.asarray(point.layout.flatten(supposed, "`claimed(x)`"), np.float64)
    scale = float(np.abs(true).max())
    with np.errstate(invalid="ignore"):
        resolution = float(np.abs(nearby - true).max())
    return compare(
        topic="gradient",
        claim="`claimed(x)` is the gradient of `f` at `x`.",
        condition="gradient",
        remedy=f"The claimed gradient differs from autodiff's.{_multiple(true, found)}",
        details=ComparisonDetails.of(
            ("autodiff", "claimed"), true, found, scale, point.layout.coordinate
        ),
        tolerance=tolerance,
        dtype=dtype,
        resolution=resolution,
        vacuous="`x` is a stationary point, where any multiple of the gradient would pass. "
        "Choose another point.",
    )


def _multiple(true: np.ndarray, found: np.ndarray) -> str:
    with np.errstate(all="ignore"):
        factor = (true @ found) / (true @ true)
        is_multiple = np.linalg.norm(found - factor * true) <= 1e-4 * np.linalg.norm(found)
    return f" It is {factor:.4g} times the true one." if is_multiple else ""
