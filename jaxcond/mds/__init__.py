"""Classical scaling: from distances to coordinates, and how far the map can be trusted."""

from . import examples
from ._check import check, check_similarities
from ._embed import Embedding, embed
from ._gram import gram
from ._procrustes import Alignment, procrustes
from ._results import CheckDetails
from ._subject_results import SubjectDetails
from ._subjects import check_subjects

__all__ = [
    "Alignment",
    "CheckDetails",
    "Embedding",
    "SubjectDetails",
    "check",
    "check_similarities",
    "check_subjects",
    "embed",
    "examples",
    "gram",
    "procrustes",
]
