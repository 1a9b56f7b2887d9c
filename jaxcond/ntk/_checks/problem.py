"""All that is known of a network before it is trained."""

import dataclasses
from typing import Any, final

from ..._device.precision import on_device
from ..._network.start import Start
from ..._network.task import Task
from ..._training.optimizers import Optimizer
from .._dynamics.given import given_kernel
from .._dynamics.kernels import NetworkKernels, limit_kernel, own_kernel
from .._dynamics.plan import Plan
from .._dynamics.sampled import Sampling
from .._predictors.references import NOT_LINEAR, choose_reference


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """`requested` is the user's `against`, and `against` the key of `REFERENCES` that it led to.

    `no_rule` says why that is not the limit, and `no_formula` why no kernel describes the training.
    """

    task: Task
    start: Start
    kernels: NetworkKernels
    requested: Any
    against: str
    no_rule: str | None
    no_formula: str | None

    @staticmethod
    def of(
        task: Task, requested: Any, no_formula: str | None = None, sampling: Sampling | None = None
    ) -> "Problem":
        against, no_rule = choose_reference(requested, task, no_formula, sampling)
        start, limit, sampled = Start.of(task), None, None
        if against == "infinite_width":
            limit = limit_kernel(task, start)
        elif against == "given_kernel":
            limit = given_kernel(requested, task, start)
        elif against == "sampled" and sampling is not None:
            sampled = sampling.reference()
            limit = sampled.mean
        kernels = NetworkKernels(own_kernel(task, start), limit, sampled)
        return Problem(task, start, kernels, requested, against, no_rule, no_formula)

    def with_task(self, task: Task) -> "Problem":
        """For another network that has the same reference, which is not computed again."""
        start = Start.of(task)
        kernels = dataclasses.replace(self.kernels, own=own_kernel(task, start))
        return dataclasses.replace(self, task=task, start=start, kernels=kernels)

    @property
    def has_infinite_width(self) -> bool:
        return self.against == "infinite_width"

    def plan(self, optimizer: Optimizer | None, steps: int) -> Plan:
        kernel, has_formula = self.kernels.reference, self.no_formula is None
        return Plan.of(self.task, self.start, kernel, optimizer, steps, has_formula=has_formula)

    def without_formula(self) -> "Problem":
        """For an optimizer that a run has shown not to be linear."""
        against, no_rule = choose_reference(self.requested, self.task, NOT_LINEAR)
        kernels, no_rule = NetworkKernels(self.kernels.own, None), no_rule or self.no_rule
        return Problem(self.task, self.start, kernels, self.requested, against, no_rule, NOT_LINEAR)

    def with_output_scale(self, scale: float) -> "Problem":
        """Fitting α·(f − f(0)) to y, with the rate over α², is fitting f to f(0) + y/α."""
        f0, objective = self.start.f0, self.task.objective
        y = on_device(f0 + self.start.y.reshape(f0.shape) / scale, objective.y.dtype)
        task = dataclasses.replace(
            self.task, objective=dataclasses.replace(objective, y=y), y_test=None
        )
        return dataclasses.replace(self, task=task, start=self.start.toward(task.objective))
