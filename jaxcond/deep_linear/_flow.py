"""A network's own gradient flow, in float64.

SciPy takes the steps, since tracing a solver in JAX takes longer than the rest of a small check.
"""

from collections.abc import Iterator
from typing import Any, final

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float
from scipy import integrate

from .._device.precision import float64_scope
from .._jaxpr.compiling import filter_jit, repeated
from ._dynamics import Dynamics
from ._model import DeepLinear

Point = Float[np.ndarray, " weights"]

_TOLERANCE = 1e-8
# In one stretch of times.
_MOST_STEPS = 4096
# Of each program, for one stretch of times.
_USUAL_CALLS = 20
_TIMES_AT_ONCE = 32
_NODES = np.linspace(0, 1, 5)
_FROM_NODES = np.linalg.inv(np.vander(_NODES))


@filter_jit
def _slope(dynamics: Dynamics, like: DeepLinear, point: Any) -> Array:
    return -ravel_pytree(dynamics.gradient(ravel_pytree(like)[1](point)))[0]


@filter_jit
def _strengths(dynamics: Dynamics, like: DeepLinear, points: Array, weights: np.ndarray) -> Array:
    """At the combinations of `points` that each row of `weights` gives."""
    as_model = ravel_pytree(like)[1]
    return jax.vmap(lambda own: dynamics.measure(as_model(own @ points))[0])(weights)


@final
class Flow:
    """It starts at `model`. Weights down to the size `smallest` are followed accurately."""

    def __init__(self, dynamics: Dynamics, model: DeepLinear, smallest: float):
        self._point: Point | None = np.concatenate(jax.tree.leaves(model), axis=None, dtype=float)
        self._smallest, self._step, self._modes = smallest, np.inf, dynamics.left.shape[1]
        with float64_scope():
            self._problem: tuple[Dynamics, DeepLinear] = jax.device_put((dynamics, model))

    def advance(self, times: Float[np.ndarray, " times"]) -> Float[np.ndarray, "times modes"]:
        """The strengths at `times`, the first of which is now. Infinite once the solver fails."""
        strengths, done = np.full((len(times), self._modes), np.inf), 0
        with float64_scope(), repeated(_USUAL_CALLS), np.errstate(all="ignore"):
            for step in self._steps(times):
                reached = np.searchsorted(times, step.t, side="right")
                if reached > done:
                    strengths[done:reached], done = self._along(step, times[done:reached]), reached
        return strengths

    def _steps(self, times: np.ndarray) -> Iterator[integrate.DenseOutput]:
        if self._point is None:
            return
        solver = integrate.RK45(
            lambda _, point: np.asarray(_slope(*self._problem, point)),
            times[0],
            self._point,
            times[-1],
            rtol=_TOLERANCE,
            atol=_TOLERANCE * self._smallest,
            first_step=min(self._step, times[-1] - times[0]),
        )
        self._point, self._step = None, 0.0
        for _ in range(_MOST_STEPS):
            if solver.step() is not None:
                return
            self._step = max(self._step, solver.step_size or 0)
            yield solver.dense_output()
            if solver.status == "finished":
                self._point = solver.y
                return

    def _along(self, step: integrate.DenseOutput, times: np.ndarray) -> np.ndarray:
        """Within a step the path is a quartic, so five of its points give all the others."""
        length = step.t - step.t_old
        points = jax.device_put(step(step.t_old + length * _NODES).T)
        shares = np.pad((times - step.t_old) / length, (0, -len(times) % _TIMES_AT_ONCE))
        weights = np.vander(shares, len(_NODES)) @ _FROM_NODES
        blocks = weights.reshape(-1, _TIMES_AT_ONCE, len(_NODES))
        found = [_strengths(*self._problem, points, block) for block in blocks]
        return np.concatenate(found)[: len(times)]
