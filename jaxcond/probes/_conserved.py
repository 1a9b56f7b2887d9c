import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import ArrayLike, Float, PRNGKeyArray, PyTree

from .._device.memory import require_memory
from .._device.precision import float64_scope
from .._input.validation import host_generator, key_or_default
from ..report import Report
from ._comparison import BYTES_PER_ENTRY, Comparison
from ._flow import TIME, checked_times, follow
from ._function import Function
from ._slopes import Derivative
from ._solves import Field
from ._vectors import Point, reach_of

_EARLY_TIMES, _LATE_TIMES = (0.0, 0.37, 1.13), np.geomspace(3.1, 9.7e5, 24)
_STEPS, _STEPS_TO_A_GIVEN_TIME, _FEWEST_STEPS = 2000, 20_000, 8
# Large states get fewer steps, so that a path holds about this many numbers.
_PATH_NUMBERS = 2**22
_SEPARATE_COORDINATES, _GROUPS = 16, 6
# Terms are sized over this many steps, since each passes through zero now and then.
_WINDOW = 7
_DIFFERENCED, _SUSPECTS, _JUMPS, _HALVINGS = 8, 64, 4, 40
_LOST = 1e-5
_CALLS_PER_STEP = 8


@np.errstate(all="ignore")
def conserved(
    quantity: Callable[[PyTree], PyTree],
    field: Field,
    state: PyTree,
    *,
    times: Float[ArrayLike, " times"] | None = None,
    tolerance: float | None = None,
    key: PRNGKeyArray | None = None,
) -> Report:
    """Checks that a quantity, such as an energy, stays constant under a differential equation.

    The equation is d(state)/dt = `field(t, state)`, and the probe solves it itself. The quantity's
    rate of change is Σᵢ ∂quantity/∂stateᵢ · fieldᵢ. That rate is taken at `state`, at three points
    within 5% of it, and at every step of the solution.

    The report's `error` is the largest rate, as a share of the smallest of the terms that should
    cancel in it. A rate within its own rounding passes.

    **Arguments:**

    - `quantity`: a function of the state that returns an array or a pytree. Each entry must stay
      constant. JAX must be able to trace it, and `field` too.
    - `field`: `field(t, state)` returns the state's rate of change, as a pytree like the state.
    - `state`: where the solution starts, an array or any pytree.
    - `times`: the solution runs from the earliest of these to the latest. By default it takes up to
      2000 adaptive steps from t = 0. The report's claim says how far it went.
    - `tolerance`: the largest error that still holds. The default is √ε of the coarsest dtype in
      `state` and the functions: 3.5e-4 for float32, and 1.5e-8 for float64.
    - `key`: the random key for the nearby points. By default a fixed one.

    **Returns:**

    A `Report` whose `details` are `ComparisonDetails`.

    **Example:**

    ```python
    import jax.numpy as jnp
    from jaxcond import probes


    def spring(t, state):
        return jnp.array([state[1], -state[0]])


    report = probes.conserved(lambda v: v @ v, spring, jnp.array([1.0, 2.0]), times=[0.0, 3.0])
    print(report.verdict)  # holds
    ```
    """
    point, generator = Point.of("state", state), host_generator(key_or_default(key))
    moments = np.unique(_EARLY_TIMES if times is None else checked_times(times)).astype(np.float64)
    with float64_scope():
        calls = _CALLS_PER_STEP * _step_count(_STEPS, point.vector.size)
        measure = Function.of("quantity(state)", quantity, point, calls=calls)
        flow = Function.of("field(t, state)", field, TIME, point, like=point.layout, calls=calls)
        layout, others = measure.programs.layout, (point.dtype, flow.programs.dtype)
        derivative = Derivative(measure, ("forward", "transposed", "reverse"), tolerance, *others)

        size = max(point.vector.size, layout.size)
        end = moments[-1] if times is not None and moments.size > 1 else math.inf
        steps = _step_count(_STEPS if end == math.inf else _STEPS_TO_A_GIVEN_TIME, size)
        needed = BYTES_PER_ENTRY * size * (steps + 4 * moments.size)
        require_memory(needed, "Following the flow", "Give fewer `times`.", on_host=True)
        path, is_cut_short = follow(flow, point.vector, moments[0], end, steps)
        nearby = point.with_neighbours(generator)
        places = [(t, at) for t in moments for at in nearby]
        if times is None:
            places += _late_places(flow, [nearby[-1], *(at for _, at in path)], generator)
        places = places[1:] + places[:1] + path
        sides = _compare_rates(derivative, flow, places, len(path), generator)
        tilt = derivative.settle(
            nearby[-1], nearby[-1] - nearby[-2], reach=reach_of(nearby[-1]), where=layout.coordinate
        )
        is_moving = any(flow(np.array([t]), at).any() for t, at in places)
    reached = path[-1][0] if path else moments[0]
    return sides.report(
        topic="conserved",
        claim=f"`quantity` is constant near `state`, and along the flow up to t = {reached:.4g}.",
        sides=("rate", "zero"),
        condition="conserved",
        remedy="The quantity changes along the flow. Look for a missing term or factor.",
        derivative=derivative,
        is_informative=is_moving and bool(tilt.value.any() or sides.scale.any()),
        vacuous="Near `state`, the field is zero or the quantity is flat. Choose another state.",
        unfinished=f"{steps:,} steps reached only t = {reached:.4g}. Give `times` that end sooner."
        if is_cut_short
        else "",
    )


