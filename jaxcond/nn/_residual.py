from collections.abc import Callable, Sequence
from typing import final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._errors import InputError


@final
class Residual(eqx.Module):
    """A layer with a skip connection, which computes x + block(x) (He et al. 2016).

    **Arguments:**

    - `block`: a layer, or a list of layers that are applied in turn. Its output must have the shape
      of its input. A `key` that is passed in a call is passed on to it.

    **Example:**

    ```python
    import jax
    import jax.numpy as jnp
    from jaxcond import nn

    layer = nn.Residual([nn.Activation("relu"), nn.Dense(16, 16, key=jax.random.key(0))])
    print(layer(jnp.ones(16)).shape)  # (16,)
    ```
    """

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
