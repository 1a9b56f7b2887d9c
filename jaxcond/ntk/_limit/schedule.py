"""The steps that compute a graph's kernel, in order, with repeated layers rolled into loops.

Unrolled, XLA recomputes all earlier layers inside each later one, and compiles every copy.
"""

import collections
import dataclasses
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np

from ..._device.precision import is_concrete
from .graph.kernel_steps import kernel_recipe
from .graph.plain import Function, Input
from .graph.requests import Between, Index, Prepared, Recipe, Request, Value
from .graph.signals import Activation, Node, Patches
from .graph.value_steps import value_recipe

_LONGEST_PERIOD = 1000


class Form(NamedTuple):
    """What a step gives. With `positions` it is a tile, and without a value of each example."""

    positions: tuple[int, int] | None = None
    full: bool = False
    own: bool = True
    as_gap: bool = False
    value: Any = None


class Step(NamedTuple):
    """A `Recipe` with the places of earlier steps' results. In a loop, `~place` is the result
    of the round before, which starts as the result at `place`."""

    function: Function
    form: Form
    ones: tuple[int, ...]
    twos: tuple[int, ...]
    inputs: tuple[int, ...]

    @property
    def needs(self) -> tuple[int, ...]:
        return *self.ones, *self.twos, *self.inputs


class Stretch(NamedTuple):
    """Steps whose results have the places from `start` on, run `repeats` times.

    If it `is_fenced`, XLA must not fuse it with what follows, which reads only its `exports`.
    """

    start: int
    steps: tuple[Step, ...]
    repeats: int
    exports: tuple[int, ...] = ()
    is_fenced: bool = False


@final
@dataclasses.dataclass(frozen=True)
class Schedule:
    """Place 0 holds each example's number, and the next ones its arrays."""

    stretches: tuple[Stretch, ...]
    output: int

    def entries(self, *, own: bool) -> int:
        """The most pairs of positions in one tile."""
        forms = (step.form for stretch in self.stretches for step in stretch.steps)
        sizes = [form.positions for form in forms if form.positions and form.own == own]
        return max((first * second for first, second in sizes), default=1)

    @property
    def crosses_positions(self) -> bool:
        return any(
            step.form.full and not step.form.own
            for stretch in self.stretches
            for step in stretch.steps
        )


def schedule_of(output: Node, arrays: int) -> tuple[Schedule, list[list[Any]]]:
    """Also each step's numbers, stacked in a loop. They are arguments, and so compile nothing."""
    target = Between(output, output, full=False, own=False)
    recipes = _recipes(target)
    # By the part of the graph, so that all that one layer needs is together.
    order = sorted(recipes, key=lambda request: request.serial)
    first = 1 + arrays
    places = {request: place for place, request in enumerate(order, first)}

    def place_of(request: Request) -> int:
        return places[request] if (given := _given(request)) is None else given

    steps, numbers = [], []
    for request in order:
        function, own_numbers, *needs = recipes[request]
        ones, twos, inputs = (tuple(map(place_of, each)) for each in needs)
        steps.append(Step(function, _form(request, recipes[request]), ones, twos, inputs))
        numbers.append(own_numbers)
    loops = _Loops(steps, numbers, first)
    stretches, start, waiting = [], first, first
    while start < first + len(steps):
        if loop := loops.at(start):
            stretches += [*loops.singles(waiting, start, order), loop]
            start = waiting = start + len(loop.steps) * loop.repeats
        else:
            start += 1
    stretches += loops.singles(waiting, start, order)
    return Schedule(tuple(stretches), places[target]), [
        loops.numbers_of(each) for each in stretches
    ]


def _given(request: Request) -> int | None:
    if isinstance(request, Value) and isinstance(request.plain.source, Input):
        return 1 + request.plain.source.number
    return 0 if isinstance(request, Index) else None


def _recipes(target: Request) -> dict[Request, Recipe]:
    """Every request that is needed, each after those that it needs."""
    opened: dict[Request, Recipe] = {}
    done: dict[Request, Recipe] = {}
    waiting = [target]
    while waiting:
        request = waiting[-1]
        if request in opened or _given(request) is not None:
            if waiting.pop() in opened:
                done.setdefault(request, opened[request])
            continue
        found = kernel_recipe(request) if isinstance(request, Between) else value_recipe(request)
        opened[request] = found
        waiting += [*found.twos, *found.ones, *found.inputs]
    return done


def _form(request: Request, found: Recipe) -> Form:
    if isinstance(request, Between):
        sizes = request.one.size, request.two.size if request.full else 1
        return Form(sizes, request.full, request.own, request.as_gap)
    subject = next(iter(vars(request).values()))
    shape = (subject.shape, subject.dtype) if isinstance(request, Value) else subject.size
    # What a rule prepares has a structure of its own.
    rule = (
        (found.function, jax.tree.structure(found.numbers))
        if isinstance(request, Prepared)
        else None
    )
    return Form(value=(type(request), shape, rule))


