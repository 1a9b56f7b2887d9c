import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Float
from scipy import optimize

from .._device.precision import epsilon
from .._errors import InputError
from .._input.dissimilarities import Labels, as_square, input_dtype, name_of, place_of, tight_groups
from .._input.validation import count, examples, positive, real_array
from .._stats.estimate import student_quantile
from ..report import Condition, Report
from ._minkowski_axioms import Ranks, decomposable, differences_only, sample
from ._results import MinkowskiDetails

# The two objects of each pair.
Ends = tuple[np.ndarray, ...]

_ORDERS = (1, 1.1, 1.25, 1.5, 1.75, 2, 2.25, 2.5, 3, 3.5, 4, 5, 6, 8, 12, math.inf)
_FEWEST_OBJECTS, _MOST_OBJECTS = 4, 1000
# The weights are searched on at most this many pairs.
_SEARCHED_PAIRS = 5000
_COMPARISONS_PER_PARAMETER = 5
_MOST_ORDERS, _MOST_AXES = 100, 50
# One object's or one cluster's pairs are few, so a swap weighs more: it gets this many tolerances.
_PART_ALLOWANCE, _FEWEST_IN_CLUSTER = 10, 5


def minkowski(
    d: Any,
    coordinates: Float[ArrayLike, "objects axes"],
    *,
    orders: Sequence[float] = _ORDERS,
    tolerance: float = 0.01,
    level: float = 0.01,
) -> Report:
    """Says whether a Minkowski metric on known coordinates keeps the order of dissimilarities.

    The metric is (Σ|wᵢ(xᵢ − yᵢ)|^r)^(1/r). At r = 1 it is the city-block distance, at r = 2 the
    Euclidean one, and at r = ∞ the largest difference on any axis (after Beals et al. 1968). The
    weights wᵢ are fitted for each r.

    `error` is 1 minus the best Spearman correlation between the metric and `d`. The claim also
    breaks if the error of one object's pairs, or within a tight cluster, is over ten tolerances.

    **Arguments:**

    - `d`: the dissimilarities between 4 to 1000 objects, in any form that `mds.check` takes. Only
      their order counts.
    - `coordinates`: an array of (objects, axes), with 2 to 50 axes. If both it and `d` are labelled
      frames, they are matched by their labels.
    - `orders`: up to 100 values of r to try, each at least 1. By default there are 16, from 1 to ∞.
    - `tolerance`: the largest error that still holds, 0.01 by default.
    - `level`: that of the test, a jackknife over objects, which drops an r from
      `details.plausible`. It is 0.01 by default, and plays no part in the verdict.

    **Returns:** a `Report` with `MinkowskiDetails`.

    **Example:**

    ```python
    import numpy as np
    from scipy.spatial.distance import pdist
    from jaxcond import conjoint

    points = np.random.default_rng(0).normal(size=(12, 2))
    report = conjoint.minkowski(pdist(points, "cityblock") ** 2, points)
    print(report.verdict, report.details.best)  # holds 1.0
    ```
    """
    tolerance, level = positive("tolerance", tolerance), positive("level", level, below=0.5)
    square, labels = as_square("d", d)
    points = _points(coordinates, labels, len(square))
    grid = np.unique(np.asarray(real_array("orders", orders, finite=False), np.float64))
    if not (len(grid) and np.all(grid >= 1)):
        raise InputError(f"`orders` must list values of r of at least 1, not {orders!r}.")
    count("len(orders)", len(grid), most=_MOST_ORDERS)
    ends, rounding = np.triu_indices(len(points), 1), 8 * epsilon(input_dtype(d))
    ranks = _ranks(square[ends], rounding)
    if not ranks.any():
        raise InputError("All dissimilarities in `d` are equal, so they have no order to keep.")
    spans = np.ptp(points, axis=0)
    differences = np.abs(points[ends[0]] - points[ends[1]]) / spans

    fits = [_fit_weights(ranks, differences, order) for order in grid]
    fitted = np.array([_model_ranks(differences, *pair) for pair in zip(fits, grid, strict=True)])
    misfits = (fitted - ranks) ** 2 / 2
    correlations = fitted @ ranks / len(ranks)
    best, weights = int(correlations.argmax()), np.array(fits) / spans
    details = MinkowskiDetails(
        orders=grid,
        correlations=correlations,
        weights=weights / weights.max(axis=1, keepdims=True),
        best=float(grid[best]),
        plausible=grid[_as_good(misfits, best, ends, level)],
    )
    error = max(1 - float(correlations[best]), 0.0)
    reason = (
        f"The best correlation is {correlations[best]:.4f}, at r = {details.best:g}. "
        f"Plausible values: r = {', '.join(f'{order:g}' for order in details.plausible)}."
    )
    threshold = tolerance
    if error <= tolerance:
        lengths = _lengths(differences, fits[best], details.best)
        own, place = _worst_part(square[ends], lengths, misfits[best], ends, rounding, labels)
        if own > _PART_ALLOWANCE * tolerance:
            error, threshold = own, _PART_ALLOWANCE * tolerance
            reason += f" But {place} the correlation is only {1 - own:.3g}."
    verdict = "holds" if error <= tolerance else "breaks"
    if verdict == "holds" and len(ranks) < _COMPARISONS_PER_PARAMETER * points.shape[1]:
        verdict, reason = "undecided", f"{reason} So few pairs could fit by chance: add objects."
    return Report.of(
        topic="conjoint",
        claim="Some weighted Minkowski metric on these coordinates keeps the order of the "
        f"dissimilarities, with a rank correlation of at least {1 - tolerance:g}.",
        verdict=verdict,
        reason=reason,
        error=error,
        tolerance=tolerance,
        conditions={
            "decomposable": decomposable(ranks, points, tolerance),
            "differences_only": differences_only(ranks, differences, tolerance),
            "minkowski_form": Condition.at_most(
                error,
                threshold,
                "exact",
                holds="A metric of this form keeps the order. "
                "The axioms do not fix r; the data do.",
                fails="No r keeps the order. See whether an axis is missing or needs another "
                "scale. If the data are noisy, average more of them or raise `tolerance`.",
            ),
        },
        details=details,
        dtype=np.float64,
        on_host=True,
        causes=("decomposable", "differences_only"),
    )


