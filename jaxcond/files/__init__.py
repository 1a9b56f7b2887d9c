"""Users' files: tables as people save them, arrays, and training examples from either."""

from ._arrays import read_arrays
from ._couplings import Couplings, read_couplings
from ._designs import read_design
from ._dissimilarities import read_dissimilarities
from ._examples import Examples, read_examples
from ._patterns import BinaryRows, read_binary
from ._ratings import Ratings
from ._subjects import read_subjects
from ._table import read_table
from ._trials import Trials
from ._two_way import TwoWayTable

__all__ = [
    "BinaryRows",
    "Couplings",
    "Examples",
    "Ratings",
    "Trials",
    "TwoWayTable",
    "read_arrays",
    "read_binary",
    "read_couplings",
    "read_design",
    "read_dissimilarities",
    "read_examples",
    "read_subjects",
    "read_table",
]
