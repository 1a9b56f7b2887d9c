from collections.abc import Callable, Sequence
from typing import final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._errors import InputError


@final
class Residual(eqx.Module):
    """x + block(x) (He et al. 2016). A list of layers is taken as their `Sequential`."""

    block: Callable[..., Array]

    def __init__(self, block: Callable[..., Array] | Sequence[Callable[..., Array]]):
        self.block = block if callable(block) else eqx.nn.Sequential(block)

    def __call__(
        self, x: Float[Array, "*shape"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*shape"]:
        change = self.block(x) if key is None else self.block(x, key=key)
        if jnp.shape(change) != jnp.shape(x):
            raise InputError(
                f"The `block` of a Residual layer turns shape {jnp.shape(x)} into "
                f"{jnp.shape(change)}. It must keep the channels and the positions."
            )
        return x + change
