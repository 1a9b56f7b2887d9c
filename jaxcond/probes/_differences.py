"""Slopes from a function's values alone, each with its own uncertainty."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

Entries = Float[np.ndarray, " entries"]
Ladder = Float[np.ndarray, "steps entries"]
Line = Callable[[float], Entries]

# In units of the coordinates' own sizes. The ratio is not round, so no period fits every step.
_RATIO = 3.7
_STEPS = 0.05 / _RATIO ** np.arange(15)
QUICK_STEP = 1e-5
_SAFETY, _ABRUPT = 4, 1e3
# The ladders of so many entries stay in the processor's cache.
_BLOCK = 4096


class Interval(NamedTuple):
    """Where each slope lies. At a kink, that is anywhere between the slopes of the two sides."""

    middle: Entries
    radius: Entries
    is_kink: np.ndarray


def quick_slope(line: Line) -> tuple[Entries, Entries]:
    """One central difference, and the rounding of the values over its step."""
    above, below = line(QUICK_STEP), line(-QUICK_STEP)
    return (above - below) / (2 * QUICK_STEP), _last_digit(np.abs(above)) / QUICK_STEP


def slope(line: Line, noise: Entries | float, *, is_smooth: bool) -> Interval:
    """The slope of `line` at 0, where its values are uncertain by `noise`.

    A side that leaves the domain is left out. With `is_smooth`, central differences may narrow
    the interval; they are blind to a slight kink.
    """
    centre = line(0.0)
    sides = [[line(sign * step) for step in _STEPS] for sign in (1, -1)]
    noises = np.broadcast_to(noise, centre.shape)

    def within(block: slice) -> Interval:
        above, below = (np.array([values[block] for values in side]) for side in sides)
        return _from_ladders(centre[block], above, below, noises[block], is_smooth)

    blocks = [within(slice(start, start + _BLOCK)) for start in range(0, centre.size, _BLOCK)]
    return Interval(*map(np.concatenate, zip(*blocks, strict=True)))


def _from_ladders(
    centre: Entries, above: Ladder, below: Ladder, noise: Entries, is_smooth: bool
) -> Interval:
    noise = noise + _last_digit(np.fmax(np.abs(above), np.abs(below)))
    rises, falls = above - centre, centre - below
    fine = _interval(rises, falls, noise, is_smooth)
    # A bisection's result is a staircase. Its slope is that of the stairs, not of one tread.
    stair = np.fmax(_stair(rises, noise), _stair(falls, noise))
    if not stair.any():
        return fine
    coarse = _interval(rises, falls, noise + stair, is_smooth=True)
    is_stairs = np.abs(coarse.middle - fine.middle) > _SAFETY * coarse.radius
    return Interval(*(np.where(is_stairs, *pair) for pair in zip(coarse, fine, strict=True)))


def _interval(rises: Ladder, falls: Ladder, noise: Ladder, is_smooth: bool) -> Interval:
    (right, right_radius), (left, left_radius) = (
        _limit(changes, noise, (1, 2)) for changes in (rises, falls)
    )
    low = np.fmin(left - left_radius, right - right_radius)
    high = np.fmax(left + left_radius, right + right_radius)
    is_kink = np.abs(left - right) > left_radius + right_radius
    middle, radius = (low + high) / 2, (high - low) / 2
    if is_smooth:
        central, central_radius = _limit((rises + falls) / 2, noise / 2, (2,))
        is_better = ~is_kink & (central_radius < radius)
        middle = np.where(is_better, central, middle)
        radius = np.where(is_better, central_radius, radius)
    return Interval(middle, radius, is_kink)


def _last_digit(sizes: np.ndarray) -> np.ndarray:
    return 2 * np.finfo(np.float64).eps * sizes


def _stair(changes: Ladder, noise: Ladder) -> Entries:
    """The height of a jump at which the values, smooth over smaller steps, first turn rough."""
    steps = _STEPS[:, None]
    rough = (np.abs(np.diff(changes / steps, axis=0)) * steps[:-1])[::-1]
    is_abrupt = rough[1:] > _ABRUPT * (rough[:-1] + noise[-1])
    heights = np.take_along_axis(rough[1:], is_abrupt.argmax(axis=0)[None], axis=0)[0]
    return np.where(is_abrupt.any(axis=0), heights, 0)


def _limit(changes: Ladder, noise: Ladder, powers: tuple[int, ...]) -> tuple[Entries, Entries]:
    """Richardson's extrapolation, at the sharpest step that every smaller step bears out."""
    quotients = changes / _STEPS[:, None]
    for power in powers:
        quotients = quotients[1:] + np.diff(quotients, axis=0) / (_RATIO**power - 1)
    estimates, shifts = quotients[:0:-1], np.abs(np.diff(quotients, axis=0))[::-1]
    # The smallest steps show the noise that is not rounding, such as a solver's.
    seen = np.nan_to_num(shifts[:3] * _STEPS[:-4:-1, None], posinf=0).max(axis=0)
    blurs = (np.fmax(noise, seen) / _STEPS[:, None])[::-1]
    best, radius = np.full((2, estimates.shape[1]), np.nan)
    low, high = np.full_like(best, -np.inf), np.full_like(best, np.inf)
    for rung, estimate in enumerate(estimates):
        reach = _SAFETY * (shifts[rung] + blurs[rung])
        low, high = np.fmax(low, estimate - reach), np.fmin(high, estimate + reach)
        is_better = (low <= high) & np.isfinite(reach) & ~(reach >= radius)
        best, radius = np.where(is_better, estimate, best), np.where(is_better, reach, radius)
        if rung >= 2:
            # Once curvature leads, larger steps can only seem sharper, by passing over features.
            grows = np.all(shifts[rung - 1 : rung + 1] > _RATIO * shifts[rung - 2 : rung], axis=0)
            low = np.where(grows & (shifts[rung] > blurs[rung]), np.inf, low)
    return best, radius
