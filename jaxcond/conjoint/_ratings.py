"""Whether the true means behind noisy ratings are in an additive order."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool
from scipy.sparse import csgraph

from .._device.precision import coarsest_dtype, epsilon
from .._errors import InputError
from .._input.validation import entry, positive
from ..report import Condition, Report, Verdict
from ._check import as_numbers, decide, judge_significant_order, report_of, with_scales
from ._differences import Differences, Pairs
from ._order import PairwiseOrder
from ._program import Program
from ._results import CheckDetails

Present = Bool[np.ndarray, "rows columns"]

MOST_RATED_CELLS = 1024
# How many times the weaker factor's effect the spread may be.
_MOST_EFFECTS = 4


def check_ratings(
    ratings: Any,
    *,
    tolerance: float = 0.05,
    level: float = 0.01,
    rows: Sequence[Any] | None = None,
    columns: Sequence[Any] | None = None,
) -> Report:
    """Says whether the true means behind noisy ratings are in an additive order.

    An additive order is that of a row value plus a column value. Each two cells are compared by
    Student's t, within subjects where they share enough of them. The claim breaks if the
    differences that are significant together fit no additive order. It holds if they fit one, and
    the ratings are precise enough to keep any violation within the tolerance.

    **Arguments:**

    - `ratings`: an array of (subjects or repeats, rows, columns), with NaN for a missing rating.
      The tables along the first axis must be independent, so average each subject's own repeats.
    - `tolerance`: how far a true mean may be from an additive order, as a share of
      `details.spread`. It is 0.05 by default.
    - `level`: how often the check may say "breaks" wrongly, 0.01 by default.
    - `rows`, `columns`: their names in the report. By default they are numbered from 0.

    **Returns:** a `Report` with `CheckDetails`.

    **Example:**

    ```python
    import numpy as np
    from jaxcond import conjoint

    noise = np.random.default_rng(0).normal(0, 0.3, (30, 2, 2))
    print(conjoint.check_ratings([[1, 2], [3, 5]] + noise).verdict)  # holds
    print(conjoint.check_ratings([[1, 2], [2, 1]] + noise).failed[0])  # independence
    ```
    """
    tolerance, level = positive("tolerance", tolerance), positive("level", level, below=1)
    values = _validated(ratings)
    counts = (~np.isnan(values)).sum(0)
    present = counts > 0
    rated = values[:, present].astype(float)
    rated = rated[~np.isnan(rated).all(1)]
    differences = Differences.of(rated, epsilon(coarsest_dtype(values)))
    # Where ratings are missing, plain means would carry the offsets of those who gave them.
    means = np.nanmean(rated) + np.average(differences.rise, axis=0, weights=counts[present])
    table = np.full(present.shape, np.nan)
    table[present] = means
    names = _names("rows", rows, values.shape[1]), _names("columns", columns, values.shape[2])
    details = CheckDetails(table, *names, level=level, counts=counts)

    # An additive order fixes each pair's direction, so only one side of a pair can refute it.
    rises = (differences.rise > differences.margins(level)) & np.less.outer(means, means)
    order = PairwiseOrder(present, rises).with_consequences()
    conditions, _, details = decide(Program(order), details)

    margins = differences.margins(level / 2)
    spread = _spread(present, differences.rise - margins)
    reversal, scales = _least_reversal(present, differences.rise)
    error = _share(reversal / 2, _spread(present, differences.rise))
    bound = _share(_least_reversal(present, differences.rise + margins)[0] / 2, spread)
    details = dataclasses.replace(details, cell_bound=bound, spread=spread)
    if settled := judge_significant_order(conditions["additive"], level):
        verdict, reason = settled
    else:
        details = with_scales(details, np.split(scales, [len(table)]))
        verdict, reason = _judge_unrefuted(details, bound, tolerance)
        conditions["additive"] = Condition.of_verdict(verdict, bound, tolerance, reason)
    if verdict != "holds":
        unrefuted = Condition.undecided("No significant violation, so far.", "necessary")
        conditions = {name: unrefuted if one.holds else one for name, one in conditions.items()}
    return report_of(
        claim="The true mean ratings are a rising function, of any shape, of a row value plus a "
        "column value, each to within the tolerance times their spread.",
        verdict=verdict,
        reason=reason,
        error=error if math.isfinite(error) else None,
        tolerance=tolerance,
        conditions=conditions,
        details=details,
    )


def _validated(ratings: Any) -> np.ndarray:
    values = as_numbers("ratings", ratings)
    if values.ndim != 3 or min(values.shape) < 2:
        raise InputError(
            f"`ratings` has shape {values.shape}. Give (repeats or subjects, rows, columns), with "
            "at least two of each. For a single exact table, use `conjoint.check`."
        )
    if values[0].size > MOST_RATED_CELLS:
        raise InputError(
            f"`ratings` has {values.shape[1]}×{values.shape[2]} cells, and the limit is "
            f"{MOST_RATED_CELLS}. Pool levels, or check a part."
        )
    if (is_huge := np.abs(values.astype(float)) > 1e100).any():
        index = np.argwhere(is_huge)[0]
        raise InputError(
            f"`{entry('ratings', index)}` is {values[*index]:g}. Give ratings below 1e100 in size, "
            "and NaN for a missing one."
        )
    present = ~np.isnan(values).all(0)
    if min(len(set(levels)) for levels in np.nonzero(present)) < 2:
        raise InputError("`ratings` is missing in all but one row or column. Give two of each.")
    return values


def _names(argument: str, names: Sequence[Any] | None, size: int) -> tuple[str, ...]:
    if names is not None and len(names) != size:
        raise InputError(f"`{argument}` has {len(names)} names. Give one for each of the {size}.")
    return tuple(map(str, range(size) if names is None else names))


def _share(amount: float, spread: float) -> float:
    return amount / spread if spread > 0 else math.inf


def _spread(present: Present, rise: Pairs) -> float:
    """The range of the means, capped so that one strong factor or level hides no crossover."""
    spread = float(rise.max())
    for levels in np.nonzero(present):
        lines = [np.flatnonzero(levels == level) for level in np.unique(levels)]
        effects = [rise[np.ix_(line, line)].max() for line in lines if len(line) > 1]
        spread = min(spread, _MOST_EFFECTS * float(np.median(effects or [0])))
    return spread


def _least_reversal(present: Present, rise: Pairs) -> tuple[float, np.ndarray]:
    """The least r such that some scales keep every rise above r, and those scales.

    Moving each mean by at most r/2 then puts the table in their order.
    """
    # Two cells that may each be above the other cannot both be kept.
    least = np.minimum(rise, rise.T).max()
    candidates = np.unique(np.append(rise[rise > least], least))
    low, high, best = 0, len(candidates) - 1, np.zeros(sum(present.shape))
    middle = 0  # Precise additive ratings need no search.
    while low < high:
        rises = rise > candidates[middle]
        has_cycle = csgraph.connected_components(rises, connection="strong")[0] < len(rises)
        scales = None if has_cycle else Program(PairwiseOrder(present, rises)).scales()
        if scales is None:
            low = middle + 1
        else:
            high, best = middle, scales
        middle = (low + high) // 2
    return float(candidates[high]), best


def _judge_unrefuted(details: CheckDetails, bound: float, tolerance: float) -> tuple[Verdict, str]:
    assert details.counts is not None
    finding, remedy = f"Not refuted at level {details.level:g}", "Collect more ratings."
    if (details.counts == 1).any():
        row, column = np.argwhere(details.counts == 1)[0]
        cell = f"({details.rows[row]}, {details.columns[column]})"
        return "undecided", f"{finding}, but the cell {cell} has only one rating. {remedy}"
    if not details.spread:
        return "undecided", f"{finding}, but not both factors show a significant effect. {remedy}"
    size = f"{100 * bound:.3g}% of the spread from an additive order"
    if bound > tolerance:
        return "undecided", f"{finding}, but a true mean may be {size}. {remedy}"
    return "holds", f"{finding}, and every true mean is at most {size}."
