"""A layer that has a user's rule, in place of its code."""

import equinox as eqx

from ..graph.algebra import per_part
from ..graph.plain import NoRule
from ..graph.signals import Atom, Flattened, Joined, Node, Registered
from ..registry import REGISTERED, UserRule
from .context import AbstractReader
from .layout import Layout, position_axis, wide_axis
from .marks import Mark, RegisteredLayer
from .values import Signal, Value, usable
from .weights import features_of


def read_registered(
    reader: AbstractReader,
    marked: RegisteredLayer,
    mark: Mark,
    value: Value,
    shape: tuple[int, ...],
) -> Signal:
    """The layer took `mark.axes` axes, channels first. Any before those come from `jax.vmap`."""
    kernel_map, kind = REGISTERED[type(marked.layer)]
    if not marked.is_trained:
        raise NoRule("has frozen parameters, which a registered rule cannot know of")
    if isinstance(value, Signal) and kind != "weights" and shape == value.shape:
        source, layout = value.node, value.layout
    else:
        source, layout = _through_channels(value, len(value.shape) - mark.axes, shape)
    if kind == "nonlinear" and not source.is_gaussian:
        raise NoRule("needs a Gaussian input, so it must come after weights")
    atom = None
    if kind == "weights":
        if mark.name in reader.uses.named or isinstance(source, Joined):
            raise NoRule("shares its weights with another call, or gets several kinds of units")
        atom = Atom.of(reader.uses.draw_named(mark.name), layout.width)
    rule = UserRule(*eqx.partition(marked.layer, eqx.is_array), kernel_map)
    return Signal(
        per_part(lambda part: Registered((part,), part.size, rule, kind == "linear", atom), source),
        layout,
    )


def _through_channels(value: Value, channels: int, shape: tuple[int, ...]) -> tuple[Node, Layout]:
    kept = [axis for axis in range(len(value.shape)) if axis != channels]
    if len(shape) != len(value.shape) or any(shape[axis] != value.shape[axis] for axis in kept):
        raise NoRule(f"turns shape {value.shape} into {shape}, and must keep the positions")
    layout = Layout(
        wide_axis(n) if axis == channels else position_axis(n) for axis, n in enumerate(shape)
    )
    if not isinstance(value, Signal):
        return features_of(usable(value), [channels] if shape else [], kept), layout
    if value.layout.pick(kept).width > 1:
        raise NoRule("needs the units on its first axis")
    merged = value.layout.size // layout.size
    node = value.transposed([*kept, channels]).node if shape else value.node
    return per_part(
        lambda part: Flattened((part,), layout.size, merged) if merged > 1 else part, node
    ), layout
