"""Layers that merge positions."""

from collections.abc import Sequence
from typing import final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ._spatial import per_axis, require_windows


@final
class AvgPool(eqx.Module):
    """A layer that takes the mean over windows that do not overlap.

    It maps one example of shape `(channels, *positions)` to `(channels, *windows)`. Positions that
    do not fill a window are dropped.

    **Arguments:**

    - `size`: the window, with one entry for each spatial axis, such as `(2,)` for sequences or
      `(2, 2)` for images.

    **Example:**

    ```python
    import jax.numpy as jnp
    from jaxcond import nn

    sequence = jnp.array([[1.0, 3.0, 5.0, 7.0, 9.0]])
    print(nn.AvgPool((2,))(sequence))  # [[2. 6.]]
    ```
    """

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
    """A layer that takes each channel's mean over all positions.

    It maps one example of shape `(channels, *positions)` to `(channels,)`, and takes no arguments.

    **Example:**

    ```python
    import jax.numpy as jnp
    from jaxcond import nn

    print(nn.GlobalAvgPool()(jnp.ones((3, 8, 8))).shape)  # (3,)
    ```
    """

    def __call__(
        self, x: Float[Array, "channels *positions"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, " channels"]:
        return jnp.mean(x, axis=range(1, jnp.ndim(x)))


@final
class Flatten(eqx.Module):
    """A layer that joins all channels and positions of one example into one vector.

    It takes no arguments.

    **Example:**

    ```python
    import jax.numpy as jnp
    from jaxcond import nn

    print(nn.Flatten()(jnp.ones((3, 8, 8))).shape)  # (192,)
    ```
    """

    def __call__(
        self, x: Float[Array, "*shape"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, " features"]:
        return jnp.ravel(x)
