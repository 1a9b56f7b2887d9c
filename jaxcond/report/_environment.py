import functools
import importlib.metadata
import platform
from typing import Any

import numpy as np

from .. import __version__
from .._device.precision import MATMUL_PRECISION, current_device


@functools.cache
def _versions() -> dict[str, str]:
    names = ("jax", "jaxlib", "equinox", "optax", "numpy")
    return {name: importlib.metadata.version(name) for name in names}


def describe_environment(dtype: Any, on_host: bool = False) -> dict[str, str]:
    """`dtype` is that of the real computation; formulas are always in float64.

    A check that runs `on_host` does not start JAX's devices just to name one.
    """
    return {
        "jaxcond": __version__,
        **_versions(),
        "python": platform.python_version(),
        "device": "cpu" if on_host else current_device().device_kind,
        "dtype": np.dtype(dtype).name,
        "matmul_precision": MATMUL_PRECISION,
    }
