"""Random numbers in bulk, for samplers."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray


def bulk_key(key: PRNGKeyArray) -> PRNGKeyArray:
    """A Philox key drawn from `key`. On a CPU it is three times as fast as the default."""
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="philox4x32")


def uniform(key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "..."]:
    """In [0, 1), and in float32 whatever the default dtype, so that one key gives one result."""
    return jax.random.uniform(key, shape, jnp.float32)
