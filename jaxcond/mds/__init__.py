"""Classical scaling: from distances to coordinates, and how far the map can be trusted."""

from . import examples
from ._check import check, check_similarities
from ._embed import Embedding, embed
from ._gram import gram
from ._procrustes import Alignment, procrustes
from ._results import CheckDetails

__all__ = [
    "Alignment",
    "CheckDetails",
    "Embedding",
    "check",
    "check_similarities",
    "embed",
    "examples",
    "gram",
    "procrustes",
]
