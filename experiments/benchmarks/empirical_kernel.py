"""The empirical kernel, beside neural-tangents and a plain contraction of Jacobians.

python empirical_kernel.py [--peer PYTHON] [--job NAME] [--methods 1 3]

PYTHON is an interpreter with the packages in peers/neural-tangents.txt. Both libraries get the same
weights and inputs, and their kernels are compared. `--methods` picks among the implementations of
neural-tangents.
"""

import argparse
import itertools
import json
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from timing import Timing, ask_peer, import_neural_tangents, show, timed

W_STD, B_STD = 2**0.5, 0.1
# The other methods take minutes, or more memory than a laptop has, beyond this many entries.
LARGEST_JACOBIAN = 10**8 if jax.default_backend() == "cpu" else 3 * 10**9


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

    def model(self):
        from jaxcond import nn

        sizes = self.inputs, self.outputs, self.width, self.depth
        return nn.MLP(*sizes, w_std=W_STD, b_std=B_STD, key=jax.random.key(0))

    def peer_model(self, stax):
        layers, x = self.data()
        stack, parameters = [], []
        for weight, bias in layers:
            stack += [stax.Dense(len(bias), W_STD, B_STD), stax.Relu()]
            parameters += [(weight.T, bias[None]), ()]
        return stax.serial(*stack[:-1])[1], parameters[:-1], x


class ConvJob(NamedTuple):
    """Three 3×3 convolutions with ReLU, global pooling and a dense layer, on colour images."""

    side: int
    channels: int
    outputs: int
    examples: int

    def data(self):
        rng = np.random.default_rng(0)
        shapes = [(self.channels, n, 3, 3) for n in (3, self.channels, self.channels)]
        layers = [
            (rng.standard_normal(shape, np.float32), rng.standard_normal(shape[0], np.float32))
            for shape in [*shapes, (self.outputs, self.channels)]
        ]
        x = rng.standard_normal((self.examples, 3, self.side, self.side), np.float32)
        return jax.tree_util.tree_map(jnp.asarray, (layers, x))

    def jacobian_is_small(self):
        return True

    def model(self):
        import equinox as eqx

        from jaxcond import nn

        options = {"w_std": W_STD, "b_std": B_STD, "key": jax.random.key(0)}
        layers = []
        for inputs in (3, self.channels, self.channels):
            layers += [nn.Conv(inputs, self.channels, (3, 3), **options), nn.Activation("relu")]
        head = nn.Dense(self.channels, self.outputs, **options)
        return eqx.nn.Sequential([*layers, nn.GlobalAvgPool(), head])

    def peer_model(self, stax):
        (*convolutions, (head_weight, head_bias)), x = self.data()
        stack, parameters = [], []
        for weight, bias in convolutions:
            stack += [stax.Conv(len(bias), (3, 3), None, "SAME", W_STD, B_STD), stax.Relu()]
            parameters += [(weight.transpose(2, 3, 1, 0), bias[None, None, None]), ()]
        stack += [stax.GlobalAvgPool(), stax.Dense(self.outputs, W_STD, B_STD)]
        parameters += [(), (head_weight.T, head_bias[None])]
        return stax.serial(*stack)[1], parameters, x.transpose(0, 2, 3, 1)


class TransformerJob(NamedTuple):
    """See transformer.py. neural-tangents does not run it."""

    width: int
    blocks: int
    tokens: int
    examples: int = 64
    outputs: int = 1
    vocabulary: int = 0
    stock_attention: bool = False

    def build(self):
        from transformer import Transformer

        sizes = self.width, self.blocks, self.tokens, self.outputs, self.vocabulary
        model = Transformer(*sizes, self.stock_attention, key=jax.random.key(0))
        rng, shape = np.random.default_rng(0), (self.examples, self.tokens)
        if self.vocabulary:
            return model, jnp.asarray(rng.integers(self.vocabulary, size=shape))
        return model, jnp.asarray(rng.standard_normal((*shape, self.width), np.float32))


