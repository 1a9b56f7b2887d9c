"""Fits of how a value grows or falls with a size."""

import dataclasses
import math
from typing import final

import numpy as np
from jaxtyping import ArrayLike, Float
from scipy import special

from .estimate import Estimate, errors_in_margin


@final
@dataclasses.dataclass(frozen=True)
class PowerLaw:
    """value ∝ size^exponent, by least squares on the logarithms."""

    exponent: Estimate
    log_size: float
    log_value: float
    scatter: float
    points: int
    leverage: float

    @staticmethod
    def fit(
        sizes: Float[ArrayLike, " points"], values: Float[ArrayLike, " points"]
    ) -> "PowerLaw | None":
        """`None` unless two different sizes have positive, finite values."""
        sizes, values = np.asarray(sizes, np.float64), np.asarray(values, np.float64)
        usable = np.isfinite(values) & (values > 0)
        if np.unique(sizes[usable]).size < 2:
            return None
        x, y = np.log(sizes[usable]), np.log(values[usable])
        dx, dy = x - x.mean(), y - y.mean()
        leverage = float(dx @ dx)
        slope = float(dx @ dy) / leverage
        scatter = math.sqrt(np.sum((dy - slope * dx) ** 2) / max(x.size - 2, 1))
        exponent = Estimate.around(slope, scatter / math.sqrt(leverage), x.size - 2)
        return PowerLaw(exponent, float(x.mean()), float(y.mean()), scatter, x.size, leverage)

    def exponent_at(self, level: float) -> Estimate:
        """With the interval that misses it at this rate."""
        error = self.scatter / math.sqrt(self.leverage)
        return Estimate.around(self.exponent.value, error, self.points - 2, level)

    def log_at(self, size: float) -> Estimate:
        """The logarithm of the typical value at `size`."""
        distance = math.log(size) - self.log_size
        error = self.scatter * math.sqrt(1 / self.points + distance**2 / self.leverage)
        value = self.log_value + self.exponent.value * distance
        return Estimate.around(value, error, self.points - 2)


# The grid on which a `LevellingLaw` is fitted: the floor's share of the square at the largest size.
_FLOOR_SHARES = np.array([0, *special.expit(np.linspace(-7, 7, 57)), 1])
_FASTEST_FALL = -2.0


@final
@dataclasses.dataclass(frozen=True, eq=False)
class LevellingLaw:
    """value² = floor² + (c·size^exponent)², by least squares on the logarithms.

    It keeps each curve of a grid that the data allow at 95%, the best one first, with the margin
    by which it may still move up or down. `shows_floor` says that none of them is without a floor.
    """

    largest: float
    floor_shares: Float[np.ndarray, " curves"]
    exponents: Float[np.ndarray, " curves"]
    levels: Float[np.ndarray, " curves"]
    margins: Float[np.ndarray, " curves"]

    @staticmethod
    def fit(
        sizes: Float[np.ndarray, " points"], values: Float[np.ndarray, " points"], slowest: float
    ) -> "LevellingLaw":
        """`values` are positive, and `slowest` is the largest exponent allowed."""
        grid = np.meshgrid(_FLOOR_SHARES, np.linspace(_FASTEST_FALL, slowest, 33))
        shares, exponents = (part.ravel() for part in grid)
        distinct, which, counts = np.unique(sizes, return_inverse=True, return_counts=True)
        means = np.bincount(which, np.log(values)) / counts
        misses = means[:, None] - _log_shape(distinct[:, None] / sizes.max(), shares, exponents)
        levels = counts @ misses / len(sizes)
        squares = counts @ (misses - levels) ** 2 + np.sum((np.log(values) - means[which]) ** 2)
        freedom = max(len(sizes) - 3, 1)
        most = squares.min() * (1 + errors_in_margin(freedom) ** 2 / freedom)
        kept = np.argsort(squares, kind="stable")[: np.sum(squares <= most)]
        margins = np.sqrt((most - squares[kept]) / len(sizes))
        return LevellingLaw(sizes.max(), shares[kept], exponents[kept], levels[kept], margins)

    @property
    def shows_floor(self) -> bool:
        return bool(self.floor_shares.all())

    def log_at(self, size: float) -> Estimate:
        """The logarithm of the typical value at `size`."""
        logs = self.levels + _log_shape(size / self.largest, self.floor_shares, self.exponents)
        return Estimate(float(logs[0]), np.min(logs - self.margins), np.max(logs + self.margins))


def _log_shape(ratio: np.ndarray | float, share: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    return np.log(share + (1 - share) * ratio ** (2 * exponent)) / 2
