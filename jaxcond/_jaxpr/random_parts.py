"""What samples cannot show of an estimator: which entries are constant, and which are rounding."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import primitives
from jaxtyping import Array, PRNGKeyArray

from .._device.precision import epsilon
from .program import Program, Step

Draw = Callable[[PRNGKeyArray], Array]

_SUMS = {
    primitives.add_p,
    primitives.add_jaxvals_p,
    primitives.sub_p,
    primitives.reduce_sum_p,
    primitives.cumsum_p,
    primitives.dot_general_p,
    primitives.scatter_add_p,
}
# Each entry of their result is NaN if one that it depends on is.
_PASS_NAN = _SUMS | {
    primitives.mul_p,
    primitives.div_p,
    primitives.neg_p,
    primitives.convert_element_type_p,
    primitives.select_n_p,
    primitives.gather_p,
    primitives.scatter_p,
    primitives.pad_p,
    primitives.broadcast_in_dim_p,
    primitives.concatenate_p,
    jax.lax.stack_p,
    primitives.reshape_p,
    primitives.squeeze_p,
    primitives.transpose_p,
    primitives.slice_p,
    primitives.dynamic_slice_p,
    primitives.dynamic_update_slice_p,
}


def _is_real(value: Any) -> bool:
    return jnp.issubdtype(getattr(value, "dtype", int), jnp.floating)


def _run(
    draw: Draw, key: PRNGKeyArray, argument: Any, function_of: Callable[[Step], Callable[..., Any]]
) -> Array:
    # `make_jaxpr` hashes its function, and a module may hold arrays.
    program = Program(jax.make_jaxpr(functools.partial(draw))(key))
    return program.run([argument], {}, function_of)[program.output]


def nan_where_random(draw: Draw, key: PRNGKeyArray) -> Array:
    """The sample, with NaN in each entry that may depend on the key.

    On the way, a random array that is not of real numbers is `None`.
    """
    random = set()

    def function_of(step: Step) -> Callable[..., Any]:
        def apply(*inputs: Any) -> Any:
            is_opaque = any(value is None for value in inputs)
            if not is_opaque and random.isdisjoint(step.inputs):
                return step.apply(*inputs)
            random.update(step.outputs)
            types = [slot.aval for slot in step.outputs]
            if is_opaque or step.primitive not in _PASS_NAN or not _is_real(types[0]):
                unknown = [
                    jnp.full(aval.shape, jnp.nan, aval.dtype) if _is_real(aval) else None
                    for aval in types
                ]
                return unknown if step.equation.primitive.multiple_results else unknown[0]
            result = step.apply(*inputs)
            if step.equation.primitive is primitives.mul_p:
                return jnp.where((inputs[0] == 0) | (inputs[1] == 0), 0, result)
            return result

        return apply

    return _run(draw, key, None, function_of)


def jittered(draw: Draw, key: PRNGKeyArray) -> Array:
    """The sample, with each term of each sum moved by up to two roundings."""
    phases = itertools.count()

    def jitter(value: Any) -> Any:
        if not _is_real(value):
            return value
        angles = 2.4 * jnp.arange(value.size, dtype=jnp.float32) + 1.7 * next(phases)
        factors = 2 * epsilon(value.dtype) * jnp.cos(angles).reshape(value.shape)
        return value * (1 + factors.astype(value.dtype))

    def function_of(step: Step) -> Callable[..., Any]:
        if step.primitive not in _SUMS:
            return step.apply
        return lambda *inputs: step.apply(*map(jitter, inputs))

    return _run(draw, key, key, function_of)
