import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree

from .._device.precision import coarsest_dtype, float64_scope
from .._errors import InputError
from ..report import Report
from ._comparison import Comparison
from ._function import Function, Mode, UntraceableError, sensitivity
from ._slopes import Derivative
from ._vectors import Point, reach_of, unit

# Up to this many coordinates are each differenced. More are differenced in blocks.
_ONE_BY_ONE, _BLOCKS = 64, 16
# Kinks can clear many suspects in a row. The work on them is bounded.
_FEWEST_SUSPECTS, _SUSPECT_NUMBERS = 256, 2**25
_MOST_WITHOUT_REVERSE_MODE = 16_384


@np.errstate(all="ignore")
def gradient(
    f: Callable[[PyTree], Float[Array, ""]],
    claimed: Callable[[PyTree], PyTree],
    x: PyTree,
    *,
    tolerance: float | None = None,
) -> Report:
    """Checks that `claimed(x)` is the gradient of the scalar function `f` at `x`.

    The report's `error` is the largest gap in a coordinate, as a share of that coordinate's own
    size. A gap within the coordinate's rounding passes. The values of `f` decide what its gradient
    is. Where `jax.grad` contradicts them, the condition `derivative_rule` fails.

    **Arguments:**

    - `f`: a function of `x` that returns a scalar. JAX must be able to trace it.
    - `claimed`: your formula, a function of `x` that returns a pytree like `x`. It need not be
      traceable.
    - `x`: the point, an array or any pytree, such as an equinox module. Avoid a stationary point,
      where nothing can be decided.
    - `tolerance`: the largest error that still holds. The default is √ε of the coarsest dtype in
      `x`, `f` and `claimed`: 3.5e-4 for float32, and 1.5e-8 for float64.

    **Returns:**

    A `Report` whose `details` are `ComparisonDetails`.

    **Example:**

    ```python
    import jax.numpy as jnp
    from jaxcond import probes

    report = probes.gradient(lambda w: w @ w, lambda w: 2 * w, jnp.array([1.0, 2.0]))
    print(report.verdict)  # holds
    ```
    """
    point = Point.of("x", x)
    at, size = point.vector, point.vector.size
    is_in_float32 = jax.dtypes.canonicalize_dtype(float) == np.float32
    with float64_scope():
        function = Function.of("f(x)", f, point)
        if is_in_float32 and function.programs.draws:
            # One key gives other numbers in float64, and the claim may hold the user's own.
            function = Function.of("f(x)", f, point, narrow=True)
        if function.programs.layout.shapes != ((),):
            shapes = ", ".join(map(str, function.programs.layout.shapes))
            raise InputError(f"`f` must return a scalar, not shape {shapes}.")
        supposed, own_dtype, own_rounding = _evaluated(claimed, point, function)
        derivative = Derivative(function, ("reverse", "forward"), tolerance, point.dtype, own_dtype)
        mode, dtype, tolerance = derivative.mode, derivative.dtype, derivative.tolerance
        if (mode is None or mode[0] != "reverse") and size > _MOST_WITHOUT_REVERSE_MODE:
            raise InputError(
                f"`f` has no reverse mode, so `x` may have {_MOST_WITHOUT_REVERSE_MODE:,} "
                f"coordinates, not {size:,}. Write its `while_loop` as a `scan`."
            )

        def by_autodiff(at: np.ndarray, mode: Mode | None = mode) -> np.ndarray:
            if mode and mode[0] == "reverse":
                return function(at, np.ones(1), mode=mode)
            return np.concatenate([derivative.along(at, unit(size, i), mode) for i in range(size)])

        found = by_autodiff(at)
        ruled = by_autodiff(at, derivative.ruled) if derivative.ruled else found
        sides = Comparison(found.copy(), supposed, abs(found), tolerance, point.layout.coordinate)

        @functools.cache
        def rounding() -> np.ndarray:
            own, steps = own_rounding(dtype)
            if mode and mode[0] == "reverse":
                return own + function.rounding((at, np.ones(1)), dtype, mode=mode, steps=steps)
            units = (unit(size, index) for index in range(size))
            return own + np.concatenate([derivative.rounding(at, v, steps=steps) for v in units])

        if sides.differs().any():
            sides.allowance += rounding()
        _consult_values(sides, derivative, point, ruled, rounding)
        is_informative = np.abs(sides.true) > sensitivity(by_autodiff, [at], dtype)
    return sides.report(
        topic="gradient",
        claim="`claimed(x)` is the gradient of `f` at `x`.",
        sides=("true", "claimed"),
        condition="gradient",
        remedy=f"The claimed gradient differs from the true one.{_multiple(sides.true, supposed)} "
        "Look for a lost term, factor or sign.",
        derivative=derivative,
        is_informative=is_informative & (np.abs(sides.true) > sides.allowance),
        vacuous="`x` is a stationary point or a kink, where any multiple of the gradient would "
        "pass. Choose another point.",
    )


