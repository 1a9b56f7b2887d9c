"""The error at widths that were not run."""

import dataclasses
import math
from collections.abc import Mapping
from typing import final

import numpy as np
from jaxtyping import Float
from scipy import optimize, special

from .._estimate import Estimate, PowerLaw

Runs = Float[np.ndarray, " runs"]

_WIDEST = 2.0**40
# Terms peak at different steps, so they add up to between their sum and their maximum.
_NORM_ORDERS = 2.0 ** np.arange(0, 5.1, 0.25)
_TINY = np.finfo(np.float64).tiny


def has_levelled(law: PowerLaw) -> bool:
    """Clearly slower than the width^−½ of the kernel regime, as the drift is under muP."""
    return law.exponent.value > -0.2 and law.exponent.low > -0.5


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Forecast:
    """Carries every run to another width, and takes the geometric mean there.

    Each term that depends on width follows its own power law. The step-size term stays as it is.
    """

    widths: Runs
    log_terms: Mapping[str, Runs]
    laws: Mapping[str, PowerLaw]
    log_finite_width: Runs
    log_floor: Runs
    order: float

    @staticmethod
    def fit(
        widths: Runs, errors: Runs, finite_width: Runs, budget: Mapping[str, Runs]
    ) -> "Forecast | None":
        """`None` unless runs at two widths stayed finite."""
        usable = np.isfinite([errors, finite_width, *budget.values()]).all(axis=0)
        widths = widths[usable]
        if np.unique(widths).size < 2:
            return None

        def log(values: Runs) -> Runs:
            return np.log(np.maximum(values[usable], _TINY))

        terms = {name: log(sizes) for name, sizes in budget.items() if name != "step_size"}
        fits = {name: PowerLaw.fit(widths, np.exp(sizes)) for name, sizes in terms.items()}
        laws = {name: law for name, law in fits.items() if law is not None}
        parts = log(finite_width), log(budget.get("step_size", np.zeros_like(errors)))
        order = min(_NORM_ORDERS, key=lambda q: np.sum((_log_norm(parts, q) - log(errors)) ** 2))
        return Forecast(widths, terms, laws, *parts, float(order))

    def error_at(self, width: float) -> Estimate:
        return Estimate(*(self._log_error(width, end) for end in ("value", "low", "high"))).exp()

    def _log_error(self, width: float, end: str) -> float:
        carried = []
        for name, law in self.laws.items():
            reach = min(width, self.widths.max()) if has_levelled(law) else width
            fitted = law.log_value + law.exponent.value * (np.log(self.widths) - law.log_size)
            carried.append(self.log_terms[name] - fitted + getattr(law.log_at(reach), end))
        if not np.isfinite(carried).all():
            return math.inf if end == "high" else -math.inf
        change = _log_norm(carried, 2) - _log_norm([self.log_terms[n] for n in self.laws], 2)
        floor = Estimate.mean_of(self.log_floor)
        floors = self.log_floor + getattr(floor, end) - floor.value
        return float(_log_norm([self.log_finite_width + change, floors], self.order).mean())

    def width_for(self, tolerance: float) -> Estimate | None:
        value, low, high = (self._first_width(tolerance, end) for end in ("value", "low", "high"))
        return Estimate(value, low, high) if math.isfinite(value) else None

    def _first_width(self, tolerance: float, end: str) -> float:
        def excess(log_width: float) -> float:
            return self._log_error(math.exp(log_width), end) - math.log(tolerance)

        grid = np.linspace(0, math.log(_WIDEST), 41)
        first = next((index for index, point in enumerate(grid) if excess(point) <= 0), None)
        if first is None:
            return math.inf
        if first == 0:
            return 1.0
        return math.exp(optimize.brentq(excess, grid[first - 1], grid[first], xtol=1e-9))  # pyright: ignore[reportArgumentType]


def _log_norm(logs: object, order: float) -> Runs:
    return np.asarray(special.logsumexp(order * np.asarray(logs), axis=0)) / order
