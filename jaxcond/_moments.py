"""Moments of a stream of samples, and a test of their mean that allows for rare events."""

import dataclasses
import math
from typing import final

import numpy as np
from jaxtyping import Bool, Float
from scipy import special

PerCoordinate = Float[np.ndarray, " size"]

# Below this many effective events, a variance cannot be trusted.
FEWEST_EVENTS = 10
_CACHED_NUMBERS = 2**15


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Moments:
    """Sums of the first four powers about the first sample, which keeps a constant exactly so."""

    count: int
    origin: PerCoordinate
    sums: Float[np.ndarray, "4 size"]

    @staticmethod
    def of(samples: Float[np.ndarray, "samples size"], origin: PerCoordinate) -> "Moments":
        sums, width = np.empty((4, len(origin))), max(_CACHED_NUMBERS // len(samples), 16)
        for first in range(0, len(origin), width):
            part = slice(first, first + width)
            shifted = samples[:, part] - origin[None, part]
            squares = shifted * shifted
            sums[:2, part] = shifted.sum(axis=0), squares.sum(axis=0)
            sums[2:, part] = [np.einsum("sn,sn->n", squares, other) for other in (shifted, squares)]
        return Moments(len(samples), origin, sums)

    def merged(self, other: "Moments") -> "Moments":
        return Moments(self.count + other.count, self.origin, self.sums + other.sums)

    @property
    def mean(self) -> PerCoordinate:
        return self.origin + self.sums[0] / self.count

    def _central(self) -> tuple[PerCoordinate, PerCoordinate, PerCoordinate]:
        a, b, c, d = self.sums / self.count
        second = np.maximum(b - a**2, 0)
        return second, c - 3 * a * b + 2 * a**3, d - 4 * a * c + 6 * a**2 * b - 3 * a**4

    @property
    def variance(self) -> PerCoordinate:
        return self._central()[0] * self.count / max(self.count - 1, 1)

    @property
    def is_informative(self) -> Bool[np.ndarray, " size"]:
        """count/kurtosis is the number of events where they are rare, and count/3 for a normal."""
        second, _, fourth = self._central()
        return (second > 0) & (self.count * second**2 >= FEWEST_EVENTS * fourth)

    def scores(self, expected: PerCoordinate | float) -> PerCoordinate:
        """Normal scores of the mean's excess, or 0 where too little was seen.

        Each is the more cautious of Student's and of Hall's (1992) correction for skewness.
        """
        usable = self.is_informative
        second, third, _ = self._central()
        second = np.where(usable, second, 1)
        t = np.where(usable, (self.mean - expected) * np.sqrt((self.count - 1) / second), 0)
        skew = np.where(usable, third / second**1.5, 0) / (3 * math.sqrt(self.count))
        corrected = t + skew * t**2 + skew**2 * t**3 / 3 + skew / 2
        cautious = np.minimum(np.abs(t), np.maximum(np.sign(t) * corrected, 0))
        return -np.sign(t) * special.ndtri(
            np.maximum(special.stdtr(self.count - 1, -cautious), 1e-300)
        )
