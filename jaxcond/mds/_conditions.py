"""What the distances must be like for a map to reproduce them."""

import numpy as np
from scipy.spatial.distance import cdist, pdist, squareform

from .._device.precision import epsilon
from .._input.dissimilarities import tiles
from ..report import Condition
from ._distances import Distances
from ._spectrum import Spectrum

Triple = tuple[int, int, int]

ALL_TRIPLES_POINTS = 1000
_PIVOTS = 8


def euclidean(spectrum: Spectrum) -> Condition:
    if spectrum.lowest < -spectrum.zero:
        share = -spectrum.lowest / np.abs([spectrum.values[0], spectrum.lowest]).max()
        holds, message = (
            False,
            f"The most negative eigenvalue is {100 * share:.3g}% of the largest in size, so no "
            "points in any dimension have exactly these distances. See that `kind` is right and "
            "that the values kept their digits, or ask for a `correction`.",
        )
    elif spectrum.settled:
        holds, message = True, "No eigenvalue is negative beyond rounding."
    else:
        holds, message = None, "No negative eigenvalue was found. `embed` can rule one out."
    return Condition(holds, spectrum.lowest, -spectrum.zero, "assumption", message)


def metric(
    distances: Distances, misfits: np.ndarray, is_euclidean: bool
) -> tuple[Condition, Triple | None]:
    """Also (i, j, k) with d[i, k] > d[i, j] + d[j, k]. `misfits` ranks the points to try."""
    points, name = len(distances), distances.name
    size = max(float(distances.lengths(rows).max()) for rows in tiles(points))
    rounding = max(4 * epsilon(distances.dtype), 1e-7) * size
    rounding += 3 * (distances.noise**0.5 if distances.squared else distances.noise)
    if not distances.correction and (low := distances.matrix.min()) < -rounding * size:
        i, j = divmod(int(distances.matrix.argmin()), points)
        message = f"The square for {name(i)} and {name(j)} is negative, so it is no distance."
        return Condition(False, low, -rounding * size, "assumption", message), None

    def row(point: int) -> np.ndarray:
        return distances.lengths(slice(point, point + 1))[0]

    # The triangle inequality says that rows i and j differ nowhere by more than d[i, j].
    if exhaustive := points <= ALL_TRIPLES_POINTS:
        pivots, lengths = np.arange(points), distances.lengths()
        spread = squareform(pdist(lengths, "chebyshev"))
    else:
        pivots = np.argsort(misfits)[-_PIVOTS:]
        lengths = np.array([row(pivot) for pivot in pivots])
        spread = np.hstack(
            [cdist(lengths, distances.lengths(rows), "chebyshev") for rows in tiles(points)]
        )
    excess = spread - lengths
    pivot, j = divmod(int(excess.argmax()), points)
    i, worst = int(pivots[pivot]), float(excess.max())
    if worst > rounding:
        k = int(np.abs(row(i) - row(j)).argmax())
        i, j = (i, j) if row(i)[k] > row(j)[k] else (j, i)
        triple = distances.number(i), distances.number(j), distances.number(k)
        message = (
            f"From {name(i)} to {name(k)} is {row(i)[k]:.7g}, but by way of {name(j)} only "
            f"{row(i)[j]:.7g} + {row(j)[k]:.7g}. No map can show that. Check these values."
        )
        return Condition(False, worst, rounding, "assumption", message), triple
    if exhaustive or is_euclidean:
        message = "No detour is shorter than the direct distance."
        return Condition(True, worst, rounding, "assumption", message), None
    return Condition.undecided(
        f"Above {ALL_TRIPLES_POINTS} points, only the triples with one of the {_PIVOTS} "
        "worst-fitting points are tried. None of those breaks the triangle inequality."
    ), None


def distinct_axes(spectrum: Spectrum, dimensions: int) -> Condition:
    if spectrum.positive <= dimensions and spectrum.settled:
        return Condition(True, None, None, "assumption", "No positive axis is left out.")
    last, following = spectrum.values[dimensions - 1 : dimensions + 1]
    if not spectrum.settled:
        return Condition.undecided("The eigenvalues had not settled.")
    gap, least = (last - following) / last, max(1e-6, 2 * spectrum.zero / last)
    message = "The last axis kept is stronger than the first left out."
    if gap <= least:
        message = (
            f"Axes {dimensions} and {dimensions + 1} have the same eigenvalue, so this map is one "
            "of many that differ by more than a rotation. Keep all the tied axes, or none."
        )
    return Condition(gap > least, gap, least, "assumption", message)
