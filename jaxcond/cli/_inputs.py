"""What a user's model takes as one example: numbers, or integer tokens."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import primitives
from jaxtyping import PyTree

from .._jaxpr.program import Program
from .._jaxpr.walks import is_inexact


def runs_on(model: PyTree, x: np.ndarray) -> bool:
    """Whether the model takes a row of `x`, as numbers or as tokens."""
    return takes_tokens(model, x) or _program(model, x, float) is not None


def takes_tokens(model: PyTree, x: np.ndarray) -> bool:
    """Whether `x` has whole numbers, which the model needs as integers or uses as indices."""
    if (x % 1).any() or np.abs(x).max() > np.iinfo(np.int32).max:
        return False
    program = _program(model, x, int)
    return program is not None and (_indexes(program) or _program(model, x, float) is None)


def _program(model: PyTree, x: np.ndarray, kind: type) -> Program | None:
    """Its last argument is the example. `None` if the model cannot run on one of this kind."""
    arrays, rest = eqx.partition(model, eqx.is_array)

    def run(arrays: PyTree, example: Any) -> Any:
        call: Callable[[Any], Any] = eqx.combine(arrays, rest)
        return call(example)

    example = jax.ShapeDtypeStruct(x.shape[1:], jnp.result_type(kind))
    try:
        return Program(jax.make_jaxpr(run)(arrays, example))
    except Exception:
        # The check itself says what is wrong with a model that runs on neither kind.
        return None


def _indexes(program: Program) -> bool:
    """Whether the example picks entries of an array, or is compared as for a one-hot code."""
    integers = {program.arguments[-1]}
    for step in program.steps:
        if step.primitive in (
            primitives.gather_p,
            primitives.dynamic_slice_p,
        ) and not integers.isdisjoint(step.inputs[1:]):
            return True
        if not integers.isdisjoint(step.inputs):
            if step.primitive is primitives.eq_p:
                return True
            integers.update(slot for slot in step.outputs if not is_inexact(slot))
    return False
