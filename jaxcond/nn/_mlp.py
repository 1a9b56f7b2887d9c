import itertools
from typing import final

import equinox as eqx
import jax
from jaxtyping import Array, Float, PRNGKeyArray

from .._input.validation import count, one_of, random_key
from ._activation import Activation, Elementwise
from ._dense import Dense
from ._scaling import B_STD, W_STD, require_room

_MOST_LAYERS = 2000


@final
class MLP(eqx.Module):
    """A fully connected network, made of `Dense` and `Activation` layers in turn.

    It maps one example of shape `(in_size,)` to `(out_size,)`. No activation follows the last
    layer.

    **Arguments:**

    - `in_size`, `out_size`: the lengths of the input and of the output.
    - `width`: the number of units in each hidden layer.
    - `depth`: the number of hidden layers, from 0 to 2000.
    - `activation`: a name that `Activation` knows, or an elementwise function. The default is
      `"relu"`.
    - `w_std`, `b_std`: the scales of each layer's weights and bias, by default √2 and 0.1. With
      `b_std=0` there are no biases.
    - `parameterization`: `"ntk"`, the default, or `"standard"`, as in `Dense`. Or `"mup"`, which is
      explained below.
    - `key`: the random key that draws the parameters.

    `"mup"` is the `"ntk"` network with its output and its stored parameters divided by √width. Its
    kernel starts the same, so one learning rate suits all widths. But the kernel keeps moving,
    however wide the network is. This is muP for SGD and momentum only: under Adam, the features
    move more as the network widens. For muP under Adam or any other entrywise optimizer, on any
    model, use `scaling.parameterize`.

    **Attributes:**

    - `layers`: a tuple of the layers. The `Dense` ones are `layers[0]`, `layers[2]` and so on, and
      reports call them by these names.

    **Example:**

    ```python
    import jax
    import jax.numpy as jnp
    from jaxcond import nn

    model = nn.MLP(6, 1, width=16, depth=1, activation="erf", key=jax.random.key(0))
    print(jax.vmap(model)(jnp.ones((16, 6))).shape)  # (16, 1)
    ```
    """

    layers: tuple[Dense | Activation, ...]

    def __init__(
        self,
        in_size: int,
        out_size: int,
        width: int,
        depth: int,
        *,
        activation: str | Elementwise = "relu",
        w_std: float = W_STD,
        b_std: float = B_STD,
        parameterization: str = "ntk",
        key: PRNGKeyArray,
    ):
        width, depth = count("width", width), count("depth", depth, least=0, most=_MOST_LAYERS)
        require_room((depth - 1) * width**2)
        is_mup = one_of("parameterization", parameterization, ("ntk", "standard", "mup")) == "mup"
        shrink = width**-0.5 if is_mup else 1.0
        nonlinearity = Activation(activation)
        keys = jax.random.split(random_key(key), depth + 1)
        layers = []
        for index, sizes in enumerate(itertools.pairwise([in_size, *[width] * depth, out_size])):
            dense = Dense(
                *sizes,
                w_std=w_std,
                b_std=b_std,
                parameterization="ntk" if is_mup else parameterization,
                stored_scale=shrink,
                output_scale=shrink if index == depth else 1.0,
                key=keys[index],
            )
            layers += [dense, nonlinearity]
        self.layers = tuple(layers[:-1])

    def __call__(
        self, x: Float[Array, " in"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, " out"]:
        for layer in self.layers:
            x = layer(x)
        return x
