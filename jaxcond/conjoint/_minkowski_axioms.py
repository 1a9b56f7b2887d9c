"""What the order of dissimilarities must satisfy before any Minkowski metric can keep it."""

import numpy as np
from jaxtyping import Float, Int

from ..report import Condition

Ranks = Float[np.ndarray, " pairs"]

_MOST_SPANS, _MOST_PAIRS = 400, 2000


def sample(size: int, most: int) -> Int[np.ndarray, " kept"]:
    return np.random.default_rng(0).permutation(size)[:most]


def _condition(
    violated: float, compared: float, tolerance: float, holds: str, fails: str
) -> Condition:
    if not compared:
        return Condition.undecided("The design has no pairs to compare for this.", "necessary")
    share = f" {violated:,.0f} of {compared:,.0f} comparisons go against it."
    return Condition.at_most(
        violated / compared, tolerance, "necessary", holds=holds + share, fails=fails + share
    )


def decomposable(
    ranks: Ranks, coordinates: Float[np.ndarray, "objects axes"], tolerance: float
) -> Condition:
    """Two spans on one axis must keep their order, whatever the pair spans on the other axes."""
    levels = np.column_stack([np.unique(axis, return_inverse=True)[1] for axis in coordinates.T])
    first, second = (levels[ends] for ends in np.triu_indices(len(levels), 1))
    spans = np.minimum(first, second) * len(levels) + np.maximum(first, second)
    violated = compared = 0
    for axis in range(spans.shape[1]):
        contexts = np.unique(np.delete(spans, axis, 1), axis=0, return_inverse=True)[1].ravel()
        items, item = np.unique(spans[:, axis], return_inverse=True)
        column = np.full(len(items), -1)
        kept = sample(len(items), _MOST_SPANS)
        column[kept] = np.arange(len(kept))
        above = np.zeros((len(kept),) * 2, int)
        for context in np.flatnonzero(np.bincount(contexts) > 1):
            members = np.flatnonzero((contexts == context) & (column[item] >= 0))
            present, place = np.unique(column[item[members]], return_inverse=True)
            means = np.bincount(place, ranks[members]) / np.bincount(place)
            above[np.ix_(present, present)] += means[:, None] > means[None]
        seen = np.triu(above + above.T)
        violated += np.triu(np.minimum(above, above.T)).sum()
        compared += seen[seen > 1].sum()
    return _condition(
        violated,
        compared,
        tolerance,
        "The order splits by dimension.",
        "The order on one dimension depends on the others, "
        "so no model that combines them keeps it. Try other axes, or average out noise.",
    )


def differences_only(
    ranks: Ranks, differences: Float[np.ndarray, "pairs axes"], tolerance: float
) -> Condition:
    """A pair that differs no more than another on any axis must not be more dissimilar."""
    kept = sample(len(ranks), _MOST_PAIRS)
    no_further = ~np.eye(len(kept), dtype=bool)
    for axis in differences[kept].T:
        no_further &= axis[:, None] <= axis[None] + 1e-9
    return _condition(
        int(np.sum(no_further & (ranks[kept, None] > ranks[None, kept]))),
        no_further.sum(),
        tolerance,
        "The order grows with the coordinates' differences alone.",
        "Equal differences are not equally dissimilar everywhere. The data are noisy, or the axes "
        "need another scale, such as logarithms.",
    )
