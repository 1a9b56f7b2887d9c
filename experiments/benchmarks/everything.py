"""Each main function on a small input and on a large one: first call, warm call and peak memory.

Every job runs in a process of its own. `python everything.py NAME ...` runs only some.
"""

import resource
import subprocess
import sys

import jax
import numpy as np
from harness import timed
from scipy.spatial.distance import pdist

from jaxcond import boltzmann, conjoint, deep_linear, mds, nn, ntk, policy, probes, readout

KEY = jax.random.key(0)


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def on_network(function):
    def job(examples):
        model, (x, y) = nn.MLP(7, 1, 100, 2, key=KEY), ntk.examples.smooth_regression(examples, 7)
        return lambda: function(model, x, y)

    return job


def on_process(function):
    def job(states):
        problem = policy.examples.random_mdp(states=states, key=KEY)
        return lambda: function(*problem)

    return job


def on_machine(function):
    def job(units):
        model, data = boltzmann.BoltzmannMachine.random(units, key=KEY), normal(3000, units) > 0
        return lambda: function(model, data)

    return job


def on_data(function, make):
    def job(size):
        data = make(size)
        return lambda: function(data)

    return job


def linear_check(size):
    x = deep_linear.whiten(normal(20 * size, size))
    y = x @ normal(size, size) / size**0.5
    model = deep_linear.DeepLinear.aligned(x, y, layers=3, a0=0.02, key=KEY)
    return lambda: deep_linear.check(model, x, y, steps=3000)


def readout_check(units):
    parts, transform = readout.examples.population(units), readout.examples.mixing(units)
    return lambda: readout.check(*parts, transform=transform)


def gaussian(key, size):
    return 1 + jax.random.normal(key, (size,))


def bias_probe(size):
    def estimator(key):
        return gaussian(key, size)

    return lambda: probes.unbiased(estimator, np.ones(size), samples=2000, key=KEY)


def distances(points):
    return pdist(normal(points, 5), "cityblock")


JOBS = {
    "ntk.empirical": (on_network(lambda model, x, y: ntk.empirical(model, x)), 150, 5000),
    "ntk.analytic": (on_network(lambda model, x, y: ntk.analytic(model, x)), 150, 5000),
    "ntk.check": (on_network(lambda *job: ntk.check(*job, steps=100)), 150, 1500),
    "deep_linear.check": (linear_check, 9, 90),
    "policy.exact_gradient": (on_process(policy.exact_gradient), 30, 700),
    "policy.check": (on_process(policy.check), 30, 300),
    "boltzmann.moments": (on_machine(lambda model, data: boltzmann.moments(model)), 13, 29),
    "boltzmann.fit": (on_machine(boltzmann.fit), 11, 23),
    "boltzmann.check": (on_machine(boltzmann.check), 11, 110),
    "mds.check": (on_data(lambda d: mds.check(d, kind="distance"), distances), 90, 3000),
    "conjoint.check": (on_data(conjoint.check, lambda n: np.add.outer(*normal(2, n))), 5, 35),
    "readout.check": (readout_check, 70, 1500),
    "probes.unbiased": (bias_probe, 30, 50_000),
}

if sys.argv[1:2] == ["--one"]:
    name, size = sys.argv[2], int(sys.argv[3])
    first, warm = timed(JOBS[name][0](size), repeats=1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    print(f"| `{name}` | {size:,} | {first:.1f} s | {warm:.3g} s | {peak:,.0f} MB |", flush=True)
else:
    for name in sys.argv[1:] or JOBS:
        for size in JOBS[name][1:]:
            subprocess.run([sys.executable, __file__, "--one", name, str(size)], check=True)
