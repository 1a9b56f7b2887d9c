"""Which leaves of a model are parameters."""

import dataclasses
from typing import Any, final

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from ._errors import InputError
from ._precision import is_floating


@final
@dataclasses.dataclass(frozen=True)
class FixedArray:
    """For a static field: an array that defines a model, and is never trained or differentiated."""

    data: bytes = dataclasses.field(repr=False)
    dtype: np.dtype
    shape: tuple[int, ...]

    @staticmethod
    def of(array: np.ndarray) -> "FixedArray":
        return FixedArray(array.tobytes(), array.dtype, array.shape)

    @property
    def array(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


def _is_state(node: Any) -> bool:
    return isinstance(node, eqx.nn.State | eqx.nn.StateIndex)


def parameter_mask(model: PyTree, trainable: PyTree | None = None) -> PyTree[bool]:
    """True at the floating arrays that `trainable` selects. Running statistics never count."""
    eligible = jax.tree.map(
        lambda node: jax.tree.map(lambda _: False, node) if _is_state(node) else is_floating(node),
        model,
        is_leaf=_is_state,
    )
    if trainable is None:
        return eligible
    try:
        selected = eqx.filter(model, trainable, replace=False)
    except (TypeError, ValueError) as error:
        raise InputError(
            "`trainable` must be an equinox filter spec: a function of a leaf, or a tree of "
            f"booleans shaped like the model. {error}"
        ) from None
    return jax.tree.map(lambda able, leaf: able and leaf is not False, eligible, selected)


def split_parameters(model: PyTree, trainable: PyTree | None = None) -> tuple[PyTree, PyTree]:
    """The parameters and the rest, for `eqx.combine`."""
    parameters, rest = eqx.partition(model, parameter_mask(model, trainable))
    if not jax.tree.leaves(parameters):
        raise InputError(
            "The model has no trainable parameter. Store its weights as floating arrays in an "
            "equinox module or another pytree (with `apply` to call it), and see that "
            "`trainable` selects at least one."
        )
    return parameters, rest
