"""What is known of the order of a table's cells, and the exact tests of an answer."""

import abc
import dataclasses
import functools
from typing import final

import numpy as np
from jaxtyping import Bool, Float, Int

Cell = tuple[int, int]
Certificate = list[tuple[Cell, Cell, int]]


class AbstractOrder(abc.ABC):
    """Which cells are known to be below which. `at_most` also has those that must be equal."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.below.shape[:2]

    @functools.cached_property
    @abc.abstractmethod
    def cells(self) -> Int[np.ndarray, "cells 2"]:
        """The cells that are present."""

    @functools.cached_property
    @abc.abstractmethod
    def below(self) -> Bool[np.ndarray, "rows columns rows columns"]: ...

    @functools.cached_property
    @abc.abstractmethod
    def at_most(self) -> Bool[np.ndarray, "rows columns rows columns"]: ...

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


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Order(AbstractOrder):
    """One cell is below another if its `high` is under the other's `low`. NaN is missing.

    With `ties_are_equal`, `low` is `high`, and cells that share it must have equal sums.
    """

    low: Float[np.ndarray, "rows columns"]
    high: Float[np.ndarray, "rows columns"]
    ties_are_equal: bool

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


@final
@dataclasses.dataclass(frozen=True, eq=False)
class PairwiseOrder(AbstractOrder):
    """An order known pair by pair. `rises[a, b]` says that the a-th present cell is below the b-th.

    The cells count row by row, and `rises` has no cycle.
    """

    present: Bool[np.ndarray, "rows columns"]
    rises: Bool[np.ndarray, "cells cells"]

    @functools.cached_property
    def cells(self) -> Int[np.ndarray, "cells 2"]:
        return np.argwhere(self.present)

    @functools.cached_property
    def below(self) -> Bool[np.ndarray, "rows columns rows columns"]:
        places, below = np.flatnonzero(self.present), np.zeros((self.present.size,) * 2, bool)
        below[np.ix_(places, places)] = self.rises
        return below.reshape(self.present.shape * 2)

    @functools.cached_property
    def at_most(self) -> Bool[np.ndarray, "rows columns rows columns"]:
        return self.below

    def links(self) -> Int[np.ndarray, "links 2"]:
        """The comparisons that do not follow from two others."""
        return np.argwhere(self.rises & ~_chained(self.rises))

    def with_consequences(self) -> "PairwiseOrder":
        """With a < c wherever a < b and b < c, since a certificate may use those."""
        rises = self.rises
        while (_chained(rises) & ~rises).any():
            rises = rises | _chained(rises)
        return PairwiseOrder(self.present, rises)


def _chained(rises: Bool[np.ndarray, "cells cells"]) -> Bool[np.ndarray, "cells cells"]:
    steps = rises.astype(np.float32)
    return steps @ steps > 0


def level_matrix(cells: Int[np.ndarray, "cells 2"], shape: tuple[int, ...]) -> np.ndarray:
    """Maps the row scale, followed by the column scale, to the cells' sums."""
    return np.hstack([np.eye(size, dtype=int)[cells[:, axis]] for axis, size in enumerate(shape)])


def fit_sums(values: Float[np.ndarray, "rows columns"]) -> list[Float[np.ndarray, " _"]]:
    """The row and column scales of least squares."""
    cells = np.argwhere(~np.isnan(values))
    scales = np.linalg.lstsq(level_matrix(cells, values.shape), values[*cells.T])[0]
    return np.split(scales, [len(values)])
