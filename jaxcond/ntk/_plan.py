"""The step and the length of a run, chosen from the spectrum where the user gave none."""

import dataclasses
from typing import final

import numpy as np

from .._errors import InputError
from .._precision import float64_scope, to_numpy
from .._training import Optimizer, PlainDescent, checked_optimizer
from .._validation import count
from ._frozen import Frozen
from ._objective import sharpness, squared_scale, starting_gradient
from ._optimizer import LinearPart, Response
from ._problem import Problem

# η·λmax. Steps then leave the flow by under 2% of the movement along the top direction.
_SMALL_STEP = 0.1
_SHARE_TO_LEARN = 0.8
_FEWEST_STEPS, _MOST_STEPS = 100, 1000


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """`loss_scale` is c in c·½·Σ(f − y)², or `None` for another loss."""

    optimizer: Optimizer
    steps: int
    loss_scale: float | None
    response: Response | None

    @staticmethod
    def of(
        problem: Problem,
        optimizer: Optimizer | None,
        steps: int | None,
        *,
        for_any_start: bool = False,
    ) -> "Plan":
        """`for_any_start` takes the length from the targets alone, for networks to share."""
        steps = None if steps is None else count("steps", steps)
        f0 = problem.f0
        with float64_scope():
            scale = squared_scale(problem.precise_objective, f0)
            gradient = starting_gradient(problem.precise_objective, f0)
        if not np.isfinite(gradient).all():
            raise InputError(
                "The gradient of `loss` is not finite before training. "
                "Check that labels lie in 0 … outputs − 1."
            )
        top = problem.reference.top
        # A loss with no curvature, such as Σ|f − y|, is scaled by its slope.
        slope = float(np.abs(gradient).max() / max(np.abs(f0).max(), 1))
        stiffness = curvature(problem, problem.reference, scale) or top * slope or 1.0
        if optimizer is None:
            optimizer = PlainDescent(_SMALL_STEP / stiffness)
        linear = LinearPart.of(checked_optimizer(optimizer), problem.network.parameters)
        if steps is None:
            response = Response.of(linear, _MOST_STEPS)
            pace = np.inf if response is None else response.steady_rate * stiffness
            residuals = (
                [gradient] if scale is None else [np.asarray(problem.objective.y), problem.residual]
            )
            residuals = residuals[:1] if for_any_start else residuals
            steps = max(_steps_to_learn(problem.reference, part, pace) for part in residuals)
        return Plan(optimizer, steps, scale, Response.of(linear, steps))


def curvature(problem: Problem, kernel: Frozen, loss_scale: float | None) -> float:
    """The largest eigenvalue that a step meets at the start, the loss's scale included."""
    if loss_scale is not None and problem.objective.batch_size is None:
        return loss_scale * kernel.top
    f0 = problem.f0
    with float64_scope():
        return sharpness(problem.precise_objective, kernel.operator, f0)


def _steps_to_learn(kernel: Frozen, residual: np.ndarray, pace: float) -> int:
    """`pace` is the top direction's rate of decay per step."""
    if not (kernel.top > 0 and 0 < pace < np.inf):
        return _FEWEST_STEPS

    def remaining(values: np.ndarray) -> np.ndarray:
        return np.expm1(-_MOST_STEPS * pace / kernel.top * values[None])

    spectrum = to_numpy(kernel.modes(residual, remaining, accuracy=0.02).spectrum)
    learnable = spectrum.values > 0
    energy = np.sum(spectrum.coordinates(residual) ** 2, axis=1)[learnable]
    rates = pace * spectrum.values[learnable] / kernel.top
    for steps in range(_FEWEST_STEPS, _MOST_STEPS, 50):
        if energy @ np.exp(-2 * steps * rates) <= (1 - _SHARE_TO_LEARN) * energy.sum():
            return steps
    return _MOST_STEPS