def _step_count(most: int, size: int) -> int:
    return int(np.clip(_PATH_NUMBERS * most // (_STEPS * size), _FEWEST_STEPS, most))


def _late_places(
    flow: Function, states: list[np.ndarray], generator: np.random.Generator
) -> list[tuple[float, np.ndarray]]:
    """Times beyond the path, at states on it, where the field differs from that at t = 0."""
    picks = generator.integers(len(states), size=(_LATE_TIMES.size, 4 if len(states) > 100 else 1))
    places = [(t, states[pick]) for t, row in zip(_LATE_TIMES, picks, strict=True) for pick in row]
    return [(t, at) for t, at in places if np.any(flow(np.array([t]), at) != flow(np.zeros(1), at))]


def _compare_rates(
    derivative: Derivative,
    flow: Function,
    places: list[tuple[float, np.ndarray]],
    steps: int,
    generator: np.random.Generator,
) -> Comparison:
    """`places` ends with the user's own state, and the `steps` that follow it."""
    measure, own = derivative.function, len(places) - steps - 1
    dtype, tolerance = derivative.dtype, derivative.tolerance
    times, states = np.array([[t] for t, _ in places]), np.array([at for _, at in places])
    motions = np.array([flow(t, at) for t, at in zip(times, states, strict=True)])
    values = np.array([measure(at) for at in states])

    def reach(number: int) -> np.ndarray:
        nearby = states[max(number - _WINDOW // 2, 0) : number + _WINDOW // 2 + 1]
        return reach_of(np.fmax.reduce(np.abs(nearby)))

    def along(number: int, direction: np.ndarray) -> np.ndarray:
        found = derivative.along(states[number], direction, derivative.mode)
        if derivative.mode is None or not np.isfinite(found).all():
            return derivative.interval(states[number], direction, reach(number), found, found).value
        return found

    is_inside = np.asarray(np.isfinite(motions).all(axis=1) & np.isfinite(values).all(axis=1))

    def everywhere(weights: np.ndarray | float) -> np.ndarray:
        found = np.zeros(values.shape)
        for number in np.flatnonzero(is_inside).tolist():
            found[number] = along(number, weights * motions[number])
        return np.where(np.isfinite(found), found, 0)

    smallest, total = np.full(values.shape, np.inf), np.zeros(values.shape)
    for weights in _parts(np.abs(motions[is_inside]).max(axis=0, initial=0), generator):
        terms = _windowed(np.abs(everywhere(weights)))
        smallest, total = np.where(terms > 0, np.minimum(smallest, terms), smallest), total + terms

    def where(number: int, entry: int) -> str:
        place = "along the flow" if number >= own else "near `state`"
        return f"{measure.programs.layout.coordinate(entry)}, {place} at t = {times[number, 0]:.4g}"

    scale = np.where(total > 0, smallest, 0)
    sides = Comparison(everywhere(1.0), np.zeros(values.shape), scale.copy(), tolerance, where)
    if not is_inside[own]:
        sides.true[own] = np.nan

    def rounding(number: int) -> np.ndarray:
        inherited = flow.rounding((times[number], states[number]), dtype)
        return derivative.rounding(states[number], motions[number], inherited)

    def settle(number: int) -> bool:
        """Lets the values decide one place, and says whether the claim breaks there."""
        slope = derivative.settle(
            states[number],
            motions[number],
            reach=reach(number),
            where=lambda entry: where(number, entry),
            claimed=0.0,
            scale=scale[number],
        )
        is_known = np.isfinite(slope.value)
        sides.true[number] = np.where(is_known, slope.value, 0)
        sides.allowance[number] = np.where(is_known, slope.slack, 0)
        if sides.differs(number).any():
            sides.allowance[number] += rounding(number)
        is_seen[number] = is_known & ~slope.is_blind(total[number], 0.0, tolerance)
        is_settled[number] = True
        return bool(sides.differs(number).any())

    is_seen, is_settled = np.zeros(values.shape, bool), ~is_inside

    def suspects() -> Iterator[int]:
        """The places where rounding does not account for the rate, worst first."""
        errors = sides.errors().max(axis=1)
        for number in np.argsort(-errors)[: np.count_nonzero(errors > tolerance)]:
            sides.allowance[number] = rounding(number)
            if sides.differs(number).any():
                yield number

    inside = np.flatnonzero(is_inside)
    spread = inside[:: max(1, inside.size // (_DIFFERENCED if derivative.is_plain else _SUSPECTS))]
    if not any(map(settle, itertools.chain(itertools.islice(suspects(), _SUSPECTS), spread))):
        sides.is_open[own] = ~is_seen.any(axis=0)
        _add_jumps(sides, measure, times[own:, 0], states[own:], values[own:], total[own:], dtype)
        is_settled[own:] |= (sides.scale[own:] != scale[own:]).any(axis=1)
    sides.is_open |= sides.differs() & ~is_settled[:, None]
    return sides


def _windowed(sizes: np.ndarray) -> np.ndarray:
    """Each row's maximum with its neighbours. Whole rows at a time suit a large state."""
    largest = sizes.copy()
    for shift in range(1, _WINDOW // 2 + 1):
        np.fmax(largest[shift:], sizes[:-shift], out=largest[shift:])
        np.fmax(largest[:-shift], sizes[shift:], out=largest[:-shift])
    return largest


def _parts(speeds: np.ndarray, generator: np.random.Generator) -> list[np.ndarray]:
    """Weights that pick each coordinate, or groups of like speed. Their signs keep terms apart."""
    count = speeds.size if speeds.size <= _SEPARATE_COORDINATES else _GROUPS
    groups = np.argsort(np.argsort(speeds)) * count // speeds.size
    signs = generator.choice([-1.0, 1.0], speeds.size)
    return [signs * (groups == group) for group in range(count)]


def _add_jumps(
    sides: Comparison,
    measure: Function,
    times: np.ndarray,
    states: np.ndarray,
    values: np.ndarray,
    terms: np.ndarray,
    dtype: np.dtype,
) -> None:
    """A jump has no rate. It is a change between two steps that halving does not make smaller."""
    changes, spans = np.abs(np.diff(values, axis=0)), np.diff(times)[:, None]
    smooth = terms[1:] * spans
    excess = np.where(np.isfinite(changes) & (changes > 0), changes / smooth, 0)
    # A coordinate that has decayed below the solver's accuracy changes its sign at random.
    sizes = np.abs(states)
    is_lost = np.fmax(sizes[:-1], sizes[1:]) < _LOST * sizes.max(axis=0)
    excess[np.any(is_lost & (states[:-1] != states[1:]), axis=1)] = 0
    for flat in np.argsort(-excess, axis=None)[:_JUMPS]:
        step, entry = np.unravel_index(flat, excess.shape)
        if excess[step, entry] <= sides.tolerance:
            return
        ends = [(states[i], values[i, entry]) for i in (step, step + 1)]
        jump = change = changes[step, entry]
        for _ in range(_HALVINGS):
            middle = (ends[0][0] + ends[1][0]) / 2
            value = measure(middle)[entry]
            ends[int(abs(value - ends[0][1]) > abs(value - ends[1][1]))] = middle, value
            jump = abs(ends[1][1] - ends[0][1])
            if not jump > change / 2:
                break
        if change / 2 < jump < 2 * change and jump > measure.rounding([ends[0][0]], dtype)[entry]:
            index = step + 1 - len(times), entry
            sides.true[index], sides.allowance[index] = jump / spans[step, 0], 0
            sides.scale[index] = max(terms[step + 1, entry], jump / spans[step, 0])
