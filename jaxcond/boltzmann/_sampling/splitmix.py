"""SplitMix64 (Steele, Lea and Flood 2014), for chains that run where 64-bit integers are on.

JAX's own generators take longer than the rest of a sweep on a sparse graph, to run and to compile.
"""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

_STRIDE = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = ((30, np.uint64(0xBF58476D1CE4E5B9)), (27, np.uint64(0x94D049BB133111EB)))
_KEPT_BITS = 23


def split_mix(
    seed: np.uint64, block: Int[Array, ""], shape: tuple[int, ...]
) -> Float[Array, "..."]:
    """That `block` of the seed's sequence, as float32 numbers strictly between 0 and 1."""
    size = math.prod(shape)
    places = block.astype(jnp.uint64) * size + jnp.arange(1, size + 1, dtype=jnp.uint64)
    bits = seed + _STRIDE * places.reshape(shape)
    for shift, factor in _ROUNDS:
        bits = (bits ^ (bits >> shift)) * factor
    # The generator's last shift changes only lower bits than these.
    kept = (bits >> (64 - _KEPT_BITS)).astype(jnp.int32).astype(jnp.float32)
    return (kept + 0.5) / 2**_KEPT_BITS
