"""The neural tangent kernel, and where its prediction of training breaks."""

from . import examples
from ._analytic import Kernels, analytic
from ._architecture import register_rule
from ._check import check
from ._drift import drift
from ._empirical import empirical
from ._ensemble import Ensemble, Gaussian, ensemble, posterior
from ._linearize import Linearized, linearize
from ._map_results import MapDetails
from ._maps import map_depth, map_learning_rate, map_scale
from ._matrix_free import product, top_eigenpairs
from ._monte_carlo import SampledKernels, monte_carlo
from ._predict import Prediction, predict
from ._results import CheckDetails, DriftDetails
from ._sweep import sweep
from ._sweep_results import SweepDetails

__all__ = [
    "CheckDetails",
    "DriftDetails",
    "Ensemble",
    "Gaussian",
    "Kernels",
    "Linearized",
    "MapDetails",
    "Prediction",
    "SampledKernels",
    "SweepDetails",
    "analytic",
    "check",
    "drift",
    "empirical",
    "ensemble",
    "examples",
    "linearize",
    "map_depth",
    "map_learning_rate",
    "map_scale",
    "monte_carlo",
    "posterior",
    "predict",
    "product",
    "register_rule",
    "sweep",
    "top_eigenpairs",
]
