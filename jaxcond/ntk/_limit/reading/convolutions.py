"""Convolutions: with random weights, in groups or not, and with a fixed filter."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.core import primitives

from ..graph.plain import Function, NoRule, Plain
from ..graph.signals import Joined, Patches
from ..rules.positions import Window
from .context import AbstractReader, Handler, result_shape
from .indexing import map_positions
from .layout import Factor, Layout, axis_of, position_axis, wide_axis
from .plain_operations import compute
from .values import Parameter, Signal, Value, primitive_function, usable
from .weights import apply_weights, as_parameter, distinct, is_random, summed_parts


def _convolution(reader: AbstractReader, equation: core.JaxprEqn, inputs: list[Value]) -> Value:
    (data, kernel), params = inputs, equation.params
    (_, channels, *_), (outputs, *_), _ = params["dimension_numbers"]
    groups, width = params["feature_group_count"], kernel.shape[outputs]
    if isinstance(kernel, Signal) or params["batch_group_count"] != 1:
        raise NoRule("takes its filter from a wide signal, or has groups along the batch")
    if not isinstance(data, Signal):
        if not is_random(kernel, math.prod(kernel.shape) // width, width):
            return compute(equation, inputs)[0]
    elif _is_fixed_filter(equation, data, kernel):
        return _with_fixed_filter(equation, data, usable(kernel))
    if groups > 1 and (not isinstance(data, Signal) or isinstance(data.node, Joined)):
        return reader.call(lambda x, w: _group_by_group(equation, x, w), data, kernel)
    if (weights := as_parameter(kernel)) is None:
        raise NoRule("has a filter that depends on the example")
    return _with_weights(reader, equation, data, weights)


def _group_by_group(equation: core.JaxprEqn, data: Any, kernel: Any) -> Any:
    """For inputs whose groups are not alike."""
    (_, channels, *_), (outputs, *_), (_, results, *_) = equation.params["dimension_numbers"]
    groups, convolve = (
        equation.params["feature_group_count"],
        primitive_function(equation, feature_group_count=1),
    )
    return jnp.concatenate(
        list(map(convolve, jnp.split(data, groups, channels), jnp.split(kernel, groups, outputs))),
        results,
    )


def _with_weights(
    reader: AbstractReader, equation: core.JaxprEqn, data: Value, weights: Parameter
) -> Signal:
    params, shape = equation.params, result_shape(equation)
    (batch, channels, *spatial), kernel_axes, result_axes = params["dimension_numbers"]
    kept, groups = [batch, *spatial], params["feature_group_count"]
    if isinstance(data, Signal) and (
        data.layout.pick(kept).width > 1 or (groups > 1 and len(data.layout[channels]) > 1)
    ):
        raise NoRule("slides its window along the units, or shares it between groups of them")
    if distinct(weights).shape != weights.shape:
        raise NoRule(f"uses one entry of `{weights.source.name}` for many units")
    cells = weights.cells.transpose(kernel_axes)
    options = (
        params[name] for name in ("window_strides", "rhs_dilation", "padding", "lhs_dilation")
    )
    lengths = [data.shape[axis] for axis in spatial]
    windows = Window(data.shape[batch]), *map(Window, lengths, cells.shape[2:], *options)
    if min(window.outputs for window in windows) < 1:
        raise NoRule(
            f"has a window {cells.shape[2:]} that does not fit into {tuple(lengths)} positions"
        )
    size, windows = (
        math.prod(w.outputs for w in windows),
        tuple(w for w in windows if w != Window(1)),
    )
    parts = summed_parts(reader, data, [channels], kept)
    if any(window != Window(window.length) for window in windows):
        parts = [(Patches((node,), size, windows), share) for node, share in parts]
    # With more groups than channels in one, it is the groups that are many.
    node = apply_weights(
        reader,
        weights,
        cells,
        parts,
        fan_in=cells[0].size,
        width=len(cells),
        is_unitwise=groups > cells.shape[1],
    )
    axes = [
        wide_axis(shape[axis]) if index == 1 else position_axis(shape[axis])
        for index, axis in enumerate(result_axes)
    ]
    return Signal(node, Layout(axes)).transposed(np.argsort(result_axes).tolist())


def _is_fixed_filter(equation: core.JaxprEqn, data: Signal, kernel: Value) -> bool:
    """Whether every unit is filtered alone and alike, as in blurring or in cutting out patches."""
    (_, channels, *_), (outputs, *_), _ = equation.params["dimension_numbers"]
    if isinstance(kernel, Parameter) and (kernel.is_trained or kernel.source.declared):
        return False
    if not data.layout.is_wide(channels):
        return True
    groups, known = equation.params["feature_group_count"], usable(kernel).known
    if known is None or data.layout[channels] != wide_axis(groups):
        return False
    first, *others = np.split(known, groups, outputs)
    return all(np.array_equal(first, other) for other in others)


def _filtered(unit: Any, kernel: Any, *, convolve: Function, axis: int, filters: int) -> Any:
    return convolve(unit, jax.lax.slice_in_dim(kernel, 0, filters, axis=axis).astype(unit.dtype))


def _with_fixed_filter(equation: core.JaxprEqn, data: Signal, kernel: Plain) -> Signal:
    params, layout = equation.params, data.layout
    (batch, channels, *spatial), (outputs, *_), (new_batch, new_channels, *_) = params[
        "dimension_numbers"
    ]
    if layout.pick(spatial).width > 1 or (layout.is_wide(channels) and layout.is_wide(batch)):
        raise NoRule("slides its window along the units")
    units = layout.widths[channels]
    filters = kernel.shape[outputs] // units
    result = Layout(map(position_axis, result_shape(equation))).replaced(new_batch, layout[batch])
    result = result.replaced(new_channels, axis_of([Factor(units, True), Factor(filters, False)]))
    convolve = primitive_function(
        equation, feature_group_count=params["feature_group_count"] // units
    )
    return map_positions(
        data,
        result,
        Function.of(_filtered, convolve=convolve, axis=outputs, filters=filters),
        kernel,
    )


HANDLERS: dict[core.Primitive, Handler] = {primitives.conv_general_dilated_p: _convolution}
