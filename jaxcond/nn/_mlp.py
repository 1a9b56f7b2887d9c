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
    """`depth` hidden layers of `width` units. `layers` alternates `Dense` and `Activation`.

    `parameterization` is `"ntk"` or `"standard"`, as in `Dense`, or `"mup"`: the `"ntk"` network
    with its output and its stored parameters divided by √width. Its kernel starts the same, so one
    learning rate suits all widths, but it keeps moving however wide the network is. This is muP for
    SGD and momentum only. Under Adam its features move more as it widens. For muP under Adam or any
    other entrywise optimizer, on this or any other model, use `scaling.parameterize`.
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
