"""Running a schedule: once over the examples, and then over each tile of pairs."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from ..._device.precision import is_floating
from .rules.base import Block, Pairs
from .schedule import Form, Schedule, Step, Stretch

# For each stretch and each of its steps, what the pairs need of an example. Examples come last.
Sides = list[list[PyTree]]
Results = dict[int, Any]


def _cast(tree: PyTree, dtype: Any) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.astype(dtype) if is_floating(leaf) else leaf, tree)


def _tile(step: Step, numbers: Any, ones: Any, twos: Any, inputs: list, like: Any) -> Any:
    """`like` has the shape of the rows and columns, and the dtype."""
    ones = jax.tree.map(lambda array: jnp.expand_dims(array, -3), ones)
    twos = jax.tree.map(lambda array: jnp.expand_dims(array, -4 if step.form.full else -3), twos)
    parts = step.function(*numbers, *ones, *twos, *inputs)
    return _filled(step.form, like, *parts)


def _filled(form: Form, like: Any, *parts: Any) -> Block | Pairs:
    shape = *(form.positions or ()), *like.shape
    kind = Pairs if form.as_gap else Block
    return kind(*(jnp.broadcast_to(jnp.asarray(part, like.dtype), shape) for part in parts))


def _run(
    stretch: Stretch,
    results: Results,
    items: list,
    apply: Callable[[Step, Any, Results], tuple[Any, Any]],
    is_mine: Callable[[Form], bool],
) -> list:
    """Adds the stretch's results. `apply` gives a step's result, and something to collect."""

    def one_round(known: Results, items: list) -> list:
        collected = []
        for place, (step, item) in enumerate(zip(stretch.steps, items, strict=True), stretch.start):
            known[place], extra = apply(step, item, known)
            collected.append(extra)
        return collected

    if stretch.repeats == 1:
        return one_round(results, items)
    period = len(stretch.steps)
    carried = [
        place
        for place in stretch.exports
        if is_mine(stretch.steps[place + period - stretch.start].form)
    ]

    def body(carry: list, items: list) -> tuple[list, list]:
        known = results | {~place: value for place, value in zip(carried, carry, strict=True)}
        collected = one_round(known, items)
        return [known[place + period] for place in carried], collected

    last, collected = jax.lax.scan(
        body, [results[place] for place in carried], items, stretch.repeats
    )
    results.update(
        {
            place + period * stretch.repeats: value
            for place, value in zip(carried, last, strict=True)
        }
    )
    return collected


def sides_of(
    schedule: Schedule, dtype: Any, numbers: list, index: Int[Array, " n"], arrays: list[Array]
) -> Sides:
    like = jax.ShapeDtypeStruct((1, len(index)), dtype)

    def apply(step: Step, numbers: Any, known: Results) -> tuple[Any, Any]:
        sides = [[known[place] for place in places] for places in (step.ones, step.twos)]
        if not step.form.own:
            return None, (sides[0], None if step.ones == step.twos else sides[1])
        inputs = [known[place] for place in step.inputs]
        if step.form.positions is None:
            return _cast(step.function(*numbers, *inputs), dtype), None
        ones, twos = jax.tree.map(lambda array: array[..., None, :], sides)
        return _tile(step, numbers, ones, twos, inputs, like), None

    given = _cast([index[None], *(jnp.moveaxis(array, 0, -1) for array in arrays)], dtype)
    results = dict(enumerate(given))
    return [
        _run(stretch, results, own, apply, lambda form: form.own)
        for stretch, own in zip(schedule.stretches, numbers, strict=True)
    ]


def tile_of(
    schedule: Schedule, numbers: list, ones: Sides, twos: Sides, like: Any, always: Array
) -> Block:
    """The output's kernels. Both sides end in two axes, which broadcast to the shape of `like`.

    `always` is a traced true. XLA cannot fuse across a branch on it.
    """

    def apply(step: Step, item: Any, known: Results) -> tuple[Any, None]:
        if step.form.own:
            return None, None
        numbers, (first, _), (same, second) = item
        inputs = [known[place] for place in step.inputs]
        return _tile(step, numbers, first, same if second is None else second, inputs, like), None

    def exports(stretch: Stretch, items: list) -> Results:
        known = dict(results)
        _run(stretch, known, items, apply, lambda form: not form.own)
        return {place: known[place] for place in stretch.exports}

    def undefined(stretch: Stretch) -> Results:
        forms = {place: stretch.steps[place - stretch.start].form for place in stretch.exports}
        return {place: _filled(form, like, jnp.nan, jnp.nan) for place, form in forms.items()}

    results: Results = {}
    for stretch, *parts in zip(schedule.stretches, numbers, ones, twos, strict=True):
        items = [
            None if step.form.own else item
            for step, item in zip(stretch.steps, zip(*parts, strict=True), strict=True)
        ]
        if stretch.is_fenced:
            results |= jax.lax.cond(
                always,
                functools.partial(exports, stretch, items),
                functools.partial(undefined, stretch),
            )
        else:
            _run(stretch, results, items, apply, lambda form: not form.own)
    return Block(*(part[0, 0] for part in results[schedule.output]))
