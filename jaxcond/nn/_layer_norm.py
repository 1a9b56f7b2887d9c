from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

VARIANCE_FLOOR = 1e-12


@final
class LayerNorm(eqx.Module):
    """A layer that gives the channels mean 0 and variance 1 at each position (Ba et al. 2016).

    It maps one example x of shape `(channels, *positions)` to (x − mean)/√(variance + 10⁻¹²), of
    the same shape. It takes no arguments and has no parameters.

    **Example:**

    ```python
    import jax.numpy as jnp
    from jaxcond import nn

    normalised = nn.LayerNorm()(jnp.array([1.0, 5.0]))
    print(normalised.round(3))  # [-1.  1.]
    ```
    """

    def __call__(
        self, x: Float[Array, "channels *positions"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "channels *positions"]:
        centred = x - jnp.mean(x, axis=0, keepdims=True)
        variance = jnp.mean(centred**2, axis=0, keepdims=True)
        return centred * jax.lax.rsqrt(variance + VARIANCE_FLOOR)
