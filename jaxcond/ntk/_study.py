"""Many checked runs of one experiment, by width and seed."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, final

import equinox as eqx
import jax
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray, PyTree

from .._errors import InputError
from .._training import Optimizer, Progress
from .._validation import count
from ._plan import Plan
from ._problem import Problem, require_model_room
from ._results import CheckDetails
from ._run import run

MakeModel = Callable[[int, PRNGKeyArray], PyTree]
Runs = dict[int, list[CheckDetails]]


def checked_counts(name: str, values: Iterable[int]) -> list[int]:
    listed = list(values) if isinstance(values, Iterable) else []
    if not listed:
        raise InputError(f"`{name}` must list one or more whole numbers, not {values!r}.")
    return sorted({count(name, value) for value in listed})


def part_of(progress: Progress | None, index: int, parts: int) -> Progress | None:
    """Reports one of several equal parts as progress on the whole."""
    return progress and functools.partial(_relay, progress, index, parts)


def _relay(progress: Progress, index: int, parts: int, done: int, total: int) -> None:
    progress(index * total + done, parts * total)


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Study:
    """`options` are those of `Problem.of`. An `output_scale` α fits α·(f − f(0)) to y."""

    make_model: MakeModel
    x: Any
    y: Any
    options: Mapping[str, Any]
    optimizer: Optimizer | None
    steps: int | None
    key: PRNGKeyArray
    output_scale: float | None = None

    def problem(self, width: int, seed: int) -> Problem:
        model_key, batch_key = _keys(self.key, np.uint32(width), np.uint32(seed))
        model = self.make_model(width, model_key)
        problem = Problem.of(model, self.x, self.y, key=batch_key, **self.options)
        return (
            problem if self.output_scale is None else problem.with_output_scale(self.output_scale)
        )

    def require_room(self, width: int) -> None:
        if not callable(self.make_model) or isinstance(self.make_model, eqx.Module):
            raise InputError(
                "`make_model` must be a function of (width, key) that returns a model."
            )
        try:
            shapes = eqx.filter_eval_shape(self.make_model, width, self.key)
        except jax.errors.JAXTypeError:
            # It computes with concrete values, so its size is known only once it is built.
            return
        require_model_room(shapes)

    def measure(self, widths: Sequence[int], seeds: int, progress: Progress | None) -> Runs:
        """Only the first run at the widest width keeps its outputs, so that memory stays flat."""
        self.require_room(widths[-1])
        runs: Runs = {width: [] for width in widths}
        steps = self.steps
        # The widest goes first: it is nearest to the limit, from which the run's length is chosen.
        for width in reversed(widths):
            plan = None
            for seed in range(seeds):
                problem, done = self.problem(width, seed), sum(map(len, runs.values()))
                plan = plan or Plan.of(problem, self.optimizer, steps)
                steps = plan.steps
                result = run(problem, plan, part_of(progress, done, len(widths) * seeds))
                runs[width].append(result if done == 0 else result.without_outputs())
        return runs


@jax.jit
def _keys(key: PRNGKeyArray, width: ArrayLike, seed: ArrayLike) -> tuple[PRNGKeyArray, ...]:
    return tuple(jax.random.split(jax.random.fold_in(jax.random.fold_in(key, width), seed)))
