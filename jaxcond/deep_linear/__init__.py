"""Deep linear networks: each mode of the data is learned along an S-curve."""

from . import examples
from ._check import check
from ._curve import s_curve, time_to
from ._data import whiten
from ._model import DeepLinear
from ._results import CheckDetails
from ._two_layer import exact_two_layer

__all__ = [
    "CheckDetails",
    "DeepLinear",
    "check",
    "exact_two_layer",
    "examples",
    "s_curve",
    "time_to",
    "whiten",
]
