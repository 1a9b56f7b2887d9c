"""Linear maps of the positions that the model's own operation defines, and table look-ups."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.core import primitives

from ...._device.memory import require_memory
from ..graph.algebra import mix
from ..graph.plain import Function, NoRule, Plain, derive
from .context import AbstractReader, Handler, result_shape
from .layout import Layout, position_axis, wide_axis
from .movement import along
from .values import Parameter, Signal, Value, number_of, primitive_function, usable
from .weights import distinct, look_up

_UNEQUAL = "picks or changes some of the units and not others, and so treats them unequally"


def _matrix(*plains: Any, function: Function, shape: tuple[int, ...], dtype: Any) -> Any:
    basis = jnp.eye(math.prod(shape), dtype=dtype).reshape(-1, *shape)
    return jax.vmap(lambda unit: function(unit, *plains).ravel(), out_axes=1)(basis)


def map_positions(signal: Signal, layout: Layout, function: Function, *plains: Plain) -> Signal:
    """`function(array, *plains)` is linear in the array, which is that of one unit."""
    shape = layout.size, signal.layout.size
    require_memory(
        8 * shape[1] * max(shape), f"A linear map of {shape[1]:,} positions", "Use fewer."
    )
    as_matrix = Function.of(
        _matrix, function=function, shape=signal.layout.collapsed, dtype=signal.dtype
    )
    return Signal(
        mix(signal.node, derive(as_matrix, *plains, shape=shape, dtype=signal.dtype)), layout
    )


def _kept_axes(
    layout: Layout, sizes: Any, targets: dict[int, int], shape: tuple[int, ...]
) -> Layout:
    """The result's layout, where `targets` says which of its axes each whole axis becomes."""
    axes = [position_axis(length) for length in shape]
    for axis in filter(layout.is_wide, range(len(layout))):
        if axis not in targets or sizes[axis] != layout.shape[axis]:
            raise NoRule(_UNEQUAL)
        axes[targets[axis]] = layout[axis]
    return Layout(axes)


def _of_one_unit(layout: Layout, sizes: Any) -> tuple[int, ...]:
    return tuple(layout.collapsed[a] if layout.is_wide(a) else size for a, size in enumerate(sizes))


def _row_numbers(*indices: Any, function: Function, shape: tuple[int, ...], dtype: Any) -> Any:
    return function(jnp.arange(math.prod(shape), dtype=dtype).reshape(shape), *indices).ravel()


def _read_entries(
    reader: AbstractReader, equation: core.JaxprEqn, inputs: list[Value], targets: dict[int, int]
) -> Value:
    """Slices at plain indices. `targets` maps the operand's axes to the result's."""
    operand, indices = inputs[0], [usable(value) for value in inputs[1:]]
    sizes, shape = equation.params["slice_sizes"], result_shape(equation)
    if isinstance(operand, Signal):
        layout = operand.layout
    elif isinstance(operand, Parameter):
        is_whole = [axis in targets and sizes[axis] == n for axis, n in enumerate(operand.shape)]
        pairs = zip(is_whole, operand.shape, strict=True)
        layout = Layout(wide_axis(n) if whole else position_axis(n) for whole, n in pairs)
    else:
        raise NoRule("takes its indices from a wide signal")
    result = _kept_axes(layout, sizes, targets, shape)
    function = primitive_function(equation, slice_sizes=_of_one_unit(layout, sizes))
    if isinstance(operand, Signal):
        return map_positions(operand, result, function, *indices)
    if distinct(operand).shape != operand.shape:
        raise NoRule(f"looks up repeated entries of `{operand.source.name}`")
    dtype = np.dtype(np.float32)
    numbered = Function.of(_row_numbers, function=function, shape=layout.collapsed, dtype=dtype)
    rows = derive(numbered, *indices, shape=(result.size,), dtype=dtype)
    cells = operand.cells.transpose(
        np.argsort([layout.is_wide(a) for a in range(len(layout))], kind="stable")
    )
    return Signal(look_up(reader, operand, cells, rows, layout.width), result)