JOBS = {
    "small": Job(10, 64, 2, 3, 32),
    "main": Job(64, 512, 3, 10, 128),
    "scalar": Job(10, 1024, 2, 1, 1024),
    "large": Job(784, 1024, 2, 10, 300),
    "conv": ConvJob(8, 32, 1, 128),
    "conv-10": ConvJob(8, 32, 10, 128),
    "conv-large": ConvJob(20, 48, 1, 100),
    "conv-wide": ConvJob(4, 256, 1, 64),
    "transformer-8": TransformerJob(512, 2, 8),
    "transformer-16": TransformerJob(512, 2, 16),
    "transformer-4": TransformerJob(512, 2, 4),
    "transformer-32": TransformerJob(512, 2, 32),
    "transformer-128": TransformerJob(512, 2, 128),
    "transformer-stock": TransformerJob(512, 2, 8, stock_attention=True),
    "transformer-words": TransformerJob(384, 3, 12, 50, vocabulary=8000, stock_attention=True),
    "transformer-outputs": TransformerJob(192, 2, 10, 40, outputs=5),
    "transformer-narrow": TransformerJob(64, 2, 100, 100, vocabulary=100),
}


def fingerprint(kernel):
    return (np.asarray(kernel, float) @ np.cos(np.arange(len(kernel)))).tolist()


def time_peer(job, methods):
    nt = import_neural_tangents()
    apply, parameters, x = job.peer_model(nt.stax)
    timings = {}
    for method in methods or ((1, 2, 3) if job.jacobian_is_small() else (3,)):
        kernel = jax.jit(
            nt.empirical_ntk_fn(apply, trace_axes=(), vmap_axes=0, implementation=method)
        )
        timings[method] = timed(lambda kernel=kernel: kernel(x, None, parameters))
    full = kernel(x, None, parameters).transpose(0, 2, 1, 3)
    return timings, fingerprint(full.reshape(job.examples * job.outputs, -1))


@jax.jit
def contract_jacobians(model, x):
    jacobians = jax.vmap(jax.jacrev(lambda model, row: model(row)), (None, 0))(model, x)
    flat = [leaf.reshape(len(x) * leaf.shape[1], -1) for leaf in jax.tree.leaves(jacobians)]
    return sum(leaf @ leaf.T for leaf in flat)


def compare_transformer(name):
    import equinox as eqx

    from jaxcond.ntk import empirical

    model, x = JOBS[name].build()
    parameters, rest = eqx.partition(model, eqx.is_inexact_array)
    plain = jax.jit(
        lambda parameters, x: contract_jacobians(
            jax.tree_util.Partial(lambda at, row: eqx.combine(at, rest)(row), parameters), x
        )
    )
    ours, theirs = timed(lambda: empirical(model, x)), timed(lambda: plain(parameters, x), 3)
    show(f"{name}: {JOBS[name]}", ours, {"plain Jacobian contraction": theirs})
    expected = plain(parameters, x)
    gap = np.abs(empirical(model, x) - expected).max() / np.abs(expected).max()
    print(f"  largest difference between the kernels, over their largest entry: {gap:.1e}")


def compare(name, peer, methods):
    from jaxcond.ntk import empirical

    job = JOBS[name]
    layers, x = job.data()
    model = jax.tree.unflatten(jax.tree.structure(job.model()), jax.tree.leaves(layers))
    ours, others = timed(lambda: empirical(model, x)), {}
    if job.jacobian_is_small():
        others["plain Jacobian contraction"] = timed(lambda: contract_jacobians(model, x))
    gap = None
    if peer:
        timings, theirs = ask_peer(
            peer, __file__, "--as-peer", "--job", name, "--methods", *methods
        )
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
    parser.add_argument("--methods", type=int, nargs="*", choices=(1, 2, 3), default=[])
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_peer:
        print(json.dumps(time_peer(JOBS[arguments.job], arguments.methods)))
    else:
        for name in [arguments.job] if arguments.job else JOBS:
            if isinstance(JOBS[name], TransformerJob):
                compare_transformer(name)
            else:
                compare(name, arguments.peer, arguments.methods)
