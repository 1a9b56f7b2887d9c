"""Convolutions as matrix products with the input's patches, where XLA's own are slow."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.core import primitives
from jaxtyping import Array, Float

from .._device.precision import Tree
from .._device.tiles import by_device, even_size
from .program import Program, Step

_PATCH_NUMBERS = 2**22
_MOST_SLICES = 5


def is_convolution(step: Step) -> bool:
    return (
        step.primitive is primitives.conv_general_dilated_p
        and step.equation.params["batch_group_count"] == 1
        and len(step.equation.params["window_strides"]) > 0
        and all(slot.size for slot in (*step.inputs, *step.outputs))
        and jnp.issubdtype(step.outputs[0].aval.dtype, jnp.floating)
    )


def channel_axis(step: Step) -> int:
    return step.equation.params["dimension_numbers"].out_spec[1]


def filter_axes(step: Step) -> tuple[int, ...]:
    """The weight's axes as the patches have them: output channels, window, input channels."""
    return _channels_last(step.equation.params["dimension_numbers"].rhs_spec)


def _channels_last(axes: tuple[int, ...]) -> tuple[int, ...]:
    return axes[0], *axes[2:], axes[1]


def patch_numbers(step: Step) -> int:
    """How many numbers the patches of the step's input hold."""
    output, weight = step.outputs[0], step.inputs[1]
    channels = output.aval.shape[channel_axis(step)]
    return output.size * weight.size * step.equation.params["feature_group_count"] // channels**2


def for_loops(body: Callable[..., Tree]) -> Callable[..., Tree]:
    """`body`, which returns arrays, with convolutions that stay fast inside a loop.

    On a CPU, XLA has a fast convolution only for float32 in one layout, and does not convert to
    that inside a loop. Its other one is some twenty times slower.
    """

    def rewritten(*arguments: Any) -> Tree:
        traced, shapes = jax.make_jaxpr(lambda: body(*arguments), return_shape=True)()
        program = Program(traced)
        if any(map(is_convolution, program.steps)):
            values = program.run([], {}, lambda s: _fast(s) if is_convolution(s) else s.apply)
            outputs = [values[slot] for slot in program.outputs]
        else:
            outputs = core.jaxpr_as_fun(traced)()
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return by_device(cpu=rewritten, accelerator=body)


