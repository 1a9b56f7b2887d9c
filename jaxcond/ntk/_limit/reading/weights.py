"""Parameters as signals: weights that sum over their input, biases, gains and embeddings."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...._device.precision import is_concrete
from ...._errors import InputError
from ..graph.algebra import add, level, parts_of, take
from ..graph.plain import Constant, Function, NoRule, Plain, derive, next_serial
from ..graph.signals import Atom, Features, Flattened, Node, Tokens, Weights
from ..laws import Role, law_of
from .context import AbstractReader
from .layout import Layout
from .parameters import Use, entries_of
from .values import Parameter, Signal, Source, Value, usable

# A frozen array of no known layer counts as random weights on the inputs from this many units on.
# Taken as fixed numbers it is always right for this one network.
_LEAST_RANDOM_UNITS = 32

Parts = Sequence[tuple[Node, int]]


def as_parameter(value: Value) -> Parameter | None:
    """A constant that the model closes over can be frozen weights too."""
    if isinstance(value, Plain) and isinstance(value.source, Constant) and not value.unscaled:
        return Parameter.of(Source("a constant array", value.source.value), value.dtype, False)
    return value if isinstance(value, Parameter) else None


def is_random(value: Value, fan_in: int, fan_out: int) -> bool:
    """Whether an array that meets the plain inputs is weights, and not part of those inputs."""
    if not isinstance(value, Parameter):
        return False
    if value.is_trained or value.source.declared:
        return True
    if fan_out < _LEAST_RANDOM_UNITS or not is_concrete(value.source.values):
        return False
    try:
        law_of(
            entries_of(value.source, distinct(value)),
            None,
            role="weights",
            fan_in=fan_in,
            fan_out=fan_out,
        )
    except InputError:
        return False
    return True


def distinct(parameter: Parameter) -> np.ndarray:
    """Its cells without the repeats that broadcasting made."""
    axes = range(len(parameter.shape))
    return parameter.cells[(*(slice(None if parameter.varies(a) else 1) for a in axes), ...)]


def _as_features(array: Any, *, order: tuple[int, ...], features: int) -> Any:
    return array.transpose(order).reshape(features, -1)


def features_of(plain: Plain, summed: Sequence[int], kept: Sequence[int]) -> Features:
    count = math.prod(plain.shape[axis] for axis in summed)
    function = Function.of(_as_features, order=(*summed, *kept), features=count)
    size = plain.size // count
    return Features((), size, derive(function, plain, shape=(count, size), dtype=plain.dtype))


def summed_parts(
    reader: AbstractReader, value: Value, summed: Sequence[int], kept: Sequence[int]
) -> Parts:
    """The kinds of entries along the `summed` axes, each with its share of the sum's terms.

    Their positions are those of the `kept` axes, in that order.
    """
    if not isinstance(value, Signal):
        return [(features_of(usable(value), summed, kept), 1)]
    signal = value.transposed([*kept, *summed])
    merged = math.prod(signal.layout.collapsed[len(kept) :])
    parts = parts_of(signal.node, signal.layout.width)
    if units := sum(width for node, width in parts if node.has_units):
        reader.summed.append((units, next_serial()))
    if merged == 1:
        return parts
    return [(Flattened((node,), node.size // merged, merged), width) for node, width in parts]


def _weights(
    parameter: Parameter, use: Use, node: Node, part: int, terms: float, width: int, **more: Any
) -> Weights:
    gain = parameter.factor * math.sqrt(terms)
    return Weights(
        (node,),
        node.size,
        atom=Atom.of(use.draw + part, width),
        parameter=use.parameter,
        deviation=gain * use.deviation,
        gain=gain if parameter.is_trained else 0.0,
        terms=round(terms),
        quantiles=use.law.quantiles,
        **more,
    )


def apply_weights(
    reader: AbstractReader,
    parameter: Parameter,
    cells: np.ndarray,
    parts: Parts,
    *,
    fan_in: int,
    width: int,
    terms: int | None = None,
    is_unitwise: bool = False,
) -> Node:
    """`cells` are ordered as positions, output units, and then the `fan_in` entries of a sum."""
    if parameter.offset:
        raise NoRule(
            f"uses `{parameter.source.name}` plus a constant as weights, which need mean 0"
        )
    history, shares = 0, tuple(share for _, share in parts)
    for node, _ in parts:
        history |= node.history
    use = reader.uses.of(
        parameter,
        cells,
        "weights",
        history,
        fans=(fan_in, width),
        parts=shares if len(parts) > 1 else (1,),
    )
    total = terms or fan_in
    return add(
        *(
            _weights(
                parameter,
                use,
                node,
                part,
                total * share / sum(shares),
                width,
                is_unitwise=is_unitwise,
            )
            for part, (node, share) in enumerate(parts)
        )
    )


def look_up(
    reader: AbstractReader, table: Parameter, cells: np.ndarray, rows: Plain, width: int
) -> Node:
    tokens = Tokens((), rows.size, rows)
    return apply_weights(
        reader, table, cells, [(tokens, 1)], fan_in=cells.size // width, width=width, terms=1
    )


def per_unit(
    reader: AbstractReader, parameter: Parameter, layout: Layout, role: Role, beside: Node
) -> tuple[Node, float]:
    """A parameter with an entry for each unit: its part of mean 0 as a signal, and its mean."""
    if not all(parameter.varies(axis) for axis in range(len(layout)) if layout.is_wide(axis)):
        raise NoRule(
            f"uses one entry of the trained `{parameter.source.name}` for many units, so its part "
            "of the kernel stays random at any width. Give each unit its own, or leave it out "
            "with `trainable`"
        )
    own = Layout(axis if parameter.varies(index) else () for index, axis in enumerate(layout))
    cells = distinct(parameter).reshape(own.shape)
    cells = cells.transpose(
        np.argsort([own.is_wide(axis) for axis in range(len(own))], kind="stable")
    )
    fans = _fan_in_before(beside), layout.width
    use = reader.uses.of(parameter, cells, role, beside.history, fans=fans)
    source = (
        level(1.0)
        if own.size == 1
        else Tokens((), own.size, Plain.constant(np.arange(own.size, dtype=np.float32)))
    )
    node = _weights(parameter, use, source, 0, 1, layout.width)
    spread = take(node, np.broadcast_to(own.positions(), layout.collapsed).ravel())
    return spread, parameter.factor * use.law.mean + parameter.offset


def _fan_in_before(node: Node) -> int:
    while node.inputs and not isinstance(node, Weights):
        node = node.input
    return node.terms if isinstance(node, Weights) else 1
