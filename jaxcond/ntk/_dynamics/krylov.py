"""The eigen-directions of a large kernel that one vector needs."""

from collections.abc import Callable
from typing import final

import numpy as np
from jaxtyping import Float
from scipy import linalg

from ..._device.precision import epsilon
from ..._errors import InputError
from .spectrum import Modes, Spectrum

Vector = Float[np.ndarray, " rows"]
# From eigenvalues to what each direction contributes, at a few times.
Weighting = Callable[[np.ndarray], np.ndarray]

_BASIS_NUMBERS, _MOST_DIRECTIONS = 2**26, 2000
_BETWEEN_CHECKS = 4


@final
class Krylov:
    """Lanczos with full reorthogonalisation, which can go on when more is asked of it.

    matfree and SciPy fix the depth in advance or discard the basis, and so repeat costly products.
    """

    def __init__(self, times: Callable[[Vector], np.ndarray], start: Vector):
        self.start, self._times = start, times
        first = start / np.linalg.norm(start) if start.any() else np.eye(1, len(start))[0]
        self._basis, self._tests = [first], []
        self._diagonal: list[float] = []
        self._beside: list[float] = []

    @property
    def _is_exhausted(self) -> bool:
        return len(self._diagonal) == len(self._basis)

    def _extend(self) -> None:
        product, basis = self._times(self._basis[-1]), np.array(self._basis)
        vector = product[: len(self.start)]
        self._tests.append(product[len(self.start) :])
        self._diagonal.append(float(vector @ basis[-1]))
        for _ in range(2):
            vector = vector - (basis @ vector) @ basis
        if (length := float(np.linalg.norm(vector))) > 1e-12 * max(self._diagonal):
            self._beside.append(length)
            self._basis.append(vector / length)

    def _ritz(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        values, turn = linalg.eigh_tridiagonal(self._diagonal[:size], self._beside[: size - 1])
        return np.where(values > 64 * epsilon(np.float64) * values[-1], values, 0), turn

    def _has_settled(self, weighting: Weighting, accuracy: float) -> bool:
        size = len(self._diagonal)
        if size < 2 * _BETWEEN_CHECKS:
            return False
        with np.errstate(all="ignore"):
            before, after = (
                np.pad(weighting(values) * turn[0] @ turn.T, ((0, 0), (0, size - len(turn))))
                for values, turn in map(self._ritz, (size - _BETWEEN_CHECKS, size))
            )
            gaps, sizes = (np.abs(part).max(axis=1) for part in (after - before, after))
        # A weighting that overflows has no digits to settle.
        return not np.any(gaps > accuracy * sizes)

    def modes(self, weighting: Weighting, accuracy: float) -> Modes:
        most = min(_MOST_DIRECTIONS, max(_BASIS_NUMBERS // len(self.start), 100))
        while not (self._is_exhausted or self._has_settled(weighting, accuracy)):
            if len(self._diagonal) >= most:
                raise InputError(
                    f"On {len(self.start):,} outputs, the prediction of so long a run needs over "
                    f"{most} eigen-directions. Use fewer `steps` or examples."
                )
            self._extend()
        size = len(self._diagonal)
        values, turn = self._ritz(size)
        vectors, test = (np.array(part[:size]).T @ turn for part in (self._basis, self._tests))
        return Modes(Spectrum(values, vectors, values[0]), test)
