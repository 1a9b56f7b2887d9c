"""Finite-width equinox layers. Their infinite-width rules live in `jaxcond.ntk`."""

from ._activation import Activation
from ._conv import Conv
from ._dense import Dense
from ._layer_norm import LayerNorm
from ._mlp import MLP
from ._pooling import AvgPool, Flatten, GlobalAvgPool
from ._residual import Residual

__all__ = [
    "MLP",
    "Activation",
    "AvgPool",
    "Conv",
    "Dense",
    "Flatten",
    "GlobalAvgPool",
    "LayerNorm",
    "Residual",
]
