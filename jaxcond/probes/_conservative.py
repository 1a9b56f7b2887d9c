import functools
import math
from collections.abc import Callable

import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from .._device.precision import float64_scope
from .._errors import InputError
from .._input.validation import count, host_generator, key_or_default
from ..report import Report
from ._comparison import Comparison, worst_of
from ._function import Function, Mode
from ._slopes import Derivative, Slope
from ._vectors import Point, reach_of, unit

_WHOLE_JACOBIAN, _WHOLE_BY_REVERSE_MODE = 128, 32
_SUSPECTS = 2
# By each of three rankings, the suspects and three partners for each.
_MOST_PICKED = 3 * _SUSPECTS * 4
_DIRECTIONS, _MOST_DIRECTIONS = 4, 10_000
# A gap is gross from this share of the largest entry on.
_GROSS = 1e-6
_CALLS_PER_COLUMN = 12
_MOST_WITHOUT_REVERSE_MODE = 1024


def conservative(
    field: Callable[[PyTree], PyTree],
    x: PyTree,
    *,
    tolerance: float | None = None,
    directions: int = _DIRECTIONS,
    key: PRNGKeyArray | None = None,
) -> Report:
    """Checks that a vector field is the gradient of some function near `x`.

    That is so when its Jacobian J is symmetric. J is compared with Jᵀ at `x` and at three points
    within 5% of it. The report's `error` is the largest |Jᵢⱼ − Jⱼᵢ|, as a share of the larger of
    that pair. A gap within the pair's rounding passes.

    The test is local. It does not see a hole in the domain, around which a field can circulate
    although its Jacobian is symmetric.

    **Arguments:**

    - `field`: a function of `x` that returns a pytree like `x`, such as an update rule. JAX must be
      able to trace it.
    - `x`: the point, an array or any pytree.
    - `tolerance`: the largest error that still holds. The default is √ε of the coarsest dtype in
      `x` and `field`: 3.5e-4 for float32, and 1.5e-8 for float64.
    - `directions`: beyond 128 coordinates, only the pairs that Jv − Jᵀv points to are compared.
      This is the number of random vectors v, by default 4.
    - `key`: the random key for those vectors and the nearby points. By default a fixed one.

    **Returns:**

    A `Report` whose `details` are `ComparisonDetails`.

    **Example:**

    ```python
    import jax.numpy as jnp
    from jaxcond import probes

    rotation = probes.conservative(lambda v: jnp.array([-v[1], v[0]]), jnp.array([1.0, 2.0]))
    print(rotation.verdict)  # breaks
    ```
    """
    return judge_symmetry(field, x, tolerance, directions, key)


@np.errstate(all="ignore")
def judge_symmetry(
    field: Callable[[PyTree], PyTree],
    x: PyTree,
    tolerance: float | None,
    directions: int = _DIRECTIONS,
    key: PRNGKeyArray | None = None,
    most_rounding: float = math.inf,
) -> Report:
    """`most_rounding` bounds that of J at `x`, where the caller knows the field well enough.

    With such a bound, no other point is tried once J is not symmetric at `x`.
    """
    point, generator = Point.of("x", x), host_generator(key_or_default(key))
    size, layout = point.vector.size, point.layout
    if count("directions", directions) > _MOST_DIRECTIONS:
        raise InputError(f"`directions` may be at most {_MOST_DIRECTIONS:,}, not {directions:,}.")
    points = point.with_neighbours(generator)
    with float64_scope():
        calls = _CALLS_PER_COLUMN * (size if size <= _WHOLE_JACOBIAN else _MOST_PICKED)
        function = Function.of("field(x)", field, point, like=layout, calls=calls)
        kinds = ("forward", "transposed", "reverse")[: 3 if size <= _WHOLE_BY_REVERSE_MODE else 2]
        derivative = Derivative(function, kinds, tolerance, point.dtype)
        points = [points[0], *(at for at in points[1:] if np.isfinite(function(at)).all())]
        picked: list[np.ndarray] = []

        def where(number: int, column: int, row: int) -> str:
            return " and ".join(layout.coordinate(picked[number][i]) for i in (row, column))

        shape = len(points), *2 * [size if _takes_every_pair(derivative, size) else _MOST_PICKED]
        jacobian = np.zeros(shape)
        sides = Comparison(
            jacobian, jacobian.swapaxes(1, 2), np.zeros(shape), derivative.tolerance, where
        )
        for number, at in enumerate(points):
            picked.append(_picked(derivative, at, directions, generator))
            bound = math.inf if number else most_rounding
            _compare_pairs(sides, number, derivative, point, at, picked[-1], bound)
            # One pair settles it, and each further point of a large field is costly.
            if (size > _WHOLE_JACOBIAN or math.isfinite(bound)) and sides.differs(number).any():
                break
        is_alive = any(function(at).any() for at in points) or jacobian.any()
    return sides.report(
        topic="conservative",
        claim="Near `x`, `field` is the gradient of some function.",
        sides=("J", "Jᵀ"),
        condition="symmetric_jacobian",
        remedy="Mixed partial derivatives differ, so no function has this field as its gradient. "
        "Look for a term that only one of the two coordinates has.",
        derivative=derivative,
        is_informative=is_alive,
        vacuous="The field is zero at `x` and around it. Choose another point.",
    )


def _reverse_mode(function: Function) -> Mode | None:
    return function.mode("reverse") or function.mode("reverse", by_rules=True)


