"""A network's own dtype, and its functions in float64."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from .._device.precision import (
    device_has_float64,
    epsilon,
    float64_scope,
    full_products,
    is_floating,
    on_device,
    to_float64,
    to_numpy,
)
from .._errors import InputError
from .._jaxpr.compiling import filter_jit
from .batched import Batched
from .inputs import checked_inputs
from .network import Apply, Network


@final
@dataclasses.dataclass(frozen=True)
class Widened:
    """Calls functions of a network in float64, or in its own dtype where it needs that."""

    is_float64: bool

    @staticmethod
    def of(network: Network, x: Any) -> "Widened":
        if network.draws_random_numbers(x):
            # One key gives other numbers in float64, and so another dropout mask.
            return Widened(False)
        try:
            with float64_scope():
                eqx.filter_eval_shape(_in_float64(Network.output_shape), network, "x", x)
        except InputError:
            # For example, a recurrent state that is declared as float32.
            return Widened(False)
        return Widened(True)

    def convert(self, batched: Batched) -> Batched:
        """For use inside a float64 scope, where it computes what it does through `__call__`."""
        is_narrow = not self.is_float64 and jax.dtypes.canonicalize_dtype(float) != np.float64
        network = dataclasses.replace(batched.network, is_narrow=is_narrow)
        with float64_scope() if self.is_float64 else contextlib.nullcontext():
            dtype = np.float64 if self.is_float64 else None
            return on_device(dataclasses.replace(batched, network=network), dtype)

    def __call__(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function` is compiled once, so define it at a module's top level."""
        if not self.is_float64:
            with full_products():
                return to_float64(function(*on_device(arguments)))
        arguments = arguments if device_has_float64() else to_numpy(arguments)
        with float64_scope():
            return to_float64(_in_float64(function)(*arguments))


@functools.cache
def _in_float64(function: Callable[..., Any]) -> Callable[..., Any]:
    """The arrays are widened inside the program, which is far quicker than through the host."""

    def widen(leaf: Any) -> Any:
        return leaf.astype(np.float64) if is_floating(leaf) else leaf

    @filter_jit
    @functools.wraps(function)
    def widened(*arguments: Any) -> Any:
        return function(*jax.tree.map(widen, arguments))

    return widened


def input_dtype(network: Network) -> Any:
    return min((leaf.dtype for leaf in jax.tree.leaves(network.parameters)), key=epsilon)


def network_on_device(
    model: PyTree, trainable: PyTree | None, apply: Apply | None, batched: bool, **sets: Any
) -> tuple[Network, list[Any]]:
    """The validated network and sets of examples, in the dtypes that a real run has."""
    network = on_device(Network.of(model, trainable, apply))
    table, inputs = on_device(checked_inputs(batched, **sets), input_dtype(network))
    return dataclasses.replace(network, table=table), inputs
