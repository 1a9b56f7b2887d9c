"""Both kernels of any architecture, averaged over random networks."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from ..._device.memory import require_memory
from ..._device.precision import full_products
from ..._errors import InputError
from ..._input.validation import count, random_key
from ..._jaxpr.compiling import filter_jit, jit
from ..._network.batched import Batched
from ..._network.inputs import checked_inputs
from ..._network.network import Apply, Network
from .empirical import kernel_of

_MOST_SAMPLES = 10**6


class SampledKernels(NamedTuple):
    """The kernels that `monte_carlo` estimates, as a named tuple.

    Each matrix has a row for each example of `x1`, and a column for each example of `x2`.

    **Attributes:**

    - `ntk`: the mean of the networks' tangent kernels.
    - `nngp`: the mean of the products f(x₁)·f(x₂) of their outputs.
    - `ntk_error`, `nngp_error`: the standard error of each entry. It measures the sampling, and not
      the distance from this width to an infinite one.

    **Example:**

    ```python
    import jax
    from jaxcond import nn, ntk


    def make_model(key):
        return nn.MLP(6, 1, width=16, depth=1, activation="erf", key=key)


    x, y = ntk.examples.smooth_regression(16)
    sampled = ntk.monte_carlo(make_model, x, samples=8, key=jax.random.key(0))
    print(sampled.ntk_error[0, 0] < sampled.ntk[0, 0])  # True
    ```
    """

    ntk: Float[Array, "n1 n2"]
    nngp: Float[Array, "n1 n2"]
    ntk_error: Float[Array, "n1 n2"]
    nngp_error: Float[Array, "n1 n2"]


def monte_carlo(
    make_model: Callable[[PRNGKeyArray], PyTree],
    x1: PyTree,
    x2: PyTree | None = None,
    *,
    samples: int,
    key: PRNGKeyArray,
    trainable: PyTree | None = None,
    apply: Apply | None = None,
    batched: bool = False,
) -> SampledKernels:
    """Estimates the tangent and NNGP kernels of any model, by averaging over random networks.

    Use it on wide networks where `analytic` has no rule. The NNGP kernel is the mean of
    f(x₁)·f(x₂), for the outputs f. Both kernels are also averaged over the outputs, as those of
    `analytic` are. Only one network is held in memory at a time.

    **Arguments:**

    - `make_model`: a function `make_model(key)` that returns a new model.
    - `x1`: the N1 examples of the kernel's rows, along the leading axis. It may be a tuple or dict
      of such arrays.
    - `x2`: the N2 examples of its columns. The default is `x1`.
    - `samples`: the number of networks, from 2 to a million.
    - `key`: the random key from which the networks are drawn.
    - `trainable`: an equinox filter spec that selects the parameters. By default they are all the
      floating-point arrays.
    - `apply`: a function `apply(model, example)`, for a model that needs state or other arguments.
      By default the model itself is called.
    - `batched`: whether the model, or `apply`, maps a whole batch at once, as under batch norm.
      `x1` and `x2` are then one batch each. The default is `False`.

    **Returns:** `SampledKernels`, whose matrices have shape `(N1, N2)`.

    **Example:**

    ```python
    import jax
    from jaxcond import nn, ntk


    def make_model(key):
        return nn.MLP(6, 1, width=16, depth=1, activation="erf", key=key)


    x, y = ntk.examples.smooth_regression(16)
    sampled = ntk.monte_carlo(make_model, x, samples=8, key=jax.random.key(0))
    print(sampled.ntk.shape, sampled.nngp.shape)  # (16, 16) (16, 16)
    ```
    """
    if isinstance(make_model, eqx.Module) or not callable(make_model):
        raise InputError(
            "`make_model` must be a function from a key to a new model, as in "
            "`lambda key: nn.MLP(3, 1, 256, 2, key=key)`."
        )
    samples = count("samples", samples, least=2, most=_MOST_SAMPLES)
    table, inputs = checked_inputs(batched, x1=x1, x2=x2)
    x1, x2 = jax.tree.map(jnp.asarray, inputs)
    shape = len(x1), len(x1 if x2 is None else x2)
    require_memory(
        10 * shape[0] * shape[1] * jnp.result_type(float).itemsize,
        f"Sampling kernels of {shape[0]:,} × {shape[1]:,} entries",
        "Pass fewer examples in `x1` or `x2` at a time.",
    )
    draws = (
        _draw(Network.of(make_model(one), trainable, apply, table), x1, x2)
        for one in jax.random.split(random_key(key), samples)
    )
    mean = next(draws)
    squares = jnp.zeros_like(mean)
    for seen, draw in enumerate(draws, 2):
        # Waiting keeps queued networks from piling up in memory.
        mean, squares = jax.block_until_ready(_include(mean, squares, draw, seen))
    return SampledKernels(*mean, *jnp.sqrt(squares / (samples * (samples - 1.0))))


@filter_jit
def _draw(network: Network, x1: Array, x2: Array | None) -> Float[Array, "2 n1 n2"]:
    ntk = kernel_of(network, x1, x2, outputs="mean")

    def outputs(x: Array) -> Array:
        return Batched(network, x).outputs().reshape(len(x), -1).astype(ntk.dtype)

    with full_products():
        left = outputs(x1)
        nngp = jnp.inner(left, left if x2 is None else outputs(x2)) / left.shape[1]
    return jnp.stack([ntk, nngp])


@jit
def _include(mean: Array, squares: Array, draw: Array, seen: int) -> tuple[Array, Array]:
    """Welford's update of a mean, and of the sum of squared distances from it."""
    gap = draw - mean
    return mean + gap / seen, squares + gap**2 * (1 - 1 / seen)
