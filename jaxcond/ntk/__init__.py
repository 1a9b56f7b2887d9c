"""The neural tangent kernel, and where its prediction of training breaks."""

from .._network.linearize import Linearized, linearize
from . import examples
from ._checks.check import check
from ._checks.drift import drift
from ._checks.monitor import Monitor
from ._checks.monitor_results import MonitorDetails
from ._checks.results import CheckDetails, DriftDetails
from ._dynamics.ensemble import Ensemble, Gaussian, ensemble, posterior
from ._dynamics.matrix_free import product, top_eigenpairs
from ._dynamics.predict import Prediction, predict
from ._finite.empirical import empirical
from ._finite.monte_carlo import SampledKernels, monte_carlo
from ._limit.analytic import Kernels, analytic
from ._limit.registry import register_rule
from ._studies.map_results import MapDetails
from ._studies.maps import map_depth, map_learning_rate, map_scale
from ._studies.sweep import sweep
from ._studies.sweep_results import SweepDetails

__all__ = [
    "CheckDetails",
    "DriftDetails",
    "Ensemble",
    "Gaussian",
    "Kernels",
    "Linearized",
    "MapDetails",
    "Monitor",
    "MonitorDetails",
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
