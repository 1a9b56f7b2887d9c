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
    """The tangent kernel of each output, and that output's covariance over initialisations."""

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
    """The infinite-width kernels of a model, read from its code.

    Every hidden layer is taken to be wide. From K = x·x′/d and Θ = 0 (Jacot et al. 2018), m
    weights of variance v, times c, give K′ = c²·v·m·K and Θ′ = c²·m·K + c²·v·m·Θ. An activation
    gives K′ = E[φ(u)φ(v)] and Θ′ = E[φ′(u)φ′(v)]·Θ, with (u, v) normal of covariance K. A kernel
    that grows with width, as under stock initialisation, is given to leading order at the real
    widths. The law of each array of weights is that of its layer, if the layer is known and the
    array agrees with it, and is otherwise measured.

    An operation that no rule covers raises an `InputError` that names it and its line.

    **Arguments:**

    - `model`: a module that maps one example to its outputs, or any pytree with `apply`.
    - `x1`: the examples of the rows: an array of numbers or of integer tokens, or a tuple or dict
      of arrays, each with a leading axis of examples.
    - `x2`: the examples of the columns; by default `x1`.
    - `trainable`: an equinox filter spec. Parameters that it leaves out add nothing to Θ.
    - `apply`: `apply(model, example)`, where the model is not simply called.
    - `tile`: at most `tile` × `tile` pairs are computed at a time. The default suits the device.

    **Returns:**

    `Kernels`, in the dtype of the inputs and at least float32. If the output still has positions,
    each is the mean of their own kernels.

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
