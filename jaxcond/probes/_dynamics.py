"""Claims about the differential equation d(state)/dt = field(t, state)."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from .._errors import InputError
from .._precision import coarsest_dtype, epsilon, float64_scope
from .._validation import host_generator, key_or_default, real_array
from ..report import Report
from ._comparison import ComparisonDetails, coarsest, compare, jittered, worst_near
from ._vectors import Layout, Point, Vector, traced_dtype

Field = Callable[[Float[Array, ""], PyTree], PyTree]

_SCALE_DRAWS = 6


def _checked_times(times: ArrayLike) -> np.ndarray:
    checked = np.atleast_1d(real_array("times", times))
    if checked.ndim != 1 or not checked.size:
        raise InputError(f"`times` must list one or more times, but its shape is {checked.shape}.")
    return checked


def solves(
    solution: Callable[[Float[Array, ""]], PyTree],
    field: Field,
    times: Float[ArrayLike, " times"],
    *,
    tolerance: float | None = None,
) -> Report:
    """Does `solution(t)` satisfy d(state)/dt = `field(t, state)` at these times?

    `error` is the largest gap between the two sides, over the largest entry of the field along the
    solution. The initial condition is not part of the claim.
    """
    given = _checked_times(times)
    moments = given.astype(np.float64)
    with float64_scope():
        dtype = coarsest(coarsest_dtype(given), traced_dtype("solution", solution, moments[0]))
        layout = Layout.of("solution(t)", solution(jnp.asarray(moments[0])))

        def path(t: Array) -> Array:
            return layout.flatten(solution(t), "`solution(t)`")

        def velocity(t: Array, state: Vector) -> Array:
            return layout.flatten(field(t, layout.unflatten(state)), "`field(t, state)`")

        def both_sides(t: Array) -> tuple[Array, Array, Array]:
            state, derivative = jax.jvp(path, (t,), (jnp.ones_like(t),))
            return derivative, velocity(t, state), velocity(t, state * jitter)

        size = layout.size
        dtype = coarsest(dtype, traced_dtype("field", velocity, moments[0], np.ones(size)))
        jitter = jittered(np.ones(size), dtype)
        derivative, wanted, nearby = map(np.asarray, jax.lax.map(both_sides, moments))

    def where(index: int) -> str:
        moment, coordinate = divmod(index, size)
        return f"{layout.coordinate(coordinate)}, t = {moments[moment]:g}"

    scale = float(np.abs(wanted).max())
    with np.errstate(invalid="ignore"):
        resolution = float(np.abs(nearby - wanted).max())
    return compare(
        topic="solves",
        claim=f"`solution` satisfies the differential equation at {len(moments)} times.",
        condition="solves",
        remedy="The solution's derivative differs from the field. Look for a lost factor or sign.",
        details=ComparisonDetails.of(("field", "derivative"), wanted, derivative, scale, where),
        tolerance=tolerance,
        dtype=dtype,
        resolution=resolution,
        vacuous="The solution rests at a fixed point at these times. Choose times when it moves.",
    )


def conserved(
    quantity: Callable[[PyTree], PyTree],
    field: Field,
    state: PyTree,
    *,
    times: Float[ArrayLike, " times"] = (0.0, 0.37, 1.13),  # pyright: ignore[reportArgumentType]
    tolerance: float | None = None,
    key: PRNGKeyArray | None = None,
) -> Report:
    """Does `quantity(state)`, any pytree, stay constant under d(state)/dt = `field(t, state)`?

    Its rate Σᵢ ∂quantity/∂stateᵢ · fieldᵢ is taken at `state` and at three points within 5% of it,
    at each of `times`. `error` is the largest rate over the size of the terms that should cancel.
    """
    point, generator = Point.of("state", state), host_generator(key_or_default(key))
    moments = _checked_times(times).astype(np.float64)
    weights = generator.normal(size=(_SCALE_DRAWS, point.vector.size))
    with float64_scope():
        layout = Layout.of("quantity(state)", quantity(point.tree(jnp.asarray(point.vector))))

        def measure(vector: Vector) -> Array:
            return layout.flatten(quantity(point.tree(vector)), "`quantity(state)`")

        def velocity(t: Array, vector: Vector) -> Array:
            return point.layout.flatten(field(t, point.tree(vector)), "`field(t, state)`")

        dtype = coarsest(
            point.dtype,
            traced_dtype("quantity", measure, point.vector),
            traced_dtype("field", velocity, moments[0], point.vector),
        )

        @jax.jit
        def rate_and_terms(t: Array, vector: Array, weights: Array) -> tuple[Array, Array]:
            motion = velocity(t, vector).astype(vector.dtype)
            _, change = jax.linearize(measure, vector)
            # Random weights keep the terms from cancelling. The floor is for a quantity of
            # coordinates that stand still.
            sizes = jnp.abs(motion) + math.sqrt(epsilon(dtype)) * jnp.abs(motion).max()
            terms = jax.lax.map(lambda draw: change(draw * sizes), weights)
            return change(motion), jnp.sqrt(jnp.mean(terms**2, axis=0)).max()

        found = [
            rate_and_terms(t, at, weights)
            for at in point.with_neighbours(generator)
            for t in moments
        ]
    compared = [
        ComparisonDetails.of(
            ("zero", "rate"),
            np.zeros(rate.shape),
            np.asarray(rate),
            float(terms),
            layout.coordinate,
        )
        for rate, terms in found
    ]
    return compare(
        topic="conserved",
        claim="Near `state`, `quantity` is constant along the flow of `field`.",
        condition="conserved",
        remedy="The quantity changes along the flow. Look for a missing term or factor.",
        details=worst_near(compared, tolerance, dtype),
        tolerance=tolerance,
        dtype=dtype,
        vacuous="Near `state`, the field is zero or the quantity is flat. Choose another state.",
    )
