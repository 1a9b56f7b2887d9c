"""Putting back the position and orientation that distances lose."""

import dataclasses
from typing import Any, final

import numpy as np
from jaxtyping import Float
from scipy import linalg

from .._errors import InputError
from .._input.validation import examples


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Alignment:
    """A map X that `procrustes` has moved onto a target, and the move itself.

    **Attributes:**

    - `coordinates`: the moved map, `scale * X @ rotation + shift`, of shape (points, axes).
    - `rotation`: an orthogonal matrix of (axes, axes), which may include a reflection.
    - `shift`: one number for each axis.
    - `scale`: the factor on the map's size. It is 1 unless you passed `scale=True`.
    - `error`: the gap that remains, ‖coordinates − target‖, as a share of the centred target's
      norm.

    **Example:**

    ```python
    import numpy as np
    from jaxcond import mds

    points = np.array([[0, 0], [3, 0], [0, 4]])
    alignment = mds.procrustes(points, 2 * points + 1, scale=True)
    print(round(alignment.scale, 2), alignment.shift.round(2).tolist())  # 2.0 [1.0, 1.0]
    ```
    """

    coordinates: Float[np.ndarray, "points axes"]
    rotation: Float[np.ndarray, "axes axes"]
    shift: Float[np.ndarray, " axes"]
    scale: float
    error: float


def procrustes(coordinates: Any, target: Any, *, scale: bool = False) -> Alignment:
    """Shifts a map, and turns or reflects it, to bring it as close as possible to a target.

    Distances do not fix a map's position or orientation, so do this before you compare two maps
    (Schönemann 1966).

    **Arguments:**

    - `coordinates`: the map to move, of shape (points, axes).
    - `target`: the map to move it onto. Rows are matched by position. If one of the two has fewer
      axes, it is padded with zeros.
    - `scale`: whether the map may also grow or shrink. By default it may not.

    **Returns:** an `Alignment`.

    **Example:**

    ```python
    from jaxcond import mds

    triangle = mds.embed([3, 4, 5], kind="distance")
    alignment = mds.procrustes(triangle.coordinates, [[1, 1], [4, 1], [1, 5]])
    print(alignment.coordinates.round(2).tolist())  # [[1.0, 1.0], [4.0, 1.0], [1.0, 5.0]]
    ```
    """
    x, y = (
        np.asarray(examples(name, value), np.float64)
        for name, value in (("coordinates", coordinates), ("target", target))
    )
    if x.ndim != 2 or y.ndim != 2 or len(x) != len(y):
        raise InputError(
            f"`coordinates` has shape {x.shape} and `target` {y.shape}. "
            "Give each one row for every point."
        )
    axes = max(x.shape[1], y.shape[1])
    x, y = (np.pad(z, ((0, 0), (0, axes - z.shape[1]))) for z in (x, y))
    source, goal = x - x.mean(0), y - y.mean(0)
    if not goal.any():
        raise InputError("The points of `target` all coincide. Give points that differ.")
    rotation, overlap = linalg.orthogonal_procrustes(source, goal, check_finite=False)
    factor = float(overlap / np.sum(source**2)) if scale and source.any() else 1.0
    shift = y.mean(0) - factor * x.mean(0) @ rotation
    moved = factor * x @ rotation + shift
    error = float(np.linalg.norm(moved - y) / np.linalg.norm(goal))
    return Alignment(moved, rotation, shift, factor, error)
