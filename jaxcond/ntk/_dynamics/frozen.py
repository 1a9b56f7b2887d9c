"""A frozen kernel's eigen-directions: all of them, or those that one residual needs."""

import functools
from typing import Any, final

import jax
import numpy as np
from jaxtyping import Array, Float

from ..._device.precision import AnyArray, float64_scope, to_numpy
from ..._device.tiles import by_device
from ..._errors import InputError
from ..._jaxpr.compiling import filter_jit, jit, repeated
from .krylov import Krylov, Vector, Weighting
from .operators import AbstractOperator, DenseOperator
from .spectrum import Modes, Spectrum

_ACCURACY = 1e-7
_USUAL_PRODUCTS = 100
_NOT_FINITE = "The kernel is not finite: the model's gradient is NaN or infinite on some example."


def _all_modes(matrix: AnyArray) -> Modes:
    rows = matrix.shape[1]
    spectrum = Spectrum.of(matrix[:rows])
    return Modes(spectrum, matrix[rows:] @ spectrum.vectors)


_all_modes_compiled = jit(_all_modes)


@filter_jit
def _apply(operator: AbstractOperator, dual: AnyArray) -> Array:
    return operator(jax.numpy.asarray(dual))


@final
class FrozenKernel:
    """`whole` has every mode of a dense kernel. A larger one is known only through products."""

    def __init__(self, operator: AbstractOperator, rows: int, *, diagonalise: bool = True):
        self.operator, self.rows, self.whole = operator, rows, None
        self._krylov: Krylov | None = None
        if isinstance(operator, DenseOperator):
            if not np.isfinite(operator.matrix).all():
                raise InputError(_NOT_FINITE)
            with float64_scope():
                self.operator = DenseOperator(jax.device_put(operator.matrix))
                if diagonalise:
                    # NumPy needs no compilation, but an accelerator is far quicker than the host.
                    modes_of = by_device(cpu=_all_modes, accelerator=_all_modes_compiled)
                    self.whole = to_numpy(modes_of(np.asarray(operator.matrix, np.float64)))

    def times(self, dual: Vector) -> Float[np.ndarray, " all_rows"]:
        dual = np.asarray(dual, np.float64).ravel()
        if isinstance(self.operator, DenseOperator):
            matrix = np.asarray(self.operator.matrix)
            with np.errstate(all="ignore"):
                return np.ravel(matrix @ dual.reshape(matrix.shape[1], -1))
        with float64_scope(), repeated(_USUAL_PRODUCTS):
            product = np.asarray(_apply(self.operator, dual))
        if not np.isfinite(product).all():
            raise InputError(_NOT_FINITE)
        return product

    def leading(self, count: int, tolerance: float = 1e-10) -> tuple[Vector, np.ndarray]:
        """The largest eigenvalues in descending order, and their vectors as columns."""
        from scipy.sparse import linalg as sparse

        start = np.random.default_rng(0).normal(size=self.rows)
        if not self.times(start)[: self.rows].any():
            return np.zeros(count), np.eye(self.rows, count)
        options: dict[str, Any] = {"matvec": lambda v: self.times(v)[: self.rows], "dtype": float}
        operator = sparse.LinearOperator(shape=(self.rows,) * 2, **options)
        options = {
            "which": "LA",
            "v0": start,
            "ncv": min(2 * count + 8, self.rows),
            "tol": tolerance,
        }
        values, vectors = sparse.eigsh(operator, count, **options)
        return values[::-1], vectors[:, ::-1]

    @functools.cached_property
    def top(self) -> float:
        if self.whole is not None:
            return float(self.whole.spectrum.values[-1])
        return float(self.leading(1, 1e-4)[0][0])

    @functools.cached_property
    def sample(self) -> float:
        """vᵀΘv for one fixed normal vector, which estimates the trace."""
        vector = np.random.default_rng(0).normal(size=self.rows)
        return float(vector @ self.times(vector)[: self.rows])

    def modes(self, start: Vector, weighting: Weighting, accuracy: float = _ACCURACY) -> Modes:
        """Enough of them that `weighting(Θ)·start` has this relative accuracy."""
        if self.whole is not None:
            return self.whole
        start = np.asarray(start, np.float64).ravel()
        if self._krylov is None or not np.array_equal(self._krylov.start, start):
            self._krylov = Krylov(self.times, start)
        return self._krylov.modes(weighting, accuracy)
