"""Users' files: tables as people save them, arrays, and training examples from either."""

from ._arrays import read_arrays
from ._designs import read_design
from ._dissimilarities import read_dissimilarities
from ._examples import Examples, read_examples
from ._patterns import BinaryRows, read_binary
from ._table import read_table
from ._trials import Trials
from ._two_way import TwoWayTable

__all__ = [
    "BinaryRows",
    "Examples",
    "Trials",
    "TwoWayTable",
    "read_arrays",
    "read_binary",
    "read_design",
    "read_dissimilarities",
    "read_examples",
    "read_table",
]
