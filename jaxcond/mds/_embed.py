"""Coordinates from distances."""

import dataclasses
from typing import Any, final

import numpy as np
from jaxtyping import Float

from .._input.dissimilarities import Labels
from .._input.validation import count
from ._distances import Distances
from ._spectrum import Spectrum


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Embedding:
    """A map, as `embed` returns it.

    **Attributes:**

    - `coordinates`: an array of (points, axes), centred on 0, with the strongest axis first.
    - `eigenvalues`: the eigenvalue of each axis, which is the sum of its squared coordinates.
    - `min_eigenvalue`: the most negative eigenvalue, or 0. If it is below 0 by more than rounding,
      no points have these distances.
    - `labels`: the points' labels if a frame was given, and otherwise `None`.
    - `constant`: the correction's constant c, or 0 without one. Cailliez's correction adds c to
      each distance, and Lingoes' adds 2c to each square.
    - `notes`: sentences that say what a correction added, or why there are fewer axes than you
      asked for.

    **Example:**

    ```python
    from jaxcond import mds

    rectangle = mds.embed([3, 4, 5, 5, 4, 3], kind="distance")
    print(rectangle.coordinates.shape)  # (4, 2)
    print(rectangle.eigenvalues.round(2).tolist())  # [16.0, 9.0]
    ```
    """

    coordinates: Float[np.ndarray, "points axes"]
    eigenvalues: Float[np.ndarray, " axes"]
    min_eigenvalue: float
    labels: Labels
    constant: float
    notes: tuple[str, ...]


def embed(
    d: Any,
    *,
    kind: str,
    dimensions: int = 2,
    correction: str | None = None,
    symmetrize: bool = False,
) -> Embedding:
    """Finds coordinates for points from the distances between them, by classical scaling.

    The coordinates are the rows of U·Λ^½, where Λ has the largest eigenvalues of `gram(d)` and U
    their eigenvectors (Torgerson 1952). To learn how well the map fits, use `check`.

    **Arguments:**

    - `d`: the dissimilarities between M points. This is an M×M array, a pandas frame with the
      points' labels, or a condensed vector: the M(M − 1)/2 values above the diagonal, row by row.
    - `kind`: `"distance"`, or `"squared"` if the values are squared distances. It is never guessed.
    - `dimensions`: the number of axes of the map, 2 by default. Only positive eigenvalues give
      axes, so the map may have fewer.
    - `correction`: by default none. `"lingoes"` adds the least constant to the squares that leaves
      no eigenvalue negative, and `"cailliez"` adds one to the distances.
    - `symmetrize`: whether to average the two halves of the matrix and zero its diagonal. By
      default, asymmetry or a diagonal beyond rounding is refused.

    **Returns:** an `Embedding`, with NumPy arrays in float64.

    **Example:**

    ```python
    from scipy.spatial.distance import pdist
    from jaxcond import mds

    triangle = mds.embed([3, 4, 5], kind="distance")
    print(pdist(triangle.coordinates).round(2).tolist())  # [3.0, 4.0, 5.0]
    ```
    """
    dimensions = count("dimensions", dimensions)
    distances = Distances.of(d, kind, symmetrize).corrected(correction)
    spectrum = distances.sharpened(distances.spectrum(dimensions))
    coordinates = spectrum.coordinates(dimensions)
    return Embedding(
        coordinates,
        spectrum.values[: coordinates.shape[1]].copy(),
        spectrum.lowest,
        distances.labels,
        distances.constant,
        map_notes(distances, spectrum, dimensions),
    )


def map_notes(distances: Distances, spectrum: Spectrum, dimensions: int) -> tuple[str, ...]:
    notes = []
    if spectrum.positive == 0:
        notes.append("No eigenvalue is positive, so every coordinate is 0.")
    elif spectrum.positive < dimensions:
        notes.append(
            f"The map has {spectrum.positive} of the {dimensions} axes asked for, because no "
            "further eigenvalue is positive."
        )
    if distances.correction == "lingoes":
        notes.append(f"Lingoes' correction added {2 * distances.constant:.6g} to every square.")
    if distances.correction == "cailliez":
        notes.append(f"Cailliez's correction added {distances.constant:.6g} to every distance.")
    return tuple(notes)
