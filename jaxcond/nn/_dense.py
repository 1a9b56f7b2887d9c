from typing import final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._errors import InputError
from .._input.validation import count, positive
from ._scaling import B_STD, W_STD, Scaling


@final
class Dense(eqx.Module):
    """A fully connected layer, scaled as in the theory of wide networks.

    It maps one example x of shape `(in_size,)` to w_std·Wx/√in_size + b_std·b, of shape
    `(out_size,)`. The entries of W and b are drawn from a standard normal. Use `jax.vmap` for a
    batch.

    **Arguments:**

    - `in_size`, `out_size`: the lengths of the input and of the output.
    - `w_std`, `b_std`: the scales of the weights and of the bias, by default √2 and 0.1. With
      `b_std=0` there is no bias.
    - `parameterization`: where those factors go. `"ntk"`, the default, applies them in the forward
      pass, so that the tangent kernel has a limit as the network widens. `"standard"` puts them
      into the initial values. That is the same function, but its kernel grows with the width.
    - `stored_scale`: a factor on the stored parameters, by default 1. The forward pass divides it
      out again, so it changes the gradients and not the function.
    - `output_scale`: a factor on the layer's output, by default 1.
    - `key`: the random key that draws the parameters.

    **Attributes:**

    - `weight`: the stored weights, of shape `(out_size, in_size)`.
    - `bias`: the stored bias, of shape `(out_size,)`, or `None`.
    - `in_size`, `out_size`: as given.
    - `scaling`: internal.

    **Example:**

    ```python
    import jax
    import jax.numpy as jnp
    from jaxcond import nn

    layer = nn.Dense(6, 16, key=jax.random.key(0))
    print(layer(jnp.ones(6)).shape, layer.weight.shape)  # (16,) (16, 6)
    ```
    """

    weight: Float[Array, "out in"]
    bias: Float[Array, " out"] | None
    scaling: Scaling = eqx.field(static=True)

    def __init__(
        self,
        in_size: int,
        out_size: int,
        *,
        w_std: float = W_STD,
        b_std: float = B_STD,
        parameterization: str = "ntk",
        stored_scale: float = 1.0,
        output_scale: float = 1.0,
        key: PRNGKeyArray,
    ):
        shape = count("out_size", out_size), count("in_size", in_size)
        self.scaling = Scaling.of(parameterization, shape[1], w_std, b_std).rescaled(
            positive("stored_scale", stored_scale), positive("output_scale", output_scale)
        )
        self.weight, self.bias = self.scaling.draw(shape, key)

    @property
    def in_size(self) -> int:
        return self.weight.shape[-1]

    @property
    def out_size(self) -> int:
        return self.weight.shape[-2]

    def __call__(
        self, x: Float[Array, " in"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, " out"]:
        if jnp.shape(x) != (self.in_size,):
            raise InputError(
                f"A Dense layer takes one example of shape ({self.in_size},), not {jnp.shape(x)}. "
                "Match `in_size` to the data, and use `jax.vmap` for a batch."
            )
        output = self.scaling.weight_gain * (self.weight @ x)
        return output if self.bias is None else output + self.scaling.bias_gain * self.bias
