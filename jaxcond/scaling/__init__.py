"""Which limit a network has as it widens, and how to give it the one that you want."""

from . import examples
from ._check import check
from ._convergence import Convergence
from ._parameterize import Parameterization, parameterize
from ._results import ScalingDetails
from ._transfer import transfer
from ._transfer_results import TransferDetails

__all__ = [
    "Convergence",
    "Parameterization",
    "ScalingDetails",
    "TransferDetails",
    "check",
    "examples",
    "parameterize",
    "transfer",
]
