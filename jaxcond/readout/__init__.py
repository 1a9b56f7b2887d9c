"""Linear readouts: what survives a change of the responses' coordinates."""

from . import examples
from ._check import CheckDetails, check
from ._refit import RefitDetails, check_refit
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
