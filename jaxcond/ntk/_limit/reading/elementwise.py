"""Elementwise operations: functions of one signal, and sums and products of several."""

import dataclasses
import string
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.core import primitives

from ..graph.algebra import add, level, multiply, per_part, scale, spread, take, weigh
from ..graph.plain import NoRule, Plain
from ..graph.signals import Atom, Level, Mask, Node
from .context import AbstractReader, result_shape
from .formulas import Expression, base_of, number_like
from .layout import Layout, broadcast_together
from .values import Parameter, Signal, Value, is_flat, number_of, per_position, usable
from .weights import per_unit

_SUMS = (primitives.add_p, primitives.add_jaxvals_p, primitives.sub_p)


def read_elementwise(reader: AbstractReader, equation: core.JaxprEqn, inputs: list[Value]) -> Value:
    primitive, shape = equation.primitive, result_shape(equation)
    signals = [value for value in inputs if isinstance(value, Signal)]
    if primitive is primitives.select_n_p and (choice := number_of(inputs[0])) is not None:
        return inputs[1 + int(choice)]
    layout = broadcast_together([signal.layout for signal in signals], shape)
    if (
        expression := expression_of(equation.primitive, equation.params, inputs, layout)
    ) is not None:
        return expression
    if (
        primitive is primitives.select_n_p
        and not isinstance(inputs[0], Signal)
        and len(inputs) == 3
    ):
        return reader.call(_as_sum_of_cases, *inputs)
    if primitive is primitives.div_p and not isinstance(inputs[1], Signal):
        return reader.call(
            lambda signal, divisor: signal * (1 / divisor), inputs[0], usable(inputs[1])
        )
    if primitive not in (*_SUMS, primitives.mul_p):
        raise NoRule("is a nonlinear function of more than one signal, parameter or input")
    is_swapped = not isinstance(inputs[0], Signal)
    signal, other = inputs[::-1] if is_swapped else inputs
    assert isinstance(signal, Signal)
    node = signal.broadcast(layout).node
    if primitive is primitives.mul_p:
        return Signal(_times(reader, node, other, layout), layout)
    terms = [node, as_node(reader, other, layout, node)]
    first, second = terms[::-1] if is_swapped else terms
    return Signal(add(first, scale(second, -1.0 if primitive is primitives.sub_p else 1.0)), layout)


def expression_of(
    operation: Any, params: dict, inputs: list[Value], layout: Layout
) -> Signal | None:
    """The result, if all that varies among the inputs is a function of one and the same signal."""
    signals = [value for value in inputs if isinstance(value, Signal)]
    bases = {base_of(signal.content) for signal in signals}
    if len(bases) > 1 or any(signal.layout != signals[0].layout for signal in signals):
        return None
    arguments = []
    for value in inputs:
        if isinstance(value, Signal):
            arguments.append(value.content)
        elif (number := number_of(value)) is not None:
            arguments.append(number_like(number, value.dtype))
        else:
            return None
    first = signals[0]
    is_cast = operation is primitives.convert_element_type_p and all(
        jnp.issubdtype(dtype, jnp.floating) for dtype in (first.dtype, params["new_dtype"])
    )
    adds_nothing = operation in _SUMS and number_of(inputs[1]) == 0
    if not (is_cast or adds_nothing):
        expression = Expression(operation, tuple(params.items()), tuple(arguments), bases.pop())
        first = dataclasses.replace(first, content=expression)
    return first.broadcast(layout)


def _as_sum_of_cases(is_second: Any, first: Any, second: Any) -> Any:
    return first * ~is_second + second * is_second


def _fixed(value: Value, layout: Layout) -> Plain | None:
    """As plain numbers, unless it is random for each unit."""
    if isinstance(value, Parameter):
        is_fixed = not value.is_trained and is_flat(value.as_plain(), layout)
        return (
            value.as_plain()
            if is_fixed and (layout.width > 1 or not value.source.declared)
            else None
        )
    if isinstance(value, Plain) and not (value.coin and not is_flat(value, layout)):
        return usable(value)
    return None


def as_node(reader: AbstractReader, value: Value, layout: Layout, beside: Node) -> Node:
    """A term of a sum, as a signal with this layout."""
    if isinstance(value, Signal):
        return value.broadcast(layout).node
    if (plain := _fixed(value, layout)) is not None:
        if plain.number is not None:
            return spread(level(float(plain.number)), layout.size)
        return Level((), layout.size, per_position(plain, layout))
    if isinstance(value, Plain):
        return _mask(reader, value, layout)
    node, mean = per_unit(reader, value, layout, "added", beside)
    return add(node, spread(level(mean), layout.size))


def _times(reader: AbstractReader, node: Node, other: Value, layout: Layout) -> Node:
    if (plain := _fixed(other, layout)) is not None:
        return weigh(node, per_position(plain, layout))
    if not isinstance(other, Parameter):
        return multiply(as_node(reader, other, layout, node), node)
    gain, mean = per_unit(reader, other, layout, "multiplied", node)
    if not other.is_trained and gain.is_null:
        return scale(node, mean)
    return per_part(
        lambda g, x: add(scale(x, mean), multiply(g, x)) if mean else multiply(g, x), gain, node
    )


def _key_numbers(key: Any) -> Any:
    return jax.random.key_data(key).reshape(-1, 1)


def _mask(reader: AbstractReader, plain: Plain, layout: Layout) -> Node:
    assert plain.coin is not None
    own = Layout(() if flat else axis for axis, flat in zip(layout, plain.flat_axes, strict=True))
    if own.width != layout.width:
        raise NoRule("drops whole groups of units at once, and so treats the units unequally")
    coin = plain.coin._replace(key=reader.call(_key_numbers, plain.coin.key))
    atom = Atom.of(reader.uses.draw_named(plain.coin.key), layout.width)
    return take(
        Mask((), own.size, atom, coin), np.broadcast_to(own.positions(), layout.collapsed).ravel()
    )


def times_plain(
    reader: AbstractReader, parameter: Parameter, plain: Plain, shape: tuple[int, ...]
) -> Value:
    """`w * x` with more entries than `x` has: weights that each read one number."""
    axes = range(len(shape))
    own = [
        [a for a in axes if parameter.varies(a)],
        [a for a in axes if plain.shape and plain.shape[a] > 1],
    ]
    kept = sorted({*own[0], *own[1]})
    first, second, result = (
        "".join(string.ascii_letters[a] for a in each) for each in (*own, kept)
    )

    def as_contraction(*arrays: Any) -> Any:
        cuts = (
            tuple(slice(None) if a in each else 0 for a in range(array.ndim))
            for array, each in zip(arrays, own, strict=True)
        )
        product = jnp.einsum(
            f"{first},{second}->{result}",
            *(array[cut] for array, cut in zip(arrays, cuts, strict=True)),
        )
        return jax.lax.broadcast_in_dim(product, shape, kept)

    return reader.call(as_contraction, parameter, plain)
