"""Finite-width equinox layers. Their infinite-width rules live in `jaxcond.ntk`."""

from ._activation import Activation
from ._dense import Dense
from ._mlp import MLP

__all__ = ["MLP", "Activation", "Dense"]
