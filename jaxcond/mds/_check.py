"""Does the map reproduce the distances?"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._dissimilarities import count_points, tiles
from .._errors import InputError
from .._validation import count, one_of, positive, real_array
from ..report import Condition, Report
from ._conditions import distinct_axes, euclidean, metric
from ._distances import Distances
from ._embed import map_notes
from ._gram import KINDS
from ._results import CheckDetails, Reading
from ._spectrum import Spectrum, spectrum_ends, whole_spectrum

WHOLE_SPECTRUM_POINTS = 2000
_SHEPARD_PAIRS = 3000
_FEW_AXES = 32

Rows = Callable[[slice], np.ndarray]


def check(
    d: Any,
    *,
    kind: str,
    dimensions: int = 2,
    tolerance: float = 0.05,
    correction: str | None = None,
    symmetrize: bool = False,
) -> Report:
    """Makes the map that `embed` makes, and measures ‖d̂ − d‖/‖d‖ over all pairs.

    After a `correction` the spectrum and conditions describe the corrected distances, while the
    error is still measured against `d`. Above 2000 points only the ends of the spectrum are found.
    """
    return _check(Distances.of(d, kind, symmetrize), dimensions, tolerance, correction)


def check_similarities(
    r: Any,
    *,
    reading: str = "squared",
    dimensions: int = 2,
    tolerance: float = 0.05,
    correction: str | None = None,
    symmetrize: bool = False,
) -> Report:
    """`check` on 1 − r, both as a distance and as a squared distance, in `details.readings`.

    The verdict and the map are those of `reading`. For Pearson correlations of complete patterns,
    "squared" is always Euclidean.
    """
    one_of("reading", reading, KINDS)
    values = np.asarray(real_array("r", r, finite=False))
    count_points("r", values.shape)
    if np.nanmax(values, initial=0) > 1.001:
        raise InputError(f"`r` reaches {np.nanmax(values):g}. Scale it so that 1 means identical.")
    given = Distances.of(
        1 - (r if hasattr(r, "columns") else values), "distance", symmetrize, "(1 - r)"
    )
    reports = {
        kind: _check(
            dataclasses.replace(given, squared=kind == "squared"), dimensions, tolerance, correction
        )
        for kind in KINDS
    }
    readings = {kind: Reading.of(report) for kind, report in reports.items()}
    report = reports[reading]
    details = dataclasses.replace(report.details, readings=readings)
    meaning = "a squared distance" if reading == "squared" else "a distance"
    return report.with_details(details, claim=f"{report.claim} 1 − r is read as {meaning}.")


def _check(given: Distances, dimensions: int, tolerance: float, correction: str | None) -> Report:
    dimensions, tolerance = count("dimensions", dimensions), positive("tolerance", tolerance)
    distances = given.corrected(correction)
    gram, zero = distances.gram()
    if len(given) <= WHOLE_SPECTRUM_POINTS:
        spectrum = whole_spectrum(gram, zero)
    else:
        spectrum = spectrum_ends(gram, dimensions + 1, zero, cubic=False)
    del gram
    coordinates = spectrum.coordinates(dimensions)
    error, misfits = _error(_mapped(coordinates), given)

    flat = euclidean(spectrum)
    triangles, triple = metric(distances, misfits, flat.holds is True)
    if triangles.holds is False and flat.holds is not False:
        flat = Condition(False, None, None, "assumption", "What is not metric is not Euclidean.")
    conditions = {
        "metric": triangles,
        "euclidean": flat,
        "enough_dimensions": _enough(distances, spectrum, coordinates, flat, tolerance),
        "distinct_axes": distinct_axes(spectrum, dimensions),
    }
    if correction:
        conditions["small_correction"] = Condition.at_most(
            _error(distances.lengths, given)[0],
            tolerance,
            holds="The correction changes the distances by less than the tolerance.",
            fails="The correction itself changes the distances by more than the tolerance.",
        )
    notes = list(map_notes(distances, spectrum, dimensions))
    if not spectrum.is_whole:
        notes.append(
            f"Above {WHOLE_SPECTRUM_POINTS} points only the ends of the spectrum are found, so "
            "the rank, the number of negative eigenvalues and the fit measures are left undecided."
        )
    if not spectrum.settled:
        notes.append("The iteration was cut short: the lowest eigenvalue may be lower still.")
    return Report.of(
        topic="mds",
        claim=(
            f"Classical scaling in {dimensions} dimension{'s' * (dimensions > 1)} reproduces the "
            f"distances between these {len(given)} points."
        ),
        verdict="holds" if error <= tolerance else "breaks",
        reason=f"The map's distances are off by {100 * error:.3g}% (‖d̂ − d‖/‖d‖).",
        error=error,
        tolerance=tolerance,
        conditions=conditions,
        details=_details(given, distances.constant, spectrum, coordinates, triple),
        dtype=given.dtype,
        causes=("metric", "euclidean", "small_correction", "enough_dimensions"),
        notes=notes,
    )


def _mapped(coordinates: np.ndarray) -> Rows:
    from scipy.spatial.distance import cdist

    if coordinates.shape[1] <= _FEW_AXES:
        return lambda rows: cdist(coordinates[rows], coordinates)
    norms = np.sum(coordinates**2, axis=1)

    def by_products(rows: slice) -> np.ndarray:
        squares = norms[rows, None] + norms - 2 * coordinates[rows] @ coordinates.T
        np.fill_diagonal(squares[:, rows], 0)
        return np.sqrt(np.maximum(squares, 0))

    return by_products


def _error(fitted: Rows, given: Distances) -> tuple[float, np.ndarray]:
    """‖d̂ − d‖/‖d‖, and each point's squared misfit. A negative square makes d imaginary."""
    misfits, total = np.empty(len(given)), 0.0
    for rows in tiles(len(given)):
        squares = given.squares(rows)
        gaps = (fitted(rows) - given.lengths(rows)) ** 2 - np.minimum(squares, 0)
        misfits[rows] = gaps.sum(1)
        total += np.abs(squares).sum()
    return math.sqrt(misfits.sum() / total) if total else 0.0, misfits


