"""Layers that merge positions."""

from collections.abc import Sequence
from typing import final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ._spatial import per_axis, require_windows


@final
class AvgPool(eqx.Module):
    """Means over windows of `size` that do not overlap. Positions left over are dropped."""

    size: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, size: Sequence[int]):
        self.size = per_axis("size", size)

    def __call__(
        self, x: Float[Array, "channels *positions"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "channels *windows"]:
        require_windows("This AvgPool layer", jnp.shape(x), self.size)
        splits = [(n // k, k) for n, k in zip(x.shape[1:], self.size, strict=True)]
        x = x[(slice(None), *(slice(windows * k) for windows, k in splits))]
        x = x.reshape(len(x), *(n for split in splits for n in split))
        return jnp.mean(x, axis=range(2, x.ndim, 2))


@final
class GlobalAvgPool(eqx.Module):
    """Each channel's mean over all positions."""

    def __call__(
        self, x: Float[Array, "channels *positions"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, " channels"]:
        return jnp.mean(x, axis=range(1, jnp.ndim(x)))


@final
class Flatten(eqx.Module):
    """All channels and positions as one vector."""

    def __call__(
        self, x: Float[Array, "*shape"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, " features"]:
        return jnp.ravel(x)
