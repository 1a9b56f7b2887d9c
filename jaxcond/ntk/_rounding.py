"""How much of a gap rounding alone could make."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from .._precision import coarsest_dtype, epsilon
from ._operators import Batched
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
    batched = Batched(problem.network, problem.all_inputs)
    lost = problem.precisely(_lost_in_a_step, batched, dual / steps, bits)
    return forward + steps * np.abs(lost)


@eqx.filter_jit
def _lost_in_a_step(batched: Batched, dual: Array, bits: PyTree) -> Array:
    def lost(value: Array, change: Array, mantissa: int) -> Array:
        stored = jax.lax.reduce_precision(value + change, jnp.finfo(value.dtype).nexp, mantissa)
        return (stored - value) - change

    return batched.push(jax.tree.map(lost, batched.network.parameters, batched.pull(dual), bits))
