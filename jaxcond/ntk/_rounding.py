"""How much of a gap rounding alone could make."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from .._precision import coarsest_dtype, epsilon
from ._network import Network
from ._problem import Problem


def rounding_gap(
    problem: Problem, first_outputs: np.ndarray, dual: Float[np.ndarray, " rows"], steps: int
) -> Float[np.ndarray, " all_rows"]:
    """Per output: the forward pass's rounding, and the part of the updates that is rounded away.

    A wide network's updates are tiny beside its weights, so in low precision they are lost.
    """
    parameters = problem.network.parameters
    forward = np.maximum(
        np.abs(first_outputs.astype(np.float64) - problem.start),
        epsilon(coarsest_dtype(first_outputs)) * np.abs(problem.start),
    )
    bits = jax.tree.map(lambda leaf: int(jnp.finfo(leaf.dtype).nmant), parameters)
    inputs = [problem.x] if problem.x_test is None else [problem.x, problem.x_test]
    typical = dual.reshape(problem.f0.shape) / steps
    lost = problem.precisely(_lost_in_a_step, problem.network, inputs, typical, bits)
    return forward + steps * np.abs(lost)


@eqx.filter_jit
def _lost_in_a_step(network: Network, inputs: list[Array], dual: Array, bits: PyTree) -> Array:
    def outputs(parameters: PyTree) -> list[Array]:
        return [jax.vmap(network.at(parameters))(x) for x in inputs]

    def lost(value: Array, change: Array, mantissa: int) -> Array:
        stored = jax.lax.reduce_precision(value + change, jnp.finfo(value.dtype).nexp, mantissa)
        return (stored - value) - change

    f, pull_back = jax.vjp(outputs, network.parameters)
    blank = [jnp.zeros_like(part) for part in f]
    (update,) = pull_back([dual.astype(f[0].dtype), *blank[1:]])
    # The transpose of the pull-back, since a `custom_vjp` has no forward mode.
    (change,) = jax.vjp(pull_back, blank)[1](
        (jax.tree.map(lost, network.parameters, update, bits),)
    )
    return jnp.concatenate(change, axis=None)
