"""Which limit a network has as it widens, and how to give it the one that you want."""

from . import examples
from ._check import check
from ._convergence import Convergence
from ._results import ScalingDetails
from ._transfer import transfer
from ._transfer_results import TransferDetails

__all__ = ["Convergence", "ScalingDetails", "check", "examples", "TransferDetails", "transfer"]
