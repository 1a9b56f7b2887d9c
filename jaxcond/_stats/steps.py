"""The coarseness of a rating scale."""

import numpy as np


def scale_step(values: np.ndarray) -> float:
    """The usual gap between distinct values: 1 for whole ratings, near 0 for continuous ones."""
    gaps = np.diff(np.unique(values[~np.isnan(values)]))
    return float(np.median(gaps)) if len(gaps) else 0.0