def _fast(step: Step) -> Callable[[Array, Array], Array]:
    params = step.equation.params

    def on_batch(x: Array, weight: Array) -> Array:
        if params["feature_group_count"] == 1:
            if max(params["lhs_dilation"]) > 1 and max(params["window_strides"]) == 1:
                return _by_scattering(step, x, weight)
            if len(x) >= max(x.shape[-1], len(weight)):
                return _with_examples_last(step, x, weight)
        return _by_patches(step, x, weight)

    def convolve(x: Array, weight: Array) -> Array:
        size = even_size(len(x), len(x) * _PATCH_NUMBERS // patch_numbers(step))
        if size == len(x):
            return on_batch(x, weight)
        padded = jnp.pad(x, [(0, -len(x) % size)] + [(0, 0)] * (x.ndim - 1))
        batches = padded.reshape(-1, size, *x.shape[1:])
        outputs = jax.lax.map(lambda batch: on_batch(batch, weight), batches)
        return outputs.reshape(-1, *outputs.shape[2:])[: len(x)]

    return _in_own_axes(step, convolve)


def _with_examples_last(step: Step, x: Array, weight: Array) -> Array:
    """Where examples outnumber channels, the patches are then copied in longer runs."""
    columns = jnp.moveaxis(x, 0, -1).reshape(1, *x.shape[1:-1], -1)
    patches = patches_of(step.equation.params, columns, list(weight.shape[1:-1]))
    matrix = weight.reshape(len(weight), -1)
    output = _at_each_position(step, matrix, patches.reshape(-1, matrix.shape[1], len(x)))
    return jnp.moveaxis(output.reshape(*patches.shape[1 : x.ndim - 1], -1, len(x)), -1, 0)


def _by_scattering(step: Step, x: Array, weight: Array) -> Array:
    """For a dilated input, as in a strided convolution's gradient: its patches are mostly zeros.

    Each position is multiplied by the whole window, and the products are added where they belong.
    """
    params, (examples, *space, inputs), window = step.equation.params, x.shape, weight.shape[1:-1]
    lengths = [
        step.outputs[0].aval.shape[axis] for axis in params["dimension_numbers"].out_spec[2:]
    ]
    matrix = jnp.moveaxis(weight, 0, -2).reshape(-1, inputs)
    products = _at_each_position(step, matrix, jnp.moveaxis(x, 0, -1).reshape(-1, inputs, examples))
    indices = []
    for axis, (low, _) in enumerate(params["padding"]):
        places = low + params["lhs_dilation"][axis] * np.arange(space[axis])
        index = np.subtract.outer(places, params["rhs_dilation"][axis] * np.arange(window[axis]))
        # A negative index would count from the end, where it must be dropped.
        indices.append(np.where(index < 0, lengths[axis], index))
    output = jnp.zeros((*lengths, len(weight) * examples), products.dtype)
    output = output.at[*_crossed(indices)].add(products.reshape(*space, *window, -1), mode="drop")
    return jnp.moveaxis(output.reshape(*lengths, -1, examples), -1, 0)


def _at_each_position(
    step: Step, matrix: Float[Array, "out in"], x: Float[Array, "positions in examples"]
) -> Float[Array, "positions out examples"]:
    if x.shape[2] < min(matrix.shape):
        return _product(step, x, matrix, (((1,), (1,)), ((), ()))).swapaxes(1, 2)
    # Copies of a small matrix cost less than transposing the positions.
    copies = jnp.broadcast_to(matrix, (len(x), *matrix.shape))
    return _product(step, copies, x, (((2,), (1,)), ((0,), (0,))))


def _product(step: Step, left: Array, right: Array, axes: Any) -> Array:
    precision, dtype = step.equation.params["precision"], step.outputs[0].aval.dtype
    return jax.lax.dot_general(left, right, axes, precision, preferred_element_type=dtype)


def with_patch_derivative(step: Step) -> Callable[[Array, Array], Array]:
    """The step's function of its input and weights.

    For the gradients of a batch of examples, one by one, XLA would run a grouped convolution,
    which is slower than the batched product.
    """
    convolve = jax.custom_jvp(lambda x, weight: _by_patches(step, x, weight, by_slices=True))
    convolve.defjvps(
        lambda change, _, x, weight: _native(step, change, weight),
        lambda change, _, x, weight: _by_patches(step, x, change, by_slices=True),
    )
    return _in_own_axes(step, convolve)


def _in_own_axes(step: Step, convolve: Callable[..., Array]) -> Callable[[Array, Array], Array]:
    """`convolve` has the channels last, in its input, its weights and its output."""
    x_axes, weight_axes, axes = map(_channels_last, step.equation.params["dimension_numbers"])
    return lambda x, weight: jnp.transpose(
        convolve(jnp.transpose(x, x_axes), jnp.transpose(weight, weight_axes)),
        np.argsort(axes).tolist(),
    )


def _native(step: Step, x: Array, weight: Array) -> Array:
    """XLA's convolution in its fast layout, which a backward pass that transposes it keeps."""
    last = x.ndim - 1
    images, window = (0, last, *range(1, last)), tuple(range(last - 1))
    layout = jax.lax.ConvDimensionNumbers(images, (last - 1, last, *window), images)
    options = {**step.equation.params, "dimension_numbers": layout}
    return step.equation.primitive.bind(x, jnp.moveaxis(weight, 0, -2), **options)


def _by_patches(step: Step, x: Array, weight: Array, by_slices: bool = False) -> Array:
    params = step.equation.params
    channels, *window, inputs = weight.shape
    groups, taps = params["feature_group_count"], math.prod(window)
    patches = patches_of(params, x, window, by_slices)
    grouped = patches.reshape(-1, taps, groups, inputs).transpose(2, 0, 1, 3)
    output = _product(
        step,
        grouped.reshape(groups, -1, taps * inputs),
        weight.reshape(groups, -1, taps * inputs),
        (((2,), (2,)), ((0,), (0,))),
    )
    return output.transpose(1, 0, 2).reshape(*patches.shape[: x.ndim - 1], channels)


def patches_of(
    params: Mapping[str, Any],
    x: Float[Array, "batch *space channels"],
    window: list[int],
    by_slices: bool = False,
) -> Float[Array, "batch *positions_then_window channels"]:
    """Slices of a small window are copied faster than a gather is, but compile more slowly."""
    edges = zip(params["padding"], params["lhs_dilation"], strict=True)
    padding = [(low, high, dilation - 1) for (low, high), dilation in edges]
    x = jax.lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *padding, (0, 0, 0)])
    indices = []
    axes = zip(x.shape[1:-1], window, params["window_strides"], params["rhs_dilation"], strict=True)
    for length, size, stride, dilation in axes:
        starts = np.arange(0, length - (size - 1) * dilation, stride)
        indices.append(np.add.outer(starts, dilation * np.arange(size)))
    if not by_slices or max(window) > _MOST_SLICES:
        return x.at[:, *_crossed(indices)].get(mode="promise_in_bounds")
    channels = x.shape[-1]
    for axis in range(len(window), 0, -1):
        stride, taps = params["window_strides"][axis - 1], indices[axis - 1].T.tolist()
        slices = [jax.lax.slice_in_dim(x, tap[0], tap[-1] + 1, stride, axis) for tap in taps]
        x = jnp.concatenate(slices, axis=-1)
    return x.reshape(*x.shape[:-1], *window, channels)


def _crossed(indices: list[np.ndarray]) -> list[np.ndarray]:
    """A (positions, window) index for each axis, shaped to give all positions and then windows."""
    axes = len(indices)
    return [
        np.expand_dims(index, [other for other in range(2 * axes) if other % axes != axis])
        for axis, index in enumerate(indices)
    ]
