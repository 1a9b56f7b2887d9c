"""Each topic's results against the CPU's, and the speed of the hot jobs, on the default device.

Each job appends a line of JSON to the output as it ends. One that fails, crashes or runs out of
time is recorded as such, and the rest go on. The exit status is 1 unless all of them pass.
"""

import argparse
import json
import multiprocessing
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jobs import additive, city_blocks, energy, force, images, key, mlp, normal, population, process
from sweep_training import product_rate, time_sweep
from timing import timed

from jaxcond import (
    Report,
    boltzmann,
    conjoint,
    deep_linear,
    mds,
    nn,
    ntk,
    policy,
    probes,
    readout,
    scaling,
)

SECONDS = 450
# Products in TF32 or bfloat16 miss this by a factor of ten or more.
ROUNDING = 1e-4
# Both devices draw the same numbers, but a draw at a threshold can fall either way.
SAMPLING = 1e-2


def kernel_results():
    model, (x, y) = mlp(256, key()), ntk.examples.smooth_regression(32, 7)
    kernel = ntk.analytic(model, x).ntk
    slope = jax.grad(lambda kernel: ntk.predict(kernel, y, 0, times=[1.0]).train.sum())(kernel)
    kernels = [kernel, ntk.empirical(model, x), ntk.empirical(*images(8)[:2])]
    return *kernels, slope, ntk.check(model, x, y, steps=50)


def sweep_results():
    report = ntk.sweep(mlp, *ntk.examples.smooth_regression(32, 7), widths=[32], seeds=3, steps=20)
    return report, report.details.errors


def scaling_results():
    x, y = scaling.examples.regression(16)
    options = {"widths": [32, 64, 128], "optimizer": optax.sgd(0.01), "seeds": 3}
    report = scaling.check(scaling.examples.mlp, x, y, **options)
    return report, report.details.losses


def deep_linear_results():
    x, y = deep_linear.examples.hierarchy(2)
    report = deep_linear.check(
        deep_linear.DeepLinear.aligned(x, y, layers=2, a0=0.01, key=key()), x, y
    )
    return report, report.details.modes[-1]


def boltzmann_results():
    dense = boltzmann.BoltzmannMachine.random(16, key=key())
    restricted = boltzmann.RBM.random(14, 40, key=key())
    return boltzmann.log_partition(dense), boltzmann.moments(dense), boltzmann.moments(restricted)


def policy_results():
    mdp, actor = process(11)
    gradient = jax.tree.leaves(policy.exact_gradient(mdp, actor))
    return *gradient, policy.objective(mdp, actor), policy.check(mdp, actor)


def sampled_results():
    machine = boltzmann.BoltzmannMachine.random(12, key=key())
    states = boltzmann.sample(machine, chains=4096, sweeps=20, key=key())
    episodes = policy.rollout(*process(11), episodes=4096, steps=20, key=key())
    return states.mean(axis=0), episodes.rewards.mean(axis=0)


def mds_results():
    distances = city_blocks(37)
    return mds.gram(distances, kind="distance"), mds.check(distances, kind="distance")


def conjoint_results():
    report = conjoint.check(additive(5))
    return report, report.details.row_scale


def readout_results():
    *parts, transform = population(70)
    return readout.sensitivity(*parts), readout.check(*parts, transform=transform)


def probe_results():
    return force(jnp.asarray(normal(30))), probes.gradient(energy, force, normal(30))


def compare(results: Callable[[], tuple], tolerance: float, _scale: str) -> dict[str, Any]:
    """Reports must have the same verdict, and arrays agree relative to their largest entry."""
    here = results()
    with jax.default_device("cpu"):
        on_cpu = results()
    verdicts, gaps = [], []
    for found, wanted in zip(here, on_cpu, strict=True):
        if isinstance(found, Report):
            verdicts.append((found.verdict, wanted.verdict))
        else:
            found, wanted = np.asarray(found), np.asarray(wanted)
            gaps.append(float(np.abs(found - wanted).max() / np.abs(wanted).max()))
    agrees = all(gap <= tolerance for gap in gaps) and all(a == b for a, b in verdicts)
    return {"status": "ok" if agrees else "differs", "gaps": gaps, "verdicts": verdicts}


def sweep(scale: str) -> dict[str, Any]:
    side, width, examples, steps = {
        "quick": (256, 32, 16, 50),
        "cpu": (2048, 1024, 128, 500),
        "accelerator": (8192, 8192, 1024, 200),
    }[scale]
    peak, sizes = product_rate(side), {"width": width, "examples": examples, "steps": steps}
    return sizes | {"product_gflops": peak / 1e9} | time_sweep(peak, **sizes)._asdict()


def kernel(function: Callable[..., Any], examples: int) -> Callable[[], Any]:
    model = nn.MLP(784, 1, 512, 3, key=key())
    return partial(function, model, jax.random.normal(key(1), (examples, 784)))


