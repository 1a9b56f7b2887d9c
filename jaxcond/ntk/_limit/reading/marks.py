"""Making a model's layers visible in its traced program, without changing what they compute."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
from jaxtyping import PyTree

from ...._device.precision import is_floating
from ..registry import REGISTERED

_PREFIX, _SEPARATOR = "jaxcond layer ", " with axes: "
_MOST_NAMED = 500


class Mark(NamedTuple):
    """A layer's path and type, as a message gives them, and the axes of the array that it took."""

    name: str
    axes: int


class RegisteredLayer(NamedTuple):
    layer: Any
    is_trained: bool


def mark_in(call: Any) -> Mark | None:
    """From the parameters of a call in a traced program."""
    label = str(call.get("name", ""))
    name, _, axes = label.removeprefix(_PREFIX).rpartition(_SEPARATOR)
    return Mark(name, int(axes)) if label.startswith(_PREFIX) else None


@functools.lru_cache(maxsize=4 * _MOST_NAMED)
def _marking_subclass(layer_type: type, name: str) -> type:
    def marked_call(self: Any, x: Any, *arguments: Any, **options: Any) -> Any:
        def call(x: Any) -> Any:
            return layer_type.__call__(self, x, *arguments, **options)

        if not eqx.is_array(x):
            return call(x)
        call.__name__ = f"{_PREFIX}{name}{_SEPARATOR}{x.ndim}"
        return jax.jit(call)(x)

    return type(layer_type)(layer_type.__name__, (layer_type,), {"__call__": marked_call})


def _name(path: Any, layer: Any) -> str:
    return f"`model{jax.tree_util.keystr(path)}` ({type(layer).__name__})"


def _with_marks(model: PyTree, is_chosen: Callable[[Any], bool]) -> PyTree:
    def mark(path: Any, node: Any) -> Any:
        if not is_chosen(node):
            return node
        marked = copy.copy(node)
        object.__setattr__(marked, "__class__", _marking_subclass(type(node), _name(path, node)))
        return marked

    return jax.tree.map_with_path(mark, model, is_leaf=is_chosen)


def _is_registered(node: Any) -> bool:
    return type(node) in REGISTERED


def _is_innermost_layer(node: Any) -> bool:
    if not (isinstance(node, eqx.Module) and callable(node)):
        return False
    parts = jax.tree.leaves(node, lambda part: part is not node and isinstance(part, eqx.Module))
    return not any(isinstance(part, eqx.Module) for part in parts)


def mark_registered(model: PyTree) -> PyTree:
    return _with_marks(model, _is_registered) if REGISTERED else model


def mark_all(model: PyTree) -> PyTree:
    """For messages, which can then name the layer that an operation belongs to."""

    def is_chosen(node: Any) -> bool:
        return _is_registered(node) or (node is not model and _is_innermost_layer(node))

    is_small = len(jax.tree.leaves(model, is_chosen)) <= _MOST_NAMED
    return _with_marks(model, is_chosen) if is_small else mark_registered(model)


def registered_layers(model: PyTree, is_trained: PyTree) -> dict[str, RegisteredLayer]:
    """By their names. `is_trained` is the model with a boolean at each leaf."""
    found = {}

    def note(path: Any, node: Any, flags: Any) -> None:
        if _is_registered(node):
            pairs = zip(jax.tree.leaves(node), jax.tree.leaves(flags), strict=True)
            is_whole = all(flag or not is_floating(leaf) for leaf, flag in pairs)
            found[_name(path, node)] = RegisteredLayer(node, is_whole)

    jax.tree.map_with_path(note, model, is_trained, is_leaf=_is_registered)
    return found
