"""Plain full-batch descent on a squared loss under a frozen kernel, or the flow at its times."""

from typing import final

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..._device.precision import float64_scope, to_numpy
from ..._jaxpr.compiling import jit
from ..._network.start import Start
from ..._training.loop import Stretch
from .._dynamics.frozen import FrozenKernel
from .._dynamics.plan import Plan
from .._dynamics.spectrum import AbstractClock, Descent, Flow, Modes
from .base import AbstractPredictor, Destination, Movement


@final
class ClosedForm(AbstractPredictor):
    """Each eigen-direction decays alone, so any step follows from the start. The state is α."""

    residual: Float[np.ndarray, " rows"]
    rate: float
    is_flow: bool

    def __init__(self, kernel: FrozenKernel, start: Start, plan: Plan, *, is_flow: bool):
        assert plan.response is not None and plan.loss_scale is not None
        rate = plan.response.learning_rate * plan.loss_scale
        counts = np.unique([1, plan.steps // 8 + 1, plan.steps // 2 + 1, plan.steps])[:, None]

        def learned(values: np.ndarray) -> np.ndarray:
            return 1 - (np.exp(-rate * values) if is_flow else 1 - rate * values) ** counts

        self.modes = kernel.modes(start.residual, learned)
        self.residual, self.rate, self.is_flow = start.residual, rate, is_flow

    def start(self) -> np.ndarray:
        return np.zeros_like(self.residual)

    def step(self, state: np.ndarray, stretch: Stretch) -> tuple[np.ndarray, Movement]:
        # Padded to one length, so that it compiles once.
        steps = stretch.steps
        counts = np.pad(steps, (0, stretch.length - len(steps)), "edge").astype(np.float64)
        clock = Flow(self.rate * counts) if self.is_flow else Descent(counts, np.asarray(self.rate))
        with float64_scope():
            movement, dual = to_numpy(_evolve(self.modes, self.residual, clock))
        return dual, movement[: len(steps)]

    def destination(self, state: np.ndarray) -> Destination:
        return Destination(dual=state)


@jit
def _evolve(modes: Modes, residual: Array, clock: AbstractClock) -> tuple[Array, Array]:
    spectrum = modes.spectrum
    coordinates, factors = spectrum.coordinates(residual), clock.dual(spectrum.values)
    train = spectrum.combine(clock.learned(spectrum.values), coordinates)
    test = jnp.einsum("sm,tmc->tsc", modes.test, factors[:, :, None] * coordinates[None])
    movement = jnp.concatenate([train, test], axis=1).reshape(len(factors), -1)
    return movement, spectrum.combine(factors[-1:], coordinates).ravel()
