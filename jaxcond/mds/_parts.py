"""The map's error over all pairs, and in the parts that a sum over all pairs would hide."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.spatial.distance import cdist

from .._device.precision import epsilon
from .._input.dissimilarities import place_of, tight_groups, tiles
from ._distances import Distances, Points

# The distances from some points to all of them.
Rows = Callable[[Points], np.ndarray]

_FEW_AXES = 32
# A point stands out at this multiple of the median point's error, or else of the tolerance.
_TIMES_MEDIAN, _TIMES_TOLERANCE = 25, 5


class Part(NamedTuple):
    """The distances from `rows` to `columns`. `place` says which they are, within a sentence."""

    rows: Int[np.ndarray, " rows"]
    columns: Points = slice(None)
    place: str = ""

    @property
    def is_group(self) -> bool:
        return self.columns is self.rows


def mapped(coordinates: Float[np.ndarray, "points axes"]) -> Rows:
    if coordinates.shape[1] <= _FEW_AXES:
        return lambda rows: cdist(coordinates[rows], coordinates)
    norms = np.sum(coordinates**2, axis=1)

    def by_products(rows: Points) -> np.ndarray:
        squares = norms[rows, None] + norms - 2 * coordinates[rows] @ coordinates.T
        squares[np.arange(len(squares)), np.arange(len(norms))[rows]] = 0
        return np.sqrt(np.maximum(squares, 0))

    return by_products


def _sums(fitted: Rows, given: Distances, part: Part) -> Float[np.ndarray, "2 rows"]:
    """Each row's squared misfit and squared size. A negative square makes d imaginary."""
    sums = np.empty((2, len(part.rows)))
    for tile in tiles(len(part.rows)):
        rows = tile if len(part.rows) == len(given) else part.rows[tile]
        squares = given.squares(rows)[:, part.columns]
        gaps = (fitted(rows) - given.lengths(rows))[:, part.columns] ** 2 - np.minimum(squares, 0)
        sums[:, tile] = gaps.sum(1), np.abs(squares).sum(1)
    return sums


def _ratio(misfits: np.ndarray, sizes: np.ndarray) -> float:
    return math.sqrt(misfits.sum() / sizes.sum()) if sizes.any() else 0.0


def error_in(part: Part, fitted: Rows, given: Distances) -> float:
    """‖d̂ − d‖/‖d‖."""
    return _ratio(*_sums(fitted, given, part))


def part_errors(
    fitted: Rows, given: Distances, tolerance: float
) -> tuple[list[tuple[float, Part]], float, Float[np.ndarray, " points"]]:
    """Each part with its error, worst first; the error over all pairs; and each point's misfit."""
    whole = Part(np.arange(len(given)))
    misfits, sizes = _sums(fitted, given, whole)
    overall = _ratio(misfits, sizes)
    found = [(overall, whole), *((error_in(part, fitted, given), part) for part in _groups(given))]
    errors = np.sqrt(misfits / np.where(sizes > 0, sizes, np.inf))
    usual = np.clip(_TIMES_MEDIAN * np.median(errors), tolerance, _TIMES_TOLERANCE * tolerance)
    if overall <= tolerance and errors.max() > usual:
        point = int(errors.argmax())
        part = Part(np.array([point]), place=f" from {given.name(point)}")
        found.append((float(errors[point]), part))
    return sorted(found, key=lambda item: -item[0]), overall, misfits


def _groups(given: Distances) -> list[Part]:
    condensed = np.concatenate(
        [
            row[tile.start + index + 1 :]
            for tile in tiles(len(given))
            for index, row in enumerate(given.lengths(tile))
        ]
    )
    # Distances computed from inner products leave copies of one point about this far apart.
    blur = 8 * math.sqrt(epsilon(np.float64)) * condensed.max()
    parts = []
    for points, diameter in tight_groups(condensed):
        if diameter**2 <= given.square_noise(diameter):
            continue
        if 2 * len(points) < len(given):
            rows = given.lengths(points)
            # Three near copies of a point have no shape to lose, if they make a triangle at all.
            if len(points) == 3 and rows[:, points].sum() >= 4 * diameter * (1 - 1e-3):
                continue
            outside = np.delete(rows, points, axis=1)
            if diameter <= blur and np.ptp(outside, axis=0).max() <= 1e-5 * diameter:
                continue
        parts.append(Part(points, points, " " + place_of(points, given.labels, "point")))
    return parts
