import math
from collections.abc import Sequence
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._errors import InputError
from .._input.validation import count, one_of
from ._scaling import B_STD, W_STD, Scaling
from ._spatial import per_axis, require_windows


@final
class Conv(eqx.Module):
    """A convolution, with the same scaling of its weights as `Dense`.

    It maps one example of shape `(in_channels, *positions)` to `(out_channels, *new_positions)`. It
    acts as a `Dense` layer on every window, so its fan-in is `in_channels` times the number of
    positions in a window.

    **Arguments:**

    - `in_channels`, `out_channels`: the numbers of channels before and after the layer.
    - `kernel_size`: the window, with one entry for each spatial axis, such as `(3,)` for sequences
      or `(3, 3)` for images.
    - `stride`: the distance between windows. Give one number for all axes, or one for each. The
      default is 1.
    - `padding`: `"same"`, the default, pads with zeros so that an axis has ⌈length/stride⌉ outputs.
      `"circular"` pads by as much, but wraps around. `"valid"` does not pad.
    - `w_std`, `b_std`: the scales of the weights and of the bias, by default √2 and 0.1. With
      `b_std=0` there is no bias.
    - `parameterization`: `"ntk"`, the default, or `"standard"`, as in `Dense`.
    - `key`: the random key that draws the parameters.

    **Attributes:**

    - `weight`: the stored weights, of shape `(out_channels, in_channels, *kernel_size)`.
    - `bias`: the stored bias, of shape `(out_channels,)`, or `None`.
    - `in_channels`, `out_channels`, `kernel_size`, `stride`, `padding`: as given, but `stride` is
      always a tuple.
    - `scaling`: internal.

    **Example:**

    ```python
    import jax
    import jax.numpy as jnp
    from jaxcond import nn

    layer = nn.Conv(3, 16, (3, 3), stride=2, key=jax.random.key(0))
    print(layer(jnp.ones((3, 8, 8))).shape)  # (16, 4, 4)
    ```
    """

    weight: Float[Array, "out in *window"]
    bias: Float[Array, " out"] | None
    scaling: Scaling = eqx.field(static=True)
    kernel_size: tuple[int, ...] = eqx.field(static=True)
    stride: tuple[int, ...] = eqx.field(static=True)
    padding: str = eqx.field(static=True)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sequence[int],
        *,
        stride: int | Sequence[int] = 1,
        padding: str = "same",
        w_std: float = W_STD,
        b_std: float = B_STD,
        parameterization: str = "ntk",
        key: PRNGKeyArray,
    ):
        self.kernel_size = window = per_axis("kernel_size", kernel_size)
        self.stride = per_axis("stride", stride if np.ndim(stride) else [stride] * len(window))
        if len(self.stride) != len(window):
            raise InputError(
                f"`stride` needs one entry per axis of `kernel_size` {window}, not {stride!r}."
            )
        self.padding = one_of("padding", padding, ("same", "valid", "circular"))
        shape = count("out_channels", out_channels), count("in_channels", in_channels), *window
        self.scaling = Scaling.of(parameterization, math.prod(shape[1:]), w_std, b_std)
        self.weight, self.bias = self.scaling.draw(shape, key)

    @property
    def in_channels(self) -> int:
        return self.weight.shape[-1 - len(self.kernel_size)]

    @property
    def out_channels(self) -> int:
        return self.weight.shape[-2 - len(self.kernel_size)]

    def __call__(
        self, x: Float[Array, "in *positions"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "out *new_positions"]:
        shape, window, is_valid = jnp.shape(x), self.kernel_size, self.padding == "valid"
        require_windows("This Conv layer", shape, window if is_valid else (1,) * len(window))
        if shape[0] != self.in_channels:
            raise InputError(
                f"A Conv layer with {self.in_channels} input channels got an example of shape "
                f"{shape}. Put channels first, and match `in_channels` to the data."
            )
        dtype = jnp.result_type(x, self.weight)
        pads = jax.lax.padtype_to_pads(
            shape[1:], window, self.stride, "VALID" if is_valid else "SAME"
        )
        if self.padding == "circular":
            x, pads = jnp.pad(x, [(0, 0), *pads], mode="wrap"), [(0, 0)] * len(window)
        sums = jax.lax.conv_general_dilated(
            jnp.asarray(x, dtype)[None], jnp.asarray(self.weight, dtype), self.stride, pads
        )
        output = self.scaling.weight_gain * sums[0]
        if self.bias is None:
            return output
        return output + self.scaling.bias_gain * self.bias.reshape(-1, *[1] * len(window))
