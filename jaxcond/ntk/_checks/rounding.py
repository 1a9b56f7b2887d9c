"""Gaps that are not the kernel's doing: rounding, and derivatives that deny the model's values."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PyTree

from ..._device.precision import coarsest_dtype, epsilon
from ..._jaxpr.compiling import filter_jit
from ..._network.batched import Batched
from ..._network.start import Start
from .._predictors.base import Destination
from .output_groups import OutputGroups
from .problem import Problem

# Shares of the predicted change of the parameters, at which the outputs' slope is measured.
_NUDGES = (1e-4, 1e-3)


def other_gaps(
    problem: Problem,
    groups: OutputGroups,
    first_outputs: np.ndarray,
    destination: Destination,
    steps: int,
) -> tuple[Float[np.ndarray, " all_rows"], float | None]:
    """The gap that rounding could make in each output, and the error of the model's derivative.

    Rounding is that of the forward pass, and the part of the updates that is rounded away: a wide
    network's updates are tiny beside its weights.
    """
    task, start = problem.task, problem.start
    forward = np.maximum(
        np.abs(first_outputs.astype(np.float64) - start.rows),
        epsilon(coarsest_dtype(first_outputs)) * np.abs(start.rows),
    )
    bits = jax.tree.map(lambda leaf: int(jnp.finfo(leaf.dtype).nmant), task.network.parameters)
    batched = Batched(task.network, task.all_inputs())
    probed = start.precisely(_probe, batched, destination, np.asarray(float(steps)), bits)
    lost, claimed, nudges, nudged = probed
    derivative_error = None
    if start.precisely.is_float64 and np.isfinite(nudged).all() and np.all(nudges > 0):
        slopes = (nudged - start.rows[None]) / nudges[:, None]
        if destination.dual is not None:
            claimed = problem.kernels.own.times(destination.dual)
        derivative_error = _departure(start, groups, slopes, claimed)
    return forward + steps * np.abs(lost), derivative_error


def _departure(
    start: Start, groups: OutputGroups, slopes: np.ndarray, claimed: np.ndarray
) -> float:
    """Only what both slopes agree on counts: rounding and curvature make them differ."""
    noise = 1e-10 * np.abs(start.rows)
    gap, doubt, noise, size = groups.norms(
        np.stack([slopes[0] - claimed, slopes[0] - slopes[1], noise, claimed])
    )[:, 0]
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(np.nan_to_num((gap - 4 * doubt - noise) / size).max(initial=0))


@filter_jit
def _probe(
    batched: Batched, destination: Destination, steps: Array, bits: PyTree
) -> tuple[Any, ...]:
    """What one mean step loses to rounding, and the outputs a little way along the whole path.

    Second comes the outputs' derivative along the path, unless the kernel gives that.
    """
    parameters, claimed = batched.network.parameters, None
    if destination.dual is None:
        path = jax.tree.map(jnp.subtract, destination.parameters, parameters)
        claimed = batched.push(path)
    else:
        path = batched.pull(jnp.asarray(destination.dual))

    def lost(value: Array, whole: Array, mantissa: int) -> Array:
        change = whole / steps.astype(whole.dtype)
        stored = jax.lax.reduce_precision(value + change, jnp.finfo(value.dtype).nexp, mantissa)
        return (stored - value) - change

    def outputs(nudge: Array) -> Array:
        moved = jax.tree.map(lambda a, b: a + nudge.astype(a.dtype) * b, parameters, path)
        return dataclasses.replace(batched, network=batched.network.at(moved)).outputs().ravel()

    room = optax.tree.norm(parameters) / optax.tree.norm(path)
    nudges = jnp.array(_NUDGES) * jnp.where(room > 0, jnp.minimum(room, 1), 1)
    lost_outputs = batched.push(jax.tree.map(lost, parameters, path, bits))
    return lost_outputs, claimed, nudges, jax.lax.map(outputs, nudges)
