"""Two runs at a time on a CPU, while the calling thread prepares the next.

XLA gives a narrow network's steps one core, and Python's part of a run has only one too.
"""

import collections
import concurrent.futures
import contextlib
import contextvars
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import jax
from jax.extend import core

from .._device.sharding import device_count
from .._device.threads import fewer_blas_threads
from .._device.tiles import by_device
from .._jaxpr.walks import equations
from .train import Progress

Result = TypeVar("Result")

THREADS = 2
# So many runs wait, that the next width compiles while this one trains.
AHEAD = 8
_LINEAR_ALGEBRA = {item for name, item in vars(jax.lax.linalg).items() if name.endswith("_p")}


def may_run_beside_another(program: core.Jaxpr) -> bool:
    """Callbacks and LAPACK may wait for XLA's threads, and two such programs for each other."""
    return not any(
        step.primitive in _LINEAR_ALGEBRA or "callback" in step.params or step.effects
        for step in equations(program.eqns)
    )


def may_use_threads() -> bool:
    """JAX's `with` blocks hold for one thread only, so inside one every run stays there."""
    if not by_device(cpu=device_count() == 1, accelerator=False):
        return False
    with concurrent.futures.ThreadPoolExecutor(1) as other:
        return other.submit(_settings).result() == _settings()


def _settings() -> tuple[Any, ...]:
    return jax.config.values, jax.sharding.get_abstract_mesh()


class Job(NamedTuple, Generic[Result]):
    """`run` tells its steps to `progress`. One that `is_detached` may run on another thread."""

    run: Callable[[Progress | None], Result]
    progress: Progress | None
    is_detached: bool


def in_order(jobs: Iterator[Job[Result]]) -> Iterator[Result]:
    """Results, progress and errors come on this thread, as if the jobs ran one after another."""
    begun: collections.deque[Callable[[], Result]] = collections.deque()
    is_over = threading.Event()

    def finished(*, leaving: int) -> Iterator[Result]:
        while len(begun) > leaving:
            yield begun.popleft()()

    with contextlib.ExitStack() as at_exit:
        beside = at_exit.enter_context(contextlib.ExitStack())
        pool = at_exit.enter_context(concurrent.futures.ThreadPoolExecutor(THREADS))
        at_exit.callback(is_over.set)
        while True:
            try:
                job = next(jobs, None)
            except Exception:
                yield from finished(leaving=0)
                raise
            except KeyboardInterrupt:
                yield from finished(leaving=max(len(begun) - THREADS, 0))
                raise
            if job is None or not job.is_detached:
                yield from finished(leaving=0)
                beside.close()
                if job is None:
                    return
                yield job.run(job.progress)
            else:
                if not begun:
                    beside.enter_context(fewer_blas_threads())
                begun.append(_begin(job, pool, is_over))
                yield from finished(leaving=THREADS + AHEAD)


def _begin(
    job: Job[Result], pool: concurrent.futures.Executor, is_over: threading.Event
) -> Callable[[], Result]:
    """Gives a function that waits for the result. Once all `is_over`, the job stops."""
    news: queue.SimpleQueue[tuple[int, int] | None] = queue.SimpleQueue()

    def stop_if_over() -> None:
        if is_over.is_set():
            raise concurrent.futures.CancelledError

    def tell(done: int, total: int) -> None:
        stop_if_over()
        news.put((done, total))

    def run() -> Result:
        try:
            stop_if_over()
            return job.run(tell)
        finally:
            news.put(None)

    def wait() -> Result:
        for steps in iter(news.get, None):
            if job.progress is not None:
                job.progress(*steps)
        return future.result()

    future = pool.submit(contextvars.copy_context().run, run)
    return wait
