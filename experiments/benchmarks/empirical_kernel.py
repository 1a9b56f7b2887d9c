"""The empirical kernel, beside neural-tangents and a plain contraction of Jacobians.

python empirical_kernel.py [--peer PYTHON] [--job NAME]

PYTHON is an interpreter with the packages in peers/neural-tangents.txt. Both libraries get the same
weights and inputs, and their kernels are compared.
"""

import argparse
import itertools
import json
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from harness import Timing, ask_peer, import_neural_tangents, show, timed

W_STD, B_STD = 2**0.5, 0.1
# The other methods take minutes, or more memory than a laptop has, beyond this many entries.
LARGEST_JACOBIAN = 10**8


class Job(NamedTuple):
    inputs: int
    width: int
    depth: int
    outputs: int
    examples: int

    def data(self):
        rng = np.random.default_rng(0)
        sizes = [self.inputs, *[self.width] * self.depth, self.outputs]
        layers = [
            (rng.standard_normal((m, n), np.float32), rng.standard_normal(m, np.float32))
            for n, m in itertools.pairwise(sizes)
        ]
        x = rng.standard_normal((self.examples, self.inputs), np.float32)
        return [tuple(map(jnp.asarray, layer)) for layer in layers], jnp.asarray(x)

    def jacobian_is_small(self):
        parameters = sum(weight.size + bias.size for weight, bias in self.data()[0])
        return parameters * self.outputs * self.examples <= LARGEST_JACOBIAN


JOBS = {
    "small": Job(10, 64, 2, 3, 32),
    "main": Job(64, 512, 3, 10, 128),
    "scalar": Job(10, 1024, 2, 1, 1024),
    "large": Job(784, 1024, 2, 10, 300),
}


def fingerprint(kernel):
    return (np.asarray(kernel, float) @ np.cos(np.arange(len(kernel)))).tolist()


def time_peer(job):
    nt = import_neural_tangents()
    layers, x = job.data()
    stack, parameters = [], []
    for weight, bias in layers:
        stack += [nt.stax.Dense(len(bias), W_STD, B_STD), nt.stax.Relu()]
        parameters += [(weight.T, bias[None]), ()]
    apply = nt.stax.serial(*stack[:-1])[1]
    timings = {}
    for method in (1, 2, 3) if job.jacobian_is_small() else (3,):
        kernel = jax.jit(
            nt.empirical_ntk_fn(apply, trace_axes=(), vmap_axes=0, implementation=method)
        )
        timings[method] = timed(lambda kernel=kernel: kernel(x, None, parameters[:-1]))
    full = kernel(x, None, parameters[:-1]).transpose(0, 2, 1, 3)
    return timings, fingerprint(full.reshape(job.examples * job.outputs, -1))


@jax.jit
def contract_jacobians(model, x):
    jacobians = jax.vmap(jax.jacrev(lambda model, row: model(row)), (None, 0))(model, x)
    flat = [leaf.reshape(len(x) * leaf.shape[1], -1) for leaf in jax.tree.leaves(jacobians)]
    return sum(leaf @ leaf.T for leaf in flat)


def compare(name, peer):
    from jaxcond import nn
    from jaxcond.ntk import empirical

    job = JOBS[name]
    layers, x = job.data()
    sizes = job.inputs, job.outputs, job.width, job.depth
    model = nn.MLP(*sizes, w_std=W_STD, b_std=B_STD, key=jax.random.key(0))
    model = jax.tree.unflatten(jax.tree.structure(model), jax.tree.leaves(layers))
    ours, others = timed(lambda: empirical(model, x)), {}
    if job.jacobian_is_small():
        others["plain Jacobian contraction"] = timed(lambda: contract_jacobians(model, x))
    gap = None
    if peer:
        timings, theirs = ask_peer(peer, __file__, "--as-peer", "--job", name)
        for method, timing in timings.items():
            others[f"neural-tangents, implementation={method}"] = Timing(*timing)
        gap = np.abs(np.subtract(fingerprint(empirical(model, x)), theirs)).max()
        gap /= np.abs(theirs).max()
    show(f"{name}: {job}", ours, others)
    if gap is not None:
        print(f"  relative difference between the kernels, along one direction: {gap:.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", metavar="PYTHON")
    parser.add_argument("--job", choices=JOBS)
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_peer:
        print(json.dumps(time_peer(JOBS[arguments.job])))
    else:
        for name in [arguments.job] if arguments.job else JOBS:
            compare(name, arguments.peer)
