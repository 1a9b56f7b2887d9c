"""Exact sums, Gibbs sampling and PCD against their peers.

The peers run in this process: pip install dwave-samplers thrml scikit-learn.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from harness import show, timed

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


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("jobs", nargs="*", default=["exact", "dense", "lattice", "pcd"])
parser.add_argument("--units", type=int, default=22)
parser.add_argument("--alone", action="store_true", help="time jaxcond only")
options = parser.parse_args()
jobs = {"exact": lambda: exact(options.units), "dense": dense, "lattice": lattice, "pcd": pcd}
for name in options.jobs:
    title, own, peers = jobs[name]()
    show(title, own, {} if options.alone else peers())
