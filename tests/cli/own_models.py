"""A user's file of models, each a function of (width, key). All take four columns."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

RING = (np.eye(4) + np.roll(np.eye(4), 1, 0) + np.roll(np.eye(4), -1, 0)) / 3
HEADS = 2


def normal(key, *shapes):
    keys = jax.random.split(key, len(shapes))
    return [jax.random.normal(one, shape) for one, shape in zip(keys, shapes, strict=True)]


def dense(h, weight):
    return h @ weight / len(weight) ** 0.5


class Residual(eqx.Module):
    first: eqx.nn.Linear
    block: eqx.nn.Linear
    last: eqx.nn.Linear

    def __call__(self, x):
        h = self.first(x)
        return self.last(jax.nn.relu(h + self.block(jax.nn.relu(h))))


def residual(width, key):
    sizes = zip([4, width, width], [width, width, 1], jax.random.split(key, 3), strict=True)
    return Residual(*(eqx.nn.Linear(inputs, outputs, key=one) for inputs, outputs, one in sizes))


class Graph(eqx.Module):
    """Each column is a node of a ring."""

    weights: list

    def __call__(self, x):
        first, bias, second, readout = self.weights
        h = jax.nn.relu(RING @ (x[:, None] @ first + bias[None]))
        return dense(jax.nn.relu(RING @ dense(h, second)).mean(axis=0), readout)


def graph(width, key):
    return Graph(normal(key, (1, width), (width,), (width, width), (width, 1)))


class Transformer(eqx.Module):
    weights: list

    def __call__(self, tokens):
        embedding, positions, *projections, mixer, readout = self.weights
        h = embedding[tokens] + positions
        q, k, v = (dense(h, weight).reshape(4, HEADS, -1) for weight in projections)
        attention = jax.nn.softmax(jnp.einsum("shd,thd->hst", q, k) / q.shape[-1] ** 0.5)
        h = h + dense(jnp.einsum("hst,thd->shd", attention, v).reshape(h.shape), mixer)
        return dense(h.mean(axis=0), readout)


def transformer(width, key):
    return Transformer(normal(key, (7, width), (4, width), *[(width, width)] * 4, (width, 1)))
