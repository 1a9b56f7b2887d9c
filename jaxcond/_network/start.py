"""A task before its first step, in float64."""

import dataclasses
import math
from typing import Any, final

import numpy as np
from jaxtyping import Array, Float

from .._device.precision import float64_scope, on_device, to_float64
from .._errors import InputError
from .._jaxpr.compiling import filter_jit
from .batched import Batched
from .objective import Loss, Objective
from .task import Task
from .widened import Widened

_outputs = filter_jit(Batched.outputs)


@filter_jit
def _loss(loss: Loss, f: Any, y: Any) -> Array:
    return loss(f, y)


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Start:
    """`f0` has the initial outputs on the training inputs, and `rows` the test outputs too.

    `precisely` calls functions of the network in float64.
    """

    precisely: Widened
    f0: Float[np.ndarray, "examples *outputs"]
    rows: Float[np.ndarray, " all_rows"]
    objective: Objective

    @staticmethod
    def of(task: Task) -> "Start":
        precisely, size = Widened.of(task.network, task.x), len(task.x)
        outputs = precisely(_outputs, Batched(task.network, task.all_inputs()))
        if not np.isfinite(outputs).all():
            row = np.argwhere(~np.isfinite(outputs))[0, 0]
            example = f"x[{row}]" if row < size else f"x_test[{row - size}]"
            raise InputError(
                f"Before training, the model's output on `{example}` is not finite. "
                "Look for NaN in its parameters, or scale the inputs."
            )
        with float64_scope():
            objective = on_device(to_float64(task.objective))
        return Start(precisely, outputs[:size], outputs.ravel(), objective)

    @property
    def y(self) -> Float[np.ndarray, " targets"]:
        return np.asarray(self.objective.y, np.float64).ravel()

    @property
    def residual(self) -> Float[np.ndarray, " rows"]:
        """y − f(0), for a squared loss."""
        return self.y - self.f0.ravel()

    def loss_of(self, f: Float[np.ndarray, "examples *outputs"], y: Any) -> float:
        with float64_scope():
            return float(_loss(self.objective.loss, f, y))

    def loss_at(self, rows: Float[np.ndarray, " rows"]) -> float:
        """Any test outputs that follow the training ones are left out."""
        return self.loss_of(rows[: self.f0.size].reshape(self.f0.shape), self.objective.y)

    def share_learned(self, loss: float) -> float | None:
        """Of the initial loss, or that of predicting 0 if less: erasing f(0) is not learning."""
        losses = (self.loss_at(rows) for rows in (self.rows, np.zeros_like(self.rows)))
        whole = min((each for each in losses if 0 < each < math.inf), default=None)
        return None if whole is None else 1 - float(loss) / whole
