"""What `ntk.check` and `ntk.Monitor` cost, against a bare compiled optax loop on the same model."""

import argparse
import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from timing import timed

from jaxcond import nn, ntk


class Job(NamedTuple):
    features: int
    width: int
    depth: int
    outputs: int
    examples: int
    steps: int
    batch_size: int | None = None


JOBS = {
    "small": Job(features=64, width=256, depth=2, outputs=1, examples=128, steps=3000),
    "deeper": Job(features=40, width=320, depth=3, outputs=3, examples=150, steps=2000),
    "minibatches": Job(64, width=256, depth=2, outputs=1, examples=512, steps=2000, batch_size=128),
}
MONITORED = Job(784, width=2048, depth=3, outputs=10, examples=1024, steps=100, batch_size=128)
MONITOR_EXAMPLES = 64


def model_and_data(job: Job) -> tuple[nn.MLP, jax.Array, jax.Array]:
    generator = np.random.default_rng(0)
    x = generator.normal(size=(job.examples, job.features))
    y = np.sin(x @ generator.normal(size=(job.features, job.outputs)) / job.features**0.5)
    model = nn.MLP(job.features, job.outputs, job.width, job.depth, key=jax.random.key(0))
    return model, jnp.asarray(x, jnp.float32), jnp.asarray(y, jnp.float32)


def bare_loop(job: Job, optimizer: optax.GradientTransformation) -> Callable[..., nn.MLP]:
    """One `scan` that records nothing. Its minibatches are drawn beforehand."""
    batches = None
    if job.batch_size is not None:
        orders = np.random.default_rng(0).random((job.steps, job.examples)).argsort(axis=1)
        batches = orders[:, : job.batch_size]

    def loss(model, x, y):
        return jnp.sum((jax.vmap(model)(x) - y) ** 2) / 2

    @jax.jit
    def train(model, x, y):
        def step(carry, rows):
            model, state = carry
            batch = (x, y) if rows is None else (x[rows], y[rows])
            updates, state = optimizer.update(jax.grad(loss)(model, *batch), state, model)
            return (optax.apply_updates(model, updates), state), None

        with jax.default_matmul_precision("highest"):
            return jax.lax.scan(step, (model, optimizer.init(model)), batches, job.steps)[0][0]

    return train


def in_turns(jobs: list[Callable[[], Any]], repeats: int) -> list[float]:
    """Each job's median warm seconds. They take turns, so that a busy spell slows them alike."""
    seconds: list[list[float]] = [[] for _ in jobs]
    for _ in range(repeats + 1):
        for job, own in zip(jobs, seconds, strict=True):
            start = time.perf_counter()
            jax.block_until_ready(job())
            own.append(time.perf_counter() - start)
    return [statistics.median(own[1:]) for own in seconds]


def time_check(name: str, repeats: int) -> None:
    job = JOBS[name]
    model, x, y = model_and_data(job)
    optimizers = {"descent": optax.sgd(0.05 / job.examples), "Adam": optax.adam(0.3 / job.width)}
    for label, optimizer in optimizers.items():
        train = functools.partial(bare_loop(job, optimizer), model, x, y)
        settings = {"optimizer": optimizer, "steps": job.steps, "batch_size": job.batch_size}
        check = functools.partial(ntk.check, model, x, y, **settings)
        bare, checked = in_turns([train, check], repeats)
        print(
            f"{name:12} {label:8} bare {bare:6.2f} s  check {checked:6.2f} s  {checked / bare:.2f}×"
        )


def time_monitor(repeats: int) -> None:
    model, x, y = model_and_data(MONITORED)
    train = bare_loop(MONITORED, optax.sgd(0.05 / MONITORED.examples))
    bare = timed(lambda: train(model, x, y), repeats).warm
    monitor = ntk.Monitor(model, x[:MONITOR_EXAMPLES], y[:MONITOR_EXAMPLES])
    trained, steps = train(model, x, y), itertools.count(MONITORED.steps, MONITORED.steps)
    record = timed(lambda: monitor.record(next(steps), trained)).warm
    parameters = sum(leaf.size for leaf in jax.tree.leaves(model))
    print(
        f"monitor, {parameters:,} parameters: {MONITORED.steps} bare steps {bare:.2f} s  "
        f"one record {record:.3f} s  adds {record / bare:.1%}"
    )


if __name__ == "__main__":
    names = [*JOBS, "monitor"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=names, default=names)
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    print(f"on {jax.devices()[0].device_kind}")
    for name in options.jobs:
        if name == "monitor":
            time_monitor(options.repeats)
        else:
            time_check(name, options.repeats)
