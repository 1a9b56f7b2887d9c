"""Conjoint measurement: whether an order is that of a row scale plus a column scale."""

from . import examples
from ._check import check
from ._minkowski import minkowski
from ._ratings import check_ratings
from ._results import CheckDetails, MinkowskiDetails, TrialDetails
from ._trials import check_trials

__all__ = [
    "CheckDetails",
    "MinkowskiDetails",
    "TrialDetails",
    "check",
    "check_ratings",
    "check_trials",
    "examples",
    "minkowski",
]
