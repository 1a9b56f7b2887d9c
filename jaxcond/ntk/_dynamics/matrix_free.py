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
    """Multiplies a vector by a network's own tangent kernel, without forming the kernel.

    It computes Θv as J(Jᵀv), where J is the Jacobian of the outputs in the parameters. Use it where
    the matrix from `empirical` would be too large.

    **Arguments:**

    - `model`: maps one example to O outputs, in an array of any shape.
    - `x`: N examples, one in each row. It may be a tuple or dict of such arrays.
    - `v`: an entry for each example and output. Its shape is `(N, *outputs)`, or `(N·O,)` in the
      order of `y.reshape(-1)`.
    - `trainable`: an equinox filter spec that selects the parameters. By default they are all the
      floating-point arrays.
    - `apply`: a function `apply(model, example)`, for a model that needs state or other arguments.
      By default the model itself is called.
    - `batched`: whether the model, or `apply`, maps a whole batch at once, as under batch norm. The
      default is `False`.

    **Returns:** Θv, in the shape of `v`.

    **Example:**

    ```python
    import jax
    import numpy as np
    from jaxcond import nn, ntk

    x, y = ntk.examples.smooth_regression(16)
    model = nn.MLP(6, 1, width=16, depth=1, activation="erf", key=jax.random.key(0))
    result = ntk.product(model, x, y)
    print(np.allclose(result, ntk.empirical(model, x) @ y, atol=1e-3))  # True
    ```
    """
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
    """Finds the largest eigenvalues of a network's own tangent kernel, without forming the kernel.

    It uses Lanczos iteration on products with the kernel, in float64.

    **Arguments:**

    - `model`: maps one example to O outputs, in an array of any shape.
    - `x`: N examples, one in each row. It may be a tuple or dict of such arrays.
    - `count`: the number of eigenvalues. It must be below N·O. For all of them, use `empirical`.
    - `trainable`: an equinox filter spec that selects the parameters. By default they are all the
      floating-point arrays.
    - `apply`: a function `apply(model, example)`, for a model that needs state or other arguments.
      By default the model itself is called.
    - `batched`: whether the model, or `apply`, maps a whole batch at once, as under batch norm. The
      default is `False`.

    **Returns:** `(values, vectors)`, two NumPy arrays. `values` has shape `(count,)`, with the
    largest first. `vectors` has shape `(N·O, count)`. Its columns are the eigenvectors, and its
    rows are in the order of `y.reshape(-1)`.

    **Example:**

    ```python
    import jax
    from jaxcond import nn, ntk

    x, y = ntk.examples.smooth_regression(16)
    model = nn.MLP(6, 1, width=16, depth=1, activation="erf", key=jax.random.key(0))
    values, vectors = ntk.top_eigenpairs(model, x, 2)
    print(values[0] > values[1], vectors.shape)  # True (16, 2)
    ```
    """
    network, (inputs,) = network_on_device(model, trainable, apply, batched, x=x)
    rows = network.kernel_rows("x", inputs)
    if whole_number("count", count) >= rows:
        raise InputError(
            f"`count` must be below the kernel's {rows} rows. For all, use `empirical`."
        )
    widened = Widened.of(network, inputs).convert(Batched(network, inputs))
    return FrozenKernel(NetworkOperator(widened), rows).leading(count)
