"""Training one network at each rate of a grid, and storing the losses that it reaches."""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from .._device.precision import epsilon, full_products
from .._errors import InputError
from .._jaxpr.compiling import filter_jit
from .._network.room import data_bytes, model_bytes
from .._network.start import Start
from .._network.task import Task
from .._training.fingerprint import fingerprint
from .._training.grid import AbstractExperiment
from .._training.loop import (
    Step,
    begin,
    descent_step,
    one_of_runs,
    side_by_side,
    stretch_length,
    stretches,
    take_stretch,
)
from .._training.networks import Networks, Place
from .._training.optimizers import (
    Optimizer,
    accepting_extras,
    blaming_optimizer,
    checked_optimizer,
)
from .._training.resume import AbstractArchive
from .._training.signatures import probe_model, probe_settings
from .._training.train import Progress
from ..report import from_plain, to_plain
from ._runs import RUNAWAY

MakeOptimizer = Callable[[Any, int], Optimizer]


class RateCurve(NamedTuple):
    """One network's loss before training, and after it at each rate: infinite if it diverged."""

    place: Place
    initial: float
    losses: dict[float, float]
    dtype: str

    def add(self, rate: float, loss: float) -> None:
        is_low = -math.inf < loss - self.initial <= RUNAWAY * abs(self.initial)
        self.losses[rate] = loss if is_low else math.inf


@final
class _AtRate(eqx.Module):
    """`make(rate)` with its rate as data, so that another rate needs no new compilation."""

    make: Callable[[Any], Optimizer]
    rate: Float[np.ndarray, ""]

    def init(self, parameters: PyTree) -> PyTree:
        return self.make(self.rate).init(parameters)

    def update(self, gradient: PyTree, state: PyTree, parameters: PyTree, **extra: Any) -> Any:
        return accepting_extras(self.make(self.rate)).update(gradient, state, parameters, **extra)


@final
class _Rule(eqx.Module):
    """It records the loss of each batch, and runs the network on nothing else."""

    task: Task

    def __init__(self, task: Task):
        self.task = dataclasses.replace(
            task, network=task.network.at(None), x_test=None, y_test=None
        )

    def __call__(self, parameters: PyTree, state: None, step: Int[Array, ""]) -> Step:
        task, rows = self.task, self.task.objective.rows(step)

        def loss(parameters: PyTree) -> tuple[Array, None]:
            outputs = task.network.at(parameters).on_batch(task.x[rows])
            return task.objective.loss(outputs, task.objective.y[rows]), None

        found = descent_step(loss, parameters)
        return found._replace(record=found.record[0])


@filter_jit
def _whole_loss(task: Task, parameters: PyTree) -> Float[Array, ""]:
    x, y = (task.x, task.objective.y) if task.x_test is None else (task.x_test, task.y_test)
    return task.objective.loss(task.network.at(parameters).on_batch(x), jnp.asarray(y))


def _judged_loss(task: Task, parameters: PyTree) -> float:
    """On the test examples if there are any, and otherwise on all training examples."""
    with full_products():
        return float(_whole_loss(task, parameters))


