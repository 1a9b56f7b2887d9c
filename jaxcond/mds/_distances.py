"""Validated distances, their rounding, and the corrections that make them Euclidean."""

import dataclasses
import math
from typing import Any, final

import numpy as np

from .._dissimilarities import Labels, Square, as_square, input_dtype
from .._errors import InputError
from .._precision import epsilon
from .._validation import one_of
from ._gram import centre_in_place, is_squared
from ._spectrum import spectrum_ends

_CAILLIEZ_STEPS = 100


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Distances:
    """The matrix as given. A correction adds `constant` off its diagonal, as rows are read."""

    matrix: Square
    squared: bool
    labels: Labels
    dtype: np.dtype
    correction: str | None = None
    constant: float = 0.0

    @staticmethod
    def of(d: Any, kind: str, symmetrize: bool, name: str = "d") -> "Distances":
        squared = is_squared(kind)
        matrix, labels = as_square(name, d, squared=squared, symmetrize=symmetrize)
        size = max(matrix.max(), -matrix.min()) ** (0.5 if squared else 1)
        if size and not 1e-60 < size < 1e60:
            raise InputError(
                f"The distances in `{name}` reach {size:.3g}. "
                "Change their unit, to bring that between 1e-60 and 1e60."
            )
        return Distances(matrix, squared, labels, input_dtype(d))

    def __len__(self) -> int:
        return len(self.matrix)

    def name(self, point: int) -> str:
        return repr(self.labels[point]) if self.labels else f"point {point}"

    def squares(self, rows: slice = slice(None)) -> np.ndarray:
        """A new array."""
        values = self.matrix[rows]
        if self.correction == "cailliez":
            values = (np.sqrt(values) if self.squared else values) + self.constant
            values *= values
        else:
            values = values.copy() if self.squared else values * values
        if self.correction == "lingoes":
            values += 2 * self.constant
        values[np.arange(len(values)), np.arange(len(self))[rows]] = 0
        return values

    def lengths(self, rows: slice = slice(None)) -> np.ndarray:
        """The distances, with 0 where the square is negative."""
        if not (self.squared or self.correction):
            return self.matrix[rows]
        return np.sqrt(np.maximum(self.squares(rows), 0))

    def gram(self) -> tuple[Square, float]:
        """Also a bound, by Weyl's inequality, on how far rounding moves an eigenvalue."""
        squares = self.squares()
        rounding = (2 * epsilon(self.dtype) + 1e-13) * float(np.linalg.norm(squares))
        return centre_in_place(squares), rounding

    def corrected(self, correction: str | None) -> "Distances":
        """With the least constant that leaves no negative eigenvalue.

        Lingoes (1971) adds 2c to the squares, and Cailliez (1983) adds c to the distances.
        """
        if correction is None:
            return self
        one_of("correction", correction, ("lingoes", "cailliez"))
        if correction == "cailliez" and self.matrix.min() < 0:
            raise InputError("Negative squares have no distance to add to. Use 'lingoes'.")
        current = self
        for _ in range(_CAILLIEZ_STEPS):
            gram, zero = current.gram()
            spectrum = spectrum_ends(gram, 1, zero)
            del gram
            if spectrum.lowest >= -spectrum.zero:
                break
            step = -spectrum.lowest
            if correction == "cailliez":
                # Along the lowest vector v, adding c gives λ − c·vᵀDv + c²/2. Go to its root.
                vector = spectrum.lowest_vector
                slope = float(vector @ current.lengths() @ vector)
                step = slope + math.sqrt(slope**2 - 2 * spectrum.lowest)
            constant = current.constant + step
            current = dataclasses.replace(self, correction=correction, constant=constant)
        return current
