"""Where each width's loss is lowest, how well the runs locate that, and how it moves."""

import functools
import math
from typing import final

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import interpolate, special

from .._stats.estimate import Estimate, errors_in_margin
from .._stats.power_law import PowerLaw

# The least fall of the loss, as a share of it, that counts as learning.
LEAST_LEARNED = 0.02
# These are shares of a valley's depth: differences that count as none, with several seeds and with
# one, and the rise in one step of the grid beyond which the bottom is not resolved.
_LEAST_DIFFERENCE, _LEAST_DIFFERENCE_ALONE, _SHARP = 0.005, 0.05, 0.5
_FINE_POINTS = 2000


@final
class Valleys:
    """Loss against the logarithm of the rate, at each width.

    A height is the logarithm of a loss, or the loss itself if some are negative. `curves` are the
    means over the seeds, and a valley's depth is the fall from the untrained networks' height.
    """

    def __init__(
        self,
        widths: list[int],
        rates: list[float],
        initial: Float[np.ndarray, "widths seeds"],
        losses: Float[np.ndarray, "widths seeds rates"],
        rounding: float,
        level: float,
    ):
        self.widths, self.rates, self._level = np.array(widths), np.array(rates), level
        self.log_rates, self.log_range = np.log(rates), math.log(widths[-1] / widths[0])
        # Below this, losses differ only by rounding.
        floor = rounding * initial[..., None]
        self._is_logarithmic = bool((initial > 0).all() and (losses >= -floor).all())
        if self._is_logarithmic:
            initial, losses = np.log(initial), np.log(np.maximum(losses, floor))
        self.starts, self.curves = initial.mean(axis=1), losses.mean(axis=1)
        self.best: Int[np.ndarray, " widths"] = self.curves.argmin(axis=1)
        self.lowest = self.curves.min(axis=1)
        self.has_finite_rate = np.isfinite(self.lowest)
        self.depths = np.maximum(self.starts - self.lowest, 0)
        # How far a run rose above its start says nothing about the minimum.
        self._heights = np.minimum(losses, initial[..., None])

    def as_losses(self, heights: np.ndarray) -> np.ndarray:
        return np.exp(heights) if self._is_logarithmic else heights

    @property
    def has_learned(self) -> Bool[np.ndarray, " widths"]:
        return self.depths > LEAST_LEARNED * (1 if self._is_logarithmic else np.abs(self.starts))

    @functools.cached_property
    def _neighbours(self) -> Int[np.ndarray, "widths 2"]:
        return np.clip(self.best[:, None] + [-1, 1], 0, len(self.rates) - 1)

    @functools.cached_property
    def margins(self) -> Float[np.ndarray, " widths"]:
        """By how much a rate must be worse than the best for the seeds to show it."""
        seeds = self._heights.shape[1]
        if seeds == 1:
            return _LEAST_DIFFERENCE_ALONE * self.depths
        variances = [
            np.var(heights[:, other] - heights[:, best], ddof=1)
            for heights, best, others in zip(
                self._heights, self.best, self._neighbours, strict=True
            )
            for other in others
            if other != best
        ]
        # A median, since seeds differ most at a rate on the verge of divergence.
        variance = np.median(variances) * (seeds - 1) / special.chdtri(seeds - 1, 0.5)
        errors = errors_in_margin(len(self.widths) * (seeds - 1), self._level)
        return np.maximum(errors * math.sqrt(variance / seeds), _LEAST_DIFFERENCE * self.depths)

    @functools.cached_property
    def near_best(self) -> Int[np.ndarray, "widths 2"]:
        """The first and the last of the rates that may be the best."""
        return self._rates_within(self.margins)

    def _rates_within(self, margins: Float[np.ndarray, " widths"]) -> Int[np.ndarray, "widths 2"]:
        is_near = self.curves <= (self.lowest + margins)[:, None]
        return np.array([np.flatnonzero(row)[[0, -1]] for row in is_near])

    @functools.cached_property
    def brackets(self) -> Float[np.ndarray, "widths 2"]:
        """The log rates between which the true minimum lies. An edge leaves one side open."""
        # The best of many noisy rates is also the luckiest, so one margin would not do.
        ends = self._rates_within(2 * self.margins)
        brackets = np.array([-np.inf, *self.log_rates, np.inf]).take(ends + np.array([0, 2]))
        brackets[~self.has_learned] = -np.inf, np.inf
        brackets[~self.has_finite_rate] = -np.inf, self.log_rates[0]
        return brackets

    @property
    def least_drift(self) -> float:
        """The exponent that the brackets prove, from the narrowest width, over the whole range."""
        lows, highs = self.brackets.T
        rise, fall = max(lows.max() - highs[0], 0), max(lows[0] - highs.min(), 0)
        return float(rise if rise > fall else -fall) / self.log_range

    @property
    def step(self) -> float:
        """The largest step of the grid beside a best rate, in its logarithm."""
        return float(np.abs(self.log_rates[self._neighbours.T] - self.log_rates[self.best]).max())

    @property
    def is_sharp(self) -> bool:
        rises = np.take_along_axis(self.curves, self._neighbours, axis=1).max(axis=1) - self.lowest
        return bool((rises > _SHARP * self.depths).any())

    @property
    def given_up(self) -> Float[np.ndarray, " widths"]:
        """The height lost at each width by training at the narrowest's best rate."""
        return self.curves[:, self.best[0]] - self.lowest

    def centres(self, share: float) -> Float[np.ndarray, "widths seeds"]:
        """Each network's log rate at the centre of the lowest `share` of its valley.

        Unlike the best rate of the grid, it moves by less than a step, and does not jump about in a
        broad minimum. It needs valleys with a wall on both sides.
        """
        walls = [
            min(curve[:best].max() - curve[best], curve[best:].max() - curve[best])
            for curve, best in zip(self.curves, self.best, strict=True)
        ]
        # The bottom stays within the grid, which would otherwise hold the centre in place.
        bottoms = self.depths * min(share, *(walls / self.depths))
        fine = np.linspace(self.log_rates[0], self.log_rates[-1], _FINE_POINTS)
        heights = interpolate.Akima1DInterpolator(self.log_rates, self._heights, axis=-1)(fine)
        tops = heights.min(axis=-1, keepdims=True) + bottoms[:, None, None]
        weights = np.maximum(tops - heights, 0)
        return weights @ fine / weights.sum(axis=-1)

    def exponent_of(self, log_rates: Float[np.ndarray, "widths seeds"]) -> Estimate:
        law = PowerLaw.fit(np.repeat(self.widths, log_rates.shape[1]), np.exp(log_rates).ravel())
        assert law is not None
        return law.exponent_at(self._level)

    def descent_exponent(self) -> float | None:
        """That of the rate at which the curves, on their way down, pass one height.

        `None` if the grid shows no height that all of them pass.
        """
        top, bottom = self.curves[:, 0].min(), self.lowest.max()
        if top <= bottom:
            return None
        # Early in the descent, since a wider network's deeper valley would look like a shift.
        height, passes = top - (top - bottom) / 4, []
        for curve in np.minimum(self.curves, np.finfo(np.float32).max):
            below = np.argmax(curve <= height)
            pair = [below, below - 1]
            passes.append([np.interp(height, curve[pair], self.log_rates[pair])])
        return self.exponent_of(np.array(passes)).value
