"""Drawing from a user's estimator in chunks, so that memory stays flat."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Protocol, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from ..._device.memory import require_memory
from ..._device.precision import full_products
from ..._device.tiles import even_size
from ..._errors import InputError
from ..._jaxpr.closures import Detached
from ..._jaxpr.compiling import filter_jit, repeated
from ..._jaxpr.random_parts import jittered, nan_where_random
from ..._jaxpr.walks import coarsest_in
from .._function import UntraceableError
from .._vectors import Layout

_CHUNK_NUMBERS, _CHUNK_SAMPLES = 2**22, 4096
_MOST_SAMPLES, _MOST_NUMBERS = 10**9, 10**12
_JITTERED_SAMPLES = 128

_nan_where_random = filter_jit(nan_where_random)


def default_chunk(size: int) -> int:
    """How many samples of `size` numbers are drawn at once."""
    return int(np.clip(_CHUNK_NUMBERS // size, 1, _CHUNK_SAMPLES))


class DerivedSamples(Protocol):
    """Samples computed from those of a `Sampler`, which a survey reads in the same way."""

    @property
    def samples(self) -> int: ...
    @property
    def dtype(self) -> np.dtype: ...
    @property
    def is_constant(self) -> Bool[np.ndarray, " size"]: ...
    @property
    def rounding(self) -> Float[np.ndarray, " size"]: ...
    def between(self, start: int, stop: int) -> Iterator[Float[np.ndarray, "chunk size"]]: ...


@final
class _Draw(eqx.Module):
    estimator: Callable[[PRNGKeyArray], PyTree]
    layout: Layout = eqx.field(static=True)
    name: str = eqx.field(static=True)

    def __call__(self, key: PRNGKeyArray) -> Array:
        return self.layout.flatten(Detached(self.estimator)(key), f"`{self.name}(key)`")


@filter_jit
def _draw_chunk(draw: _Draw, key: PRNGKeyArray, first: np.uint32, size: int) -> Array:
    numbers = jnp.arange(size, dtype=jnp.uint32) + first
    return jax.vmap(lambda number: draw(jax.random.fold_in(key, number)))(numbers)


@filter_jit
def _roundings(draw: _Draw, key: PRNGKeyArray, size: int) -> Array:
    return jax.vmap(lambda key: jittered(draw, key) - draw(key))(jax.random.split(key, size))


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Sampler:
    """Sample i comes from `fold_in(key, i)`, so results do not depend on the chunk's size."""

    draw: _Draw
    key: PRNGKeyArray
    samples: int
    chunk: int
    dtype: np.dtype

    @staticmethod
    def of(
        estimator: Callable[[PRNGKeyArray], PyTree],
        layout: Layout,
        key: PRNGKeyArray,
        samples: int,
        chunk: int | None,
        name: str = "estimator",
    ) -> "Sampler":
        if samples > _MOST_SAMPLES or samples * layout.size > _MOST_NUMBERS:
            raise InputError(
                f"{samples:,} `samples` of {layout.size:,} numbers are too many. The limits are "
                f"{_MOST_SAMPLES:.0e} samples and {_MOST_NUMBERS:.0e} numbers in all."
            )
        most = chunk or default_chunk(layout.size)
        chunk, draw = even_size(math.ceil(samples / 2), most), _Draw(estimator, layout, name)
        require_memory(
            32 * chunk * (layout.size + 8),
            f"Drawing {chunk:,} samples at once",
            "Lower `chunk`.",
            on_host=True,
        )
        try:
            traced = jax.make_jaxpr(draw)(key)
        except jax.errors.JAXTypeError as error:
            raise UntraceableError.of(name, error) from error
        return Sampler(draw, key, samples, chunk, coarsest_in(traced.jaxpr.eqns))

    def between(self, start: int, stop: int) -> Iterator[Float[np.ndarray, "chunk size"]]:
        for first in range(start, stop, self.chunk):
            with full_products(), repeated(self.samples / self.chunk):
                samples = _draw_chunk(self.draw, self.key, np.uint32(first), self.chunk)
            yield np.asarray(samples)[: stop - first]

    @functools.cached_property
    def is_constant(self) -> Bool[np.ndarray, " size"]:
        """Where the estimator's program shows that no key can change the value."""
        return ~np.isnan(np.asarray(_nan_where_random(self.draw, self.key)))

    @functools.cached_property
    def rounding(self) -> Float[np.ndarray, " size"]:
        """How far one rounding in the terms of each sum moves a sample."""
        with full_products():
            changes = _roundings(self.draw, self.key, min(self.chunk, _JITTERED_SAMPLES))
        changes = np.sort(np.nan_to_num(np.abs(np.asarray(changes, np.float64)), posinf=0), axis=0)
        # Not the largest, which may come from a discrete choice that the jitter flipped.
        return changes[-min(2, len(changes))]


Source = Sampler | DerivedSamples
