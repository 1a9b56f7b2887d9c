"""How many steps a run needs to learn its targets, from the frozen kernel's prediction."""

import math
from collections.abc import Iterator

import numpy as np

from ..._device.precision import AnyArray
from ..._input.validation import count
from ..._training.optimizers import Optimizer
from ..._training.supervised import stretches_for
from ..._training.train import MOST_STEPS
from .._dynamics.kernels import limit_matrices
from .._dynamics.plan import Plan
from .._predictors.references import REFERENCES
from .problem import Problem

_FEWEST_STEPS, _USUAL_STEPS, _LONGEST_RUN = 100, 1000, 5000
# The share of the loss that a run may leave, and that for which it goes on past the usual steps.
_GOAL, _LATE_GOAL = 0.2, 0.4
_LENGTHS = (*range(_FEWEST_STEPS, _USUAL_STEPS, 50), *range(_USUAL_STEPS, _LONGEST_RUN + 1, 250))


def run_length(
    problem: Problem, optimizer: Optimizer | None, steps: int | None, *, for_any_start: bool
) -> int:
    """The user's `steps`, or else the default.

    With `for_any_start`, f(0) is a typical one at infinite width, so that all widths agree.
    """
    if steps is not None:
        return count("steps", steps, most=MOST_STEPS)
    plan = problem.plan(optimizer, _USUAL_STEPS)
    if plan.response is None or plan.loss_scale is None:
        shares_left = _left_of_any_run(problem, plan)
    else:
        pace = plan.response.steady_rate * plan.stiffness
        if not (problem.kernels.reference.top > 0 and 0 < pace < math.inf):
            return _FEWEST_STEPS
        shares_left = _left_of_squared_loss(problem, pace, for_any_start)
    for steps, share in zip(_LENGTHS, shares_left, strict=False):
        if not math.isfinite(share):
            return _FEWEST_STEPS
        if share <= (_GOAL if steps < _USUAL_STEPS else _LATE_GOAL):
            return steps
    return _USUAL_STEPS


def _left_of_squared_loss(problem: Problem, pace: float, for_any_start: bool) -> Iterator[float]:
    """After each of `_LENGTHS`. `pace` is the top direction's rate of decay per step."""
    task, start, kernel = problem.task, problem.start, problem.kernels.reference

    def energies(outputs: np.ndarray) -> tuple[AnyArray, np.ndarray]:
        spectrum = kernel.modes(outputs, learned, accuracy=0.02).spectrum
        energy = np.sum(spectrum.coordinates(outputs) ** 2, axis=1)
        return pace * spectrum.values / kernel.top, np.where(spectrum.values > 0, energy, 0)

    def learned(values: np.ndarray) -> np.ndarray:
        return np.expm1(-_LONGEST_RUN * pace / kernel.top * values[None])

    rates, of_targets = energies(start.y)
    if for_any_start and problem.has_infinite_width and kernel.whole is not None:
        vectors = np.asarray(kernel.whole.spectrum.vectors)
        prior = limit_matrices(task.network, task.x, None).nngp
        variances = np.sum(vectors * (prior @ vectors), axis=0)
        to_learn = of_targets + start.f0[0].size * np.where(rates > 0, variances, 0)
    else:
        rates, to_learn = energies(start.residual)
    whole = min(of_targets.sum() or math.inf, to_learn.sum()) or 1.0
    return (float(to_learn @ np.exp(-2 * steps * rates) / whole) for steps in _LENGTHS)


def _left_of_any_run(problem: Problem, plan: Plan) -> Iterator[float]:
    """The same for any loss and optimizer, by running the prediction."""
    start = problem.start
    predictors = REFERENCES[problem.against].predictors(problem.task, problem.kernels, start, plan)
    predictor = next(iter(predictors.values()))
    state = predictor.start()
    # Without all the modes, each of these steps costs as much as a real one.
    for stretch in stretches_for(start, _LONGEST_RUN if predictor.modes else _USUAL_STEPS):
        state, movement = predictor.step(state, stretch)
        for moved in movement[np.isin(stretch.steps, _LENGTHS)]:
            if (learned := start.share_learned(start.loss_at(start.rows + moved))) is None:
                return
            yield 1 - learned