def _points(coordinates: Any, labels: Labels, objects: int) -> np.ndarray:
    points = np.asarray(examples("coordinates", coordinates), np.float64)
    if points.ndim != 2 or len(points) != objects or points.shape[1] < 2:
        raise InputError(
            f"`coordinates` must have a row for each of the {objects} objects and at least two "
            f"axes, since on one every r is the same. Its shape is {points.shape}."
        )
    count("len(coordinates)", objects, least=_FEWEST_OBJECTS, most=_MOST_OBJECTS)
    count("coordinates.shape[1]", points.shape[1], most=_MOST_AXES)
    if labels is not None and hasattr(coordinates, "columns"):
        own = [str(label) for label in coordinates.index]
        if sorted(own) == sorted(labels):
            points = points[[own.index(label) for label in labels]]
        elif own != [str(row) for row in range(objects)]:
            raise InputError(
                "`coordinates` and `d` label their objects differently. Use the same labels."
            )
    if len(flat := np.flatnonzero(np.ptp(points, axis=0) == 0)):
        raise InputError(f"Axis {flat[0]} of `coordinates` is constant. Leave it out.")
    return points


def _ranks(values: np.ndarray, rounding: float) -> Ranks:
    """Standardised mid-ranks, in which values that differ only by rounding are tied."""
    order = np.argsort(values)
    steps = np.diff(values[order]) > rounding * np.abs(values[order][1:])
    groups = np.concatenate([[0], np.cumsum(steps)])
    sizes = np.bincount(groups)
    ranks = np.empty(len(values))
    ranks[order] = (np.cumsum(sizes) - sizes / 2 - len(values) / 2)[groups]
    return ranks / (ranks.std() or 1)


def _lengths(differences: np.ndarray, weights: np.ndarray, order: float) -> np.ndarray:
    return np.linalg.norm(differences * weights / weights.max(), order, axis=1)


def _model_ranks(differences: np.ndarray, weights: np.ndarray, order: float) -> Ranks:
    return _ranks(_lengths(differences, weights, order), 1e-12)


def _sums_by_object(values: Float[np.ndarray, " pairs"], ends: Ends) -> np.ndarray:
    return np.add(*(np.bincount(end, values, ends[1].max() + 1) for end in ends))


def _worst_part(
    given: Float[np.ndarray, " pairs"],
    lengths: Float[np.ndarray, " pairs"],
    misfits: Float[np.ndarray, " pairs"],
    ends: Ends,
    rounding: float,
    labels: Labels,
) -> tuple[float, str]:
    """1 minus the rank correlation of the object or cluster that fits worst, and which it is."""
    sums = _sums_by_object(misfits, ends)
    worst = name_of(sums.argmax(), labels, "object")
    parts = [(float(sums.max()) / (len(sums) - 1), f"in the pairs of {worst}")]
    for members, _ in tight_groups(lengths, _FEWEST_IN_CLUSTER):
        inside = np.isin(ends[0], members) & np.isin(ends[1], members)
        ranks, fitted = _ranks(given[inside], rounding), _ranks(lengths[inside], 1e-12)
        # A coarse rating may give a whole cluster one value, which is no order to keep.
        if ranks.any():
            parts.append((1 - float(np.mean(ranks * fitted)), place_of(members, labels, "object")))
    return max(parts)


def _fit_weights(ranks: Ranks, differences: np.ndarray, order: float) -> Float[np.ndarray, " axes"]:
    kept = sample(len(ranks), _SEARCHED_PAIRS)
    ranks, differences = _ranks(ranks[kept], 0), differences[kept]

    def weights(logs: np.ndarray) -> np.ndarray:
        return np.exp(np.append(0, logs.clip(-30, 30)))

    def loss(logs: np.ndarray) -> float:
        return -float(_model_ranks(differences, weights(logs), order) @ ranks)

    # Ranks make the loss a staircase, so a scan comes first, and then ever smaller searches.
    logs = np.zeros(differences.shape[1] - 1)
    for axis in np.eye(len(logs)):
        logs = min((logs + shift * axis for shift in np.linspace(-3, 3, 61)), key=loss)
    for step in (-0.3, 0.1, -0.02):
        simplex = logs + step * np.eye(len(logs) + 1, len(logs), -1)
        options = {"initial_simplex": simplex, "xatol": abs(step) / 50, "fatol": math.inf}
        logs = optimize.minimize(loss, logs, method="Nelder-Mead", options=options).x
    return weights(logs)


def _as_good(misfits: np.ndarray, best: int, ends: Ends, level: float) -> np.ndarray:
    excess, objects = misfits - misfits[best], ends[1].max() + 1
    by_object = np.array([_sums_by_object(row, ends) for row in excess])
    without = (excess.sum(axis=1, keepdims=True) - by_object) / (excess.shape[1] - objects + 1)
    errors = math.sqrt(objects - 1) * without.std(axis=1)
    # Data that one metric keeps exactly have no noise to excuse another.
    margin = student_quantile(level, objects - 1) * errors * (misfits[best].mean() > 1e-12)
    return excess.mean(axis=1) <= margin + 1e-12
