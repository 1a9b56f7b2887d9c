"""Minimising until the gradient, which is a gap between moments, all but vanishes."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float
from scipy import optimize
from scipy.sparse import linalg

Point = Float[np.ndarray, " parameters"]
Objective = Callable[[Point], tuple[float, Point]]

CONVERGED = 1e-8
_NEWTON_STEPS = 30


def minimize(
    objective: Objective,
    start: Point,
    iterations: int,
    *,
    goal: float = CONVERGED / 4,
    visit: Callable[[Point], None] | None = None,
) -> tuple[Point, float, float]:
    """The last point, its value and its gradient's largest entry."""
    options = {
        "maxiter": iterations,
        "maxfun": 4 * iterations,
        "gtol": goal,
        "ftol": 0,
        "maxcor": 30,
    }
    found = optimize.minimize(
        objective, start, jac=True, method="L-BFGS-B", options=options, callback=visit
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


def _newton_step(objective: Objective, point: Point, gradient: Point) -> Point:
    damping = float(np.linalg.norm(gradient))

    def curve(direction: Point) -> Point:
        step = 1e-4 / (np.linalg.norm(direction) or 1)
        ahead, behind = (objective(point + sign * step * direction)[1] for sign in (1, -1))
        return (ahead - behind) / (2 * step) + damping * direction

    hessian = linalg.LinearOperator((len(point),) * 2, curve, dtype=np.float64)  # pyright: ignore[reportCallIssue]
    return linalg.cg(hessian, gradient, rtol=1e-2, maxiter=200)[0]
