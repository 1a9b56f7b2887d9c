"""Run a formula of learning theory against the real computation."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import (
        boltzmann,
        conjoint,
        deep_linear,
        files,
        mds,
        nn,
        ntk,
        policy,
        probes,
        readout,
        scaling,
    )
    from ._errors import InputError
    from ._stats.estimate import Estimate
    from ._training.train import TrainingRun, train
    from .report import Condition, Report

__version__ = "0.2.0"

__all__ = [
    "Condition",
    "Estimate",
    "InputError",
    "Report",
    "TrainingRun",
    "boltzmann",
    "conjoint",
    "deep_linear",
    "files",
    "mds",
    "nn",
    "ntk",
    "policy",
    "probes",
    "readout",
    "scaling",
    "train",
]

_HOMES = {
    "Condition": ".report",
    "Estimate": "._stats.estimate",
    "InputError": "._errors",
    "Report": ".report",
    "TrainingRun": "._training.train",
    "train": "._training.train",
}


# Names load on first use, so that `jaxcond --help` does not wait for JAX.
def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name], __name__), name)
    if name in __all__:
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