def _enough(
    distances: Distances,
    spectrum: Spectrum,
    coordinates: np.ndarray,
    flat: Condition,
    tolerance: float,
) -> Condition:
    """How far the map's distances are from those of the map with every positive axis."""
    remedy = "Raise `dimensions`."
    if flat.holds:
        gap = _error(_mapped(coordinates), distances)[0]
    elif spectrum.is_whole or spectrum.positive < len(spectrum.values):
        few, every = _mapped(coordinates), _mapped(spectrum.coordinates(max(spectrum.positive, 1)))
        gap = _error(
            lambda rows: distances.lengths(rows) + few(rows) - every(rows), _real(distances)
        )[0]
        remedy = (
            f"More axes may not fit better, though: with all {spectrum.positive} the error is "
            f"{100 * _error(every, distances)[0]:.3g}%."
        )
    else:
        return Condition.undecided("This needs the whole spectrum, which was not computed.")
    return Condition.at_most(
        gap,
        tolerance,
        holds="The axes left out change the distances by less than the tolerance.",
        fails=f"The axes left out change the distances by more than the tolerance. {remedy}",
    )


def _real(distances: Distances) -> Distances:
    if distances.correction or distances.matrix.min() >= 0:
        return distances
    return dataclasses.replace(distances, matrix=np.maximum(distances.matrix, 0))


def _details(
    given: Distances,
    constant: float,
    spectrum: Spectrum,
    coordinates: np.ndarray,
    triple: tuple[int, int, int] | None,
) -> CheckDetails:
    points, whole = len(given), spectrum.is_whole
    values = np.where(np.abs(spectrum.values) > spectrum.zero, spectrum.values, 0)
    fit = None
    if whole:
        kept = np.maximum(values[: coordinates.shape[1]], 0).sum()
        totals = np.abs(values).sum(), np.maximum(values, 0).sum()
        first, second = (min(float(kept / total), 1.0) if total else 1.0 for total in totals)
        fit = first, second
    if points * (points - 1) <= 2 * _SHEPARD_PAIRS:
        i, j = np.triu_indices(points, 1)
    else:
        i, step = np.random.default_rng(0).integers([[0], [1]], points, size=(2, _SHEPARD_PAIRS))
        j = (i + step) % points
    observed = given.matrix[i, j]
    return CheckDetails(
        coordinates=coordinates,
        labels=given.labels,
        eigenvalues=values,
        min_eigenvalue=spectrum.lowest if spectrum.lowest < -spectrum.zero else 0.0,
        rank=spectrum.positive if whole else None,
        negative_eigenvalues=int((values < 0).sum()) if whole else None,
        goodness_of_fit=fit,
        violating_triple=triple,
        constant=constant,
        _observed=np.sqrt(np.maximum(observed, 0)) if given.squared else observed,
        _fitted=np.linalg.norm(coordinates[i] - coordinates[j], axis=1),
    )