class _Loops:
    """Finds runs of like layers in a list of steps, whose places begin at `first`."""

    def __init__(self, steps: list[Step], numbers: list[Any], first: int):
        self.steps, self.numbers = dict(enumerate(steps, first)), dict(enumerate(numbers, first))
        self.first = first
        kinds: dict[Any, int] = {}
        self.kinds, self.last_use = {}, collections.defaultdict(lambda: first + len(steps))
        for place, step in self.steps.items():
            leaves, structure = jax.tree.flatten(self.numbers[place])
            shapes = tuple((jnp.shape(leaf), getattr(leaf, "dtype", float)) for leaf in leaves)
            kind = step.function, step.form, len(step.needs), structure, shapes
            self.kinds[place] = kinds.setdefault(kind, len(kinds))
            self.last_use.update(dict.fromkeys(step.needs, place))

    def at(self, start: int) -> Stretch | None:
        periods = range(1, min(_LONGEST_PERIOD, len(self.steps) // 2) + 1)
        likely = [
            period for period in periods if self.kinds.get(start + period) == self.kinds[start]
        ]
        best = None
        for period in likely:
            # A multiple of a period that was found covers no more.
            if best and (period % len(best.steps) == 0 and period < len(best.steps) * best.repeats):
                continue
            loop = self._loop(start, period)
            if loop and (not best or period * loop.repeats > len(best.steps) * best.repeats):
                best = loop
        return best

    def _loop(self, start: int, period: int) -> Stretch | None:
        body = range(start, start + period)
        if not all(self.kinds.get(place + period) == self.kinds[place] for place in body):
            return None
        if not any(self.steps[place].form.positions for place in body):
            return None
        moves = {
            place: [
                later - earlier
                for earlier, later in zip(
                    self.steps[place].needs, self.steps[place + period].needs, strict=True
                )
            ]
            for place in body
        }
        carried = set()
        for place in body:
            for need, move in zip(self.steps[place].needs, moves[place], strict=True):
                if (
                    move == period
                    and start - period <= need < start
                    and need in self.steps
                    and self.steps[need].form == self.steps[need + period].form
                ):
                    carried.add(need)
                elif move != (period if need >= start else 0):
                    return None
        repeats = 0
        while self._goes_on(body, moves, repeats, carried):
            repeats += 1
            # What leaves the loop must come from its last round.
            if any(
                self.last_use[place + (repeats - 1) * period] >= start + (repeats + 1) * period
                for place in body
            ):
                break
        if repeats < 2:
            return None

        def marked(place: int) -> Step:
            step, own = self.steps[place], iter(moves[place])
            ones, twos, inputs = (
                tuple(~need if next(own) and need < start else need for need in needs)
                for needs in (step.ones, step.twos, step.inputs)
            )
            return step._replace(ones=ones, twos=twos, inputs=inputs)

        return Stretch(start, tuple(map(marked, body)), repeats, tuple(sorted(carried)))

    def _goes_on(
        self, body: range, moves: dict[int, list[int]], round_: int, carried: set[int]
    ) -> bool:
        """Whether this round is like the first, and only what is carried outlives it."""
        shift = round_ * len(body)
        for place in body:
            if self.kinds.get(place + shift) != self.kinds[place]:
                return False
            needs = zip(self.steps[place].needs, moves[place], strict=True)
            if self.steps[place + shift].needs != tuple(
                need + round_ * move for need, move in needs
            ):
                return False
            if (
                self.last_use[place + shift] >= body.stop + shift
                and place - len(body) not in carried
            ):
                return False
        return True

    def singles(self, start: int, stop: int, order: list[Request]) -> list[Stretch]:
        """Steps outside loops, with a fence between one activation and the next."""
        cuts, has_bent = [start], False
        for place in range(start, stop):
            request = order[place - self.first]
            if isinstance(request, Between) and not request.own:
                if isinstance(request.one, Activation) and request.as_gap:
                    cuts += [place] * has_bent
                    has_bent = True
                has_bent &= not isinstance(request.one, Patches)
        stretches = []
        for begin, end in zip(cuts, [*cuts[1:], stop], strict=True):
            steps = tuple(self.steps[place] for place in range(begin, end))
            exports = tuple(
                p
                for p in range(begin, end)
                if self.last_use[p] >= end and not self.steps[p].form.own
            )
            stretches += [Stretch(begin, steps, 1, exports, end < stop)] * bool(steps)
        return stretches

    def numbers_of(self, stretch: Stretch) -> list[Any]:
        period = len(stretch.steps)
        places = range(stretch.start, stretch.start + period)
        if stretch.repeats == 1:
            return [self.numbers[place] for place in places]

        def stack(*each: Any) -> Any:
            is_host = is_concrete(each) and not any(isinstance(leaf, jax.Array) for leaf in each)
            return np.stack(each) if is_host else jnp.stack(each)

        rounds = [
            [self.numbers[place + n * period] for place in places] for n in range(stretch.repeats)
        ]
        return jax.tree.map(stack, *rounds)