def dense_sum(units: int) -> Callable[[], Any]:
    return partial(boltzmann.log_partition, boltzmann.BoltzmannMachine.random(units, key=key()))


def restricted_sum(units: int) -> Callable[[], Any]:
    return partial(boltzmann.log_partition, boltzmann.RBM.random(units, 128, key=key()))


def gibbs(chains: int) -> Callable[[], Any]:
    machine = jax.device_put(boltzmann.RBM.random(784, 500, key=key()))
    return partial(boltzmann.sample, machine, chains=chains, sweeps=100, key=key())


def rollouts(episodes: int) -> Callable[[], Any]:
    return partial(policy.rollout, *process(30), episodes=episodes, steps=50, key=key())


def speed(
    prepare: Callable[[int], Callable[[], Any]], unit: str, sizes: tuple[int, int, int], scale: str
) -> dict[str, Any]:
    size = sizes[("quick", "cpu", "accelerator").index(scale)]
    return {unit: size} | timed(prepare(size), repeats=3)._asdict()


JOBS: dict[str, Callable[[str], dict[str, Any]]] = {
    "compare ntk": partial(compare, kernel_results, ROUNDING),
    "time sweep": sweep,
    "time empirical": partial(speed, partial(kernel, ntk.empirical), "examples", (8, 2000, 16_384)),
    "time analytic": partial(speed, partial(kernel, ntk.analytic), "examples", (8, 4000, 16_384)),
    "time dense sum": partial(speed, dense_sum, "units", (12, 33, 42)),
    "time restricted sum": partial(speed, restricted_sum, "visible units", (8, 20, 28)),
    "time Gibbs": partial(speed, gibbs, "chains", (4, 256, 16_384)),
    "time rollouts": partial(speed, rollouts, "episodes", (16, 100_000, 2_000_000)),
    # A sweep's errors are small differences of outputs, and carry their rounding many times over.
    "compare sweep": partial(compare, sweep_results, 100 * ROUNDING),
    "compare scaling": partial(compare, scaling_results, ROUNDING),
    "compare deep_linear": partial(compare, deep_linear_results, ROUNDING),
    "compare boltzmann": partial(compare, boltzmann_results, ROUNDING),
    "compare policy": partial(compare, policy_results, ROUNDING),
    "compare samplers": partial(compare, sampled_results, SAMPLING),
    "compare mds": partial(compare, mds_results, ROUNDING),
    "compare conjoint": partial(compare, conjoint_results, ROUNDING),
    "compare readout": partial(compare, readout_results, ROUNDING),
    "compare probes": partial(compare, probe_results, ROUNDING),
}


def run_job(job: Callable[[str], dict[str, Any]], is_quick: bool) -> dict[str, Any]:
    device = jax.devices()[0]
    scale = "quick" if is_quick else "cpu" if device.platform == "cpu" else "accelerator"
    return {"status": "ok", "device": device.device_kind, "jax": jax.__version__} | job(scale)


def run_all(jobs: dict[str, Callable], seconds: float, is_quick: bool) -> Iterator[dict[str, Any]]:
    """In a worker, which alone opens the device, and which is replaced if it hangs or dies."""
    new_worker = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    worker, deadline = new_worker(), time.monotonic() + seconds
    for index, (name, job) in enumerate(jobs.items()):
        start = time.monotonic()
        # Up to four times its even share of what is left, and never all that the others have.
        limit = (deadline - start) * 4 / (len(jobs) - index + 3)
        try:
            result = worker.submit(run_job, job, is_quick).result(limit)
        except (TimeoutError, BrokenExecutor) as error:
            result = {"status": "out of time" if isinstance(error, TimeoutError) else "crashed"}
            for child in multiprocessing.active_children():
                child.kill()
            worker.shutdown()
            worker = new_worker()
        except Exception as error:
            traceback.print_exception(error)
            result = {"status": "failed", "error": f"{type(error).__name__}: {error}"}
        yield {"job": name} | result | {"seconds": round(time.monotonic() - start, 1)}
    worker.shutdown()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the jobs whose names hold one of these")
    parser.add_argument("--out", type=Path, default=Path("accelerator.jsonl"))
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for all jobs together")
    parser.add_argument("--quick", action="store_true", help="time tiny sizes, to try the script")
    options = parser.parse_args()
    words = options.words or [""]
    chosen = {name: job for name, job in JOBS.items() if any(word in name for word in words)}
    if not chosen:
        parser.error(f"no job has such a name. They are: {', '.join(JOBS)}")
    statuses = set()
    with options.out.open("a", encoding="utf-8") as out:
        for result in run_all(chosen, options.seconds, options.quick):
            statuses.add(result["status"])
            for stream in (out, sys.stdout):
                print(json.dumps(result), file=stream, flush=True)
    sys.exit(statuses != {"ok"})