def _gather(reader: AbstractReader, equation: core.JaxprEqn, inputs: list[Value]) -> Value:
    numbers, operand = equation.params["dimension_numbers"], inputs[0]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    if isinstance(operand, Signal) and len(dropped) == 1 and operand.layout.is_wide(dropped[0]):
        return _gather_units(equation, operand, usable(inputs[1]), dropped[0])
    sliced = [axis for axis in range(len(operand.shape)) if axis not in dropped]
    return _read_entries(
        reader, equation, inputs, dict(zip(sliced, numbers.offset_dims, strict=True))
    )


def _gather_units(equation: core.JaxprEqn, signal: Signal, indices: Plain, axis: int) -> Signal:
    """A fixed list of units, as in `h[..., order]`."""
    numbers, known = equation.params["dimension_numbers"], indices.known
    wanted = (*signal.shape[:axis], indices.size, *signal.shape[axis + 1 :])
    is_list = numbers.start_index_map == (axis,) and axis not in numbers.offset_dims
    if (
        known is None
        or not is_list
        or result_shape(equation) != wanted
        or not 0 <= known.min() <= known.max() < signal.shape[axis]
    ):
        raise NoRule(_UNEQUAL)
    return along(signal, axis, known.ravel())


def _dynamic_slice(reader: AbstractReader, equation: core.JaxprEqn, inputs: list[Value]) -> Value:
    operand, sizes = inputs[0], equation.params["slice_sizes"]
    starts = [number_of(value) for value in inputs[1:]]
    if None in starts:
        return _read_entries(reader, equation, inputs, {axis: axis for axis in range(len(sizes))})
    first = np.clip(starts, 0, np.subtract(operand.shape, sizes))
    return reader.call(
        lambda array: jax.lax.slice(array, first.tolist(), (first + sizes).tolist()), operand
    )


def _into_zeros(updates: Any, indices: Any, *, function: Function, shape: tuple[int, ...]) -> Any:
    return function(jnp.zeros(shape, updates.dtype), indices, updates)


def _scatter_add(reader: AbstractReader, equation: core.JaxprEqn, inputs: list[Value]) -> Value:
    operand, indices, updates = inputs
    if number_of(operand) != 0 or not isinstance(updates, Signal):
        scatter = primitive_function(equation)
        return reader.call(lambda a, at, new: a + scatter(jnp.zeros_like(a), at, new), *inputs)
    numbers, shape = equation.params["dimension_numbers"], result_shape(equation)
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = (axis for axis in range(len(shape)) if axis not in dropped)
    targets = dict(zip(numbers.update_window_dims, windows, strict=True))
    sizes = [shape[targets[axis]] if axis in targets else 0 for axis in range(len(updates.shape))]
    layout = _kept_axes(updates.layout, sizes, targets, shape)
    function = Function.of(
        _into_zeros, function=primitive_function(equation), shape=layout.collapsed
    )
    return map_positions(updates, layout, function, usable(indices))


def _scatter(reader: AbstractReader, equation: core.JaxprEqn, inputs: list[Value]) -> Value:
    scatter, params = primitive_function(equation), equation.params
    if isinstance(inputs[2], Signal) and not params["unique_indices"]:
        raise NoRule("may write to one place twice; pass `unique_indices=True` if it does not")
    add = functools.partial(
        jax.lax.scatter_add, dimension_numbers=params["dimension_numbers"], mode=params["mode"]
    )
    write = add if isinstance(inputs[2], Signal) else scatter

    def overwritten(array: Any, at: Any, new: Any) -> Any:
        kept = scatter(jnp.ones_like(array), at, jnp.zeros_like(new))
        return array * kept + write(jnp.zeros_like(array), at, new)

    return reader.call(overwritten, *inputs)


def _cumsum(_: AbstractReader, equation: core.JaxprEqn, inputs: list[Value]) -> Value:
    (signal,) = inputs
    if not isinstance(signal, Signal) or signal.layout.is_wide(equation.params["axis"]):
        raise NoRule("runs along the units, and so treats them unequally")
    return map_positions(signal, signal.layout, primitive_function(equation))


HANDLERS: dict[core.Primitive, Handler] = {
    primitives.gather_p: _gather,
    primitives.dynamic_slice_p: _dynamic_slice,
    primitives.scatter_add_p: _scatter_add,
    primitives.scatter_p: _scatter,
    primitives.cumsum_p: _cumsum,
}
