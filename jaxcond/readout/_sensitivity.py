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
    """wᵀJ, for J the Jacobian of `response`: a change δ moves the readout by about wᵀJδ."""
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
    """Orthonormal stimulus directions δ with wᵀJδ = 0, which no readout notices at first order.

    Among them are those that leave the responses themselves unchanged.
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
