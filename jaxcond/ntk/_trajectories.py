"""The real run and the frozen-kernel runs, as streams of outputs that advance together."""

from collections.abc import Iterator
from typing import NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from .._precision import float64_scope, to_numpy
from .._training import Chunk, Optimizer, Step, descent_step, run_chunks
from ._network import Network
from ._objective import Objective
from ._problem import Frozen, Problem
from ._spectrum import AbstractClock, Descent, Flow


class Stretch(NamedTuple):
    """f − f(0) for training and then test outputs, and α in f = f(0) + Θα at its last step."""

    movement: Float[np.ndarray, "steps rows"]
    dual: Float[np.ndarray, " train_rows"]


@final
class _RealRule(eqx.Module):
    network: Network
    x: Array
    x_test: Array | None
    objective: Objective

    def __call__(self, parameters: PyTree, state: None, step: Int[Array, ""]) -> Step:
        rows = self.objective.rows(step)

        def loss(parameters: PyTree) -> tuple[Array, Array]:
            f = jax.vmap(self.network.at(parameters))(self.x[rows])
            return self.objective.loss(f, self.objective.y[rows]), f

        found = descent_step(loss, parameters)
        network = jax.vmap(self.network.at(parameters))
        outputs = [found.record[1] if self.objective.batch_size is None else network(self.x)]
        if self.x_test is not None:
            outputs.append(network(self.x_test))
        return found._replace(record=jnp.concatenate(outputs, axis=None))


def real_run(problem: Problem, optimizer: Optimizer, steps: int, length: int) -> Iterator[Chunk]:
    rule = _RealRule(problem.network.at(None), problem.x, problem.x_test, problem.objective)
    return run_chunks(rule, problem.network.parameters, optimizer, steps, length=length)


@final
class _FrozenRule(eqx.Module):
    train: Array
    test: Array
    f0: np.ndarray
    objective: Objective

    def __call__(self, dual: Array, state: None, step: Int[Array, ""]) -> Step:
        columns = dual.reshape(len(self.train), -1)
        moved = self.train @ columns
        gradient = jax.grad(self.objective.at_step)(moved.reshape(self.f0.shape) + self.f0, step)
        return Step(gradient.ravel(), jnp.concatenate([moved, self.test @ columns], axis=None))


def recursion(
    problem: Problem, kernel: Frozen, linear: Optimizer, steps: int, length: int
) -> Iterator[Stretch]:
    """Any loss and any linear optimizer: with θ − θ₀ = Jᵀα, the optimizer runs on α."""
    rule = _FrozenRule(kernel.train, kernel.test, problem.f0, problem.precise_objective)
    chunks = run_chunks(rule, np.zeros(problem.f0.size), linear, steps, length=length)
    while True:
        # The scope must not stay open while the real run takes its turn.
        with float64_scope():
            chunk = next(chunks, None)
        if chunk is None:
            return
        yield Stretch(chunk.records, np.asarray(chunk.parameters))


def closed_form(
    problem: Problem, kernel: Frozen, rate: float, steps: int, length: int, *, flow: bool
) -> Iterator[Stretch]:
    """Plain full-batch descent on a squared loss, or the flow at the same times."""
    residual = np.asarray(problem.objective.y, np.float64).ravel() - problem.f0.ravel()
    for first in range(0, steps + 1, length):
        # Every stretch has one length, so that it compiles once.
        counts = np.minimum(np.arange(first, first + length, dtype=np.float64), steps)
        clock = Flow(rate * counts) if flow else Descent(counts, np.asarray(rate))
        with float64_scope():
            movement, dual = to_numpy(_evolve(kernel, residual, clock))
        yield Stretch(movement[: steps + 1 - first], dual)


@jax.jit
def _evolve(kernel: Frozen, residual: Array, clock: AbstractClock) -> tuple[Array, Array]:
    spectrum = kernel.spectrum
    coordinates, factors = spectrum.coordinates(residual), clock.dual(spectrum.values)
    parts = [spectrum.combine(clock.learned(spectrum.values), coordinates)]
    if len(kernel.test):
        parts.append(jnp.einsum("sr,trc->tsc", kernel.test, spectrum.combine(factors, coordinates)))
    movement = jnp.concatenate(parts, axis=1).reshape(len(factors), -1)
    return movement, spectrum.combine(factors[-1:], coordinates).ravel()
