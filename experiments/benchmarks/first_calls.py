"""What a user waits for: first calls and whole commands, beside those of an earlier checkout.

git worktree add ../earlier 4ccdd31; python first_calls.py ../earlier TABLE.csv COLUMN [PREFIX ...]

Each job runs in a new process with the compilation cache off, the two checkouts in turn. A check's
time starts when its inputs exist, and a command's when Python starts.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

HEADER = """
import time
import jax
import numpy as np
from jaxcond import boltzmann, conjoint, deep_linear, mds, nn, ntk, policy, readout
key, normal = jax.random.key(0), np.random.default_rng(0).normal
"""
# What makes each check's inputs, and the call.
CHECKS = {
    "ntk.check": (
        "model, data = nn.MLP(7, 1, 100, 2, key=key), ntk.examples.smooth_regression(45, 7)",
        "ntk.check(model, *data)",
    ),
    "deep_linear.check": (
        "data = deep_linear.examples.hierarchy()\n"
        "model = deep_linear.DeepLinear.aligned(*data, layers=3, a0=0.02, key=key)",
        "deep_linear.check(model, *data)",
    ),
    "policy.check": (
        "problem = policy.examples.random_mdp(states=11, key=key)",
        "policy.check(*problem)",
    ),
    "boltzmann.check": (
        "model, data = boltzmann.BoltzmannMachine.random(11, key=key), normal(size=(3000, 11)) > 0",
        "boltzmann.check(model, data)",
    ),
    "readout.check": (
        "parts, mixing = readout.examples.population(70, 7), readout.examples.mixing(70)",
        "readout.check(*parts, transform=mixing)",
    ),
    "mds.check": ("road = mds.examples.ring_road()", "mds.check(road, kind='distance')"),
    "conjoint.check": ("table = np.add.outer(*normal(size=(2, 5)))", "conjoint.check(table)"),
}


def run(checkout: Path, *arguments: str) -> str:
    """Python, with that checkout's jaxcond."""
    settings = {"PYTHONPATH": str(checkout.resolve()), "JAX_ENABLE_COMPILATION_CACHE": "false"}
    line = [sys.executable, "-P", *arguments]
    return subprocess.check_output(
        line, env=os.environ | settings, stderr=subprocess.DEVNULL, text=True
    )


def time_check(checkout: Path, inputs: str, call: str) -> float:
    timed = f"start = time.perf_counter(); {call}; print(time.perf_counter() - start)"
    return float(run(checkout, "-c", "\n".join([HEADER, inputs, timed])))


def time_command(checkout: Path, *arguments: str) -> float:
    start = time.perf_counter()
    run(checkout, "-m", "jaxcond", *arguments)
    return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("earlier", type=Path, help="the checkout to compare with")
    parser.add_argument("table", help="a table for `jaxcond ntk`")
    parser.add_argument("target", help="its column to predict")
    parser.add_argument("prefixes", nargs="*", help="run only the jobs that start with these")
    parser.add_argument("--repeats", type=int, default=3, help="the median of so many is shown")
    options = parser.parse_intermixed_args()
    sweep = "ntk", options.table, "--target", options.target
    jobs = {name: (time_check, parts) for name, parts in CHECKS.items()} | {
        "jaxcond verify": (time_command, ["verify"]),
        "jaxcond ntk TABLE --steps 1": (time_command, [*sweep, "--steps", "1"]),
        "jaxcond ntk TABLE": (time_command, sweep),
    }
    checkouts = Path(__file__).parents[2], options.earlier
    print("| Job | Now, s | Earlier, s | Share |\n|---|---|---|---|")
    for name, (measure, parts) in jobs.items():
        if name.startswith(tuple(options.prefixes) or ""):
            pairs = [[measure(each, *parts) for each in checkouts] for _ in range(options.repeats)]
            now, earlier = map(statistics.median, zip(*pairs, strict=True))
            print(f"| `{name}` | {now:.3g} | {earlier:.3g} | {now / earlier:.2f} |", flush=True)
