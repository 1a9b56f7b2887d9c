"""What each array of a traced model is: plain numbers, a parameter, or a wide signal."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from ..graph.algebra import select, take
from ..graph.plain import Function, NoRule, Plain, derive
from ..graph.signals import Node
from ..laws import Law
from .formulas import Expression, settled_node
from .layout import Layout, position_axis


@final
@dataclasses.dataclass(eq=False)
class Source:
    """One array of the model. `cells` is memory of its shape that is never touched: NumPy's views
    of it show which entries an operation reads, and whether two operations read the same ones."""

    name: str
    values: Any
    declared: Law | None = None

    def __post_init__(self):
        self.cells = np.empty(self.values.shape, np.uint8)


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Parameter:
    """`factor` times the `cells` of a source, plus `offset`. `as_plain` computes the same array."""

    source: Source
    cells: np.ndarray
    dtype: Any
    is_trained: bool
    as_plain: Callable[[], Plain]
    factor: float = 1.0
    offset: float = 0.0

    @staticmethod
    def of(source: Source, dtype: Any, is_trained: bool) -> "Parameter":
        def as_plain() -> Plain:
            return dataclasses.replace(Plain.constant(source.values), dtype=dtype)

        return Parameter(source, source.cells, dtype, is_trained, functools.cache(as_plain))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.cells.shape

    def varies(self, axis: int) -> bool:
        return bool(self.shape) and self.shape[axis] > 1 and self.cells.strides[axis] != 0


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Signal:
    """An `Expression` becomes a node only when it must, since more steps may belong to it."""

    content: Node | Expression
    layout: Layout
    dtype: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def node(self) -> Node:
        return settled_node(self.content)

    def moved(
        self, layout: Layout, positions: np.ndarray, units: np.ndarray | None = None
    ) -> "Signal":
        """With the positions, and the units, that have these numbers now."""
        content = self.content
        if not np.array_equal(positions.ravel(), np.arange(self.layout.size)):
            content = take(self.node, positions.ravel())
        if units is not None and not np.array_equal(units.ravel(), np.arange(self.layout.width)):
            content = select(settled_node(content), units.ravel())
        return Signal(content, layout, self.dtype)

    def transposed(self, order: Sequence[int]) -> "Signal":
        layout = self.layout
        return self.moved(
            layout.pick(order), layout.positions().transpose(order), layout.units().transpose(order)
        )

    def broadcast(self, layout: Layout) -> "Signal":
        """To a layout with the same units, and as many axes unless this one has none."""
        return self.moved(layout, np.broadcast_to(self.layout.positions(), layout.collapsed))

    def with_new_axes(self, shape: Sequence[int], kept: Sequence[int]) -> "Signal":
        own = dict(zip(kept, self.layout, strict=True))
        expanded = Layout(own.get(axis, ()) for axis in range(len(shape)))
        layout = Layout(axis or position_axis(n) for axis, n in zip(expanded, shape, strict=True))
        return dataclasses.replace(self, layout=expanded).broadcast(layout)


Value = Plain | Parameter | Signal
Result = Value | list[Value]


def as_plain(value: Value) -> Plain:
    if isinstance(value, Signal):
        raise NoRule("has no rule for a wide signal in this place")
    if isinstance(value, Plain):
        return value
    if value.is_trained:
        raise NoRule(
            f"uses the trained `{value.source.name}` as something other than weights, a bias or a "
            "gain for each unit. If it is a fixed array, leave it out with `trainable` or "
            "`jax.lax.stop_gradient`"
        )
    return value.as_plain()


def usable(value: Value) -> Plain:
    """As plain numbers that do not grow with the width."""
    plain = as_plain(value)
    if plain.unscaled:
        raise NoRule(
            f"sums over {plain.unscaled.units} units, and the sum is not divided by their number. "
            "It then depends on the width, or stays random at any width, as attention logits over "
            "√d do",
            plain.unscaled.serial,
        )
    return plain


def number_of(value: Value) -> Any:
    """The one known number that fills it, or `None`."""
    if isinstance(value, Parameter) and not value.is_trained:
        return value.as_plain().number
    return value.number if isinstance(value, Plain) else None


def is_flat(plain: Plain, layout: Layout) -> bool:
    """Whether it is known to be the same for all units."""
    return all(flat or not layout.is_wide(axis) for axis, flat in enumerate(plain.flat_axes))


def _one_unit(array: Any, *, wide: tuple[bool, ...], shape: tuple[int, ...]) -> Any:
    first = array[tuple(slice(1) if is_wide else slice(None) for is_wide in wide)]
    numbers = np if isinstance(array, np.ndarray) else jnp
    first = first if jnp.issubdtype(first.dtype, jnp.floating) else first.astype(np.float32)
    return numbers.broadcast_to(first, shape).reshape(-1)


def per_position(plain: Plain, layout: Layout) -> Plain:
    """One number for each position of a signal with this layout."""
    if not is_flat(plain, layout):
        raise NoRule(
            "combines a wide signal with numbers that differ from unit to unit, and so treats the "
            "units unequally. If those are the inputs, they are not wide: put weights after them"
        )
    wide = tuple(map(layout.is_wide, range(len(plain.shape))))
    dtype = plain.dtype if jnp.issubdtype(plain.dtype, jnp.floating) else np.dtype(np.float32)
    function = Function.of(_one_unit, wide=wide, shape=layout.collapsed)
    return derive(function, plain, shape=(layout.size,), dtype=dtype)


def apply_primitive(
    *inputs: Any, primitive: core.Primitive, params: tuple, result: int | None
) -> Any:
    outputs = primitive.bind(*inputs, **primitive.get_bind_params(dict(params)))
    return outputs if result is None else outputs[result]


def primitive_function(
    equation: core.JaxprEqn, result: int | None = None, **changes: Any
) -> Function:
    params = tuple((equation.params | changes).items())
    return Function.of(apply_primitive, primitive=equation.primitive, params=params, result=result)


def type_of(value: Value) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(value.shape, value.dtype)
