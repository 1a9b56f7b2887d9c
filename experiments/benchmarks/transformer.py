"""An ordinary transformer encoder in equinox, for the benchmark of the empirical kernel."""

import equinox as eqx
import jax
import jax.numpy as jnp

HEADS = 8


class Attention(eqx.Module):
    """Written out, with the call of `eqx.nn.MultiheadAttention`."""

    weights: list[jax.Array]

    def __init__(self, width, key):
        self.weights = list(jax.random.normal(key, (4, width, width)) / width**0.5)

    def __call__(self, *inputs):
        queries, keys, values = (
            (x @ weight).reshape(len(x), HEADS, -1)
            for x, weight in zip(inputs, self.weights[:3], strict=True)
        )
        logits = jnp.einsum("thd,shd->hts", queries, keys) / keys.shape[-1] ** 0.5
        mixed = jnp.einsum("hts,shd->thd", jax.nn.softmax(logits), values)
        return mixed.reshape(len(mixed), -1) @ self.weights[3]


class Block(eqx.Module):
    norms: list[eqx.nn.LayerNorm]
    attention: Attention | eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP

    def __init__(self, width, stock_attention, key):
        attention_key, mlp_key = jax.random.split(key)
        self.norms = [eqx.nn.LayerNorm(width) for _ in range(2)]
        if stock_attention:
            self.attention = eqx.nn.MultiheadAttention(HEADS, width, key=attention_key)
        else:
            self.attention = Attention(width, attention_key)
        self.mlp = eqx.nn.MLP(width, width, 4 * width, 1, jax.nn.gelu, key=mlp_key)

    def __call__(self, x):
        normalised = jax.vmap(self.norms[0])(x)
        x = x + self.attention(normalised, normalised, normalised)
        return x + jax.vmap(self.mlp)(jax.vmap(self.norms[1])(x))


class Transformer(eqx.Module):
    """Maps token numbers, or vectors if `vocabulary` is 0, to a readout of their mean."""

    embedding: eqx.nn.Embedding | None
    places: jax.Array
    blocks: list[Block]
    readout: eqx.nn.Linear

    def __init__(self, width, blocks, tokens, outputs, vocabulary, stock_attention, key):
        keys = jax.random.split(key, 3 + blocks)
        self.embedding = eqx.nn.Embedding(vocabulary, width, key=keys[0]) if vocabulary else None
        self.places = 0.1 * jax.random.normal(keys[1], (tokens, width))
        self.readout = eqx.nn.Linear(width, outputs, key=keys[2])
        self.blocks = [Block(width, stock_attention, block_key) for block_key in keys[3:]]

    def __call__(self, x):
        if self.embedding is not None:
            x = jax.vmap(self.embedding)(x)
        x = x + self.places
        for block in self.blocks:
            x = block(x)
        return self.readout(x.mean(axis=0))
