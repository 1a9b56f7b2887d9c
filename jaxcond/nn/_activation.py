from collections.abc import Callable
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._input.validation import one_of

Elementwise = Callable[[Array], Array]


def _exact_gelu(x: Array) -> Array:
    return jax.nn.gelu(x, approximate=False)


def _identity(x: Array) -> Array:
    return x


NAMED: dict[str, Elementwise] = {
    "relu": jax.nn.relu,
    "leaky_relu": jax.nn.leaky_relu,
    "abs": jnp.abs,
    "erf": jax.scipy.special.erf,
    "gelu": _exact_gelu,
    "sin": jnp.sin,
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "softplus": jax.nn.softplus,
    "silu": jax.nn.silu,
    "elu": jax.nn.elu,
    "identity": _identity,
}


@final
class Activation(eqx.Module):
    """A layer that applies one function to each entry of an array of any shape.

    **Arguments:**

    - `name_or_function`: an elementwise function, or one of these names: `"relu"`, `"leaky_relu"`
      (slope 0.01), `"abs"`, `"erf"`, `"gelu"` (the exact one), `"sin"`, `"tanh"`, `"sigmoid"`,
      `"softplus"`, `"silu"`, `"elu"` and `"identity"`.

    **Attributes:**

    - `function`: the function that is applied.
    - `name`: its name in the list above, or `None` for any other function.

    **Example:**

    ```python
    import jax.numpy as jnp
    from jaxcond import nn

    print(nn.Activation("relu")(jnp.array([-1.0, 2.0])))  # [0. 2.]
    print(nn.Activation(jnp.tanh).name)  # tanh
    ```
    """

    function: Elementwise = eqx.field(static=True)
    name: str | None = eqx.field(static=True)

    def __init__(self, name_or_function: str | Elementwise):
        if callable(name_or_function):
            self.function = name_or_function
        else:
            self.function = NAMED[one_of("activation", name_or_function, NAMED)]
        self.name = next((name for name, known in NAMED.items() if known is self.function), None)

    def __call__(
        self, x: Float[Array, "*shape"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*shape"]:
        return self.function(x)
