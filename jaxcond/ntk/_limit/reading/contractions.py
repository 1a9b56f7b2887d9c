"""Matrix products: with weights, with a plain matrix over the positions, and of two signals."""

import math
import string
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.core import primitives

from ..graph.plain import Function, NoRule
from ..graph.signals import Apart
from .context import AbstractReader, Handler
from .indexing import map_positions
from .layout import Layout, position_axis, wide_axis
from .plain_operations import compute
from .reductions import as_unscaled, mean_over_units, spread_over
from .values import Parameter, Signal, Value, usable
from .weights import apply_weights, as_parameter, distinct, is_random, summed_parts


class _Operand(NamedTuple):
    value: Any
    summed: tuple[int, ...]
    batch: tuple[int, ...]

    @property
    def free(self) -> tuple[int, ...]:
        used = *self.summed, *self.batch
        return tuple(axis for axis in range(len(self.value.shape)) if axis not in used)

    def count(self, axes: tuple[int, ...]) -> int:
        return math.prod(self.value.shape[axis] for axis in axes)


def _dot(reader: AbstractReader, equation: core.JaxprEqn, inputs: list[Value]) -> Value:
    left, right = map(_Operand, inputs, *equation.params["dimension_numbers"])
    signals = [operand for operand in (left, right) if isinstance(operand.value, Signal)]
    if len(signals) == 2:
        return _of_signals(reader, left, right)
    for data, other in ((left, right), (right, left)):
        if signals and data is not signals[0]:
            continue
        if isinstance(data.value, Signal):
            layout = data.value.layout
            sums_units = layout.pick(data.summed).width > 1
            is_narrow = (
                layout.width == 1
                and isinstance(other.value, Parameter)
                and (other.value.is_trained or other.value.source.declared)
            )
            weights = as_parameter(other.value) if sums_units or is_narrow else None
            if weights is None:
                result = _over_positions(data, other)
            else:
                result = _with_weights(reader, data, other._replace(value=weights))
        elif is_random(other.value, other.count(other.summed), other.count(other.free)):
            result = _with_weights(reader, data, other)
        else:
            continue
        # Both give the batch axes, those of the data, and then the other's.
        batch, middle = len(data.batch), len(data.batch) + len(data.free)
        swapped = [*range(batch), *range(middle, len(result.shape)), *range(batch, middle)]
        return result if data is left else result.transposed(swapped)
    return compute(equation, inputs)[0]


def _with_weights(reader: AbstractReader, data: _Operand, weights: _Operand) -> Signal:
    parameter, kept = weights.value, (*data.batch, *data.free)
    if isinstance(data.value, Signal):
        layout = data.value.layout
    else:
        layout = Layout(map(position_axis, data.value.shape))
    own_axes = [axis for axis in (*weights.free, *weights.summed) if parameter.shape[axis] > 1]
    if not all(map(parameter.varies, own_axes)):
        raise NoRule(f"uses one entry of `{parameter.source.name}` for many units")
    is_separate = [*map(parameter.varies, weights.batch), *[False] * len(data.free)]
    if any(
        layout.is_wide(axis) and not separate
        for axis, separate in zip(kept, is_separate, strict=True)
    ):
        raise NoRule(f"applies the same `{parameter.source.name}` to each of many groups of units")
    parts, outer = summed_parts(reader, data.value, data.summed, kept), layout.pick(kept)
    if outer.width > 1 and len(parts) > 1:
        raise NoRule("sums over groups of units that are not all of one kind")
    groups = Layout(
        axis if separate else () for axis, separate in zip(outer, is_separate, strict=True)
    )
    if groups.size > 1:
        labels = tuple(np.broadcast_to(groups.positions(), outer.collapsed).ravel().tolist())
        parts = [(Apart((node,), node.size, labels), share) for node, share in parts]
    result = Layout((*outer, *(wide_axis(parameter.shape[axis]) for axis in weights.free)))
    cells = distinct(parameter).transpose(*weights.batch, *weights.free, *weights.summed)
    fan_in = weights.count(weights.summed)
    is_unitwise = outer.width > layout.pick(data.summed).width
    node = apply_weights(
        reader, parameter, cells, parts, fan_in=fan_in, width=result.width, is_unitwise=is_unitwise
    )
    return Signal(node, result)


def _product(unit: Any, matrix: Any, *, numbers: Any, cut: tuple[int | None, ...]) -> Any:
    matrix = matrix[tuple(map(slice, cut))].astype(unit.dtype)
    return jax.lax.dot_general(unit, matrix, numbers, precision="highest")


def _over_positions(data: _Operand, other: _Operand) -> Signal:
    layout, matrix = data.value.layout, usable(other.value)
    cut: list[int | None] = [None] * len(matrix.shape)
    for own, axis in zip((*data.batch, *data.summed), (*other.batch, *other.summed), strict=True):
        if layout.is_wide(own):
            if own in data.summed or len(layout[own]) > 1 or not matrix.flat_axes[axis]:
                raise NoRule(
                    "multiplies the units by numbers that differ from unit to unit, and are not "
                    "random weights"
                )
            cut[axis] = 1
    result = Layout(
        (
            *layout.pick((*data.batch, *data.free)),
            *(position_axis(matrix.shape[a]) for a in other.free),
        )
    )
    numbers = (data.summed, other.summed), (data.batch, other.batch)
    return map_positions(
        data.value, result, Function.of(_product, numbers=numbers, cut=tuple(cut)), matrix
    )


def _of_signals(reader: AbstractReader, left: _Operand, right: _Operand) -> Value:
    one, two = (
        each.value.transposed([*each.batch, *each.free, *each.summed]) for each in (left, right)
    )
    letters = iter(string.ascii_letters)
    batch, first, second, summed = (
        "".join(next(letters) for _ in axes)
        for axes in (left.batch, left.free, right.free, left.summed)
    )
    units = left.value.layout.pick(left.summed).width
    if units == 1:

        def by_broadcasting(one: Any, two: Any) -> Any:
            start, middle = len(batch), len(batch + first)
            end = middle + len(second)
            product = jnp.expand_dims(one, range(middle, end)) * jnp.expand_dims(
                two, range(start, middle)
            )
            return product.sum(range(end, product.ndim))

        return reader.call(by_broadcasting, one, two)
    shared = [each.value.layout.pick((*each.batch, *each.summed)) for each in (left, right)]
    free = [each.value.layout.pick(each.free) for each in (left, right)]
    if shared[0] != shared[1] or free[0].width * free[1].width > 1:
        raise NoRule("multiplies two signals over axes that are not their units in both")
    layout = Layout((*shared[0][: len(batch)], *free[0], *free[1]))

    def arranged(means: Any) -> Any:
        means = means.reshape(*one.layout.collapsed, *two.layout.collapsed)
        formula = f"{batch}{first}{summed}{batch}{second}{summed}->{batch}{first}{second}"
        return spread_over(units * jnp.einsum(formula, means), layout)

    sums = reader.call(arranged, mean_over_units(reader, one.layout, units, one.node, two.node))
    return as_unscaled(sums, units, left.value.content, right.value.content)


HANDLERS: dict[core.Primitive, Handler] = {primitives.dot_general_p: _dot}