def _takes_every_pair(derivative: Derivative, size: int) -> bool:
    if size <= _WHOLE_JACOBIAN:
        return True
    lacks_a_mode = _reverse_mode(derivative.function) is None or derivative.mode is None
    if lacks_a_mode and size > _MOST_WITHOUT_REVERSE_MODE:
        raise InputError(
            f"`field` lacks a mode of autodiff, so `x` may have {_MOST_WITHOUT_REVERSE_MODE:,} "
            f"coordinates, not {size:,}. Write its `while_loop` as a `scan`."
        )
    return lacks_a_mode


def _picked(
    derivative: Derivative, at: np.ndarray, directions: int, generator: np.random.Generator
) -> np.ndarray:
    """The coordinates among which J is least symmetric."""
    function, size = derivative.function, at.size
    if _takes_every_pair(derivative, size):
        return np.arange(size)
    reverse = _reverse_mode(function)
    reach = reach_of(at)

    def forward(direction: np.ndarray, by_values: bool) -> np.ndarray:
        found = derivative.along(at, direction, derivative.mode)
        if not by_values:
            return found
        return derivative.interval(at, direction, reach, found, np.abs(found)).value

    gaps, sizes = np.zeros((2, size))
    for number in range(directions):
        direction = generator.normal(size=size) * (reach if number % 2 else 1)
        # Differences of a large field are costly, and plain autodiff seldom needs them.
        pushed = forward(direction, not derivative.is_plain or (number == 0 and size <= 2**16))
        pulled = function(at, direction, mode=reverse)
        gaps += np.abs(pushed - pulled) / np.abs(direction).max()
        sizes += (np.abs(pushed) + np.abs(pulled)) / np.abs(direction).max()
    picked = []
    for ranking in _rankings(gaps, sizes):
        for index in np.argpartition(-ranking, _SUSPECTS)[:_SUSPECTS]:
            if index in picked:
                continue
            column = forward(unit(size, index), not derivative.is_plain or size <= 2**16)
            row = function(at, unit(size, index), mode=reverse)
            partners = _rankings(np.abs(column - row), np.abs(column) + np.abs(row))
            picked += [index, *(partner.argmax() for partner in partners)]
    return np.unique(picked)


def _rankings(gaps: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
    """Rounding leads both the relative gaps and the absolute ones, so neither will do alone."""
    return [np.nan_to_num(gaps / sizes**power) for power in (1, 0.5, 0)]


def _compare_pairs(
    sides: Comparison,
    number: int,
    derivative: Derivative,
    point: Point,
    at: np.ndarray,
    indices: np.ndarray,
    most_rounding: float,
) -> None:
    """Fills in the comparison at one point. Each row of the block is a column of J."""
    block = number, slice(indices.size), slice(indices.size)
    reach, name = reach_of(at), point.layout.coordinate
    both = [derivative.both(at, unit(at.size, index), indices) for index in indices]
    proposed = np.array([found for found, _ in both])
    is_agreed = np.abs(proposed.T - proposed) <= sides.tolerance * np.abs(proposed)
    # Values are read closely, and rounding is measured, only for the columns that need it.
    is_read, is_rounded = np.zeros((2, indices.size), bool)

    @functools.cache
    def slope(column: int, is_disputed: bool) -> Slope:
        return derivative.settle(
            at,
            unit(at.size, indices[column]),
            reach=reach,
            where=lambda row: f"{name(int(indices[row]))} and {name(int(indices[column]))}",
            claimed=proposed[:, column] if is_disputed else None,
            known=both[column],
            entries=indices,
        )

    @functools.cache
    def rounding_in(column: int) -> np.ndarray:
        return derivative.rounding(at, unit(at.size, indices[column]))[indices]

    def fill_in() -> list[Slope]:
        is_disputed = is_read & ~is_agreed.all(axis=1)
        slopes = [slope(column, flag) for column, flag in enumerate(is_disputed.tolist())]
        jacobian = np.array([slope.value for slope in slopes])
        slack = np.array([slope.slack for slope in slopes])
        for column in np.flatnonzero(is_rounded).tolist():
            slack[column] += rounding_in(column)
        # An entry that does not exist leaves its partner with nothing to agree with.
        sides.true[block] = jacobian + 0 * jacobian.T
        sides.scale[block] = np.fmax(np.abs(jacobian), np.abs(jacobian.T))
        sides.allowance[block] = slack + slack.T
        return slopes

    def is_blind(slopes: list[Slope]) -> np.ndarray:
        rows = zip(slopes, sides.scale[block], sides.allowance[block], strict=True)
        blind = np.array(
            [slope.is_blind(size, room, sides.tolerance) for slope, size, room in rows]
        )
        return blind & ~np.eye(indices.size, dtype=bool) & ~sides.differs(block)

    def worst_pair(bound: float = 0.0) -> list[int]:
        """Of those whose gap is beyond `bound`. Empty if none differs."""
        fill_in()
        sides.allowance[block] += bound
        worst = worst_of(sides.errors(block), sides.gaps(block))
        return list(divmod(worst, indices.size)) if sides.differs(block).any() else []

    if math.isfinite(most_rounding):
        gross = max(most_rounding, _GROSS * np.nan_to_num(np.abs(proposed)).max())
        while pair := worst_pair(gross):
            if is_read[pair].all():
                return
            is_read[pair] = True
    while pair := worst_pair():
        if is_rounded[pair].all():
            return
        is_rounded[pair] |= is_read[pair].all()
        is_read[pair] = True
    # No pair stands out, so every column must vouch for the symmetry.
    is_read[:] = True
    if is_blind(fill_in()).any() or sides.differs(block).any() or is_rounded.any():
        is_rounded[:] = True
        sides.is_open[block] = is_blind(fill_in())