@final
class RateGrid(AbstractExperiment[RateCurve]):
    """Every rate trains the same network on the same batches.

    `begun` has the stored curves that lack some rates. `compiles_each_rate` says that the user's
    function needed a plain number.
    """

    def __init__(
        self, networks: Networks, optimizer: MakeOptimizer, rates: Sequence[float], steps: int
    ):
        self.networks, self.rates, self.steps = networks, rates, steps
        self.begun: dict[Place, RateCurve] = {}
        self.compiles_each_rate = False
        self._optimizer = optimizer
        self._kept: tuple[int, dict[float, Optimizer]] | None = None

    def task(self, width: int, seed: int) -> Task:
        return self.networks.task(width, seed)

    def bytes_needed(self, width: int) -> int:
        task = self.task(width, 0)
        return 2 * model_bytes(task.network) + data_bytes(task.network, task.x, len(task.x), 1)

    def optimizers(self, width: int, task: Task) -> dict[float, Optimizer]:
        """By rate. Those of one width are kept, so that its seeds compile nothing."""
        if self._kept is None or self._kept[0] != width:
            self._kept = width, self._new_optimizers(width, task.network.parameters)
        return self._kept[1]

    def _new_optimizers(self, width: int, parameters: PyTree) -> dict[float, Optimizer]:
        def make(rate: Any) -> Optimizer:
            with blaming_optimizer():
                return checked_optimizer(self._optimizer(rate, width))

        def one_update(optimizer: Optimizer, parameters: PyTree) -> PyTree:
            step = descent_step(lambda point: (jax.tree.leaves(point)[0].sum(), None), parameters)
            return optimizer.update(
                step.gradient, optimizer.init(parameters), parameters, **step.extra
            )

        traced = {rate: _AtRate(make, np.asarray(rate, np.float64)) for rate in self.rates}
        try:
            eqx.filter_eval_shape(one_update, traced[self.rates[0]], parameters)
        except Exception:
            # Code that needs a number fails in many ways. Any other fault shows again with one.
            self.compiles_each_rate = True
            return {rate: make(rate) for rate in self.rates}
        return traced

    def run(
        self, width: int, tasks: Mapping[int, Task], size: int, progress: Progress | None
    ) -> Iterator[RateCurve]:
        curves = {seed: self._begin((width, seed), task) for seed, task in tasks.items()}
        optimizers = self.optimizers(width, next(iter(tasks.values())))
        for done, (rate, optimizer) in enumerate(optimizers.items(), 1):
            if seeds := [seed for seed, curve in curves.items() if rate not in curve.losses]:
                losses = self._train([tasks[seed] for seed in seeds], size, optimizer)
                for seed, loss in zip(seeds, losses, strict=True):
                    curves[seed].add(rate, loss)
            if progress:
                progress(done, len(self.rates))
        return iter(curves.values())

    def _begin(self, place: Place, task: Task) -> RateCurve:
        if place in self.begun:
            return self.begun.pop(place)
        initial = _judged_loss(task, task.network.parameters)
        if not math.isfinite(initial):
            raise InputError(
                f"Before training, the loss at width {place[0]} is {initial}. Look for NaN in the "
                "model's parameters and in `loss`, or scale the inputs."
            )
        dtype = jax.tree.leaves(task.network.parameters)[0].dtype
        return RateCurve(place, initial, {}, str(dtype))

    def _train(self, tasks: list[Task], size: int, optimizer: Optimizer) -> list[float]:
        padded = tasks + tasks[-1:] * (size - len(tasks))
        rule = side_by_side(map(_Rule, padded), size)
        carry = side_by_side((begin(optimizer, task.network.parameters) for task in padded), size)
        has_overflowed = np.zeros(size, bool)
        for stretch in stretches(self.steps, stretch_length(8 * size)):
            # The last loss is taken below, on all examples.
            stretch = stretch._replace(is_last=False)
            carry, losses = take_stretch(rule, optimizer, carry, stretch, size)
            has_overflowed |= ~np.isfinite(losses).all(axis=-1)
            if has_overflowed.all():
                break
        return [
            math.inf
            if has_overflowed[index]
            else _judged_loss(task, one_of_runs(carry.parameters, index, size))
            for index, task in enumerate(tasks)
        ]


@final
class RateArchive(AbstractArchive[RateCurve]):
    """The rates are no part of the settings, so a later call may have others."""

    def __init__(self, grid: RateGrid):
        self.experiment = self._grid = grid

    def pack(self, result: RateCurve) -> dict[str, Any]:
        return to_plain(result._asdict() | {"losses": list(result.losses.items())})

    def unpack(self, data: dict[str, Any]) -> RateCurve:
        losses = dict(from_plain(data["losses"]))
        return RateCurve(tuple(data["place"]), data["initial"], losses, data["dtype"])

    def settings(self, width: int) -> dict[str, Any]:
        # The optimizer is known by each run's fingerprint.
        grid, task = self._grid, self._grid.task(width, 0)
        shared = probe_settings(grid.networks, task, Start.of(task), None, grid.steps)
        return to_plain({"kind": "transfer"} | shared)

    def signature(self, width: int) -> dict[str, Any]:
        task = self._grid.task(width, 0)
        return to_plain(probe_model(task, Start.of(task)))

    def fingerprint(self, width: int, task: Task) -> str | None:
        optimizers = list(self._grid.optimizers(width, task).values())
        if isinstance(optimizers[0], _AtRate):
            # One program serves all rates, also those that are added later.
            return fingerprint(task, _AtRate(optimizers[0].make, np.ones(())))
        marks = [fingerprint(task, each, np.array(self._grid.rates)) for each in optimizers]
        return None if None in marks else hashlib.sha256(str(marks).encode()).hexdigest()

    def agree(self, stored: RateCurve, fresh: RateCurve) -> bool:
        """Large rates amplify rounding, so only the start and the smallest rate are compared."""
        rates = sorted(stored.losses.keys() & fresh.losses.keys())[:1]
        old, new = ([run.initial, *map(run.losses.get, rates)] for run in (stored, fresh))
        rounding = epsilon(jnp.dtype(fresh.dtype))
        return np.allclose(old, new, math.sqrt(rounding), 100 * rounding * abs(fresh.initial))

    def reach(self, result: RateCurve) -> float:
        return result.initial - min(result.losses.values())

    def is_wanted(self, result: RateCurve) -> bool:
        """A curve that lacks some rates is handed to the grid, which runs only those."""
        is_whole = result.losses.keys() >= set(self._grid.rates)
        if not is_whole:
            self._grid.begun[result.place] = result
        return is_whole

    def completed(self, width: int, task: Task, stored: RateCurve) -> None:
        """Nothing vouches for a run that calls Python code, so it is made again."""
