from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._device.precision import AnyArray, coarsest_dtype, epsilon, full_products
from .._errors import InputError
from .._input.validation import floating_array
from .._jaxpr.closures import Detached
from .._jaxpr.compiling import filter_jit
from ._transform import equilibrated

Response = Callable[[Float[Array, " dimensions"]], Float[Array, " units"]]
Weights = Float[ArrayLike, "units *readouts"]


def checked_weights(name: str, weights: Any, units: int | None = None) -> AnyArray:
    array = floating_array(name, weights)
    if array.ndim not in (1, 2) or not array.size or units not in (None, len(array)):
        size = "units" if units is None else units
        raise InputError(
            f"`{name}` must have shape ({size},) or ({size}, readouts), not {array.shape}."
        )
    return array


def checked_stimulus(stimulus: Any) -> AnyArray:
    array = floating_array("stimulus", stimulus)
    if array.ndim != 1 or not array.size:
        raise InputError(f"`stimulus` must be a vector, not of shape {array.shape}.")
    return array


def respond(response: Response, stimulus: Array) -> Float[Array, " units"]:
    try:
        responses = jnp.asarray(Detached(response)(stimulus))
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(
            f"`response` cannot run on a stimulus of shape {stimulus.shape}. Write it with "
            f"`jax.numpy`, so that it can be differentiated. {str(error).splitlines()[0]}"
        ) from error
    if responses.ndim != 1:
        raise InputError(f"`response` must return a vector, not shape {responses.shape}.")
    return responses


def sensitivity(
    response: Response, weights: Weights, stimulus: Float[ArrayLike, " dimensions"]
) -> Float[Array, "*readouts dimensions"]:
    """How a readout changes with the stimulus.

    The readout is wᵀr, for the responses r. With J for their Jacobian in the stimulus, a small
    change δ of the stimulus moves the readout by about wᵀJδ.

    **Arguments:**

    - `response`: maps a stimulus of shape (dimensions,) to responses of shape (units,). Write it
      with `jax.numpy`, so that it can be differentiated.
    - `weights`: the readout w, of shape (units,), or (units, readouts) for several.
    - `stimulus`: where the derivative is taken, of shape (dimensions,).

    **Returns:** wᵀJ, of shape (dimensions,), or (readouts, dimensions) for several readouts.

    **Example:**

    ```python
    from jaxcond import readout

    slopes = readout.sensitivity(lambda stimulus: stimulus**2, [1.0, 10.0], [3.0, 1.0])
    print(slopes.tolist())  # [6.0, 20.0]
    ```
    """
    return _sensitivity(response, checked_weights("weights", weights), checked_stimulus(stimulus))


@filter_jit
def _sensitivity(response: Response, weights: AnyArray, stimulus: AnyArray) -> Array:
    def read(stimulus: Array) -> Array:
        responses = respond(response, stimulus)
        return responses @ checked_weights("weights", weights, len(responses))

    with full_products():
        try:
            return jax.jacrev(read)(stimulus)
        except InputError:
            raise
        except ValueError:
            # A `while_loop` has derivatives in forward mode only.
            return jax.jacfwd(read)(stimulus)


def blind_directions(
    jacobian: Float[ArrayLike, "units dimensions"], weights: Weights
) -> Float[np.ndarray, "dimensions blind"]:
    """The directions in which the stimulus can move without changing the readout, to first order.

    These are the δ with wᵀJδ = 0. They include the directions that leave the responses themselves
    unchanged.

    **Arguments:**

    - `jacobian`: the responses' derivative J in the stimulus, of shape (units, dimensions).
    - `weights`: the readout w, of shape (units,), or (units, readouts) for several.

    **Returns:** orthonormal directions as columns, of shape (dimensions, blind directions).

    **Example:**

    ```python
    import numpy as np
    from jaxcond import readout

    blind = readout.blind_directions(np.eye(2), [1.0, 0.0])
    print(abs(blind).round(2).tolist())  # [[0.0], [1.0]]
    ```
    """
    matrix = floating_array("jacobian", jacobian)
    if matrix.ndim != 2:
        raise InputError(f"`jacobian` must have shape (units, dimensions), not {matrix.shape}.")
    readouts = checked_weights("weights", weights, len(matrix))
    rounding = 8 * epsilon(coarsest_dtype(matrix, readouts))
    matrix = np.asarray(matrix, np.float64)
    readouts = np.asarray(readouts, np.float64).reshape(len(matrix), -1)
    # Each entry against the terms that were summed in it, so that units of measure do not matter.
    terms = np.abs(readouts.T) @ np.abs(matrix)
    terms, across, down = equilibrated(terms)
    _, values, right = np.linalg.svd(readouts.T @ matrix / across / down)
    rank = int(np.sum(values > rounding * np.linalg.norm(terms)))
    return np.linalg.qr((right[rank:] / down).T).Q
