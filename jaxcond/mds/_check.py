"""Does the map reproduce the distances?"""

import dataclasses
from typing import Any

import numpy as np

from .._device.precision import epsilon
from .._errors import InputError
from .._input.dissimilarities import count_points
from .._input.validation import count, one_of, positive, real_array
from ..report import Condition, Report, Verdict
from ._conditions import Triple, distinct_axes, euclidean, metric
from ._distances import Distances
from ._embed import map_notes
from ._gram import KINDS
from ._parts import Part, error_in, mapped, part_errors
from ._results import CheckDetails, Reading
from ._spectrum import Spectrum

WHOLE_SPECTRUM_POINTS = 2000
_SHEPARD_PAIRS = 3000


def check(
    d: Any,
    *,
    kind: str,
    dimensions: int = 2,
    tolerance: float = 0.05,
    correction: str | None = None,
    symmetrize: bool = False,
) -> Report:
    """Makes a map from distances, and says whether the map reproduces them.

    The map is that of `embed`. With d̂ for the distances on it, `error` is ‖d̂ − d‖/‖d‖ in the part
    of the map that fits worst. The parts are all pairs together, the pairs within each tight
    cluster, and the distances from any one point that fits far worse than the rest.

    After a `correction`, the eigenvalues and conditions describe the corrected distances. The error
    is still measured against `d`.

    **Arguments:**

    - `d`: the dissimilarities between M points. This is an M×M array, a pandas frame with the
      points' labels, or a condensed vector: the M(M − 1)/2 values above the diagonal, row by row.
    - `kind`: `"distance"`, or `"squared"` if the values are squared distances. It is never guessed.
    - `dimensions`: the number of axes of the map, 2 by default. Only positive eigenvalues give
      axes, so the map may have fewer.
    - `tolerance`: the largest error that still holds, 0.05 by default.
    - `correction`: by default none. `"lingoes"` adds the least constant to the squares that leaves
      no eigenvalue negative, and `"cailliez"` adds one to the distances.
    - `symmetrize`: whether to average the two halves of the matrix and zero its diagonal. By
      default, asymmetry or a diagonal beyond rounding is refused.

    **Returns:** a `Report` with `CheckDetails`.

    **Example:**

    ```python
    from jaxcond import mds

    print(mds.check([3, 4, 5], kind="distance").verdict)  # holds
    star = mds.check([1, 1, 1, 2, 2, 2], kind="distance")
    print(star.verdict, star.failed)  # breaks ('euclidean',)
    ```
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
    """Makes a map from similarities r, such as correlations, and says whether it reproduces 1 − r.

    1 − r can be read as a distance or as a squared distance, and the two give different maps. This
    runs `check` on both, and puts them side by side in `details.readings`. For Pearson correlations
    of patterns with no missing values, the squared reading is always Euclidean.

    **Arguments:**

    - `r`: the similarities, in any form that `check` takes. None may exceed 1, and the diagonal is
      1.
    - `reading`: the one that gives the verdict and the map: `"squared"`, the default, or
      `"distance"`.
    - `dimensions`, `tolerance`, `correction`, `symmetrize`: as in `check`.

    **Returns:** a `Report` with `CheckDetails`.

    **Example:**

    ```python
    import numpy as np
    from jaxcond import mds

    patterns = np.random.default_rng(0).normal(size=(8, 3))
    report = mds.check_similarities(np.corrcoef(patterns))
    print(report.verdict)  # holds
    print(report.details.readings["distance"].verdict)  # breaks
    ```
    """
    one_of("reading", reading, KINDS)
    values = np.asarray(real_array("r", r, finite=False))
    count_points("r", values.shape)
    if np.nanmax(values, initial=0) > 1.001:
        raise InputError(f"`r` reaches {np.nanmax(values):g}. Scale it so that 1 means identical.")
    given = Distances.of(
        1 - (r if hasattr(r, "columns") else values), "distance", symmetrize, "(1 - r)"
    )
    given = dataclasses.replace(given, noise=4 * epsilon(given.dtype))
    reports = {
        kind: _check(
            dataclasses.replace(given, squared=kind == "squared"), dimensions, tolerance, correction
        )
        for kind in KINDS
    }
    readings = {kind: Reading(one.verdict, one.error, one.details) for kind, one in reports.items()}
    report = reports[reading]
    details = dataclasses.replace(report.details, readings=readings)
    meaning = "a squared distance" if reading == "squared" else "a distance"
    return report.with_details(details, claim=f"{report.claim} 1 − r is read as {meaning}.")


def _check(given: Distances, dimensions: int, tolerance: float, correction: str | None) -> Report:
    dimensions, tolerance = count("dimensions", dimensions), positive("tolerance", tolerance)
    distances = given.corrected(correction)
    spectrum, rounding = _spectrum(distances, dimensions)
    coordinates = spectrum.coordinates(dimensions)
    errors, overall, misfits = part_errors(mapped(coordinates), given, tolerance)
    failures = [item for item in errors if item[0] > tolerance]
    certain = next(
        (item for item in failures if not _is_lost(*item, given, rounding, dimensions, tolerance)),
        None,
    )
    error, part = certain or errors[0]
    verdict: Verdict = "holds" if error <= tolerance else "breaks"
    reason = f"The map's distances{part.place} are off by {100 * error:.3g}% (‖d̂ − d‖/‖d‖)"
    reason += f", and over all pairs by {100 * overall:.3g}%." if part.place else "."

    flat, triangles, triple = _shape(distances, spectrum, misfits)
    enough = _enough(distances, spectrum, coordinates, part, flat, tolerance)
    if part.is_group and verdict == "breaks":
        # Beside the other points' distances, the group's own defects can pass for rounding.
        group = distances.among(part.rows)
        own = _spectrum(group, dimensions)[0]
        own_flat, own_triangles, own_triple = _shape(group, own, misfits[part.rows])
        if own_triangles.holds is False and triangles.holds is not False:
            triangles, triple = own_triangles, own_triple
        if own_flat.holds is False and flat.holds is not False:
            flat, alone = own_flat, Part(np.arange(len(group)))
            enough = _enough(group, own, own.coordinates(dimensions), alone, flat, tolerance)
    conditions = {
        "metric": triangles,
        "euclidean": flat,
        "enough_dimensions": enough,
        "distinct_axes": distinct_axes(spectrum, dimensions),
    }
    if failures and certain is None:
        verdict, reason = "undecided", f"{reason} Rounding could account for that."
        message = "The cluster is too small to resolve beside the other distances. Map it alone."
        conditions["precision"] = Condition(False, error, tolerance, "assumption", message)
        conditions["enough_dimensions"] = Condition.undecided("Rounding could hide an axis.")
    if correction:
        conditions["small_correction"] = Condition.at_most(
            error_in(part, distances.lengths, given),
            tolerance,
            holds="The correction changes the distances by less than the tolerance.",
            fails="The correction itself changes the distances by more than the tolerance. Compare "
            "with the map that has no correction.",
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
        verdict=verdict,
        reason=reason,
        error=error,
        tolerance=tolerance,
        conditions=conditions,
        details=_details(given, distances.constant, spectrum, coordinates, triple, overall),
        dtype=given.dtype,
        on_host=True,
        causes=("precision", "metric", "euclidean", "small_correction", "enough_dimensions"),
        notes=notes,
    )


def _spectrum(distances: Distances, dimensions: int) -> tuple[Spectrum, float]:
    """Also the most that rounding can move any eigenvalue."""
    leading = len(distances) if len(distances) <= WHOLE_SPECTRUM_POINTS else dimensions + 1
    spectrum = distances.spectrum(leading, cubic=False)
    return distances.sharpened(spectrum), spectrum.zero


def _is_lost(
    error: float, part: Part, given: Distances, rounding: float, dimensions: int, tolerance: float
) -> bool:
    """Whether a cluster's misfit is within the whole's rounding, and it fits when mapped alone."""
    if not part.is_group:
        return False
    group = given.among(part.rows)
    if error * np.abs(group.squares()).mean() > 4 * rounding:
        return False
    alone = mapped(_spectrum(group, dimensions)[0].coordinates(dimensions))
    return error_in(Part(np.arange(len(group))), alone, group) <= tolerance


def _shape(
    distances: Distances, spectrum: Spectrum, misfits: np.ndarray
) -> tuple[Condition, Condition, Triple | None]:
    flat = euclidean(spectrum)
    triangles, triple = metric(distances, misfits, flat.holds is True)
    if triangles.holds is False and flat.holds is not False:
        message = "Distances that fail `metric` cannot be Euclidean. Mend that first."
        flat = Condition(False, None, None, "assumption", message)
    return flat, triangles, triple


def _enough(
    distances: Distances,
    spectrum: Spectrum,
    coordinates: np.ndarray,
    part: Part,
    flat: Condition,
    tolerance: float,
) -> Condition:
    """How far the map's distances are from those of the map with every positive axis."""
    remedy = "Raise `dimensions`."
    if flat.holds:
        gap = error_in(part, mapped(coordinates), distances)
    elif spectrum.is_whole or spectrum.positive < len(spectrum.values):
        few, every = mapped(coordinates), mapped(spectrum.coordinates(max(spectrum.positive, 1)))
        gap = error_in(
            part, lambda rows: distances.lengths(rows) + few(rows) - every(rows), _real(distances)
        )
        remedy = (
            f"More axes may not fit better, though: with all {spectrum.positive} the error is "
            f"{100 * error_in(part, every, distances):.3g}%."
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
    triple: Triple | None,
    overall_error: float,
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
        overall_error=overall_error,
        _observed=np.sqrt(np.maximum(observed, 0)) if given.squared else observed,
        _fitted=np.linalg.norm(coordinates[i] - coordinates[j], axis=1),
    )
