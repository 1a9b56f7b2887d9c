"""The kernels of a network at infinite width."""

from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from ..._device.memory import require_memory
from ..._device.precision import is_floating, working_dtype
from ..._device.sharding import on_all_devices
from ..._device.tiles import by_device
from ..._errors import InputError
from ..._input.validation import count
from ..._network.inputs import InputTable, checked_inputs
from ..._network.network import Apply, Network
from .model_reading import Reading, read_model
from .schedule import Schedule
from .tiles import fill_kernels, require_room


class Kernels(NamedTuple):
    """The two infinite-width kernels that `analytic` gives, as a named tuple.

    Each matrix has a row for each example of `x1`, and a column for each example of `x2`. All of a
    model's outputs share them.

    **Attributes:**

    - `ntk`: the tangent kernel, which governs training by gradient descent.
    - `nngp`: the covariance of an output over random initialisations. It is the kernel of the
      neural network Gaussian process (NNGP).

    **Example:**

    ```python
    import jax
    from jaxcond import nn, ntk

    x, y = ntk.examples.smooth_regression(16)
    model = nn.MLP(6, 1, width=16, depth=1, activation="erf", key=jax.random.key(0))
    kernels = ntk.analytic(model, x)
    print(kernels.ntk.shape, kernels.nngp.shape)  # (16, 16) (16, 16)
    ```
    """

    ntk: Float[Array, "n1 n2"]
    nngp: Float[Array, "n1 n2"]


def analytic(
    model: PyTree,
    x1: Float[ArrayLike, "n1 *shape"] | PyTree,
    x2: Float[ArrayLike, "n2 *shape"] | PyTree | None = None,
    *,
    trainable: PyTree | None = None,
    apply: Apply | None = None,
    tile: int | None = None,
) -> Kernels:
    """Computes the kernels that a model would have if every hidden layer were infinitely wide.

    It reads the model's code, so the model needs no special layers. An operation that no rule
    covers raises an `InputError`, which names the operation and its line.

    The rules carry two kernels through the model: the covariance K of a unit's values, and the
    tangent kernel Θ (Jacot et al. 2018). Inputs of length d start them at K = x·x′/d and Θ = 0. A
    layer that sums over m weights of variance v, and multiplies by c, gives K′ = c²·v·m·K and
    Θ′ = c²·m·K + c²·v·m·Θ. An activation φ gives K′ = E[φ(a)φ(b)] and Θ′ = E[φ′(a)φ′(b)]·Θ, where
    (a, b) is normal with covariance K.

    The distribution of each array of weights is the one that its layer declares, if the layer is
    known and the array agrees with it. Otherwise it is measured from the array. Under equinox's own
    initialisation the kernel grows with the width. Such a kernel is given to leading order, at the
    model's real widths.

    **Arguments:**

    - `model`: a module that maps one example to its outputs, or any pytree with `apply`.
    - `x1`: the N1 examples of the kernels' rows, along the leading axis. It is an array of numbers
      or of integer tokens, or a tuple or dict of such arrays.
    - `x2`: the N2 examples of their columns. The default is `x1`.
    - `trainable`: an equinox filter spec that selects the parameters. By default they are all the
      floating-point arrays. Those that it leaves out add nothing to Θ.
    - `apply`: a function `apply(model, example)`, for a model that needs state or other arguments.
      By default the model itself is called.
    - `tile`: at most `tile` × `tile` pairs of examples are computed at a time. The default is 512
      on a CPU, and 2048 on an accelerator.

    **Returns:** `Kernels`, whose matrices have shape `(N1, N2)`. They have the dtype of the inputs,
    and at least float32. If the model's output still has positions, such as pixels, each kernel is
    the mean over them.

    **Example:**

    ```python
    import equinox as eqx
    import jax
    from jaxcond import ntk


    class Gated(eqx.Module):
        up: eqx.nn.Linear
        down: eqx.nn.Linear

        def __call__(self, x):
            value, gate = jax.numpy.split(self.up(x), 2)
            return self.down(value * jax.nn.relu(gate))


    a, b, c = jax.random.split(jax.random.key(0), 3)
    model = Gated(eqx.nn.Linear(20, 128, key=a), eqx.nn.Linear(64, 1, key=b))
    print(ntk.analytic(model, jax.random.normal(c, (5, 20))).ntk.shape)  # (5, 5)
    ```
    """
    table, (rows, columns) = checked_inputs(False, x1=x1, x2=x2)
    tile = None if tile is None else count("tile", tile)
    if columns is not None and columns.shape[1:] != rows.shape[1:]:
        raise InputError(
            f"`x2` holds examples of shape {columns.shape[1:]}, but `x1` of shape "
            f"{rows.shape[1:]}. Give both the same features."
        )
    arrays = jax.tree.leaves((rows, columns) if table is None else table.examples)
    dtype = working_dtype(*filter(is_floating, arrays))
    if columns is not None and rows.dtype != columns.dtype:
        rows, columns = (x.astype(working_dtype(rows, columns)) for x in (rows, columns))
    network = Network.of(model, trainable, apply, table)
    return Limit.of(network, read_model(network, rows, dtype))(rows, columns, dtype, tile)


@final
class Limit(eqx.Module):
    """A model's infinite-width kernels as a function of examples, which can be traced."""

    numbers: list
    poison: Any
    table: InputTable | None
    schedule: Schedule = eqx.field(static=True)

    @staticmethod
    def of(network: Network, reading: Reading) -> "Limit":
        return Limit(reading.numbers, reading.poison, network.table, reading.schedule)

    def __call__(self, x1: Any, x2: Any, dtype: Any, tile: int | None = None) -> Kernels:
        rows, columns, dtype = len(x1), len(x1 if x2 is None else x2), np.dtype(dtype)
        require_memory(
            2 * rows * columns * dtype.itemsize,
            f"A pair of {rows:,} × {columns:,} kernels",
            "Pass fewer examples in `x1` or `x2` at a time.",
        )
        require_room(self.schedule, dtype)
        first, second = (None if x is None else self._arrays(x) for x in (x1, x2))
        tile = tile or by_device(cpu=512, accelerator=2048)
        with on_all_devices(first, second):
            nngp, ntk = fill_kernels(self.schedule, self.numbers, first, second, dtype, tile)
        if isinstance(self.poison, float):
            return Kernels(ntk, nngp)
        return Kernels(*(kernel + self.poison.astype(dtype) for kernel in (ntk, nngp)))

    def _arrays(self, x: Any) -> list[Array]:
        return [x] if self.table is None else jax.tree.leaves(self.table.take(x))


def missing_rule(network: Network, x: Any) -> str | None:
    """Why `analytic` is not the limit of this network's own kernel on `x`, or `None` if it is."""
    try:
        return read_model(network, x).caveat
    except InputError as error:
        return str(error)
