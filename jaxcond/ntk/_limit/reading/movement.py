"""Operations that only move a signal's entries: views, slices, padding and joining."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.core import primitives

from ..graph.algebra import add, join, level, parts_of, spread
from ..graph.plain import NoRule
from ..graph.signals import Flattened, Node
from .context import AbstractReader, Handler, result_shape
from .elementwise import as_node
from .layout import Layout, position_axis, wide_axis
from .values import Signal, Value, number_of, usable
from .weights import features_of


def _signal(inputs: list[Value]) -> Signal:
    if not isinstance(inputs[0], Signal) or any(isinstance(value, Signal) for value in inputs[1:]):
        raise NoRule("has no rule for a wide signal in this place")
    return inputs[0]


def _reshape(_: AbstractReader, equation: core.JaxprEqn, inputs: list[Value]) -> Value:
    signal = _signal(inputs)
    if equation.primitive is primitives.reshape_p and equation.params["dimensions"]:
        signal = signal.transposed(equation.params["dimensions"])
    return dataclasses.replace(signal, layout=signal.layout.reshaped(result_shape(equation)))


def _transpose(_: AbstractReader, equation: core.JaxprEqn, inputs: list[Value]) -> Value:
    return _signal(inputs).transposed(equation.params["permutation"])


def _broadcast(_: AbstractReader, equation: core.JaxprEqn, inputs: list[Value]) -> Value:
    return _signal(inputs).with_new_axes(
        equation.params["shape"], equation.params["broadcast_dimensions"]
    )


def along(signal: Signal, axis: int, index: np.ndarray) -> Signal:
    """The entries at `index` along one axis, and 0 where that is −1."""
    layout = signal.layout
    if np.array_equal(index, np.arange(layout.shape[axis])):
        return signal
    if not len(index):
        raise NoRule("gives an empty array")
    if len(layout[axis]) > 1:
        raise NoRule("picks entries of an axis that holds both units and positions")
    if layout.is_wide(axis):
        new = layout.replaced(axis, wide_axis(len(index)))
        return signal.moved(new, layout.positions(), layout.units().take(index, axis))
    is_zero = np.expand_dims(index < 0, [each for each in range(len(layout)) if each != axis])
    positions = np.where(is_zero, -1, layout.positions().take(index, axis))
    return signal.moved(layout.replaced(axis, position_axis(len(index))), positions)


def _slice(_: AbstractReader, equation: core.JaxprEqn, inputs: list[Value]) -> Value:
    signal, params = _signal(inputs), equation.params
    steps = params["strides"] or [1] * len(signal.shape)
    for axis, bounds in enumerate(
        zip(params["start_indices"], params["limit_indices"], steps, strict=True)
    ):
        signal = along(signal, axis, np.arange(*bounds))
    return signal


def _reverse(_: AbstractReader, equation: core.JaxprEqn, inputs: list[Value]) -> Value:
    signal = _signal(inputs)
    for axis in equation.params["dimensions"]:
        signal = along(signal, axis, np.arange(signal.shape[axis])[::-1])
    return signal


def _pad(reader: AbstractReader, equation: core.JaxprEqn, inputs: list[Value]) -> Value:
    signal = _signal(inputs)
    if number_of(inputs[1]) != 0:
        raise NoRule("pads with something other than 0")
    for axis, (before, after, between) in enumerate(equation.params["padding_config"]):
        length = signal.shape[axis]
        if signal.layout.is_wide(axis) and (before > 0 or after > 0 or between):
            if between or min(before, after) < 0:
                raise NoRule("puts zeros between the units")
            signal = reader.call(_with_zeros(axis, before, after), signal)
            continue
        places = before + np.arange(length) * (between + 1)
        index = np.full(places[-1] + 1 + after, -1)
        inside = (places >= 0) & (places < len(index))
        index[places[inside]] = np.arange(length)[inside]
        signal = along(signal, axis, index)
    return signal


def _with_zeros(axis: int, before: int, after: int) -> Callable[[Any], Any]:
    def padded(array: Any) -> Any:
        first, last = (
            jnp.zeros((*array.shape[:axis], n, *array.shape[axis + 1 :]), array.dtype)
            for n in (before, after)
        )
        return jnp.concatenate([first, array, last], axis)

    return padded


def _concatenate(reader: AbstractReader, equation: core.JaxprEqn, inputs: list[Value]) -> Value:
    axis = equation.params["dimension"]
    pieces = [value for value in inputs if value.shape[axis]]
    signals = [value for value in pieces if isinstance(value, Signal)]
    rests = {signal.layout.replaced(axis, ()) for signal in signals}
    if len(rests) > 1:
        raise NoRule("joins the units of one signal to the positions of another")
    if any(signal.layout.is_wide(axis) for signal in signals):
        return _join_units(pieces, rests.pop(), axis)
    rest, total = rests.pop(), result_shape(equation)[axis]
    starts = itertools.accumulate((piece.shape[axis] for piece in pieces), initial=0)
    terms = []
    for piece, start in zip(pieces, starts, strict=False):
        length = piece.shape[axis]
        own = rest.replaced(axis, position_axis(length))
        index = np.full(total, -1)
        index[start : start + length] = np.arange(length)
        terms.append(along(Signal(as_node(reader, piece, own, signals[0].node), own), axis, index))
    return Signal(add(*(term.node for term in terms)), terms[0].layout)


def _join_units(pieces: list[Value], rest: Layout, axis: int) -> Signal:
    if rest.width > 1 and any(rest.is_wide(other) for other in range(axis)):
        raise NoRule("joins units inside each group or head, and so treats the units unequally")
    others = [other for other in range(len(rest)) if other != axis]
    parts: list[tuple[Node, int]] = []
    for piece in pieces:
        width = piece.shape[axis] * rest.width
        if isinstance(piece, Signal):
            parts += _flattened(piece, axis, others)
        elif number_of(piece) is not None:
            parts.append((spread(level(float(number_of(piece))), rest.size), width))
        elif rest.width == 1:
            parts.append((features_of(usable(piece), [axis], others), width))
        else:
            raise NoRule("joins inputs to each group of units")
    total = sum(piece.shape[axis] for piece in pieces)
    return Signal(join(parts), rest.replaced(axis, wide_axis(total)))


def _flattened(signal: Signal, axis: int, others: list[int]) -> list[tuple[Node, int]]:
    """Its parts and their widths, with any positions along the axis counted as units."""
    merged, width = signal.layout.collapsed[axis], signal.layout.width
    if merged == 1:
        return [(signal.node, width)]
    parts = parts_of(signal.transposed([*others, axis]).node, width)
    return [(Flattened((node,), node.size // merged, merged), own * merged) for node, own in parts]


def _split(array: Any, *, sizes: Any, axis: int) -> list[Any]:
    bounds = itertools.pairwise(itertools.accumulate(map(int, sizes), initial=0))
    return [jax.lax.slice_in_dim(array, start, end, axis=axis) for start, end in bounds]


def _tile(array: Any, *, reps: Any) -> Any:
    for axis, count in enumerate(reps):
        array = jnp.concatenate([array] * count, axis) if count > 1 else array
    return array


# Operations that are written in terms of the ones above, for parameters too.
COMPOSITES: dict[core.Primitive, Callable[..., Any]] = {
    jax.lax.split_p: _split,
    jax.lax.tile_p: _tile,
    jax.lax.stack_p: lambda *arrays, axis: jnp.concatenate(
        [jnp.expand_dims(a, axis) for a in arrays], axis
    ),
    jax.lax.unstack_p: lambda array, *, axis: [
        jax.lax.index_in_dim(array, index, axis, keepdims=False)
        for index in range(array.shape[axis])
    ],
}

HANDLERS: dict[core.Primitive, Handler] = {
    primitives.reshape_p: _reshape,
    primitives.squeeze_p: _reshape,
    primitives.transpose_p: _transpose,
    primitives.broadcast_in_dim_p: _broadcast,
    primitives.slice_p: _slice,
    primitives.rev_p: _reverse,
    primitives.pad_p: _pad,
    primitives.concatenate_p: _concatenate,
}
