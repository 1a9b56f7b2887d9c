"""Training examples for a command: from a file or built in, subsampled and standardised."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import PyTree

from .._errors import InputError
from ..files import Examples, read_examples
from ._inputs import runs_on, takes_tokens


def load_examples(
    file: Path | None,
    target: list[str] | None,
    classes: bool | None,
    decimal: str | None,
    built_in: Callable[[], tuple[np.ndarray, np.ndarray]],
    model: PyTree = None,
    *,
    header: bool | None = None,
    ignore: list[str] | None = None,
) -> Examples:
    """With a user's `model`, the inputs have the columns and the dtype that it takes."""
    if file is not None:
        read = functools.partial(
            read_examples,
            file,
            target=target or (),
            classes=classes,
            decimal=decimal,
            header=header,
            ignore=ignore or (),
        )
        return read() if model is None else _for_model(read, model)
    if target:
        raise InputError("--target names a column, so it needs a FILE.")
    if ignore:
        raise InputError("--ignore names a column, so it needs a FILE.")
    note = f"No file was given, so the data are the built-in example `{built_in.__name__}`."
    return Examples(*built_in(), features=(), targets=(), classes=None, notes=(note,))


def _for_model(read: Callable[..., Examples], model: PyTree) -> Examples:
    data = read()
    if data.dropped_constants:
        # Such a column may be a start token, or a node of a graph.
        with contextlib.suppress(InputError):
            whole = read(keep_constant=True)
            if takes_tokens(model, whole.x) or (
                not runs_on(model, data.x) and runs_on(model, whole.x)
            ):
                data = whole
    if data.x.dtype.kind == "f" and takes_tokens(model, data.x):
        return dataclasses.replace(data, x=data.x.astype(np.int32))
    return data


class Prepared(NamedTuple):
    """The test examples are `None` if none are held out."""

    x: np.ndarray
    y: np.ndarray
    x_test: np.ndarray | None
    y_test: np.ndarray | None
    notes: list[str]


def prepare(
    data: Examples, most: int, holdout: int | None, seed: int, *, standardize: bool, flatten: bool
) -> Prepared:
    """By default as many rows are held out as are trained on, but at most a fifth of the file."""
    x, y, notes, total = data.x, data.y, list(data.notes), len(data.x)
    if holdout is None:
        holdout = min(most, total // 5)
    elif holdout >= total:
        raise InputError(f"--holdout {holdout} leaves none of the {total} examples to train on.")
    generator, size = np.random.default_rng(seed), min(most, total - holdout)
    if size < total:
        train = np.sort(generator.choice(total, size, replace=False))
        test = np.sort(
            generator.choice(np.setdiff1d(np.arange(total), train), holdout, replace=False)
        )
        x, y = (part[np.concatenate([train, test])] for part in (x, y))
        held = f", and held out {holdout} others" if holdout else ""
        options = "--examples, --holdout, --seed" if holdout else "--examples, --seed"
        notes.append(f"Used {size} of the {total} examples{held}, drawn at random ({options}).")
    if flatten:
        x = x.reshape(len(x), -1).astype(np.float64)
    if standardize and size > 1:
        changed = []
        if x.dtype.kind == "f":
            x = _standardized(x, size)
            changed.append("each input column" if x.ndim <= 2 else "each input channel")
        else:
            notes.append("The inputs are integers, such as tokens, and were left as they are.")
        if data.classes is None:
            y = _standardized(y, size)
            changed.append("the target")
        if changed:
            notes.append(
                f"Standardised {' and '.join(changed)} to mean 0 and variance 1 (--no-standardize)."
            )
    held_out = (x[size:], y[size:]) if holdout else (None, None)
    return Prepared(x[:size], y[:size], *held_out, notes)


def _standardized(values: np.ndarray, training: int) -> np.ndarray:
    """By the statistics of the first rows, which are the training examples."""
    axes = (0, *range(2, values.ndim))
    # Scaled first, so that squares of huge values do not overflow.
    largest = np.abs(values[:training]).max(axes, keepdims=True)
    values = values / np.where(largest > 0, largest, 1)
    is_constant = np.ptp(values[:training], axes, keepdims=True) == 0
    spread = np.where(is_constant, np.inf, values[:training].std(axes, keepdims=True))
    return (values - values[:training].mean(axes, keepdims=True)) / spread
