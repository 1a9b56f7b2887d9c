"""An optimizer between two rescalings, which are found by each parameter's path."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import PyTree

from .._errors import InputError
from .._network.parameters import ComplexParts
from .._training.optimizers import Optimizer, accepting_extras
from ._parameterize_entrywise import require_entrywise

Names = tuple[str, ...]


class Factors(NamedTuple):
    """On one array's gradient, on its value as the optimizer sees it, and on its update."""

    shape: tuple[int, ...]
    gradient: float = 1.0
    value: float = 1.0
    update: float = 1.0


def names_of(path: Any) -> Names:
    """Alike for attributes and keys, since flax's state has keys where a module has attributes."""
    return tuple(jax.tree_util.keystr((entry,), simple=True) for entry in path)


def is_complex_parts(node: Any) -> bool:
    return isinstance(node, ComplexParts)


@final
@dataclasses.dataclass(frozen=True)
class FactorTable:
    """Those of every array of the model at one width."""

    width: int
    decay_fades: bool
    rows: tuple[tuple[Names, Factors], ...]

    @functools.cached_property
    def _by_names(self) -> dict[Names, Factors]:
        return dict(self.rows)

    def times(self, field: str, tree: PyTree) -> PyTree:
        def scaled(path: Any, node: Any) -> Any:
            first = jax.tree.leaves(node)[0]
            if not hasattr(first, "dtype") or not jnp.issubdtype(first.dtype, jnp.inexact):
                return node
            factor = getattr(self._find(path, first.shape), field)
            return node if factor == 1 else jax.tree.map(lambda leaf: leaf * factor, node)

        return jax.tree.map_with_path(scaled, tree, is_leaf=is_complex_parts)

    def _find(self, path: Any, shape: tuple[int, ...]) -> Factors:
        """The tree may also be a part of the model, such as flax's `"params"`, or hold it."""
        names, shown = names_of(path), jax.tree_util.keystr(path).removeprefix(".")
        found = self._by_names.get(names)
        if found is None:
            fitting = {
                factors
                for own, factors in self.rows
                if all(a == b for a, b in zip(own[::-1], names[::-1], strict=False))
            }
            if len(fitting) != 1:
                raise InputError(
                    f"The optimizer was given `{shown}`, which does not name one array of the "
                    "model. Give it a tree shaped like the model, as from `eqx.filter`."
                )
            (found,) = fitting
        if shape[len(shape) - len(found.shape) :] != found.shape:
            raise InputError(
                f"This optimizer is for width {self.width}, where `{shown}` has shape "
                f"{found.shape}, not {shape}. Give `model` and `optimizer` the same width."
            )
        return found


# Modules and not closures: two that wrap one optimizer are equal, and so compile once.
@final
class _Init(eqx.Module):
    inner: Optimizer
    table: FactorTable = eqx.field(static=True)

    def __call__(self, params: PyTree) -> PyTree:
        return self.inner.init(self.table.times("value", params))


@final
class _Update(eqx.Module):
    inner: Optimizer
    table: FactorTable = eqx.field(static=True)
    is_checked: bool = eqx.field(static=True)

    def __call__(
        self, updates: PyTree, state: PyTree, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, PyTree]:
        if not self.is_checked:
            require_entrywise(self.inner, updates, extra, decay_fades=self.table.decay_fades)
        updates, state = accepting_extras(self.inner).update(
            self.table.times("gradient", updates), state, self.table.times("value", params), **extra
        )
        return self.table.times("update", updates), state


def scaled_optimizer(
    inner: Optimizer, table: FactorTable, shapes: PyTree
) -> optax.GradientTransformationExtraArgs:
    """`shapes` are those of the trained parameters. The state is `inner`'s own."""
    try:
        require_entrywise(inner, shapes, {}, decay_fades=table.decay_fades)
        is_checked = True
    except InputError:
        raise
    except Exception:
        # It needs keywords, or has a mask for another tree. Its updates will bring both.
        is_checked = False
    update: Callable[..., Any] = _Update(inner, table, is_checked)
    return optax.GradientTransformationExtraArgs(_Init(inner, table), update)
