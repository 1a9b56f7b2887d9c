"""Probit regression without an intercept, on counted choices."""

import dataclasses
import math
from typing import Any, final

import numpy as np
from jaxtyping import Float
from scipy import special

PerPair = Float[np.ndarray, " pairs"]

_MOST_STEPS = 200


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Fit:
    """`finite` is false where the likelihood peaks at infinity. The deviance still converges."""

    coefficients: Float[np.ndarray, " parameters"]
    deviance: float
    converged: bool
    finite: bool


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Choices:
    """How often the first of each pair won and lost. A design is sparse, (pairs, parameters)."""

    wins: PerPair
    losses: PerPair

    def deviance(self, gaps: PerPair) -> float:
        return -2 * float(
            self.wins @ special.log_ndtr(gaps) + self.losses @ special.log_ndtr(-gaps)
        )

    def score(self, design: Any, gaps: PerPair) -> tuple[np.ndarray, np.ndarray]:
        """The log likelihood's gradient, and Fisher's information."""
        log_density = -(gaps**2 + math.log(2 * math.pi)) / 2
        up, down = (np.exp(log_density - special.log_ndtr(side * gaps)) for side in (1, -1))
        weights = (self.wins + self.losses) * up * down
        information = (design.T @ design.multiply(weights[:, None])).toarray()
        return design.T @ (self.wins * up - self.losses * down), information

    def fit(self, design: Any) -> Fit:
        coefficients = np.zeros(design.shape[1])
        deviance = self.deviance(design @ coefficients)
        for _ in range(_MOST_STEPS):
            step = scoring_step(*self.score(design, design @ coefficients))
            while (trial := self.deviance(design @ (coefficients + step))) > deviance:
                step /= 2
            gain, deviance, coefficients = deviance - trial, trial, coefficients + step
            if gain < 1e-8:
                # Towards infinity the steps stay long while the gains vanish.
                return Fit(coefficients, deviance, True, bool(abs(design @ step).max() < 1e-2))
        return Fit(coefficients, deviance, False, False)


def scoring_step(gradient: np.ndarray, information: np.ndarray) -> np.ndarray:
    # The damping leaves alone the directions that no comparison informs.
    damping = 1e-13 * (1 + information.diagonal().max())
    return np.linalg.solve(information + damping * np.eye(len(gradient)), gradient)
