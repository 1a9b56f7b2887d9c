"""Which axes of a signal's array count its units, and which its positions.

A reshape can merge the two kinds, so each axis is a product of factors. Factors of 1 are left out.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, final

import numpy as np

from ..graph.plain import NoRule


class Factor(NamedTuple):
    size: int
    is_wide: bool


Axis = tuple[Factor, ...]


def axis_of(factors: Iterable[Factor]) -> Axis:
    kept = (factor for factor in factors if factor.size != 1)
    runs = itertools.groupby(kept, key=lambda factor: factor.is_wide)
    return tuple(Factor(math.prod(f.size for f in run), is_wide) for is_wide, run in runs)


def wide_axis(size: int) -> Axis:
    return axis_of([Factor(size, True)])


def position_axis(size: int) -> Axis:
    return axis_of([Factor(size, False)])


def count(axis: Iterable[Factor], *, wide: bool) -> int:
    return math.prod(factor.size for factor in axis if factor.is_wide == wide)


@final
class Layout(tuple[Axis, ...]):
    """Positions, and likewise units, are numbered in the order of their factors."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(factor.size for factor in axis) for axis in self)

    @property
    def collapsed(self) -> tuple[int, ...]:
        """The shape of one unit's array."""
        return tuple(count(axis, wide=False) for axis in self)

    @property
    def widths(self) -> tuple[int, ...]:
        """The shape of one position's array."""
        return tuple(count(axis, wide=True) for axis in self)

    @property
    def size(self) -> int:
        return math.prod(self.collapsed)

    @property
    def width(self) -> int:
        return math.prod(self.widths)

    def is_wide(self, axis: int) -> bool:
        return any(factor.is_wide for factor in self[axis])

    def positions(self) -> np.ndarray:
        return np.arange(self.size).reshape(self.collapsed)

    def units(self) -> np.ndarray:
        return np.arange(self.width).reshape(self.widths)

    def pick(self, axes: Iterable[int]) -> "Layout":
        return Layout(self[axis] for axis in axes)

    def replaced(self, index: int, axis: Axis) -> "Layout":
        return Layout((*self[:index], axis, *self[index + 1 :]))

    def reshaped(self, shape: Sequence[int]) -> "Layout":
        waiting = list(axis_of(itertools.chain(*self)))[::-1]
        axes = []
        for length in shape:
            factors = []
            while length > 1:
                size, is_wide = waiting.pop()
                if size % length == 0 and size > length:
                    waiting.append(Factor(size // length, is_wide))
                    size = length
                if length % size:
                    raise NoRule("cuts across both the units and the positions")
                factors.append(Factor(size, is_wide))
                length //= size
            axes.append(tuple(factors))
        return Layout(axes)


def broadcast_together(layouts: Sequence[Layout], shape: Sequence[int]) -> Layout:
    """The layout of an elementwise result. An axis that no signal has holds positions."""
    axes = []
    for index, length in enumerate(shape):
        own = {layout[index] if layout else () for layout in layouts}
        found = own - {()}
        is_wide = any(factor.is_wide for axis in found for factor in axis)
        if len(found) > 1 or (is_wide and () in own):
            raise NoRule(
                "combines the units of one signal with the positions of another, or with a single "
                "unit, which stays random at any width"
            )
        axes.append(found.pop() if found else position_axis(length))
    return Layout(axes)
