"""Linear readouts: what survives a change of the responses' coordinates."""

from . import examples
from ._check import check
from ._refit import check_refit
from ._results import CheckDetails, RefitDetails
from ._sensitivity import blind_directions, sensitivity

__all__ = [
    "CheckDetails",
    "RefitDetails",
    "blind_directions",
    "check",
    "check_refit",
    "examples",
    "sensitivity",
]
