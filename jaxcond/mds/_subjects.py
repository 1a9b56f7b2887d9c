"""Are the distances that several subjects have in common Euclidean?"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.spatial.distance import squareform

from .._device.memory import require_memory
from .._errors import InputError
from .._input.dissimilarities import Square
from .._input.validation import count, positive
from ..report import Condition, Report, Verdict
from ._distances import Distances
from ._gram import centre_in_place
from ._procrustes import procrustes
from ._scatter import Average, Stack, lowest_eigenvalue
from ._spectrum import Spectrum, spectrum_ends
from ._subject_results import SubjectDetails

Map = Float[np.ndarray, "points axes"]

_FEWEST_SUBJECTS = 3


def check_subjects(
    matrices: Any,
    *,
    kind: str,
    dimensions: int = 2,
    tolerance: float = 0.05,
    level: float = 0.01,
    symmetrize: bool = False,
) -> Report:
    """Says whether the distances that several subjects have in common are Euclidean.

    Noise alone gives each subject's matrix negative eigenvalues. So the claim breaks only if a
    negative eigenvalue exceeds the scatter between subjects. The most negative direction is found
    on a third of the subjects, and tested on the rest.

    Noise on the distances can bend the subjects' mean squares, and their different maps can bend
    their mean distances. So both averages must refute the claim.

    **Arguments:**

    - `matrices`: three or more subjects' dissimilarities between the same points, as a list, a
      stacked array, or a dict by the subjects' names. Each is in any form that `check` takes.
      Frames are matched by their labels.
    - `kind`: `"distance"`, or `"squared"` if the values are squared distances.
    - `dimensions`: the number of axes of the maps, 2 by default. The verdict does not depend on it.
    - `tolerance`: the largest negative eigenvalue that still holds, as a share of `details.scale`.
      It is 0.05 by default.
    - `level`: how often the check may say "breaks" wrongly, 0.01 by default.
    - `symmetrize`: as in `check`.

    **Returns:** a `Report` with `SubjectDetails`.

    **Example:**

    ```python
    import numpy as np
    from jaxcond import mds

    noise = np.random.default_rng(0).normal(0, 0.03, (30, 6))
    print(mds.check_subjects([3, 4, 5, 5, 4, 3] + noise, kind="distance").verdict)  # holds
    print(mds.check_subjects([1, 1, 1, 2, 2, 2] + noise, kind="distance").verdict)  # breaks
    ```
    """
    dimensions, tolerance = count("dimensions", dimensions), positive("tolerance", tolerance)
    level = positive("level", level, below=1)
    names, subjects = _subjects(matrices, kind, symmetrize)
    points = len(subjects[0])
    require_memory(48 * len(subjects) * points**2, "`matrices`", "Use fewer points.", on_host=True)
    own = [subject.spectrum(points) for subject in subjects]
    rounding = max(spectrum.zero for spectrum in own)
    squares = np.stack([subject.squares() for subject in subjects])
    averages, notes = {"mean squares": Average(squares, squared=True)}, []
    if squares.min() >= 0:
        averages = {"mean distances": Average(np.sqrt(squares), squared=False), **averages}
    else:
        notes.append("Some squares are negative, so only the mean squares were tested.")
    lowest = {name: lowest_eigenvalue(one, rounding, level) for name, one in averages.items()}

    common_squares = next(iter(averages.values())).squares()
    common = _spectrum(common_squares, rounding)
    coordinates = common.coordinates(dimensions)
    maps = [spectrum.coordinates(dimensions) for spectrum in own]
    # One far point makes the largest eigenvalue so large that it would hide any other.
    usual = points * float(np.median(squareform(common_squares, checks=False))) / 2
    details = SubjectDetails(
        subjects=names,
        labels=subjects[0].labels,
        coordinates=coordinates,
        eigenvalues=common.values,
        spectra=np.stack([spectrum.values for spectrum in own]),
        aligned=np.stack([_align(one, coordinates)[0][:, : coordinates.shape[1]] for one in maps]),
        alignment_errors=_errors_against_others(maps, squares, dimensions, rounding),
        lowest=lowest,
        p_value=max(test.p_value for test in lowest.values()),
        scale=max(min(float(common.values[0]), usual), 0.0),
        level=level,
    )
    verdict, reason, error = _judge(details, tolerance)
    agreement = np.median(details.alignment_errors)
    notes.append(
        f"The median subject's map is off by {100 * agreement:.3g}% from the others', after "
        "alignment. That plays no part in the verdict."
    )
    refuted = (
        "A negative eigenvalue exceeds the scatter between subjects, so every map distorts these "
        "distances. See that `kind` is right, and that no floor or ceiling of the rating scale "
        "bends them."
    )
    euclidean = Condition.of_verdict(verdict, error, tolerance, reason, fails=refuted)
    return Report.of(
        topic="mds",
        claim=f"The distances that these {len(names)} subjects have in common are Euclidean: no "
        "eigenvalue is negative beyond their scatter, or by more than the tolerance.",
        verdict=verdict,
        reason=reason,
        error=error,
        tolerance=tolerance,
        conditions={"euclidean": euclidean},
        details=details,
        dtype=subjects[0].dtype,
        on_host=True,
        notes=notes,
    )


def _subjects(
    matrices: Any, kind: str, symmetrize: bool
) -> tuple[tuple[str, ...], list[Distances]]:
    """Their names, and their distances with the points in one order."""
    if not isinstance(matrices, Mapping):
        matrices = dict(enumerate(_listed(matrices)))
    if len(matrices) < _FEWEST_SUBJECTS:
        raise InputError(
            f"The scatter between subjects needs {_FEWEST_SUBJECTS} or more matrices, not "
            f"{len(matrices)}. Add subjects, or check each one alone."
        )
    subjects = {
        key: Distances.of(matrix, kind, symmetrize, f"matrices[{key!r}]")
        for key, matrix in matrices.items()
    }
    first_key, first = next(iter(subjects.items()))
    for key, subject in subjects.items():
        problem = f"The subjects {first_key!r} and {key!r} do not have the same points"
        if len(subject) != len(first):
            raise InputError(f"{problem}: {len(first)} against {len(subject)}. Keep those shared.")
        if subject.labels == first.labels:
            continue
        if subject.labels is None or first.labels is None:
            raise InputError(f"{problem}: only one has labels. Label all matrices, or none.")
        if odd := sorted(set(subject.labels) ^ set(first.labels)):
            raise InputError(f"{problem}: only one has {odd[0]!r}. Label them alike.")
        order = np.array([subject.labels.index(label) for label in first.labels])
        subjects[key] = dataclasses.replace(subject.among(order), labels=first.labels)
    return tuple(map(str, subjects)), list(subjects.values())


def _listed(matrices: Any) -> list[Any]:
    remedy = "Give a list of matrices, one for each subject. For one matrix, use `mds.check`."
    if hasattr(matrices, "columns"):
        matrices = matrices.to_numpy()
    try:
        listed = list(matrices)
        is_square = all(np.shape(row) == (len(listed),) for row in listed)
    except (TypeError, ValueError):
        raise InputError(f"`matrices` is not a list of matrices. {remedy}") from None
    # The rows of one 6×6 matrix could pass for six subjects' condensed distances.
    if listed and is_square and not np.diagonal(listed).any():
        raise InputError(f"`matrices` is one square matrix. {remedy}")
    return listed


def _spectrum(squares: Square, rounding: float) -> Spectrum:
    return spectrum_ends(centre_in_place(squares.copy()), len(squares), rounding)


def _align(own: Map, target: Map) -> tuple[Map, float]:
    if not target.any():
        return np.zeros_like(target), math.nan
    alignment = procrustes(own, target, scale=True)
    return alignment.coordinates, alignment.error


def _errors_against_others(
    maps: list[Map], squares: Stack, dimensions: int, rounding: float
) -> Float[np.ndarray, " subjects"]:
    """A map that a subject helped to make would flatter that subject."""
    total, errors = squares.sum(0), []
    for own_map, own_squares in zip(maps, squares, strict=True):
        others = _spectrum((total - own_squares) / (len(maps) - 1), rounding)
        errors.append(_align(own_map, others.coordinates(dimensions))[1])
    return np.array(errors)


def _judge(details: SubjectDetails, tolerance: float) -> tuple[Verdict, str, float | None]:
    tests, level, scale = details.lowest.values(), details.level, details.scale
    error = abs(min(test.value for test in tests)) / scale if scale else None
    if details.p_value <= level:
        weakest = max(tests, key=lambda test: test.p_value)
        reason = (
            f"Along the most negative direction of a third of the subjects, the others give "
            f"{weakest.held_out:.3g} ± {weakest.standard_error:.2g} (p = {details.p_value:.2g}). "
            "That exceeds their scatter, so no points have these distances."
        )
        return "breaks", reason, error
    if not scale:
        return "undecided", "Most of the distances are 0, so there is no scale to judge by.", error
    bound = -min(test.bound for test in tests) / scale
    finding = f"Not refuted at level {level:g} (p = {details.p_value:.2g})"
    size = f"{100 * bound:.3g}% of the scale, {scale:.3g}"
    if bound <= tolerance:
        return "holds", f"{finding}, and any negative eigenvalue is at most {size}.", error
    if refuting := [name for name, test in details.lowest.items() if test.p_value <= level]:
        reason = (
            f"The {refuting[0]} have a negative eigenvalue beyond the scatter, but the other "
            "average does not. Noise, or differences between the subjects' maps, could do that."
        )
        return "undecided", reason, error
    reach = f"may reach {size}" if math.isfinite(bound) else "cannot be bounded"
    return "undecided", f"{finding}, but a negative eigenvalue {reach}. Add subjects.", error
