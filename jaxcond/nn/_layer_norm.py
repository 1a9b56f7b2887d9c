from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

VARIANCE_FLOOR = 1e-12


@final
class LayerNorm(eqx.Module):
    """(x − mean)/√(variance + 10⁻¹²) over the channels, at each position (Ba et al. 2016).

    It has no parameters.
    """

    def __call__(
        self, x: Float[Array, "channels *positions"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "channels *positions"]:
        centred = x - jnp.mean(x, axis=0, keepdims=True)
        variance = jnp.mean(centred**2, axis=0, keepdims=True)
        return centred * jax.lax.rsqrt(variance + VARIANCE_FLOOR)
