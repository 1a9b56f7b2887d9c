"""Running an experiment at many widths and seeds, over this host's devices and other hosts."""

import abc
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Generic, TypeVar

from .._device.memory import device_bytes
from .._device.sharding import device_count
from .._device.tiles import by_device, even_size
from .._input.validation import count, sorted_counts
from .._network.task import Task
from .networks import Place
from .overlap import Job, in_order, may_use_threads
from .train import Progress

Result = TypeVar("Result")

_MOST_SEEDS = 10_000
# At one width, for `repeated`. The true number would make a run's rounding depend on the others.
USUAL_RUNS = 8


class AbstractExperiment(abc.ABC, Generic[Result]):
    """What a topic does with each network of a grid."""

    @abc.abstractmethod
    def task(self, width: int, seed: int) -> Task: ...

    @abc.abstractmethod
    def bytes_needed(self, width: int) -> int:
        """By one run."""

    @abc.abstractmethod
    def run(
        self, width: int, tasks: Mapping[int, Task], size: int, progress: Progress | None
    ) -> Iterable[Result]:
        """One result for each seed in `tasks`. They are alike, and train as a batch of `size`."""

    def detached(
        self, width: int, tasks: Mapping[int, Task]
    ) -> Callable[[Progress | None], Iterable[Result]] | None:
        """`run` for one task, as work that another thread can do, or `None` if it cannot."""
        return None


def checked_grid(widths: Iterable[int], seeds: int) -> tuple[list[int], int]:
    return sorted_counts("widths", widths), count("seeds", seeds, most=_MOST_SEEDS)


def places_of(widths: Sequence[int], seeds: int) -> list[Place]:
    """The widest goes first, so that a job which is too large fails soon."""
    return [(width, seed) for width in reversed(widths) for seed in range(seeds)]


def run_places(
    experiment: AbstractExperiment[Result],
    places: Sequence[Place],
    progress: Progress | None,
    before_width: Callable[[int], None] = lambda width: None,
) -> Iterator[tuple[Place, Task, Result]]:
    """Yields each result as soon as it is made."""

    def jobs() -> Iterator[Job[list[tuple[Place, Task, Result]]]]:
        done, has_threads = 0, may_use_threads()
        for width, found in itertools.groupby(places, key=lambda place: place[0]):
            before_width(width)
            for tasks, size in _batches(experiment, width, [seed for _, seed in found]):
                detached = experiment.detached(width, tasks) if has_threads else None
                run = detached or functools.partial(experiment.run, width, tasks, size)
                relay = part_of(progress, done, len(places), len(tasks))
                yield Job(functools.partial(_placed, width, tasks, run), relay, bool(detached))
                done += len(tasks)

    for results in in_order(jobs()):
        yield from results


def _placed(
    width: int,
    tasks: Mapping[int, Task],
    run: Callable[[Progress | None], Iterable[Result]],
    progress: Progress | None,
) -> list[tuple[Place, Task, Result]]:
    made = zip(tasks.items(), run(progress), strict=True)
    return [((width, seed), task, result) for (seed, task), result in made]


def _batches(
    experiment: AbstractExperiment, width: int, seeds: list[int]
) -> Iterator[tuple[dict[int, Task], int]]:
    """Seeds that train as one batch, and its size, which stays so that it compiles once."""
    # On a CPU a batch only pushes the weights out of the cache.
    is_batched = by_device(cpu=False, accelerator=True)
    fitting = device_bytes() // (2 * experiment.bytes_needed(width)) if is_batched else 1
    size = device_count() * even_size(math.ceil(len(seeds) / device_count()), fitting)
    for start in range(0, len(seeds), size):
        tasks = {seed: experiment.task(width, seed) for seed in seeds[start : start + size]}
        first, *others = tasks.values()
        if all(map(first.is_like, others)):
            yield tasks, size
        else:
            yield from (({seed: task}, 1) for seed, task in tasks.items())


def part_of(progress: Progress | None, index: int, parts: int, size: int = 1) -> Progress | None:
    """Reports `size` of several equal parts as progress on the whole."""
    return progress and (lambda done, total: progress(index * total + size * done, parts * total))
