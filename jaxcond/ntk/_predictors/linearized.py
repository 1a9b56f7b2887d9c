"""Any optimizer: the network's first-order expansion, trained just as the network is."""

from collections.abc import Callable
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree

from ..._device.sharding import parked
from ..._network.batched import pushed
from ..._network.task import Task
from ..._training.loop import Carry, Step, Stretch, begin, take_stretch
from ..._training.optimizers import Optimizer
from ..._training.supervised import supervised_step
from .._dynamics.plan import Plan
from .base import AbstractPredictor, Destination, Movement


@final
class _LinearizedRule(eqx.Module):
    task: Task

    def _vjp(self, x: Array) -> tuple[Array, Callable[[Array], tuple[PyTree]]]:
        network = self.task.network
        return jax.vjp(lambda at: network.at(at).on_batch(x), network.parameters)

    def _expanded(self, x: Array) -> tuple[Array, Callable[[PyTree], Array]]:
        """f(0) on a batch, and J(θ − θ₀) as a function of θ."""
        f0, pull_back = self._vjp(x)

        def movement(parameters: PyTree) -> Array:
            change = jax.tree.map(jnp.subtract, parameters, self.task.network.parameters)
            return pushed(pull_back, f0, change)

        return f0, movement

    def __call__(self, parameters: PyTree, state: None, step: Int[Array, ""]) -> Step:
        task, objective = self.task, self.task.objective
        found = supervised_step(task, self._expanded, parameters, step)
        if objective.batch_size is None or task.network.is_batched:
            return found
        # Examples do not interact, so the record holds the minibatch's movement already. With the
        # gradient taken from there, the compiler drops the minibatch's own product with J.
        rows = objective.rows(step)
        f0, pull_back = self._vjp(task.x[rows])
        f = f0 + found.record.reshape(-1, *f0.shape[1:])[rows]
        (gradient,) = pull_back(jax.grad(objective.loss)(f, objective.y[rows]))
        return found._replace(gradient=gradient, extra={**found.extra, "grad": gradient})


@final
class LinearizedNetwork(AbstractPredictor):
    """f(0) + J(θ − θ₀), with the real optimizer, batches and dtype. Weight decay sees θ."""

    rule: _LinearizedRule
    optimizer: Optimizer

    def __init__(self, task: Task, plan: Plan):
        self.modes, self.rule, self.optimizer = None, _LinearizedRule(task), plan.optimizer

    def start(self) -> Carry:
        return parked(begin(self.optimizer, self.rule.task.network.parameters))

    def step(self, state: Carry, stretch: Stretch) -> tuple[Carry, Movement]:
        state, movement = take_stretch(self.rule, self.optimizer, state, stretch)
        return parked(state), movement.astype(np.float64)

    def destination(self, state: Carry) -> Destination:
        return Destination(parameters=state.parameters)
