"""The neural tangent kernel, and where its prediction of training breaks."""

from . import examples
from ._analytic import Kernels, analytic
from ._check import check
from ._drift import DriftDetails, drift
from ._empirical import empirical
from ._predict import Prediction, predict
from ._results import CheckDetails
from ._sweep import sweep
from ._sweep_results import SweepDetails

__all__ = [
    "CheckDetails",
    "DriftDetails",
    "Kernels",
    "Prediction",
    "SweepDetails",
    "analytic",
    "check",
    "drift",
    "empirical",
    "examples",
    "predict",
    "sweep",
]
