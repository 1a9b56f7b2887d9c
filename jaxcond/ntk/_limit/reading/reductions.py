"""Sums: over positions, which is pooling, and over units, which gives plain numbers."""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.core import primitives

from ..graph.algebra import add, aligned, multiply, parts_of, per_part, require_units, scale
from ..graph.plain import Average, NoRule, Plain, Unscaled, next_serial
from ..graph.signals import (
    Atom,
    Node,
    Pool,
    Product,
    Scale,
    Take,
    Weights,
    are_uncorrelated,
)
from ..rules.positions import Window
from .context import AbstractReader, Handler
from .formulas import Expression, peeled, settled_node
from .layout import Layout, position_axis
from .values import Signal, Value


def pooled(signal: Signal, windows: Sequence[Window], layout: Layout) -> Signal:
    if all(window == Window(window.length) for window in windows):
        return dataclasses.replace(signal, layout=layout)
    kept = tuple(window for window in windows if window != Window(1))
    return Signal(per_part(lambda part: Pool((part,), layout.size, kept), signal.node), layout)


def _reduce_window(_: AbstractReader, equation: core.JaxprEqn, inputs: list[Value]) -> Value:
    (signal,), params = inputs, equation.params
    if not isinstance(signal, Signal):
        raise NoRule("pools a parameter")
    names = "window_dimensions", "window_strides", "window_dilation", "padding", "base_dilation"
    layout, windows = signal.layout, []
    for axis, options in enumerate(zip(*(params[name] for name in names), strict=True)):
        window = Window(layout.collapsed[axis], *options)
        if window != Window(window.length):
            if layout.is_wide(axis):
                raise NoRule("pools over the units, and so treats them unequally")
            layout = layout.replaced(axis, position_axis(window.outputs))
        windows.append(window)
    return pooled(signal, windows, layout)


def _reduce_sum(reader: AbstractReader, equation: core.JaxprEqn, inputs: list[Value]) -> Value:
    (signal,), axes = inputs, equation.params["axes"]
    if not isinstance(signal, Signal):
        raise NoRule("sums the entries of a parameter")
    layout = signal.layout
    kept = [axis for axis in range(len(layout)) if axis not in axes]
    units = layout.pick(axes).width
    if units == 1:
        windows = [Window(n, n if axis in axes else 1) for axis, n in enumerate(layout.collapsed)]
        return pooled(signal, windows, layout.pick(kept))
    if units == layout.width and (readout := _readout(reader, signal)) is not None:
        single = Signal(readout, Layout(map(position_axis, layout.collapsed)), signal.dtype)
        return reader.call(lambda array: array.sum(axes), single)
    content, factor = peeled(signal.content)
    factors = content.as_product() if isinstance(content, Expression) else None
    # The mean of a product needs no rule for the product itself.
    node = multiply(*map(settled_node, factors)) if factors else settled_node(content)
    means = mean_over_units(reader, layout, units, node)
    sums = reader.call(
        lambda each: spread_over(
            factor * units * each.reshape(layout.collapsed).sum(axes), layout.pick(kept)
        ),
        means,
    )
    return as_unscaled(sums, units, signal.content)


def spread_over(array: Any, layout: Layout) -> Any:
    """An array of one unit, for all of them."""
    if any(len(axis) > 1 for axis in layout):
        raise NoRule("leaves an axis that holds both units and positions")
    return jnp.broadcast_to(array, layout.shape)


def mean_over_units(reader: AbstractReader, layout: Layout, units: int, *nodes: Node) -> Plain:
    """Of one signal at each position, or of the product of two at each pair of positions."""
    shape, dtype = tuple(node.size for node in nodes), np.dtype(jnp.result_type(float))
    shares, means = [], []
    for parts, width in aligned(*nodes):
        if width and units != layout.width:
            raise NoRule("sums over groups of units that are not all of one kind")
        for part in parts:
            require_units(part)
            reader.averaged |= part.atoms
        history = functools.reduce(operator.or_, (part.history for part in parts))
        is_zero = not parts[0].has_mean if len(parts) == 1 else are_uncorrelated(*parts)
        mean = (
            Plain.constant(np.zeros(shape, dtype))
            if is_zero
            else Plain(shape, dtype, Average(*parts), history=history)
        )
        shares.append((width or layout.width) / layout.width)
        means.append(mean)
    if len(means) == 1:
        return means[0]
    return reader.call(
        lambda *each: sum(share * mean for share, mean in zip(shares, each, strict=True)), *means
    )


def as_unscaled(sums: Plain, units: int, *operands: Node | Expression) -> Plain:
    """Marks a sum over the units, unless an operand was already divided by their number."""
    is_mean = any(
        math.isclose(abs(_last_factor(operand)) * units, 1, rel_tol=1e-5) for operand in operands
    )
    return (
        sums
        if is_mean
        else dataclasses.replace(sums, unscaled=Unscaled(units, 1.0, 1.0, next_serial()))
    )


def _last_factor(content: Node | Expression) -> float:
    if isinstance(content, Expression):
        found = content.as_multiple()
        return found[1] if found else 1.0
    content = content.input if isinstance(content, Take) else content
    return content.factor if isinstance(content, Scale) else 1.0


def _readout(reader: AbstractReader, signal: Signal) -> Node | None:
    """`(a * h).sum()` with a parameter `a` of mean 0, which is the same as `a @ h`."""
    content, factor = peeled(signal.content)
    if isinstance(content, Expression):
        return None
    terms = []
    for part, width in parts_of(content, signal.layout.width):
        if not isinstance(part, Product):
            return None
        gain, rest = part.inputs
        gain = gain.input if isinstance(gain, Take) and not gain.index.any() else gain
        if not (isinstance(gain, Weights) and gain.is_bias) or rest.history >> gain.atom.draw & 1:
            return None
        reader.summed.append((width, next_serial()))
        atom = Atom.of(reader.uses.draw_named(gain.atom), 1)
        sizes = {"deviation": gain.deviation * width**0.5, "gain": gain.gain * width**0.5}
        terms.append(
            dataclasses.replace(
                gain, inputs=(rest,), size=rest.size, atom=atom, terms=width, **sizes
            )
        )
    return scale(add(*terms), factor)


HANDLERS: dict[core.Primitive, Handler] = {
    primitives.reduce_sum_p: _reduce_sum,
    primitives.reduce_window_sum_p: _reduce_window,
}
