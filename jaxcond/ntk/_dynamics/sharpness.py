"""The largest curvature that a step meets: at the start of a run, and along it."""

import math
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from ..._device.precision import AnyArray, float64_scope, full_products, working_dtype
from ..._jaxpr.compiling import LOOP_STEPS, filter_jit, repeated
from ..._network.batched import Batched
from ..._network.network import Network
from ..._network.objective import Objective
from ..._network.start import Start
from ..._network.task import Task
from ..._network.widened import input_dtype
from ..._training.train import log_spaced
from .._finite.empirical import kernel_of
from .frozen import FrozenKernel
from .kernels import training_kernel
from .operators import AbstractOperator, DenseOperator, NetworkOperator

_POWER_ITERATIONS = 40
_SAMPLED_BATCHES = 8
_WATCHED_STEPS = 12
# Up to this many rows, forming the kernel costs less than iterating on the network's products.
_MATRIX_ROWS = 512
# From so many weights times rows, float32 repays a program besides the one in float64.
_WORTH_A_PROGRAM = 2**24
# The most iterations, and the relative change at which they stop.
_ON_MATRIX, _ON_NETWORK = (300, 0.0), (30, 1e-3)


def watched_steps(steps: int) -> Int[np.ndarray, " watched"]:
    """Some of a run's stored steps, from the first to the last. They may repeat."""
    stored, wanted = log_spaced(steps), np.geomspace(steps / 50, steps, _WATCHED_STEPS - 1)
    return np.append(0, stored[np.abs(stored[:, None] - wanted[None]).argmin(axis=0)])


def curvature(start: Start, kernel: FrozenKernel, loss_scale: float | None) -> float:
    """λmax(ΘH) at the start, H the loss's Hessian in the outputs; the mean over a few batches."""
    objective = start.objective
    if loss_scale is not None and objective.batch_size is None:
        return loss_scale * kernel.top
    batches = np.arange(1 if objective.batch_size is None else _SAMPLED_BATCHES, dtype=np.int32)
    vector = np.random.default_rng(0).normal(size=start.f0.shape)
    with float64_scope():
        value = float(np.mean(_on_batches(kernel.operator, objective, start.f0, vector, batches)))
    return value if math.isfinite(value) else 0.0


@final
class SharpnessTracker:
    """λmax(Θ) and λmax(ΘH) along a run. Each iteration starts from the vector of the last."""

    def __init__(self, task: Task, start: Start, is_curvature_fixed: bool):
        self._task, self._start = task, start
        self._objectives = [None] if is_curvature_fixed else [None, task.objective]
        first = np.random.default_rng(0).normal(size=start.f0.shape)
        self._dtype = working_dtype(input_dtype(task.network))
        self._vectors: list[Any] = [first.astype(self._dtype) for _ in self._objectives]
        self.steps: list[int] = []
        self.sharpness: list[float] = []
        self.curvatures: list[float] = []

    def add(self, step: int, parameters: PyTree, outputs: Float[np.ndarray, " all_rows"]) -> None:
        """What is not finite is left out."""
        network, x, f0 = self._task.network.at(parameters), self._task.x, self._start.f0
        if not np.isfinite(outputs).all():
            return
        if f0.size <= _MATRIX_ROWS:
            operator, effort = DenseOperator(self._matrix(network)), _ON_MATRIX
        else:
            operator, effort = NetworkOperator(Batched(network, x)), _ON_NETWORK
        f, values = outputs[: f0.size].reshape(f0.shape).astype(self._dtype), []
        for index, objective in enumerate(self._objectives):
            with full_products(), repeated(_WATCHED_STEPS * effort[0] / LOOP_STEPS):
                found = _largest(operator, objective, f, self._vectors[index], np.int32(0), *effort)
            values.append(float(found[0]))
            if 0 < values[-1] < math.inf:
                self._vectors[index] = np.asarray(found[1])
        if np.isfinite(values).all():
            self.steps.append(step)
            self.sharpness.append(values[0])
            self.curvatures.append(values[-1])

    def _matrix(self, network: Network) -> AnyArray:
        weights = sum(leaf.size for leaf in jax.tree.leaves(network.parameters))
        is_large = weights * self._start.f0.size > _WORTH_A_PROGRAM
        if is_large and input_dtype(network) == self._dtype:
            with repeated(_WATCHED_STEPS):
                return kernel_of(network, self._task.x)
        with np.errstate(over="ignore"):
            return training_kernel(self._task, self._start, network).astype(self._dtype)


@filter_jit
def _on_batches(
    kernel: AbstractOperator, objective: Objective, f: AnyArray, vector: AnyArray, steps: AnyArray
) -> Array:
    return jax.vmap(
        lambda step: _largest(kernel, objective, f, vector, step, _POWER_ITERATIONS, -1.0)[0]
    )(steps)


@filter_jit
def _largest(
    kernel: AbstractOperator,
    objective: Objective | None,
    f: AnyArray,
    vector: AnyArray,
    step: Any,
    iterations: int,
    accuracy: float,
) -> tuple[Array, Array]:
    """Power iteration on ΘH, for the batch of this `step`. Without an objective, on Θ alone."""
    curve = jnp.asarray
    if objective is not None:
        curve = jax.linearize(jax.grad(lambda f: objective.at_step(f, step)), f)[1]

    def iterate(loop: tuple) -> tuple:
        count, _, value, vector = loop
        unit = vector / jnp.maximum(jnp.linalg.norm(vector), jnp.finfo(vector.dtype).tiny)
        image = kernel(curve(unit).ravel())[: f.size].reshape(f.shape)
        size = jnp.linalg.norm(image)
        is_settled = (count >= 2) & ~(jnp.abs(size - value) > accuracy * size)
        if objective is None and accuracy > 0:
            # Θ is symmetric, so the next iteration would change the value by about this square.
            is_settled |= jnp.sum((image / size - unit) ** 2) < accuracy / 4
        return count + 1, is_settled, size, image

    def goes_on(loop: tuple) -> Array:
        return (loop[0] < iterations) & ~loop[1]

    zero = jnp.zeros((), vector.dtype)
    return jax.lax.while_loop(goes_on, iterate, (0, False, zero, jnp.asarray(vector)))[2:]
