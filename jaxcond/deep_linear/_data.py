"""The second moments of the data, which are all that a linear network sees."""

import dataclasses
import math
from typing import Any, final

import numpy as np
from jaxtyping import ArrayLike, Float

from .._device.memory import require_memory
from .._device.precision import AnyArray, coarsest_dtype, epsilon
from .._errors import InputError
from .._input.validation import examples
from .._stats.norms import peaks


def as_rows(name: str, value: Any) -> Float[AnyArray, "examples size"]:
    array = examples(name, value)
    return array.reshape(len(array), -1)


def paired_rows(x: Any, y: Any) -> tuple[AnyArray, AnyArray]:
    x, y = as_rows("x", x), as_rows("y", y)
    if len(x) != len(y):
        raise InputError(f"`x` has {len(x)} examples but `y` has {len(y)}.")
    return x, y


def resolution(*arrays: Any) -> float:
    """The share of the largest singular value below which one is rounding."""
    size = max(array.shape[1] for array in arrays)
    return 8 * math.sqrt(size) * epsilon(coarsest_dtype(arrays))


def _column_sizes(rows: Float[np.ndarray, "examples size"]) -> Float[np.ndarray, " size"]:
    return np.sqrt(np.mean(rows**2, axis=0))


def whiten(
    x: Float[ArrayLike, "examples features"], *, center: bool = True
) -> Float[np.ndarray, "examples features"]:
    """Transforms inputs so that E[xxᵀ] is the identity, as the S-curve assumes.

    Columns are scaled to unit size and then decorrelated symmetrically. So their units do not
    matter, and each stays as close as it can to its original. Dependent columns add no direction,
    and once centred nor do constant ones: E[xxᵀ] is then the identity only on the inputs' span.

    **Arguments:**

    - `x`: the inputs, shape (examples, features).
    - `center`: whether each column's mean is subtracted first. The default is `True`.

    **Returns:**

    A NumPy array of shape (examples, features), in float64.

    **Example:**

    ```python
    import numpy as np
    from jaxcond import deep_linear

    x = deep_linear.whiten([[1.0, 10.0], [2.0, 30.0], [4.0, 20.0]])
    print(np.allclose(x.T @ x / len(x), np.eye(2)))  # True
    ```
    """
    given = as_rows("x", x)
    values = np.asarray(given, np.float64)
    values = values / peaks(values, axis=0)
    if center:
        values = values - values.mean(axis=0, keepdims=True)
    spread = _column_sizes(values)[None]
    rounding = 4 * epsilon(coarsest_dtype(given))
    varies = spread > rounding
    values = np.where(varies, values / np.where(varies, spread, 1), 0)
    left, singular, right = np.linalg.svd(values / math.sqrt(len(values)), full_matrices=False)
    # Centring a column that lies far from zero magnifies its rounding.
    noise = np.linalg.norm(
        right * np.where(varies, rounding / np.maximum(spread, rounding), 0), axis=1
    )
    kept = singular > np.maximum(noise, resolution(values) * singular[0])
    return math.sqrt(len(values)) * left[:, kept] @ right[kept]


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Statistics:
    """E[xxᵀ] and E[yxᵀ] in float64, the latter with its nonzero modes in descending order."""

    input_moment: Float[np.ndarray, "inputs inputs"]
    cross_moment: Float[np.ndarray, "outputs inputs"]
    left: Float[np.ndarray, "outputs modes"]
    singular_values: Float[np.ndarray, " modes"]
    right: Float[np.ndarray, "inputs modes"]
    resolution: float

    @staticmethod
    def of(x: Any, y: Any) -> "Statistics":
        given = paired_rows(x, y)
        require_memory(
            32 * given[0].shape[1] * (given[0].shape[1] + given[1].shape[1]),
            f"The second moments of {given[0].shape[1]:,} inputs",
            "Reduce the number of inputs.",
            on_host=True,
        )
        x, y = (np.asarray(array, np.float64) for array in given)
        cross = y.T @ x / len(x)
        left, values, right = np.linalg.svd(cross, full_matrices=False)
        # Each mode against the rounding of the columns that it is made of, in their own units.
        sizes = (_column_sizes(y) @ np.abs(left)) * (np.abs(right) @ _column_sizes(x))
        rounding = 8 * epsilon(coarsest_dtype(given)) * sizes
        kept = values > np.maximum(rounding, resolution(cross) * values[0])
        if not kept.any():
            raise InputError("E[y xᵀ] is zero, so a linear network has no mode to learn from `y`.")
        modes = left[:, kept], values[kept], right[kept].T
        return Statistics(x.T @ x / len(x), cross, *modes, resolution(*given))


def require_sizes(sizes: tuple[int, ...], inputs: int, outputs: int) -> None:
    if (sizes[0], sizes[-1]) != (inputs, outputs):
        raise InputError(
            f"The model maps {sizes[0]} inputs to {sizes[-1]} outputs, "
            f"but `x` has {inputs} columns and `y` has {outputs}."
        )


def span_and_whiteness(
    input_moment: Float[AnyArray, "inputs inputs"], resolution: float
) -> tuple[Float[np.ndarray, "inputs inputs"], float]:
    """The projector on the inputs' span, and how far E[xxᵀ] is from it in the spectral norm."""
    values, vectors = np.linalg.eigh(np.asarray(input_moment, np.float64))
    inside = values > resolution * values[-1]
    return vectors[:, inside] @ vectors[:, inside].T, float(np.abs(values - inside).max())
