"""Watching a training loop that is the user's own."""

import math
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree
from scipy import linalg

from ..._device.precision import epsilon, full_products, on_device, to_float64
from ..._errors import InputError
from ..._input.validation import count, examples, positive
from ..._jaxpr.compiling import filter_jit
from ..._jaxpr.walks import equations
from ..._network.batched import Batched
from ..._network.checkpoints import at_checkpoint, private_copy
from ..._network.network import Apply, Network
from ..._network.room import require_model_room
from ..._network.widened import network_on_device
from ...report import Report
from .._finite.empirical import kernel_of
from .._finite.layer_kernels import layer_kernels, layers_of
from .drift import LAYER_EXAMPLES, relative_change, worst_change
from .monitor_results import MonitorRecord, monitor_report

_MOST_ROWS = 8192


class _Snapshot(NamedTuple):
    """A checkpoint's outputs beside the linearisation's, and its kernel, whole and by layer."""

    outputs: Float[Any, "examples outputs"]
    linearized_movement: Float[Any, "examples outputs"]
    kernel: Float[Any, "rows rows"]
    layers: list[Float[Any, "sample sample"]]


@filter_jit
def _snapshot(first: Network, network: Network, x: Array) -> _Snapshot:
    with full_products():
        change = jax.tree.map(jnp.subtract, network.parameters, first.parameters)
        outputs = Batched(network, x).outputs().reshape(len(x), -1)
        movement = Batched(first, x).push(change).reshape(outputs.shape)
        layers = layer_kernels(network, x[:: -(-len(x) // LAYER_EXAMPLES)])
        return _Snapshot(outputs, movement, kernel_of(network, x), list(layers.values()))


@final
class Monitor:
    """Watches your own training loop, and says when the run leaves its linearisation.

    Build it before training, call `record` now and then, and call `report` at any time. Each record
    compares the outputs f(θ) with the linearisation f(θ₀) + J(θ − θ₀), where θ₀ is the initial
    parameters and J the Jacobian there. It also measures the tangent kernel.

    A monitor needs only checkpoints, and knows nothing of the optimizer. It keeps one copy of the
    initial parameters, their kernel, and a few numbers for each record.

    **Arguments:**

    - `model`: the model before training. It maps one example to its outputs.
    - `x`: a few examples to measure on, such as 64, with one in each row. It may be a tuple or dict
      of such arrays. They need not be training examples. Examples × outputs may be at most 8192.
    - `y`: their targets or class numbers, which are used only for `details.alignments`. By default
      there are none.
    - `trainable`: an equinox filter spec that selects the parameters. By default they are all the
      floating-point arrays.
    - `apply`: a function `apply(model, example)`, for a model that needs state or other arguments.
      By default the model itself is called.
    - `batched`: whether the model, or `apply`, maps a whole batch at once, as under batch norm. The
      default is `False`.

    **Example:**

    ```python
    import jax
    from jaxcond import nn, ntk

    x, y = ntk.examples.smooth_regression(16)
    model = nn.MLP(6, 1, width=16, depth=1, activation="erf", key=jax.random.key(0))
    monitor = ntk.Monitor(model, x, y)
    trained = jax.tree.map(lambda weight: 1.5 * weight, model)
    monitor.record(100, trained)
    report = monitor.report()
    print(report.verdict, report.details.left_at)  # breaks 100
    ```
    """

    def __init__(
        self,
        model: PyTree,
        x: PyTree,
        y: ArrayLike | None = None,
        *,
        trainable: PyTree | None = None,
        apply: Apply | None = None,
        batched: bool = False,
    ):
        network, (inputs,) = network_on_device(model, trainable, apply, batched, x=x)
        require_model_room(network.parameters)
        if (rows := network.kernel_rows("x", inputs)) > _MOST_ROWS:
            raise InputError(
                f"`x` gives {rows:,} outputs, and a monitor takes {_MOST_ROWS:,}. Pass a sample."
            )
        self._first, self._x = private_copy((network, inputs))
        self._start = to_float64(_snapshot(self._first, self._first, self._x))
        if not (np.isfinite(self._start.outputs).all() and np.isfinite(self._start.kernel).all()):
            raise InputError("The outputs or the kernel of `model` are not finite. Look for NaN.")
        shape = (len(inputs), *network.output_shape("x", inputs))
        self._targets = None if y is None else _as_outputs(y, shape)
        self._dtype = _computing_dtype(self._first, self._x)
        self._rounding = self._squared_rounding()
        self._records: list[MonitorRecord] = []

    def _squared_rounding(self) -> Float[np.ndarray, " outputs"]:
        """The gap that rounding alone makes in each output, squared and summed over examples.

        It is measured a few roundings away from θ₀, where the true gap is of second order. The
        outputs' own size says too little where they are differences of larger numbers.
        """
        rng, size = np.random.default_rng(0), 2 * epsilon(self._dtype)

        def nudged(leaf: Array) -> np.ndarray:
            signs = 2 * rng.integers(2, size=leaf.shape, dtype=np.int8) - 1
            values = np.asarray(leaf)
            return np.asarray(values + size * signs.astype(leaf.dtype) * values, leaf.dtype)

        nearby = self._first.at(on_device(jax.tree.map(nudged, self._first.parameters)))
        start, near = self._start, to_float64(_snapshot(self._first, nearby, self._x))
        gaps = np.nan_to_num(near.outputs - start.outputs - near.linearized_movement, posinf=0)
        return np.sum((2 * gaps) ** 2 + (2 * size * start.outputs) ** 2, axis=0)

    def record(self, step: int, model: PyTree) -> None:
        """Measures one checkpoint. Call it outside `jit`. All records share one compiled program.

        **Arguments:**

        - `step`: the number of updates so far. It must exceed that of the last record.
        - `model`: the model after those updates, with the same structure as the first. Its arrays
          may be NumPy's. Any random keys in it are replaced by the first model's, so that dropout
          stays the same.

        **Returns:** nothing.
        """
        step = count("step", step, least=0)
        if self._records and step <= self._records[-1].step:
            raise InputError(
                f"`step` is {step}, but step {self._records[-1].step} is recorded already. "
                "Record checkpoints in order."
            )
        network = at_checkpoint(self._first, model, self._x)
        start, now = self._start, to_float64(_snapshot(self._first, network, self._x))
        with np.errstate(all="ignore"):
            whole = worst_change(start.kernel, now.kernel, len(self._x))
            # A kernel that was zero, and still is, has not changed.
            changes = np.nan_to_num(
                [whole, *map(relative_change, start.layers, now.layers)], posinf=np.inf
            )
            movement = now.outputs - start.outputs
            self._records.append(
                MonitorRecord(
                    step,
                    squared_gaps=np.sum((movement - now.linearized_movement) ** 2, axis=0),
                    squared_movements=np.sum(movement**2, axis=0),
                    kernel_change=float(changes[0]),
                    layer_changes=changes[1:],
                    sharpness=_largest_eigenvalue(now.kernel),
                    alignment=_alignment(now.kernel, self._targets),
                )
            )

    def report(self, tolerance: float = 0.05) -> Report:
        """Says whether the run stayed near its linearisation at every record so far.

        **Arguments:**

        - `tolerance`: the largest gap that still holds, as a share of the outputs' largest
          movement. The default is 0.05.

        **Returns:** a `Report` with `MonitorDetails`. Its `error` is the largest gap.
        """
        if not self._records:
            raise InputError("Nothing is recorded yet. Call `record(step, model)` first.")
        return monitor_report(
            self._records,
            self._start.outputs,
            self._rounding,
            list(layers_of(self._first.parameters)),
            self._dtype,
            positive("tolerance", tolerance),
        )


def _computing_dtype(network: Network, x: Array) -> np.dtype:
    """The least precise dtype in the forward pass, which may be coarser than the parameters'."""
    steps = equations(network.traced(x).eqns)
    values = [atom.aval for step in steps for atom in (*step.invars, *step.outvars)]
    dtypes = {getattr(value, "dtype", np.dtype(bool)) for value in values}
    return max((dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)), key=epsilon)


def _as_outputs(y: Any, shape: tuple[int, ...]) -> Float[np.ndarray, " rows"]:
    """Class numbers become one-hot along the outputs' last axis."""
    y, size, classes = np.array(examples("y", y), np.float64), math.prod(shape), shape[-1]
    if len(y) == shape[0] and y.size == size:
        return y.ravel()
    if len(y) == shape[0] and y.size * classes == size and np.isin(y, np.arange(classes)).all():
        return (y.reshape(-1, 1) == np.arange(classes)).ravel().astype(np.float64)
    raise InputError(
        f"`y` must hold targets of the outputs' shape {shape}, or class numbers that count along "
        f"its last axis, but its shape is {y.shape}."
    )


def _largest_eigenvalue(kernel: Any) -> float:
    if not np.isfinite(kernel).all():
        return math.inf
    return float(linalg.eigvalsh(kernel, subset_by_index=[len(kernel) - 1] * 2)[0])


def _alignment(kernel: Any, y: np.ndarray | None) -> float | None:
    """⟨Θ, yyᵀ⟩ / (‖Θ‖·‖yyᵀ‖)."""
    return None if y is None else float(y @ kernel @ y / np.linalg.norm(kernel) / (y @ y))
