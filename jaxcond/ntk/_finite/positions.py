"""Steps that apply one weight at many positions: matrix products, convolutions and lookups.

The weight's Jacobian is then Σₜ gₜ ⊗ aₜ, with aₜ the input at position t and gₜ the cotangent of
the output there. For a lookup, aₜ is a one-hot vector, which is kept as its row number.
"""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import primitives
from jaxtyping import Array, Float, Int

from ..._jaxpr.convolution import channel_axis, is_convolution, patches_of
from ..._jaxpr.program import Slot, Step

Inputs = Float[Array, "positions input"] | Int[Array, " positions"]


class Site(NamedTuple):
    """Where a weight is applied. Sites with equal `source` have the same inputs.

    `unit_axes` are the axes of `output` that come from the weight, and the others are positions.
    `faster_step`, if there is one, computes `output` in place of the model's own step.
    """

    output: Slot
    unit_axes: tuple[int, ...]
    input_size: int
    source: Hashable
    inputs: Callable[[Mapping[Slot, Any]], Inputs]
    is_lookup: bool = False
    faster_step: Callable[[Array, Array], Array] | None = None

    @property
    def units(self) -> int:
        return math.prod(self.output.aval.shape[axis] for axis in self.unit_axes)

    @property
    def positions(self) -> int:
        return self.output.size // self.units

    @property
    def input_numbers(self) -> int:
        return self.positions * (1 if self.is_lookup else self.input_size)

    def by_position(self, cotangent: Array) -> Float[Array, "positions units"]:
        return _as_matrix(cotangent, self.unit_axes)


def site_of(weight: Slot, step: Step) -> Site | None:
    """How `step` applies `weight`, if it is the same matrix at every position."""
    if step.primitive not in _FINDERS:
        return None
    (output,) = step.outputs
    if not (weight.size and output.size and jnp.issubdtype(output.aval.dtype, jnp.floating)):
        return None
    return _FINDERS[step.primitive](weight, step)


def _as_matrix(array: Array, column_axes: tuple[int, ...]) -> Float[Array, "rows columns"]:
    row_axes = [axis for axis in range(array.ndim) if axis not in column_axes]
    columns = math.prod(array.shape[axis] for axis in column_axes)
    return jnp.transpose(array, (*row_axes, *column_axes)).reshape(-1, columns)


def _product(weight: Slot, step: Step) -> Site | None:
    contracted, batched = step.equation.params["dimension_numbers"]
    if any(batched):
        return None
    side = step.inputs.index(weight)
    other, summed = step.inputs[1 - side], tuple(contracted[1 - side])
    (output,) = step.outputs
    free = weight.aval.ndim - len(summed)
    first = 0 if side == 0 else output.aval.ndim - free
    return Site(
        output,
        unit_axes=tuple(range(first, first + free)),
        input_size=math.prod(other.aval.shape[axis] for axis in summed),
        source=(other, summed),
        inputs=lambda values: _as_matrix(jnp.asarray(values[other]), summed),
        faster_step=_with_weight_last(step, free) if side == 0 else None,
    )


def _with_weight_last(step: Step, unit_axes: int) -> Callable[[Array, Array], Array] | None:
    """W·x as (x·W)ᵀ. Under `vmap`, XLA would copy every result to put the examples first."""
    params, highest = step.equation.params, jax.lax.Precision.HIGHEST
    # Any other precision or sharding may tell the two operands apart.
    if params["precision"] not in (None, (highest, highest)) or params["out_sharding"] is not None:
        return None
    contracted, batched = params["dimension_numbers"]
    options = {**params, "dimension_numbers": (contracted[::-1], batched)}

    def product(weight: Array, x: Array) -> Array:
        swapped = step.equation.primitive.bind(x, weight, **options)
        return jnp.moveaxis(swapped, range(-unit_axes, 0), range(unit_axes))

    return product


def _convolution(weight: Slot, step: Step) -> Site | None:
    params, (images, filters) = step.equation.params, step.inputs
    if not is_convolution(step) or filters is not weight or params["feature_group_count"] != 1:
        return None
    batch, channels, *space = params["dimension_numbers"].lhs_spec
    window = [weight.aval.shape[axis] for axis in params["dimension_numbers"].rhs_spec[2:]]
    input_size = math.prod(window) * images.aval.shape[channels]
    out_batch, _, *out_space = params["dimension_numbers"].out_spec
    position_axes = [out_batch, *out_space]

    def inputs(values: Mapping[Slot, Any]) -> Inputs:
        patches = patches_of(
            params, jnp.transpose(values[images], (batch, *space, channels)), window, by_slices=True
        )
        patches = patches.reshape(*patches.shape[: len(position_axes)], input_size)
        # The positions must come in the order that the output has them.
        order = sorted(range(len(position_axes)), key=position_axes.__getitem__)
        return patches.transpose(*order, len(order)).reshape(-1, input_size)

    (output,) = step.outputs
    return Site(output, (channel_axis(step),), input_size, output, inputs)


def _gather(table: Slot, step: Step) -> Site | None:
    params, (output,) = step.equation.params, step.outputs
    axes = params["dimension_numbers"]
    if axes.operand_batching_dims or len(axes.start_index_map) == 0:
        return None
    axis = _axis_of_rows(table, params["slice_sizes"])
    if axis not in axes.start_index_map:
        return None
    length = table.aval.shape[axis]

    def rows(values: Mapping[Slot, Any]) -> Inputs:
        starts = jnp.asarray(values[step.inputs[1]]).reshape(-1, len(axes.start_index_map))
        starts = starts.astype(jnp.promote_types(starts.dtype, jnp.int32))
        row = starts[:, axes.start_index_map.index(axis)]
        if params["mode"] == jax.lax.GatherScatterMode.CLIP:
            return jnp.clip(row, 0, length - 1)
        # In the other modes, a slice that reaches outside the table has no gradient.
        is_inside = (row >= 0) & (row < length)
        for column, started in enumerate(axes.start_index_map):
            if started != axis:
                is_inside &= starts[:, column] == 0
        return jnp.where(is_inside, row, -1)

    return Site(output, tuple(axes.offset_dims), length, output, rows, is_lookup=True)


def _dynamic_slice(table: Slot, step: Step) -> Site | None:
    axis = _axis_of_rows(table, step.equation.params["slice_sizes"])
    if axis is None:
        return None
    (output,), length = step.outputs, table.aval.shape[axis]

    def rows(values: Mapping[Slot, Any]) -> Inputs:
        row = jnp.asarray(values[step.inputs[1 + axis]]).reshape(1)
        return jnp.clip(row.astype(jnp.promote_types(row.dtype, jnp.int32)), 0, length - 1)

    return Site(output, tuple(range(output.aval.ndim)), length, output, rows, is_lookup=True)


def _axis_of_rows(table: Slot, slice_sizes: tuple[int, ...]) -> int | None:
    """The axis along which a slice takes one row, if it takes the whole of all the others."""
    cut = [axis for axis, size in enumerate(slice_sizes) if size != table.aval.shape[axis]]
    return cut[0] if len(cut) == 1 and slice_sizes[cut[0]] == 1 else None


_FINDERS = {
    primitives.conv_general_dilated_p: _convolution,
    primitives.dot_general_p: _product,
    primitives.dynamic_slice_p: _dynamic_slice,
    primitives.gather_p: _gather,
}