def _evaluated(
    claimed: Callable[[PyTree], PyTree], point: Point, f: Function
) -> tuple[np.ndarray, np.dtype, Callable[[Any], tuple[np.ndarray, Any]]]:
    """`claimed(x)`, its dtype, and a function for its rounding and the dtype of its arithmetic."""
    at, layout = point.vector, point.layout
    try:
        own = Function.of("claimed(x)", claimed, point, like=layout, narrow=f.programs.is_narrow)
        return own(at), own.programs.dtype, lambda dtype: (own.rounding([at], dtype), np.float64)
    except UntraceableError:
        pass
    dtypes = []

    def call(vector: np.ndarray) -> np.ndarray:
        with jax.enable_x64(not f.programs.is_narrow):
            result = claimed(layout.unflatten(jax.device_put(vector.copy()), point.rest))
        dtypes.append(coarsest_dtype(result))
        return np.asarray(layout.flatten(result, "`claimed(x)`"), np.float64)

    return call(at), dtypes[0], lambda dtype: (sensitivity(call, [at], dtype), dtypes[0])


def _consult_values(
    sides: Comparison,
    derivative: Derivative,
    point: Point,
    ruled: np.ndarray,
    rounding: Callable[[], np.ndarray],
) -> None:
    """Replaces autodiff's entries where the values of `f` say otherwise."""
    at, found, tolerance = point.vector, sides.true.copy(), sides.tolerance
    reach, is_settled = reach_of(at), np.zeros(at.size, bool)

    def settle(index: int) -> None:
        if is_settled[index]:
            return
        is_settled[index] = True
        slope = derivative.settle(
            at,
            unit(at.size, index),
            reach=reach,
            where=lambda _: sides.where(index),
            claimed=sides.claimed[index],
            known=(found[[index]], ruled[[index]]),
        )
        sides.true[index], sides.scale[index] = slope.value[0], abs(slope.value[0])
        sides.allowance[index] += slope.slack[0]
        sides.is_open[index] = False
        size = abs(sides.claimed[index])
        if sides.differs(index) or slope.is_blind(size, 0.0, tolerance)[0]:
            sides.allowance[index] = slope.slack[0] + rounding()[index]
            is_blind = slope.is_blind(size, rounding()[index], tolerance)[0]
            sides.is_open[index] = is_blind and not sides.differs(index)

    def contradicts(block: np.ndarray) -> bool:
        """Whether the values deny the claim along one direction, in which all entries count."""
        sizes = np.abs(sides.claimed[block]) * reach[block]
        typical = np.median(sizes[sizes > 0]) if sizes.any() else 1.0
        direction = np.zeros(at.size)
        signs = np.random.default_rng(0).choice([-1, 1], block.size)
        direction[block] = signs * reach[block] * np.minimum(1, typical / sizes)
        terms = direction * np.where(is_settled, sides.true, sides.claimed)
        total, scale = terms.sum(keepdims=True), np.abs(terms).max(keepdims=True)
        slope = derivative.interval(at, direction, reach, total, scale)
        sides.is_open[block] |= slope.is_blind(np.abs(terms).sum(), 0.0, tolerance)
        return bool(np.abs(slope.value - total)[0] > slope.slack[0] + tolerance * scale[0])

    if at.size <= _ONE_BY_ONE or derivative.mode is None:
        for index in range(at.size):
            settle(index)
        return
    errors = np.where(np.isfinite(found), sides.errors(), np.inf)
    suspects = np.argsort(-errors, kind="stable")[: np.count_nonzero(errors > tolerance)]
    for index in suspects[: max(_FEWEST_SUSPECTS, _SUSPECT_NUMBERS // at.size)]:
        settle(index)
        if sides.differs(index):
            break
    sides.is_open[suspects[~is_settled[suspects]]] = True
    if not np.allclose(ruled, found, rtol=tolerance, atol=0):
        settle(int(np.nan_to_num(np.abs(ruled - found) / (np.abs(ruled) + np.abs(found))).argmax()))
    for block in _blocks(point):
        if sides.differs().any():
            return
        if contradicts(block):
            while block.size > 1:
                first, second = np.array_split(block, 2)
                block = first if contradicts(first) else second
            settle(block[0])


def _blocks(point: Point) -> Iterator[np.ndarray]:
    """The coordinates of each leaf, or of neighbouring leaves where there are many."""
    ends = np.unique(point.layout.bounds)
    kept = ends[np.unique(np.linspace(0, ends.size - 1, _BLOCKS + 1).round().astype(int))]
    return itertools.starmap(np.arange, itertools.pairwise(kept))


def _multiple(true: np.ndarray, found: np.ndarray) -> str:
    factor = (true @ found) / (true @ true)
    is_multiple = np.allclose(found, factor * true, rtol=1e-4, atol=0)
    return f" It is {factor:.4g} times the true one." if is_multiple else ""
