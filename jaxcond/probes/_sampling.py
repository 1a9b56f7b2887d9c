"""Drawing from a user's estimator in chunks, so that memory stays flat."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from .._closures import Detached
from .._precision import full_products
from .._tiles import even_size
from ._vectors import Layout

_CHUNK_NUMBERS, _CHUNK_SAMPLES = 2**22, 4096


@final
class _Draw(eqx.Module):
    estimator: Callable[[PRNGKeyArray], PyTree]
    layout: Layout = eqx.field(static=True)

    def __call__(self, key: PRNGKeyArray) -> Array:
        return self.layout.flatten(Detached(self.estimator)(key), "`estimator(key)`")


@eqx.filter_jit
def _draw_chunk(draw: _Draw, key: PRNGKeyArray, first: np.uint32, size: int) -> Array:
    numbers = jnp.arange(size, dtype=jnp.uint32) + first
    return jax.vmap(lambda number: draw(jax.random.fold_in(key, number)))(numbers)


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Sampler:
    """Sample i comes from `fold_in(key, i)`, so results do not depend on the chunk's size."""

    draw: _Draw
    key: PRNGKeyArray
    chunk: int

    @staticmethod
    def of(
        estimator: Callable[[PRNGKeyArray], PyTree],
        layout: Layout,
        key: PRNGKeyArray,
        samples: int,
        chunk: int | None,
    ) -> "Sampler":
        most = chunk or int(np.clip(_CHUNK_NUMBERS // layout.size, 1, _CHUNK_SAMPLES))
        return Sampler(_Draw(estimator, layout), key, even_size(math.ceil(samples / 2), most))

    def between(self, start: int, stop: int) -> Iterator[Float[np.ndarray, "chunk size"]]:
        for first in range(start, stop, self.chunk):
            with full_products():
                samples = _draw_chunk(self.draw, self.key, np.uint32(first), self.chunk)
            yield np.asarray(samples)[: stop - first]

    def ignores_key(self) -> bool:
        try:
            jax.eval_shape(jax.vmap(self.draw, out_axes=None), self.key[None])
        except ValueError:
            return False
        return True
