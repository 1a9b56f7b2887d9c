"""Plain full-batch descent on a squared loss under a frozen kernel, or the flow at its times."""

from typing import final

import numpy as np
from jaxtyping import Float

from ..._network.start import Start
from ..._training.loop import Stretch
from .._dynamics.frozen import FrozenKernel
from .._dynamics.plan import Plan
from .._dynamics.spectrum import Descent, Flow, along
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
        assert self.modes is not None
        spectrum, counts = self.modes.spectrum, stretch.steps.astype(np.float64)
        clock = Flow(self.rate * counts) if self.is_flow else Descent(counts, np.asarray(self.rate))
        # A prediction that diverges is a finding.
        with np.errstate(all="ignore"):
            coordinates, factors = spectrum.coordinates(self.residual), clock.dual(spectrum.values)
            train = spectrum.combine(clock.learned(spectrum.values), coordinates)
            test = along(self.modes.test, factors, coordinates)
            dual = np.ravel(spectrum.combine(factors[-1:], coordinates))
        return dual, np.concatenate([train, test], axis=1).reshape(len(counts), -1)

    def destination(self, state: np.ndarray) -> Destination:
        return Destination(dual=state)
