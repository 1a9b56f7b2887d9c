"""A network's first-order expansion in its parameters, as a model of its own."""

from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree, UInt8

from .._device.precision import is_floating, on_device
from .network import Apply, Network


@final
class _Bytes(eqx.Module):
    """A floating array that no filter takes for a parameter.

    Behind `stop_gradient`, weight decay would still shrink it. In a static field, each new value
    would compile again.
    """

    data: UInt8[Array, "..."]
    dtype: np.dtype = eqx.field(static=True)

    @staticmethod
    def of(array: Array) -> "_Bytes":
        return _Bytes(jax.lax.bitcast_convert_type(array, jnp.uint8), array.dtype)

    def array(self, casts: dict[np.dtype, np.dtype]) -> Array:
        values = jax.lax.bitcast_convert_type(self.data, self.dtype)
        return values.astype(casts.get(self.dtype, self.dtype))


def _is_bytes(node: Any) -> bool:
    return isinstance(node, _Bytes)


@final
class Linearized(eqx.Module):
    """A model's first-order expansion in its parameters, which `linearize` makes.

    It is an equinox module, which you call and train like any other. For an input x it computes
    f(x; θ₀) + J(x; θ₀)·(θ − θ₀). Here f is the original model, θ₀ its parameters when it was
    linearised, and J its Jacobian there.

    **Attributes:**

    - `parameters`: θ, a pytree that starts at θ₀. These are the module's only floating-point
      arrays, so gradients and weight decay reach nothing else.

    **Example:**

    ```python
    import jax
    from jaxcond import nn, ntk

    x, y = ntk.examples.smooth_regression(16)
    model = nn.MLP(6, 1, width=16, depth=1, activation="erf", key=jax.random.key(0))
    linear = ntk.linearize(model)
    print(linear.parameters.layers[0].weight.shape, linear(x[0]).shape)  # (16, 6) (1,)
    ```
    """

    parameters: PyTree
    _anchor: Network

    def __call__(self, x: Array, *, key: PRNGKeyArray | None = None) -> Array:
        # A model cast to another precision takes its anchor along.
        pairs = zip(
            jax.tree.leaves(self._anchor.parameters, is_leaf=_is_bytes),
            jax.tree.leaves(self.parameters),
            strict=True,
        )
        casts = {old.dtype: jnp.result_type(new) for old, new in pairs}
        anchor = jax.tree.map(
            lambda node: node.array(casts) if _is_bytes(node) else node,
            self._anchor,
            is_leaf=_is_bytes,
        )
        moved = jax.tree.map(lambda new, old: new - old, self.parameters, anchor.parameters)
        output, change = jax.jvp(lambda at: anchor.at(at)(x), (anchor.parameters,), (moved,))
        return output + change


def linearize(
    model: PyTree,
    *,
    trainable: PyTree | None = None,
    apply: Apply | None = None,
    batched: bool = False,
) -> Linearized:
    """Makes a model's first-order expansion around its present parameters (Lee et al. 2019).

    The expansion starts equal to the model. However you train it, its tangent kernel stays the one
    that the model has now. The model must have forward-mode derivatives, which `jax.custom_vjp`
    does not give.

    **Arguments:**

    - `model`: the model to expand.
    - `trainable`: an equinox filter spec that selects the parameters. By default they are all the
      floating-point arrays. Those that it leaves out stay fixed.
    - `apply`: a function `apply(model, example)`, for a model that needs state or other arguments.
      By default the model itself is called.
    - `batched`: whether the model maps a whole batch. It is accepted as in `check`, and changes
      nothing: the expansion always takes what the model takes.

    **Returns:** a `Linearized` model.

    **Example:**

    ```python
    import jax
    import numpy as np
    from jaxcond import nn, ntk

    x, y = ntk.examples.smooth_regression(16)
    model = nn.MLP(6, 1, width=16, depth=1, activation="erf", key=jax.random.key(0))
    linear = ntk.linearize(model)
    print(np.allclose(linear(x[0]), model(x[0]), atol=1e-5))  # True
    ```
    """
    network = on_device(Network.of(model, trainable, apply))
    anchor = jax.tree.map(lambda leaf: _Bytes.of(leaf) if is_floating(leaf) else leaf, network)
    return Linearized(network.parameters, anchor)
