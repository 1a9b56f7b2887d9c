"""Exact sums, Gibbs sampling and PCD against their peers.

The peers run in this process: pip install dwave-samplers thrml scikit-learn.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import special
from timing import show, timed

from jaxcond import boltzmann

KEY, SWEEPS = jax.random.key(0), 200


def on_device(model):
    return jax.tree.map(jnp.asarray, model)


def as_bqm(model):
    import dimod

    weights, biases = jax.tree.map(np.asarray, model).couplings()
    return dimod.BinaryQuadraticModel(-biases, -np.triu(weights), 0, "BINARY")


def exact(units):
    with jax.enable_x64(True):
        model = on_device(boltzmann.BoltzmannMachine.random(units, scale=0.5, key=KEY))

        def ours():
            return boltzmann.log_partition(model), boltzmann.moments(model)

        own, log_sum = timed(ours, repeats=31 if units < 30 else 1), float(ours()[0])

    def peers():
        from dwave.samplers import TreeDecompositionSampler

        def theirs():
            found = TreeDecompositionSampler().sample(as_bqm(model), beta=1.0, marginals=True)
            np.testing.assert_allclose(found.info["log_partition_function"], log_sum, rtol=1e-10)

        return {"dwave TreeDecompositionSampler": timed(theirs, repeats=1)}

    return f"log Z and all moments, {units} units, float64", own, peers


def dense():
    model = on_device(boltzmann.BoltzmannMachine.random(128, scale=0.15, key=KEY))

    def peers():
        from dwave.samplers import SimulatedAnnealingSampler

        options = {
            "beta_schedule_type": "custom",
            "beta_schedule": np.ones(SWEEPS),
            "num_reads": 256,
        }
        sampler, bqm = SimulatedAnnealingSampler(), as_bqm(model)
        timing = timed(
            lambda: len(sampler.sample(bqm, proposal_acceptance_criteria="Gibbs", **options)), 3
        )
        return {"dwave SimulatedAnnealingSampler": timing}

    own = timed(lambda: boltzmann.sample(model, chains=256, sweeps=SWEEPS, key=KEY))
    return f"Gibbs, 128 dense units × 256 chains × {SWEEPS} sweeps", own, peers


def lattice():
    model = on_device(boltzmann.examples.ising_lattice(32, 0.4))

    def peers():
        import thrml
        from thrml import models

        nodes = [thrml.SpinNode() for _ in range(1024)]
        edges = [(nodes[i], nodes[j]) for i, j in zip(*model.edges(), strict=True)]
        ising = models.IsingEBM(
            nodes, edges, jnp.zeros(1024), jnp.full(len(edges), 0.4), jnp.ones(())
        )
        blocks = [
            thrml.Block([node for i, node in enumerate(nodes) if (i + i // 32) % 2 == colour])
            for colour in (0, 1)
        ]
        program = models.IsingSamplingProgram(ising, blocks, clamped_blocks=[])
        schedule = thrml.SamplingSchedule(n_warmup=SWEEPS, n_samples=1, steps_per_sample=1)

        def chain(key, start):
            return thrml.sample_states(key, program, schedule, start, [], [thrml.Block(nodes)])

        run, starts = jax.jit(jax.vmap(chain)), models.hinton_init(KEY, ising, blocks, (64,))
        keys = jax.random.split(KEY, 64)
        return {"thrml": timed(lambda: run(keys, starts))}

    own = timed(lambda: boltzmann.sample(model, chains=64, sweeps=SWEEPS, key=KEY))
    return f"Gibbs, 32×32 lattice × 64 chains × {SWEEPS} sweeps", own, peers


def pcd():
    data = (np.random.default_rng(0).random((10_000, 784)) < 0.15).astype(np.float32)
    model, optimizer = boltzmann.RBM.random(784, 256, scale=0.01, key=KEY), optax.sgd(0.05)

    def peers():
        from sklearn.neural_network import BernoulliRBM

        rbm = BernoulliRBM(256, learning_rate=0.05, batch_size=100, n_iter=5, random_state=0)
        return {"scikit-learn BernoulliRBM, float32": timed(lambda: rbm.fit(data).components_, 2)}

    own = timed(lambda: boltzmann.fit(model, data, method="pcd", optimizer=optimizer, steps=500), 2)
    return "PCD, 784×256, 500 batches of 100", own, peers


def plain_gibbs(weights, biases, states, sweeps, rng):
    """In NumPy, so that it shares nothing with jaxcond. Changes `states` (units, chains)."""
    for _ in range(sweeps):
        bars = rng.logistic(size=states.shape) - biases[:, None]
        for unit, row in enumerate(weights):
            states[unit] = row @ states > bars[unit]
    return states


def plain_rows(weights, biases, draws):
    rng = np.random.default_rng(draws)
    states = plain_gibbs(weights, biases, np.zeros((len(biases), 5000)), 30, rng)
    return np.vstack([plain_gibbs(weights, biases, states, 2, rng).T.copy() for _ in range(draws)])


def regression_then_pcd(data, steps=2000, rate=1.0):
    from sklearn.linear_model import LogisticRegression

    units, rng = data.shape[1], np.random.default_rng(0)
    weights, biases = np.zeros((units, units)), np.zeros(units)
    for unit in range(units):
        others = np.arange(units) != unit
        found = LogisticRegression(C=10).fit(data[:, others], data[:, unit])
        weights[unit, others], biases[unit] = found.coef_[0], found.intercept_[0]
    weights, target, states = (
        (weights + weights.T) / 2,
        data.T @ data / len(data),
        data[:1000].T.copy(),
    )
    for step in range(steps):
        plain_gibbs(weights, biases, states, 1, rng)
        change = rate * (1 - step / steps) * (target - states @ states.T / states.shape[1])
        weights, biases = weights + change - np.diag(np.diag(change)), biases + np.diag(change)
    return weights, biases


def neurons(units):
    """Prints each fit's gaps too, in the data's standard errors, as a plain sampler finds them."""
    rng = np.random.default_rng(0)
    upper = np.triu(rng.normal(0, 5 / units**0.5, (units, units)), 1)
    data = plain_rows(upper + upper.T, special.logit(np.geomspace(0.005, 0.03, units)), 10)
    target, start = data.T @ data / len(data), boltzmann.BoltzmannMachine.random(units, key=KEY)

    def judged(name, job):
        fits = []
        timing = timed(lambda: fits.append(job()), repeats=1)
        rows = plain_rows(*map(np.asarray, fits[-1]), 100)
        errors = np.sqrt(np.maximum(target * (1 - target), 1 / len(data)) / len(data))
        gaps = np.abs((rows.T @ rows / len(rows) - target) / errors)[np.triu_indices(units)]
        print(f"{name}: gaps of {np.mean(gaps**2) ** 0.5:.2f} (rms) and at most {gaps.max():.2f}")
        return timing

    def peers():
        name = "logistic regressions, then plain PCD"
        return {name: judged(name, functools.partial(regression_then_pcd, data))}

    own = judged("jaxcond", lambda: boltzmann.fit(start, data, method="pcd").couplings())
    return f"Fitting {units} rarely active units to {len(data):,} rows", own, peers


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("jobs", nargs="*", default=["exact", "dense", "lattice", "pcd", "neurons"])
parser.add_argument("--units", type=int, default=22)
parser.add_argument("--neurons", type=int, default=100)
parser.add_argument("--alone", action="store_true", help="time jaxcond only")
options = parser.parse_args()
jobs = {"exact": lambda: exact(options.units), "dense": dense, "lattice": lattice, "pcd": pcd}
jobs["neurons"] = lambda: neurons(options.neurons)
for name in options.jobs:
    title, own, peers = jobs[name]()
    show(title, own, {} if options.alone else peers())
