"""Results as strict JSON, which has no NaN and no infinity."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

_NON_FINITE = ("nan", "inf", "-inf")


def to_plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        return {name: to_plain(getattr(value, name)) for name in names if name[0] != "_"}
    if isinstance(value, Mapping):
        return {str(name): to_plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        is_clean = array.dtype.kind in "biu" or (
            array.dtype.kind == "f" and np.isfinite(array).all()
        )
        return array.tolist() if is_clean else to_plain(array.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value


def from_plain(value: Any) -> Any:
    """Restores non-finite numbers. Among other strings, "nan" is a label and stays one."""
    if isinstance(value, dict):
        return {name: from_plain(item) for name, item in value.items()}
    if isinstance(value, list):
        has_text = any(isinstance(item, str) and item not in _NON_FINITE for item in value)
        return [item if has_text and isinstance(item, str) else from_plain(item) for item in value]
    return float(value) if value in _NON_FINITE else value
