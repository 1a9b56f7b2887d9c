"""Kernels of real wide networks, from plain per-example gradients, averaged over seeds.

A program is a function `body(net, x)` that asks `net` for its parameters as it goes, and returns
features. The model is that body followed by a linear readout.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

WIDTH = 128
# A kernel that misses at `WIDTH` is also tried here, to see whether the miss falls as 1 / width.
WIDER = 512
# The tolerance is this many standard errors, plus BIAS / width of the kernel's size.
STANDARD_ERRORS, BIAS = 4.5, 3.0
# Networks are added, a batch at a time, until the relative standard error is this small.
WANTED_ERROR, BATCH, MOST_NETWORKS = 0.008, 128, 8192


class Net:
    """Hands a program its parameters in order, and remembers the ones that it had to draw."""

    def __init__(self, width, parameters=(), noise=None, key=None):
        self.width, self.parameters, self.used = width, list(parameters), 0
        self.noise, self.key = noise, key

    def take(self, draw):
        """The next parameter, which is `draw()` the first time."""
        if self.used == len(self.parameters):
            self.parameters.append(draw())
        self.used += 1
        return self.parameters[self.used - 1]

    def normal(self, *shape, through=lambda values: values):
        return self.take(lambda: through(self.noise(shape)))

    def layer(self, make, *arguments, **options):
        """A stock layer, initialised by its own constructor."""
        return self.take(lambda: make(*arguments, **options, key=self.next_key()))

    def next_key(self):
        return jax.random.fold_in(self.key, self.used)

    def dense(self, x, units=None):
        inputs, units = x.shape[-1], units or self.width
        return x @ self.normal(inputs, units) * math.sqrt(1.5 / inputs) + 0.3 * self.normal(units)


class Model(eqx.Module):
    parameters: list
    readout: jax.Array
    body: Callable = eqx.field(static=True)
    width: int = eqx.field(static=True)

    def __call__(self, x):
        with jax.numpy_rank_promotion("allow"):
            features = self.body(Net(self.width, self.parameters), x).ravel()
        return self.readout @ features / math.sqrt(features.size)


@functools.cache
def _pool():
    return jnp.asarray(np.random.default_rng(0).standard_normal(2**24, np.float32))


def _draw(body, width, x, seed, pool):
    """A model whose raw arrays are cut from `pool`, since a generator is slow to compile."""
    start = (seed.astype(jnp.uint32) * np.uint32(2654435761) % (len(pool) // 2)).astype(jnp.int32)
    used = 0

    def noise(shape):
        nonlocal used
        first, used = used, used + math.prod(shape)
        assert used <= len(pool) // 2
        return jax.lax.dynamic_slice_in_dim(pool, start + first, used - first).reshape(shape)

    net = Net(width, noise=noise, key=jax.random.key(seed, impl="unsafe_rbg"))
    with jax.numpy_rank_promotion("allow"):
        features = body(net, jax.tree.map(lambda leaf: leaf[0], x))
    return Model(net.parameters, noise((features.size,)), body, width)


_compiled_draw = eqx.filter_jit(_draw)


def model_of(body, x, width=WIDTH):
    return _compiled_draw(body, width, x, np.array(0, np.int32), _pool())


def _with_fresh_keys(x, seed):
    def refresh(leaf):
        is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return jax.vmap(jax.random.fold_in, (0, None))(leaf, seed) if is_key else leaf

    return jax.tree.map(refresh, x)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _kernels_by_array(body, width, x, seeds, pool):
    def one_network(seed):
        model = _draw(body, width, x, seed, pool)
        gradient = eqx.filter_grad(lambda model, example: model(example))
        gradients = jax.vmap(functools.partial(gradient, model))(_with_fresh_keys(x, seed))
        rows = [leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(gradients)]
        return jnp.stack([row @ row.T for row in rows])

    return jax.lax.map(one_network, seeds)


class Estimate(NamedTuple):
    """A kernel's mean over networks, and how far from it the limit may be."""

    mean: np.ndarray
    error: np.ndarray
    width: int

    @property
    def size(self):
        return np.sqrt(np.outer(np.diag(self.mean), np.diag(self.mean)))

    @property
    def tolerance(self):
        return STANDARD_ERRORS * self.error + BIAS / self.width * self.size

    def admits(self, kernel):
        return bool(np.all(np.abs(np.asarray(kernel) - self.mean) <= self.tolerance))


def wide_kernels(body, x, width=WIDTH, trained=slice(None)):
    """Estimates of Θ and K. `trained` picks the floating arrays that count in Θ."""
    batches = []
    while True:
        seeds = np.arange(BATCH, dtype=np.int32) + BATCH * len(batches)
        batches.append(np.asarray(_kernels_by_array(body, width, x, seeds, _pool()), float))
        by_array = np.concatenate(batches)
        # Given the features, the readout's own kernel is the covariance of the output.
        estimates = [
            Estimate(kernels.mean(0), kernels.std(0, ddof=1) / math.sqrt(len(kernels)), width)
            for kernels in (by_array[:, trained].sum(1), by_array[:, -1])
        ]
        is_sharp = all(np.all(each.error <= WANTED_ERROR * each.size) for each in estimates)
        if is_sharp or len(by_array) >= MOST_NETWORKS:
            return estimates


def _extrapolated(wider, wider_kernel, narrow, narrow_kernel):
    """`wider` without the part of its miss that falls as 1 / width.

    Misses are taken relative to the kernel's size, which grows with width in stock layers.
    """
    growth, step = wider.size / narrow.size, 1 / (WIDER / WIDTH - 1)
    change = (wider.mean - wider_kernel) - growth * (narrow.mean - narrow_kernel)
    error = np.hypot((1 + step) * wider.error, step * growth * narrow.error)
    return Estimate(wider.mean + step * change, error, WIDER)


def assert_is_the_limit(kernels_of: Callable[[Model], Any], body, x, trained=slice(None)):
    """Compare `kernels_of(model)`, a pair of Θ and K, with wide networks; return the estimates."""

    def at_width(width):
        kernels = [np.asarray(kernel) for kernel in kernels_of(model_of(body, x, width))]
        return wide_kernels(body, x, width, trained), kernels

    narrow, narrow_kernels = at_width(WIDTH)
    if all(map(Estimate.admits, narrow, narrow_kernels)):
        return narrow
    wider, kernels = at_width(WIDER)
    estimates = list(map(_extrapolated, wider, kernels, narrow, narrow_kernels))
    for name, kernel, estimate in zip(("Θ", "K"), kernels, estimates, strict=True):
        assert estimate.admits(kernel), (
            f"{name} is\n{kernel}\nbut wide networks give\n{estimate.mean}\n"
            f"within\n{estimate.tolerance}"
        )
    return estimates
