"""A user's networks at any width and seed, each with the same examples."""

import dataclasses
from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray, PyTree

from .._device.sharding import parked
from .._errors import InputError
from .._jaxpr.compiling import jit
from .._network.room import require_model_room
from .._network.task import Task, TaskOptions

MakeModel = Callable[[int, PRNGKeyArray], PyTree]
# A width and a seed.
Place = tuple[int, int]


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Networks:
    make_model: MakeModel
    x: Any
    y: Any
    options: TaskOptions
    key: PRNGKeyArray

    def task(self, width: int, seed: int) -> Task:
        """It does not depend on which other widths and seeds are run."""
        model_key, batch_key = _keys(self.key, np.uint32(width), np.uint32(seed))
        model = self.make_model(width, model_key)
        return parked(Task.of(model, self.x, self.y, self.options, batch_key))

    def require_room(self, width: int) -> PyTree | None:
        """Refuses a network that is too large before it is built. Gives its shapes, if it can."""
        if not callable(self.make_model) or isinstance(self.make_model, eqx.Module):
            raise InputError(
                "`make_model` must be a function of (width, key) that returns a model."
            )
        try:
            shapes = eqx.filter_eval_shape(self.make_model, width, self.key)
        except jax.errors.JAXTypeError:
            # It computes with concrete values, so its size is known only once it is built.
            return None
        require_model_room(shapes)
        return shapes


@jit
def _keys(key: PRNGKeyArray, width: ArrayLike, seed: ArrayLike) -> tuple[PRNGKeyArray, ...]:
    return tuple(jax.random.split(jax.random.fold_in(jax.random.fold_in(key, width), seed)))
