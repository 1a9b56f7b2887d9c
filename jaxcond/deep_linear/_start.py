"""A network's start, measured against what the S-curve assumes."""

import dataclasses
import functools
import itertools
from typing import Any, final

import numpy as np
from jaxtyping import Float

from .._precision import epsilon
from ._data import Statistics, span_and_whiteness

PerMode = Float[np.ndarray, " modes"]


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Start:
    """The modes to follow, their strengths, and each assumption's defect (0 where it is met).

    A strength of at most `zero` is rounding. `hidden` is the narrowest hidden layer, if any.
    """

    left: Float[np.ndarray, "outputs modes"]
    right: Float[np.ndarray, "inputs modes"]
    strengths: PerMode
    zero: float
    hidden: int | None
    whiteness: float
    misalignment: float
    imbalance: float

    @staticmethod
    def of(weights: list[np.ndarray], data: Statistics, dtype: Any) -> "Start":
        span, whiteness = span_and_whiteness(data.input_moment, data.resolution)
        # Weights outside the inputs' span neither act nor learn.
        weights = [weights[0] @ span, *weights[1:]]
        product = functools.reduce(np.matmul, reversed(weights))
        left, right = _resolve_ties(data, product)
        strengths = np.einsum("om,om->m", left, product @ right)
        reach = np.prod([np.linalg.norm(weight, 2) for weight in weights])
        zero = float(max((32 * epsilon(dtype)) ** 2, 32 * epsilon(np.float64)) * reach)
        defects = 0.0, 0.0
        if len(weights) > 1:
            is_started = np.linalg.norm(product @ right, axis=0) > zero**0.5 * reach**0.5 / 8
            defects = _defects(weights, left[:, is_started], right[:, is_started])
            strengths = np.abs(strengths)
        hidden = min((len(weight) for weight in weights[:-1]), default=None)
        return Start(left, right, strengths, zero, hidden, whiteness, *defects)


def _resolve_ties(data: Statistics, product: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Equal singular values fix only a subspace. Within it, take the basis of the network."""
    left, right, values = data.left.copy(), data.right.copy(), data.singular_values
    gaps = -np.diff(values) > np.sqrt(data.resolution) * values[:-1]
    for tied in np.split(np.arange(len(values)), np.flatnonzero(gaps) + 1):
        block = left[:, tied].T @ product @ right[:, tied]
        strengths, turn = np.linalg.eigh(block + block.T)
        if np.ptp(strengths) > 1e-4 * np.abs(strengths).max():
            left[:, tied], right[:, tied] = (
                side[:, tied] @ turn[:, ::-1] for side in (left, right)
            )
    return left, right


def _unit(columns: np.ndarray) -> np.ndarray:
    return columns / np.linalg.norm(columns, axis=0, keepdims=True)


def _defects(weights: list[np.ndarray], left: np.ndarray, right: np.ndarray) -> tuple[float, float]:
    """Follows each mode through the layers, so that a weak mode counts as much as a strong one."""
    paths = [right]
    for weight in weights:
        paths.append(_unit(weight @ paths[-1]))
    misses = [paths[-1] - left] + [
        _unit(weight.T @ after) - before
        for weight, (before, after) in zip(weights, itertools.pairwise(paths), strict=True)
    ]
    imbalances = []
    for (lower, upper), path in zip(itertools.pairwise(weights), paths[1:-1], strict=True):
        sides = upper.T @ (upper @ path), lower @ (lower.T @ path)
        gap, *sizes = (np.linalg.norm(part, axis=0) for part in (sides[0] - sides[1], *sides))
        imbalances.append(gap / np.maximum(*sizes))
    misalignment = max(np.linalg.norm(miss, axis=0).max(initial=0) for miss in misses)
    return float(misalignment), float(np.max(imbalances, initial=0))
