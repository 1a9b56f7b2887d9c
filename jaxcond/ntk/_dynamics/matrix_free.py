"""The empirical kernel without its matrix."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from ..._device.precision import full_products
from ..._errors import InputError
from ..._input.validation import count as whole_number
from ..._input.validation import real_array
from ..._jaxpr.compiling import filter_jit
from ..._network.batched import Batched
from ..._network.inputs import checked_inputs
from ..._network.network import Apply, Network
from ..._network.widened import Widened, network_on_device
from .frozen import FrozenKernel
from .operators import NetworkOperator


def product(
    model: PyTree,
    x: PyTree,
    v: Float[ArrayLike, "*rows"],
    *,
    trainable: PyTree | None = None,
    apply: Apply | None = None,
    batched: bool = False,
) -> Float[Array, "*rows"]:
    """Θv = J(Jᵀv), shaped like `v`, which has an entry for each example and output."""
    table, (inputs,) = checked_inputs(batched, x=x)
    network, vector = Network.of(model, trainable, apply, table), real_array("v", v)
    rows = network.kernel_rows("x", inputs)
    if vector.size != rows or len(vector) not in (len(inputs), rows):
        raise InputError(
            f"`v` must have one entry for each of the {rows} outputs, not shape {vector.shape}."
        )
    return _product(Batched(network, inputs), vector)


@filter_jit
def _product(batched: Batched, vector: Array | np.ndarray) -> Array:
    with full_products():
        return batched.push(batched.pull(jnp.ravel(vector))).reshape(vector.shape)


def top_eigenpairs(
    model: PyTree,
    x: PyTree,
    count: int,
    *,
    trainable: PyTree | None = None,
    apply: Apply | None = None,
    batched: bool = False,
) -> tuple[Float[np.ndarray, " count"], Float[np.ndarray, "rows count"]]:
    """The empirical kernel's largest eigenvalues, descending, and their vectors as columns.

    They come from Lanczos iteration on `product`, in float64. Rows are ordered as `y.reshape(-1)`.
    """
    network, (inputs,) = network_on_device(model, trainable, apply, batched, x=x)
    rows = network.kernel_rows("x", inputs)
    if whole_number("count", count) >= rows:
        raise InputError(
            f"`count` must be below the kernel's {rows} rows. For all, use `empirical`."
        )
    widened = Widened.of(network, inputs).convert(Batched(network, inputs))
    return FrozenKernel(NetworkOperator(widened), rows).leading(count)
