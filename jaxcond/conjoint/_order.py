"""What is known of the order of a table's cells, and the exact tests of an answer."""

import dataclasses
import functools
from typing import final

import numpy as np
from jaxtyping import Bool, Float, Int

Cell = tuple[int, int]
Certificate = list[tuple[Cell, Cell, int]]


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Order:
    """One cell is below another if its `high` is under the other's `low`. NaN is missing.

    With `ties_are_equal`, `low` is `high`, and cells that share it must have equal sums.
    """

    low: Float[np.ndarray, "rows columns"]
    high: Float[np.ndarray, "rows columns"]
    ties_are_equal: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.low.shape

    @functools.cached_property
    def cells(self) -> Int[np.ndarray, "cells 2"]:
        """The cells that are present, from the lowest."""
        present = np.argwhere(~np.isnan(self.low))
        return present[np.argsort(self.low[*present.T], kind="stable")]

    @functools.cached_property
    def below(self) -> Bool[np.ndarray, "rows columns rows columns"]:
        return np.less.outer(self.high, self.low)

    @functools.cached_property
    def at_most(self) -> Bool[np.ndarray, "rows columns rows columns"]:
        return np.less_equal.outer(self.high, self.low) if self.ties_are_equal else self.below

    def misordered(self, row_scale: np.ndarray, column_scale: np.ndarray) -> float:
        """The share of comparisons that the sums get wrong. Exact for whole numbers."""
        sums = np.add.outer(row_scale, column_scale)
        rises = np.less.outer(sums, sums)
        wrong = (self.below & ~rises) | (self.at_most & rises.transpose(2, 3, 0, 1))
        return float(wrong.sum() / max(self.at_most.sum(), 1))

    def is_refuted_by(self, certificate: Certificate) -> bool:
        """Whether true comparisons, one of them strict, have the same levels on both sides."""
        balance = np.zeros(self.shape, object)
        for lower, higher, weight in certificate:
            if weight < 1 or not self.at_most[*lower, *higher]:
                return False
            balance[lower] -= weight
            balance[higher] += weight
        strict = any(self.below[*lower, *higher] for lower, higher, _ in certificate)
        return strict and not (any(balance.sum(0)) or any(balance.sum(1)))


def level_matrix(cells: Int[np.ndarray, "cells 2"], shape: tuple[int, ...]) -> np.ndarray:
    """Maps the row scale, followed by the column scale, to the cells' sums."""
    return np.hstack([np.eye(size, dtype=int)[cells[:, axis]] for axis, size in enumerate(shape)])


def fit_sums(values: Float[np.ndarray, "rows columns"]) -> list[Float[np.ndarray, " _"]]:
    """The row and column scales of least squares."""
    cells = np.argwhere(~np.isnan(values))
    scales = np.linalg.lstsq(level_matrix(cells, values.shape), values[*cells.T])[0]
    return np.split(scales, [len(values)])
