from collections.abc import Callable

import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from .._device.memory import require_memory
from .._device.precision import coarsest_dtype, float64_scope
from ..report import Report
from ._comparison import BYTES_PER_ENTRY, Comparison
from ._flow import TIME, checked_times
from ._function import Function, sensitivity
from ._slopes import Derivative
from ._vectors import Point

Field = Callable[[Float[Array, ""], PyTree], PyTree]

# In shares of the distance to the next time.
_NEARBY = 0.05
_CALLS_PER_TIME = 8


@np.errstate(all="ignore")
def solves(
    solution: Callable[[Float[Array, ""]], PyTree],
    field: Field,
    times: Float[ArrayLike, " times"],
    *,
    tolerance: float | None = None,
) -> Report:
    """Checks that a formula solves the differential equation d(state)/dt = `field(t, state)`.

    The report's `error` is the largest gap between the two sides, in any coordinate at any time. It
    is a share of the field's size there. A gap within that entry's rounding passes. The values of
    `solution` decide what its derivative is. The initial condition is not part of the claim.

    **Arguments:**

    - `solution`: your formula. It maps one scalar time to the state, an array or any pytree. JAX
      must be able to trace it, and `field` too.
    - `field`: `field(t, state)` returns the state's rate of change, as a pytree like the state.
    - `times`: the times at which the two sides are compared, shape (times,).
    - `tolerance`: the largest error that still holds. The default is √ε of the coarsest dtype in
      `times` and the functions: 3.5e-4 for float32, and 1.5e-8 for float64.

    **Returns:**

    A `Report` whose `details` are `ComparisonDetails`.

    **Example:**

    ```python
    import jax.numpy as jnp
    from jaxcond import probes

    print(probes.solves(jnp.exp, lambda t, a: a, [0.0, 1.0, 2.0]).verdict)  # holds
    ```
    """
    given = checked_times(times)
    moments, forward = given.astype(np.float64)[:, None], np.ones(1)
    with float64_scope():
        calls = _CALLS_PER_TIME * len(moments)
        path = Function.of("solution(t)", solution, TIME, calls=calls)
        layout = path.programs.layout
        needed = BYTES_PER_ENTRY * len(moments) * layout.size
        require_memory(needed, "Comparing the two sides", "Give fewer `times`.", on_host=True)
        state = Point(layout, path(moments[0]), None, path.programs.dtype)
        flow = Function.of("field(t, state)", field, TIME, state, like=layout, calls=calls)
        kinds = "forward", "reverse", "transposed"
        derivative = Derivative(path, kinds, tolerance, coarsest_dtype(given), flow.programs.dtype)
        dtype, tolerance = derivative.dtype, derivative.tolerance

        def where(number: int, coordinate: int) -> str:
            return f"{layout.coordinate(coordinate)}, t = {moments[number, 0]:g}"

        wanted = np.array([flow(t, path(t)) for t in moments])
        sides = Comparison(np.zeros_like(wanted), wanted, np.abs(wanted), tolerance, where)
        spacings, is_informative = _spacings(moments[:, 0]), np.zeros(wanted.shape, bool)
        has_evidence = False
        for number, (t, spacing) in enumerate(zip(moments, spacings, strict=True)):
            # A solution often starts at 0, and has no values before.
            side = 0 if t else -1 if moments.min() < 0 == moments.max() else int(moments.min() == 0)
            slope = derivative.settle(
                t,
                forward,
                reach=np.abs(t) if t else np.array([spacing]),
                where=lambda coordinate, number=number: where(number, coordinate),
                claimed=wanted[number],
                side=side,
            )
            sides.true[number], sides.allowance[number] = slope.value, slope.slack
            sides.true[number, ~np.isfinite(wanted[number])] = np.nan
            scale = sides.scale[number]
            if np.any(sides.differs(number) | slope.is_blind(scale, 0.0, tolerance)):
                # A coordinate that passes through zero has the size that it has on both sides.
                step = _NEARBY * min(spacing, abs(t[0]))
                before, after = (np.abs(flow(s, path(s))) for s in (t - step, t + step))
                scale[:] = np.fmax(scale, np.minimum(before, after))
            if np.any(sides.differs(number) | slope.is_blind(scale, 0.0, tolerance)):
                rounding = derivative.rounding(t, forward) + flow.rounding(
                    (t, path(t)), dtype, inherited=path.rounding([t], dtype)
                )
                sides.allowance[number] += rounding
                is_blind = slope.is_blind(scale, rounding, tolerance)
                sides.is_open[number] = is_blind & ~sides.differs(number)
            if not has_evidence:
                noise = np.fmax(sensitivity(flow, (t, path(t)), dtype), sides.allowance[number])
                is_informative[number] = np.abs(wanted[number]) > noise
                is_close = sides.gaps(number) <= tolerance * scale
                has_evidence = np.any(is_informative[number] & is_close)
    return sides.report(
        topic="solves",
        claim=f"`solution` satisfies the differential equation at {len(moments)} times.",
        sides=("derivative", "field"),
        condition="solves",
        remedy="The solution's derivative differs from the field. Look for a lost factor or sign.",
        derivative=derivative,
        is_informative=is_informative,
        vacuous="The solution rests at a fixed point at these times. Choose times when it moves.",
    )


def _spacings(times: np.ndarray) -> np.ndarray:
    """The distance from each time to the nearest other."""
    distinct, places = np.unique(times, return_inverse=True)
    gaps = np.diff(distinct, prepend=-np.inf, append=np.inf)
    return np.nan_to_num(np.minimum(gaps[:-1], gaps[1:]), posinf=1.0)[places]
