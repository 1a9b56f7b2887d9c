"""Cutting a job into equal pieces, of a size that suits the device."""

import math
from typing import TypeVar

from .precision import current_device

Choice = TypeVar("Choice")


def by_device(*, cpu: Choice, accelerator: Choice) -> Choice:
    """A CPU wants pieces that fit its cache, and an accelerator pieces that keep it busy."""
    return cpu if current_device().platform == "cpu" else accelerator


def even_size(total: int, most: int) -> int:
    """The size of the fewest equal pieces, of at most `most` and at least 1, that hold `total`."""
    return math.ceil(total / math.ceil(total / max(most, 1)))


def cover(total: int, most: int) -> tuple[int, list[int]]:
    """That size, and the pieces' starts. The last two may overlap."""
    size = even_size(total, most)
    return size, [min(start, total - size) for start in range(0, total, size)]
