"""Checked runs of a user's networks, as an experiment for the grid."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, final

from ..._device.memory import device_bytes
from ..._errors import InputError
from ..._network.room import data_bytes, model_bytes
from ..._network.task import Task
from ..._training.grid import AbstractExperiment, part_of
from ..._training.networks import Networks, Place
from ..._training.optimizers import PlainDescent, at_width
from ..._training.overlap import AHEAD, THREADS, may_run_beside_another
from ..._training.train import Progress
from .._checks.length import run_length
from .._checks.problem import Problem
from .._checks.results import CheckDetails
from .._checks.run import is_nonlinear, run_together, step_of
from .._dynamics.kernels import DENSE_ROWS
from .._dynamics.plan import Plan
from .._dynamics.sampled import Sampler, Sampling
from .._limit.model_reading import Reading, read_model
from .._predictors.references import choose_reference, lacks_formula

# The runs of each width, by seed.
Runs = dict[int, list[CheckDetails]]
# The runs of each network, by the way that it was trained.
Results = Mapping[Place, list[CheckDetails]]

# The training of some networks whose kernels are known.
Prepared = Callable[[Progress | None], list[list[CheckDetails]]]


@final
class Problems:
    """A user's networks as problems. It keeps one width's first, whose reference others may share.

    `no_rule` is the reason to give, where `against` stands for a choice that `"auto"` once made.
    """

    def __init__(
        self,
        networks: Networks,
        against: Any,
        optimizer: Any,
        widest: int,
        no_rule: str | None = None,
    ):
        networks.require_room(widest)
        self.networks, self.widest, self._against = networks, widest, against
        self.sampler, self._no_rule = Sampler(networks, widest), no_rule
        # One optimizer for each width, so that its seeds share their compiled programs.
        self.optimizer_at = functools.cache(functools.partial(at_width, optimizer))
        self.first = functools.lru_cache(1)(self._first)

    def _first(self, width: int) -> Problem:
        task = self.networks.task(width, 0)
        problem = self._alone(width, task, lacks_formula(task, self.optimizer_at(width)))
        if width == self.widest and problem.against == "sampled":
            # Narrower networks follow, though a bottleneck, say, may not show in them.
            self._against, self._no_rule = "sampled", problem.no_rule
        return problem

    def _alone(self, width: int, task: Task, no_formula: str | None) -> Problem:
        problem = Problem.of(task, self._against, no_formula, Sampling(self.sampler, width))
        return dataclasses.replace(problem, no_rule=problem.no_rule or self._no_rule)

    def chosen(self, width: int, against: Any) -> str:
        """The reference to which `against` leads at this width, if the optimizer allows."""
        sampling = Sampling(self.sampler, width)
        return choose_reference(against, self.first(width).task, None, sampling)[0]

    def run_length(self, steps: int | None) -> int:
        optimizer = self.optimizer_at(self.widest)
        return run_length(self.first(self.widest), optimizer, steps, for_any_start=True)

    def of(self, width: int, task: Task) -> Problem:
        first = self.first(width)
        is_shared = first.against == "sampled" or task.is_like(first.task)
        if task is first.task:
            return first
        if is_shared and first.has_infinite_width:
            is_shared = _has_limit_of(task, read_model(first.task.network, first.task.x))
        return first.with_task(task) if is_shared else self._alone(width, task, first.no_formula)


def _has_limit_of(task: Task, other: Reading) -> bool:
    """Where the weights' law is measured from their values, each network has its own."""
    try:
        return read_model(task.network, task.x).has_kernels_of(other)
    except InputError:
        return False


class Training(NamedTuple):
    """One way to train a network. A `rate` is for plain descent, in place of the optimizer.

    An `output_scale` α fits α·(f − f(0)) to y. `is_linear` is false once a run has shown that.
    """

    steps: int
    rate: float | None = None
    output_scale: float | None = None
    is_linear: bool = True

    def posed(self, problem: Problem) -> Problem:
        problem = problem if self.is_linear else problem.without_formula()
        return problem.with_output_scale(self.output_scale) if self.output_scale else problem


@final
class Study(AbstractExperiment[list[CheckDetails]]):
    """Each network is trained in each of several ways, which share it and its kernels."""

    def __init__(self, problems: Problems, trainings: Sequence[Training]):
        self.problems, self.trainings = problems, trainings
        self.plans = functools.lru_cache(1)(self._plans)
        self._may_overlap = functools.cache(self._is_light)

    def _plans(self, width: int) -> list[Plan]:
        """All seeds take the default learning rate from the first."""
        first, optimizer = self.problems.first(width), self.problems.optimizer_at(width)
        return [
            way.posed(first).plan(PlainDescent(way.rate) if way.rate else optimizer, way.steps)
            for way in self.trainings
        ]

    def measured(self, run: Callable[["Study"], Results]) -> Results:
        """Runs it. If some run shows the optimizer not to be linear, all are made again."""
        results = run(self)
        runs = [each for runs in results.values() for each in runs]
        if not any(map(is_nonlinear, runs)) or all(map(is_of_linearized_network, runs)):
            return results
        return run(Study(self.problems, [way._replace(is_linear=False) for way in self.trainings]))

    def task(self, width: int, seed: int) -> Task:
        return self.problems.networks.task(width, seed) if seed else self.problems.first(width).task

    def bytes_needed(self, width: int) -> int:
        task, start = self.task(width, 0), self.problems.first(width).start
        outputs = start.f0[0].size
        data = data_bytes(task.network, task.x, start.rows.size // outputs, outputs)
        return model_bytes(task.network) + data + 32 * min(start.f0.size, DENSE_ROWS) ** 2

    def run(
        self, width: int, tasks: Mapping[int, Task], size: int, progress: Progress | None
    ) -> list[list[CheckDetails]]:
        return self._prepared(width, tasks, size)(progress)

    def detached(self, width: int, tasks: Mapping[int, Task]) -> Prepared | None:
        return self._prepared(width, tasks, 1) if self._may_overlap(width) else None

    def _is_light(self, width: int) -> bool:
        """Kernels that are known only by their products keep a state, and fill the cores anyway."""
        first = self.problems.first(width)
        return (
            first.kernels.own.whole is not None
            and (2 * THREADS + AHEAD) * self.bytes_needed(width) < device_bytes()
            and may_run_beside_another(step_of(first, self.plans(width)[0]))
        )

    def _prepared(self, width: int, tasks: Mapping[int, Task], size: int) -> Prepared:
        problems = [self.problems.of(width, task) for task in tasks.values()]
        ways = list(zip(self.trainings, self.plans(width), strict=True))

        def train(progress: Progress | None) -> list[list[CheckDetails]]:
            results = [[] for _ in tasks]
            for index, (way, plan) in enumerate(ways):
                relay = part_of(progress, index, len(ways))
                runs = run_together([way.posed(problem) for problem in problems], plan, relay, size)
                for seed, result, run in zip(tasks, results, runs, strict=True):
                    # Only a width's first run keeps its outputs, so that memory stays flat.
                    result.append(run.without_outputs() if seed else run)
            return results

        return train


def is_of_linearized_network(run: CheckDetails) -> bool:
    return is_nonlinear(run) and run.predicted is not None


def by_width(results: Results, training: int = 0) -> Runs:
    runs: Runs = {}
    for place in sorted(results):
        runs.setdefault(place[0], []).append(results[place][training])
    return runs
