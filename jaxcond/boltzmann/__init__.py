"""Boltzmann machines: exact where that is possible, and learning seen as projection."""

from . import examples
from ._annealing import AnnealedEstimate, estimate_log_partition
from ._check import check
from ._exact import fisher, kl, log_partition, log_prob, moments
from ._fit import fit
from ._models import RBM, BoltzmannMachine
from ._projections import data_projection, model_projection
from ._results import CheckDetails
from ._sample import sample

__all__ = [
    "RBM",
    "AnnealedEstimate",
    "BoltzmannMachine",
    "CheckDetails",
    "check",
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
