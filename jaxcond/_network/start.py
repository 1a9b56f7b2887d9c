"""A task before its first step, in float64."""

import dataclasses
import functools
import math
from typing import Any, final

import jax
import numpy as np
from jaxtyping import Array, Float

from .._device.precision import float64_scope, on_device, to_float64
from .._errors import InputError
from .._jaxpr.compiling import filter_jit
from .batched import Batched
from .objective import Loss, Objective, half_squared_error
from .task import Task
from .widened import Widened

_outputs = filter_jit(Batched.outputs)


@filter_jit
def _losses(loss: Loss, outputs: Any, y: Any) -> Array:
    return jax.lax.map(lambda f: loss(f, y), outputs)


def _in_float64(objective: Objective) -> Objective:
    with float64_scope():
        return on_device(to_float64(objective))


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
        return Start(precisely, outputs[:size], outputs.ravel(), _in_float64(task.objective))

    def toward(self, objective: Objective) -> "Start":
        """The same network and inputs, with other targets."""
        return dataclasses.replace(self, objective=_in_float64(objective))

    @property
    def y(self) -> Float[np.ndarray, " targets"]:
        return np.asarray(self.objective.y, np.float64).ravel()

    @property
    def residual(self) -> Float[np.ndarray, " rows"]:
        """y − f(0), for a squared loss."""
        return self.y - self.f0.ravel()

    def losses_of(
        self, outputs: Float[np.ndarray, "steps examples *outputs"], y: Any
    ) -> Float[np.ndarray, " steps"]:
        if self.objective.loss is half_squared_error:
            # NumPy is done before a program for it has compiled.
            with np.errstate(over="ignore", invalid="ignore"):
                return np.array([half_squared_error(f, np.asarray(y)) for f in outputs])
        with float64_scope():
            return np.asarray(_losses(self.objective.loss, outputs, y))

    def losses_at(self, rows: Float[np.ndarray, "steps rows"]) -> Float[np.ndarray, " steps"]:
        """Any test outputs that follow the training ones are left out."""
        outputs = rows[:, : self.f0.size].reshape(-1, *self.f0.shape)
        return self.losses_of(outputs.astype(np.float64), self.objective.y)

    def loss_at(self, rows: Float[np.ndarray, " rows"]) -> float:
        return float(self.losses_at(rows[None])[0])

    @functools.cached_property
    def _loss_to_learn(self) -> float | None:
        """The initial loss, or that of predicting 0 if less: erasing f(0) is not learning."""
        losses = (self.loss_at(rows) for rows in (self.rows, np.zeros_like(self.rows)))
        return min((each for each in losses if 0 < each < math.inf), default=None)

    def share_learned(self, loss: float) -> float | None:
        whole = self._loss_to_learn
        return None if whole is None else 1 - float(loss) / whole
