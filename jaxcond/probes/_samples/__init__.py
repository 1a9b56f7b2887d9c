"""Judging an estimator by its samples: what `unbiased` shares with the topics."""

from .._vectors import Layout
from .bias import Finding, judge
from .comparison import Comparison, Draws
from .sampler import Sampler, default_chunk
from .survey import Survey, Target

__all__ = [
    "Comparison",
    "Draws",
    "Finding",
    "Layout",
    "Sampler",
    "Survey",
    "Target",
    "default_chunk",
    "judge",
]
