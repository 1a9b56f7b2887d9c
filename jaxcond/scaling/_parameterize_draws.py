"""How the user's own initial sizes change with the width, free of sampling noise if possible."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, final

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray, PyTree

from .._network.network import Network
from ._family import shapes_of

_HEAD = 8
_FEWEST_DRAWS, _MOST_DRAWS = 2, 64
# Draws are added until an array has given so many entries, or the model so many.
_ENOUGH_ENTRIES, _MOST_ENTRIES = 2**12, 2**25
_STANDARD_ERRORS = 4


class _Summary(NamedTuple):
    """Of one array in one draw. `head` has its first entries."""

    head: Float[np.ndarray, " head"]
    mean_square: float
    size: int
    is_constant: bool


@final
class Draws:
    """Summaries of the models that fixed keys give at one width. No model is kept."""

    def __init__(self, make: Callable[[PRNGKeyArray], PyTree], first: PyTree):
        """`first` is `make(jax.random.key(0))`."""
        self._make, self._drawn = make, [_summaries(first)]

    def of(self, path: str, count: int = _FEWEST_DRAWS) -> list[_Summary]:
        while len(self._drawn) < count:
            self._drawn.append(_summaries(self._make(jax.random.key(len(self._drawn)))))
        return [draw[path] for draw in self._drawn[:count]]

    def is_random(self, path: str) -> bool:
        one, other = self.of(path)
        return one.mean_square != other.mean_square or not np.array_equal(one.head, other.head)

    def is_constant(self, path: str) -> bool:
        return self.of(path)[0].is_constant and not self.is_random(path)

    def is_pattern(self, path: str) -> bool:
        """Whether its entries differ by design, as a range of frequencies does."""
        return not (self.is_random(path) or self.is_constant(path))

    @property
    def affordable(self) -> int:
        entries = sum(summary.size for summary in self._drawn[0].values())
        return int(np.clip(_MOST_ENTRIES // entries, _FEWEST_DRAWS, _MOST_DRAWS))


def _summaries(model: PyTree) -> dict[str, _Summary]:
    def summary(leaf: jax.Array) -> _Summary:
        flat = np.asarray(leaf, np.float32).ravel()
        mean_square = np.square(flat).sum(dtype=np.float64) / max(flat.size, 1)
        is_constant = bool((flat == flat[:1]).all())
        return _Summary(flat[:_HEAD].astype(float), float(mean_square), flat.size, is_constant)

    network = Network.of(model, None, None)
    leaves = jax.tree.leaves(network.parameters)
    return dict(zip(shapes_of(network), map(summary, leaves), strict=True))


def own_ratio(path: str, base: Draws, wide: Draws, likely: Sequence[float]) -> float | None:
    """The array's root mean square over that at the base width. `None` if it starts at 0.

    Of the `likely` ratios, the first is taken if the draws allow it, and otherwise the nearest.
    """
    if not all(draws.of(path)[0].mean_square for draws in (base, wide)):
        return None
    ratio, margin = _measured(path, base, wide, _FEWEST_DRAWS)
    if base.is_constant(path):
        return ratio
    exact = _ratio_of_heads(base.of(path), wide.of(path))
    if exact and abs(math.log(exact / ratio)) <= margin:
        return exact
    if base.is_random(path):
        wanted = _ENOUGH_ENTRIES // base.of(path)[0].size
        count = max(min(wanted, base.affordable, wide.affordable), _FEWEST_DRAWS)
        ratio, margin = _measured(path, base, wide, count)
    nearest = min(likely, key=lambda each: abs(math.log(each / ratio)))
    allowed = (each for each in (likely[0], nearest) if abs(math.log(each / ratio)) <= margin)
    return next(allowed, ratio)


def _measured(path: str, base: Draws, wide: Draws, count: int) -> tuple[float, float]:
    """The ratio, and how far its logarithm may be off if the entries are independent."""
    count = count if base.is_random(path) else 1
    old, new = base.of(path, count), wide.of(path, count)
    ratio = sum(each.mean_square for each in new) / sum(each.mean_square for each in old)
    variance = sum(1 / (2 * count * each[0].size) for each in (old, new))
    return ratio**0.5, _STANDARD_ERRORS * variance**0.5


def _ratio_of_heads(old: list[_Summary], new: list[_Summary]) -> float | None:
    """JAX starts a longer draw with the same numbers, so most initializers show their ratio."""
    length = min(len(old[0].head), len(new[0].head))
    before, after = (np.concatenate([each.head[:length] for each in side]) for side in (old, new))
    if not before.all():
        return None
    ratios = after / before
    middle = float(np.median(ratios))
    return middle if middle > 0 and np.allclose(ratios, middle, rtol=1e-3, atol=0) else None
