"""Where a layer's channels, still unmixed, have each become one number, as after global pooling.

Number c of such a value z depends on row c of the layer's weights alone. The Jacobian of output o
is then ∂f_o/∂z_c · ∂z_c/∂W_c, and the large second factor is the same for every output.
"""

import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import primitives

from ..._jaxpr.program import Program, Slot, Step
from ..._jaxpr.walks import bodies_of

# Only derivatives are followed, so linear operations are all there is to know.
_ELEMENTWISE = (
    primitives.add_p,
    primitives.add_jaxvals_p,
    primitives.convert_element_type_p,
    primitives.copy_p,
    primitives.div_p,
    primitives.mul_p,
    primitives.neg_p,
    primitives.select_n_p,
    primitives.sub_p,
)


def pooled_channels(
    start: Slot, axis: int, steps: Sequence[Step], readers: Mapping[Slot, Sequence[Step | None]]
) -> Slot | None:
    """A value with one number per channel that carries all the influence of `start`, if any."""
    axes, unread = {start: axis}, len(readers[start])
    for step in steps:
        followed = sum(slot in axes for slot in step.inputs)
        if not followed:
            continue
        if len(step.outputs) != 1:
            return None
        unread -= followed
        (output,) = step.outputs
        if jnp.issubdtype(output.aval.dtype, jnp.inexact):
            found = _axis_of_derivative(step, axes)
            if found is None:
                return None
            if unread == 0 and output.size == start.aval.shape[axis]:
                return output
            axes[output] = found
            unread += len(readers[output])
    return None


def _axis_of_derivative(step: Step, axes: Mapping[Slot, int]) -> int | None:
    """A custom derivative may mix channels where its function does not, so it is traced."""
    if step.primitive is not primitives.custom_jvp_call_p and bodies_of(step.equation):
        return None
    moving = [slot for slot in dict.fromkeys(step.inputs) if slot in axes]

    def derivative(*arguments: jax.Array) -> jax.Array:
        values = dict(zip(step.inputs, arguments[len(moving) :], strict=True))

        def function(*moved: jax.Array) -> jax.Array:
            changed = values | dict(zip(moving, moved, strict=True))
            return jax.tree.leaves(step.apply(*(changed[slot] for slot in step.inputs)))[0]

        primals = tuple(values[slot] for slot in moving)
        return jax.jvp(function, primals, arguments[: len(moving)])[1]

    program = Program(jax.make_jaxpr(derivative)(*(slot.aval for slot in (*moving, *step.inputs))))
    inner = {change: axes[slot] for change, slot in zip(program.arguments, moving, strict=False)}
    for linear in program.steps:
        found = {_axis_after(linear, slot, inner[slot]) for slot in linear.inputs if slot in inner}
        if found:
            axis = found.pop()
            if found or axis is None:
                return None
            inner[linear.outputs[0]] = axis
    return inner.get(program.output)


def _axis_after(step: Step, slot: Slot, axis: int) -> int | None:
    params, shape = step.equation.params, slot.aval.shape
    if step.primitive in _ELEMENTWISE:
        return axis
    if step.primitive is primitives.transpose_p:
        return params["permutation"].index(axis)
    if step.primitive is primitives.broadcast_in_dim_p:
        return params["broadcast_dimensions"][axis]
    if step.primitive is primitives.reduce_sum_p and axis not in params["axes"]:
        return axis - sum(summed < axis for summed in params["axes"])
    if step.primitive is primitives.slice_p and step.outputs[0].aval.shape[axis] == shape[axis]:
        return axis
    if step.primitive is primitives.squeeze_p or (
        step.primitive is primitives.reshape_p and params["dimensions"] is None
    ):
        new = step.outputs[0].aval.shape
        for index, length in enumerate(new):
            if length == shape[axis] and math.prod(new[:index]) == math.prod(shape[:axis]):
                return index
    return None
