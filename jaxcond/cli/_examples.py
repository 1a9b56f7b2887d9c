"""Training examples for a command: from a file or built in, subsampled and standardised."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from .._errors import InputError
from ..files import Examples, read_examples


def load_examples(
    file: Path | None,
    target: list[str] | None,
    classes: bool | None,
    decimal: str | None,
    built_in: Callable[[], tuple[np.ndarray, np.ndarray]],
) -> Examples:
    if file is not None:
        return read_examples(file, target=target or (), classes=classes, decimal=decimal)
    if target:
        raise InputError("--target names a column, so it needs a FILE.")
    note = f"No file was given, so the data are the built-in example `{built_in.__name__}`."
    return Examples(*built_in(), features=(), targets=(), classes=None, notes=(note,))


def prepare(
    data: Examples, most: int, seed: int, *, standardize: bool, flatten: bool
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    x, y, notes = data.x, data.y, list(data.notes)
    if len(x) > most:
        notes.append(f"Used {most} of the {len(x)} examples, drawn at random (--examples, --seed).")
        rows = np.sort(np.random.default_rng(seed).choice(len(x), most, replace=False))
        x, y = x[rows], y[rows]
    if flatten:
        x = x.reshape(len(x), -1).astype(np.float64)
    if standardize and len(x) > 1:
        changed = []
        if x.dtype.kind == "f":
            x = _standardized(x)
            changed.append("each input column" if x.ndim <= 2 else "each input channel")
        else:
            notes.append("The inputs are integers, such as tokens, and were left as they are.")
        if data.classes is None:
            y = _standardized(y)
            changed.append("the target")
        if changed:
            notes.append(
                f"Standardised {' and '.join(changed)} to mean 0 and variance 1 (--no-standardize)."
            )
    return x, y, notes


def _standardized(values: np.ndarray) -> np.ndarray:
    axes = (0, *range(2, values.ndim))
    # Scaled first, so that squares of huge values do not overflow.
    values = values / np.maximum(np.abs(values).max(axes, keepdims=True), np.finfo(float).tiny)
    is_constant = np.ptp(values, axes, keepdims=True) == 0
    spread = np.where(is_constant, np.inf, values.std(axes, keepdims=True))
    return (values - values.mean(axes, keepdims=True)) / spread
