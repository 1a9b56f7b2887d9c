import math
from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from .._closures import Detached
from .._precision import epsilon, float64_scope
from .._validation import count, host_generator, key_or_default
from ..report import Report
from ._comparison import ComparisonDetails, coarsest, compare, worst_near
from ._vectors import Layout, Point, Vector, traced_dtype

_WHOLE_JACOBIAN = 32


def conservative(
    field: Callable[[PyTree], PyTree],
    x: PyTree,
    *,
    tolerance: float | None = None,
    directions: int = 4,
    key: PRNGKeyArray | None = None,
) -> Report:
    """Is `field` the gradient of anything near `x`? That is so when its Jacobian J is symmetric.

    J is compared with Jᵀ at `x` and at three points within 5% of it. Up to 32 coordinates, `error`
    is max|J − Jᵀ| / max|J|. Beyond, Jv stands for J, for some random `directions` v; a symmetric J
    passes for every v, so there are no false alarms. The test is local: it does not see a hole in
    the domain, around which a symmetric field can still circulate.
    """
    point, generator = Point.of("x", x), host_generator(key_or_default(key))
    size, layout = point.vector.size, point.layout
    is_whole = size <= _WHOLE_JACOBIAN
    points = point.with_neighbours(generator)
    shape = count("directions", directions), size
    probes = np.eye(size) if is_whole else generator.normal(size=shape)
    flat = _FlatField(field, point.rest, layout)
    with float64_scope():
        dtype = coarsest(point.dtype, traced_dtype("field", flat, point.vector))
        results = [jax.tree.map(np.asarray, _products(flat, at, probes)) for at in points]

    def where(index: int) -> str:
        direction, coordinate = divmod(index, size)
        other = f" and {layout.coordinate(direction)}" if is_whole else ""
        return layout.coordinate(coordinate) + other

    compared = []
    for at, (value, forward, backward) in zip(points, results, strict=True):
        # A constant field has a Jacobian made of rounding alone.
        floor = math.sqrt(epsilon(dtype)) * np.abs(value).max() / (np.abs(at).max() or 1.0)
        scale = float(np.max([np.abs(forward).max(), np.abs(backward).max(), floor]))
        compared.append(ComparisonDetails.of(("Jv", "Jᵀv"), forward, backward, scale, where))
    return compare(
        topic="conservative",
        claim="Near `x`, `field` is the gradient of some function.",
        condition="symmetric_jacobian",
        remedy="Mixed partial derivatives differ, so no function has this field as its gradient.",
        details=worst_near(compared, tolerance, dtype),
        tolerance=tolerance,
        dtype=dtype,
        vacuous="The field is zero at `x` and around it. Choose another point.",
    )


@final
class _FlatField(eqx.Module):
    field: Callable[[PyTree], PyTree]
    rest: PyTree
    layout: Layout = eqx.field(static=True)

    def __call__(self, vector: Vector) -> Array:
        tree = eqx.combine(self.layout.unflatten(vector), self.rest)
        return self.layout.flatten(Detached(self.field)(tree), "`field(x)`")


@eqx.filter_jit
def _products(field: _FlatField, at: Vector, probes: Float[Any, "probes size"]) -> tuple:
    value, pull_back = jax.vjp(field, at)
    # The transpose of the pull-back, since a `custom_vjp` has no forward mode.
    _, push_forward = jax.vjp(pull_back, value)
    return value, *jax.lax.map(lambda v: (push_forward((v,))[0], pull_back(v)[0]), probes)
