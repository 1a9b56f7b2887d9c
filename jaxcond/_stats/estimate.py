"""Sampled and fitted numbers, with their intervals."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import ArrayLike, Float
from scipy import special

CONFIDENCE = 0.95
_LEVEL = 1 - CONFIDENCE


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A sampled or fitted number, with its 95% interval.

    It prints as `value [low, high]`, and a format such as `.2f` applies to all three.

    **Attributes:**

    - `value`: the number itself.
    - `low`, `high`: the ends of the interval. They are infinite where the data do not bound it.

    **Example:**

    ```python
    from jaxcond import Estimate

    exponent = Estimate(value=-0.48, low=-0.55, high=-0.41)
    print(f"{exponent:.2f}")  # -0.48 [-0.55, -0.41]
    print(exponent.low <= -0.5 <= exponent.high)  # True
    ```
    """

    value: float
    low: float
    high: float

    @staticmethod
    def around(
        value: float, standard_error: float, freedom: float = math.inf, level: float = _LEVEL
    ) -> "Estimate":
        """Internal: Student's interval. With no degrees of freedom it is unbounded."""
        if freedom < 1:
            return Estimate(float(value), -math.inf, math.inf)
        margin = errors_in_margin(freedom, level) * standard_error
        return Estimate(float(value), float(value - margin), float(value + margin))

    @staticmethod
    def mean_of(samples: Float[ArrayLike, " samples"]) -> "Estimate":
        """Internal: the mean of independent samples, with Student's interval."""
        samples = np.asarray(samples, np.float64)
        size = samples.size
        spread = float(samples.std(ddof=1)) if size > 1 else math.inf
        return Estimate.around(float(samples.mean()), spread / math.sqrt(size), size - 1)

    def is_within(self, tolerance: float, of: float) -> bool:
        """Internal: whether the whole interval is within `tolerance` of `of`."""
        return of - tolerance <= self.low and self.high <= of + tolerance

    def is_beyond(self, tolerance: float, of: float) -> bool:
        """Internal: whether the value is over `tolerance` off, and the interval omits `of`."""
        return abs(self.value - of) > tolerance and not self.low <= of <= self.high

    def exp(self) -> "Estimate":
        """Internal: the exponential of the value and of both ends."""
        with np.errstate(over="ignore"):
            return Estimate(*np.exp([self.value, self.low, self.high]).tolist())

    def __format__(self, spec: str) -> str:
        spec = spec or ".3g"
        return f"{self.value:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"

    def __str__(self) -> str:
        return format(self)


def errors_in_margin(freedom: float, level: float = _LEVEL) -> float:
    """The standard errors from a value to either end of its interval."""
    return student_quantile(level / 2, freedom)


def student_quantile(tail: float, freedom: float) -> float:
    """The value that Student's t exceeds with probability `tail`."""
    return float(-special.ndtri(tail) if math.isinf(freedom) else -special.stdtrit(freedom, tail))


def typical(sizes: Sequence[float | None] | Float[np.ndarray, " sizes"]) -> float:
    """The geometric mean. One infinite size makes it infinite, and a missing one NaN."""
    values = np.array(sizes, np.float64)
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(values[0] if len(values) == 1 else np.exp(np.log(values).mean()))
