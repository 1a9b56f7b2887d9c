"""General checks by autodiff, for a formula of your own. Each takes pytrees and gives a Report."""

from ._comparison import ComparisonDetails
from ._conservative import conservative
from ._dynamics import conserved, solves
from ._gradient import gradient
from ._order import OrderDetails, order
from ._unbiased import UnbiasedDetails, unbiased

__all__ = [
    "ComparisonDetails",
    "OrderDetails",
    "UnbiasedDetails",
    "conservative",
    "conserved",
    "gradient",
    "order",
    "solves",
    "unbiased",
]
