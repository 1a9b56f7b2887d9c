"""A change of coordinates r′ = Tr, and how far it can be undone."""

import dataclasses
import math
from typing import Any, NamedTuple, final

import numpy as np
from jaxtyping import Float

from .._device.precision import coarsest_dtype, epsilon, to_float64
from .._errors import InputError
from .._input.validation import floating_array, positive
from .._stats.norms import peaks
from ..report import Condition, Verdict


class Change(NamedTuple):
    """The largest change of a part, for its own size, and the largest that is beyond rounding."""

    error: float
    certain: float


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Transform:
    """T, and how well it can be inverted.

    `condition_number` is taken with rows and columns scaled to size 1, so that units of measure do
    not matter. It is infinite where T loses a direction, to rounding.
    Above `limit`, inverting T would magnify the inputs' rounding past the `tolerance`.
    """

    matrix: Float[np.ndarray, "new_units units"]
    dtype: np.dtype
    tolerance: float
    condition_number: float
    limit: float

    @staticmethod
    def of(transform: Any, units: int, tolerance: float | None, *others: Any) -> "Transform":
        given = floating_array("transform", transform)
        if given.ndim != 2 or given.shape[1] != units or not given.size:
            raise InputError(
                f"`transform` must be a matrix with {units} columns, not of shape {given.shape}."
            )
        dtype = coarsest_dtype(given, others)
        rounding = epsilon(dtype)
        tolerance = math.sqrt(rounding) if tolerance is None else positive("tolerance", tolerance)
        matrix = np.asarray(to_float64(given))
        values = np.linalg.svd(equilibrated(matrix)[0], compute_uv=False)
        is_singular = len(values) < units or values[-1] <= 2 * rounding * values[0]
        condition_number = math.inf if is_singular else float(values[0] / values[-1])
        return Transform(matrix, dtype, tolerance, condition_number, max(tolerance / rounding, 10))

    def carry(self, weights: np.ndarray) -> np.ndarray:
        """T⁻ᵀw, or the nearest thing where T is singular."""
        scaled, rows, columns = equilibrated(self.matrix)
        if len(scaled) == len(weights) and math.isfinite(self.condition_number):
            inverse = np.linalg.inv(scaled.T) / rows / columns
        else:
            inverse = np.linalg.pinv(scaled.T, rcond=2 * epsilon(self.dtype)) / rows / columns
        carried = inverse @ weights
        # A second pass makes each weight accurate on its own scale.
        return carried + inverse @ (weights - self.matrix.T @ carried)

    def change(
        self, old: np.ndarray, new: np.ndarray, inputs: np.ndarray | None, rounding: float = 0.0
    ) -> Change:
        """How w′ᵀTJ differs from wᵀJ, for J = `inputs`; without those, how Tᵀw′ differs from w.

        The parts are the entries, as given and along the singular directions of w and of J.
        """
        rounding = max(rounding, epsilon(self.dtype)) * 16 * math.sqrt(len(old))
        old, new = (part.reshape(len(part), -1) for part in (old, new))
        sizes = peaks(old, axis=0)
        old, new = old / sizes, new / sizes
        moved = self.matrix.T @ new - old
        # Rounding errors add in squares, and so do the terms of a sum of either sign.
        spread = self.matrix.T**2 @ new**2 + old**2
        parts = []
        for turn in (np.eye(old.shape[1]), _directions(old, rounding)):
            parts.append((old @ turn, moved @ turn, old**2 @ turn**2, spread @ turn**2))
        if inputs is not None:
            given = inputs / peaks(inputs, axis=0)
            turn = _directions(given, rounding)
            parts = [
                (w.T @ j, gap.T @ j, terms.T @ j**2, noise.T @ j**2 + gap.T**2 @ blur)
                for w, gap, terms, noise in parts
                for j, blur in ((given, given**2), (given @ turn, given**2 @ turn**2))
            ]
        before, gaps, terms, noise = (
            np.concatenate(columns, axis=None) for columns in zip(*parts, strict=True)
        )
        before, gaps, terms, noise = abs(before), abs(gaps), terms**0.5, rounding * noise**0.5
        # What cancels is known only to the rounding of its terms, and an exact zero to all of it.
        is_zero = terms <= noise * epsilon(np.float64) / epsilon(self.dtype)
        floors = np.minimum(noise / self.tolerance, np.where(is_zero, np.inf, terms))
        scales = np.maximum(
            np.maximum(before, floors), gaps * is_zero * min(1, 0.5 / self.tolerance)
        )
        errors = gaps / np.where(scales > 0, scales, 1)
        return Change(float(errors.max()), float(errors[gaps > noise].max(initial=0)))

    def invertible(self) -> Condition:
        fails = "T is so ill-conditioned that its inverse magnifies rounding past the tolerance."
        if math.isinf(self.condition_number):
            fails = "T is singular: it discards responses, which no weights can bring back."
        return Condition.at_most(
            self.condition_number,
            self.limit,
            holds="T can be inverted accurately.",
            fails=f"{fails} Use a better-conditioned transform.",
        )

    def judge(self, change: Change, subject: str) -> tuple[Verdict, str]:
        error = change.error
        reason = f"No part of {subject} changes by more than {error:.3g} of its own size"
        if error > self.tolerance:
            reason = f"A part of {subject} changes by {error:.3g} times its own size"
        is_doubtful = self.limit < self.condition_number < math.inf
        if is_doubtful and change.certain <= 100 * self.condition_number * epsilon(self.dtype):
            return "undecided", (
                f"{reason}, but T has condition number {self.condition_number:.3g}, so rounding "
                "alone could do more than the tolerance."
            )
        if change.certain <= self.tolerance < error:
            return "undecided", (
                f"{reason}, but T mixes it with larger ones, whose rounding in {self.dtype.name} "
                "could do that."
            )
        return ("holds" if error <= self.tolerance else "breaks"), f"{reason}."


def equilibrated(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`matrix` over the sizes of its rows and then of its columns, and those sizes."""
    rows = peaks(matrix, axis=1)
    columns = peaks(matrix / rows, axis=0)
    return matrix / rows / columns, rows, columns


def _directions(matrix: np.ndarray, rounding: float) -> np.ndarray:
    """The right singular vectors, as columns, without those that `matrix` maps to rounding."""
    _, values, right = np.linalg.svd(matrix, full_matrices=False)
    return right[values > rounding * values[0]].T


def relative_gap(after: np.ndarray, before: np.ndarray) -> float:
    """The worst over columns, so that a weak readout counts as much as a strong one."""
    gaps, sizes = (
        np.linalg.norm(part.reshape(len(part), -1), axis=0) for part in (after - before, before)
    )
    return float(np.max(gaps / np.where(sizes > 0, sizes, sizes.max() or np.finfo(float).eps)))
