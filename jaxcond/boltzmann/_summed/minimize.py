"""Minimising until the gradient, which is a gap between moments, all but vanishes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy import optimize
from scipy.sparse import linalg

from .._machines.patterns import Patterns
from .._machines.penalty import pull
from .exact import clamped_phase, free_phase

Point = Float[np.ndarray, " parameters"]
# Fixed statistics, or rows, whose statistics move with the model where it has hidden units.
Target = Point | Patterns

CONVERGED = 1e-8
# About so many sums are taken in a search, and ten times as many with hidden units.
EVALUATIONS = 100
_NEWTON_STEPS = 30


def minimize(
    model: Any,
    target: Target,
    iterations: int = 5000,
    *,
    goal: float = CONVERGED / 4,
    visit: Callable[[Point], None] | None = None,
    decay: float = 0,
) -> tuple[Point, float, float]:
    """Minimises log Z less the target's mean score, from `model`. Call it in the float64 scope.

    `decay` adds half of it times the squared weights.
    Gives the last point, its value and its gradient's largest entry.
    """

    def objective(vector: Point) -> tuple[float, Point]:
        moved = model.with_vector(vector)
        log_sum, free = free_phase(moved)
        if isinstance(target, Patterns):
            score, clamped = clamped_phase(moved, target)
        else:
            score, clamped = vector @ target, target
        pulled = pull(model, vector, decay)
        value = float(log_sum) - float(score) + float(vector @ pulled) / 2
        return value, np.asarray(free) - np.asarray(clamped) + pulled

    options = {
        "maxiter": iterations,
        "maxfun": 4 * iterations,
        "gtol": goal,
        "ftol": 0,
        "maxcor": 30,
    }
    found = optimize.minimize(
        objective, model.to_vector(), jac=True, method="L-BFGS-B", options=options, callback=visit
    )
    point, (value, gradient) = found.x, objective(found.x)
    # A line search stalls once the values differ by rounding. Newton's method needs only gradients.
    for _ in range(_NEWTON_STEPS if found.nit < iterations else 0):
        if np.abs(gradient).max() <= goal:
            break
        trial = point - _newton_step(objective, point, gradient)
        new_value, new_gradient = objective(trial)
        is_level = new_value <= value + 1e-13 * (1 + np.abs(point).sum())
        if not (is_level and np.linalg.norm(new_gradient) < np.linalg.norm(gradient)):
            break
        point, value, gradient = trial, new_value, new_gradient
    return point, value, float(np.abs(gradient).max())


def _newton_step(objective: Callable[[Point], tuple], point: Point, gradient: Point) -> Point:
    damping = float(np.linalg.norm(gradient))

    def curve(direction: Point) -> Point:
        # Not `jax.jvp`: compiling it makes a first fit up to 1.8 times as slow, to the same result.
        step = 1e-4 / (np.linalg.norm(direction) or 1)
        ahead, behind = (objective(point + sign * step * direction)[1] for sign in (1, -1))
        return (ahead - behind) / (2 * step) + damping * direction

    hessian = linalg.LinearOperator((len(point),) * 2, curve, dtype=np.float64)  # pyright: ignore[reportCallIssue]
    return linalg.cg(hessian, gradient, rtol=1e-2, maxiter=200)[0]
