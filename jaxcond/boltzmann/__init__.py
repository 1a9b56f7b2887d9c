"""Boltzmann machines: exact where that is possible, and learning seen as projection."""

from . import examples
from ._annealing import AnnealedEstimate, estimate_log_partition
from ._check import check
from ._check_fit import check_fit
from ._exact import fisher, kl, log_partition, log_prob, moments
from ._fit import fit
from ._general import BoltzmannMachine
from ._projections import data_projection, model_projection
from ._restricted import RBM
from ._results import CheckDetails
from ._sample import sample

__all__ = [
    "RBM",
    "AnnealedEstimate",
    "BoltzmannMachine",
    "CheckDetails",
    "check",
    "check_fit",
    "data_projection",
    "estimate_log_partition",
    "examples",
    "fisher",
    "fit",
    "kl",
    "log_partition",
    "log_prob",
    "model_projection",
    "moments",
    "sample",
]
