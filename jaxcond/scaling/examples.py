"""Small problems and ordinary models on which to try `scaling`. No model is scaled for width."""

from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._errors import InputError

FEATURES, VOCABULARY, TOKENS, HEAD_SIZE = 8, 16, 6, 16


def regression(
    examples: int = 32, seed: int = 0
) -> tuple[Float[np.ndarray, "examples 8"], Float[np.ndarray, "examples 1"]]:
    """Makes a small regression problem: eight normal features, and a smooth function of them.

    **Arguments:**

    - `examples`: how many examples to make. By default 32.
    - `seed`: the seed of the inputs. By default 0.

    **Returns:**

    The inputs, of shape (examples, 8), and the targets, of shape (examples, 1). They suit `mlp`.

    **Example:**

    ```python
    from jaxcond import scaling

    x, y = scaling.examples.regression(5)
    print(x.shape, y.shape)  # (5, 8) (5, 1)
    ```
    """
    x = np.random.default_rng(seed).normal(size=(examples, FEATURES)).astype(np.float32)
    return x, np.sin(2 * x[:, :1]) + x[:, 1:2] * np.tanh(x[:, 2:3])


def mlp(width: int, key: PRNGKeyArray) -> eqx.nn.MLP:
    """Draws equinox's own MLP, with eight inputs, three hidden layers and one output.

    **Arguments:**

    - `width`: the units of each hidden layer.
    - `key`: the key for the weights.

    **Returns:**

    An `eqx.nn.MLP`. This function is a `make_model` for `check`, `parameterize` and `transfer`.

    **Example:**

    ```python
    import jax
    from jaxcond import scaling

    print(scaling.examples.mlp(32, jax.random.key(0)).width_size)  # 32
    ```
    """
    return eqx.nn.MLP(FEATURES, 1, width, 3, key=key)


def sequences(
    examples: int = 32, seed: int = 0
) -> tuple[Int[np.ndarray, "examples 6"], Int[np.ndarray, " examples"]]:
    """Makes a small classification problem on sequences of tokens.

    Each example is six random tokens from 0 to 15. Its label is the largest of the first three.

    **Arguments:**

    - `examples`: how many sequences to make. By default 32.
    - `seed`: the seed of the tokens. By default 0.

    **Returns:**

    The tokens, of shape (examples, 6), and the labels, of shape (examples,). They suit
    `Transformer` under cross-entropy.

    **Example:**

    ```python
    from jaxcond import scaling

    tokens, labels = scaling.examples.sequences(5)
    print(tokens.shape, labels.shape)  # (5, 6) (5,)
    ```
    """
    tokens = np.random.default_rng(seed).integers(
        VOCABULARY, size=(examples, TOKENS), dtype=np.int32
    )
    return tokens, tokens[:, :3].max(axis=1)


@final
class _Block(eqx.Module):
    first_norm: eqx.nn.LayerNorm
    attention: eqx.nn.MultiheadAttention
    second_norm: eqx.nn.LayerNorm
    mlp: eqx.nn.MLP

    def __init__(self, width: int, key: PRNGKeyArray):
        attention_key, mlp_key = jax.random.split(key)
        self.first_norm, self.second_norm = eqx.nn.LayerNorm(width), eqx.nn.LayerNorm(width)
        self.attention = eqx.nn.MultiheadAttention(width // HEAD_SIZE, width, key=attention_key)
        self.mlp = eqx.nn.MLP(width, width, 2 * width, 1, jax.nn.gelu, key=mlp_key)

    def __call__(self, h: Float[Array, "tokens width"]) -> Float[Array, "tokens width"]:
        normed = jax.vmap(self.first_norm)(h)
        h += self.attention(normed, normed, normed)
        return h + jax.vmap(self.mlp)(jax.vmap(self.second_norm)(h))


@final
class Transformer(eqx.Module):
    """A small transformer of equinox's own layers, which maps six tokens to 16 logits.

    Its heads have size 16, so a wider one has more heads. The class itself is a `make_model`.

    **Arguments:**

    - `width`: the size of each token's vector, a multiple of 16.
    - `key`: the key for the weights.
    - `blocks`: how many blocks of attention and an MLP it has. By default 1.

    **Example:**

    ```python
    import jax
    from jaxcond import scaling

    model = scaling.examples.Transformer(32, jax.random.key(0))
    print(model(scaling.examples.sequences()[0][0]).shape)  # (16,)
    ```
    """

    embedding: eqx.nn.Embedding
    positions: eqx.nn.Embedding
    blocks: list[_Block]
    norm: eqx.nn.LayerNorm
    readout: eqx.nn.Linear

    def __init__(self, width: int, key: PRNGKeyArray, blocks: int = 1):
        if width % HEAD_SIZE:
            raise InputError(f"`width` must be a multiple of {HEAD_SIZE}, not {width}.")
        keys = jax.random.split(key, 3 + blocks)
        self.embedding = eqx.nn.Embedding(VOCABULARY, width, key=keys[0])
        self.positions = eqx.nn.Embedding(TOKENS, width, key=keys[1])
        self.blocks = [_Block(width, key) for key in keys[3:]]
        self.norm = eqx.nn.LayerNorm(width)
        self.readout = eqx.nn.Linear(width, VOCABULARY, key=keys[2])

    def __call__(self, tokens: Int[Array, " 6"]) -> Float[Array, " 16"]:
        h = jax.vmap(self.embedding)(jnp.asarray(tokens)) + self.positions.weight
        for block in self.blocks:
            h = block(h)
        return self.readout(jax.vmap(self.norm)(h).mean(axis=0))
