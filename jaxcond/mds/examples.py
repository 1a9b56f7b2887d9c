"""Distances to try."""

import numpy as np
from jaxtyping import Float

from .._input.validation import count


def ring_road(towns: int = 12) -> Float[np.ndarray, "towns towns"]:
    """The distances between evenly spaced towns along a ring road.

    Their map is a tidy circle. Yet from four towns on, no points in any dimension have these
    distances.

    **Arguments:**

    - `towns`: the number of towns, 12 by default and at most 10,000. Neighbours are 1 apart.

    **Returns:** an array of (towns, towns).

    **Example:**

    ```python
    from jaxcond import mds

    print(mds.examples.ring_road(4)[0].tolist())  # [0.0, 1.0, 2.0, 1.0]
    ```
    """
    towns = count("towns", towns, most=10_000)
    steps = np.abs(np.subtract.outer(np.arange(towns), np.arange(towns)))
    return np.minimum(steps, towns - steps).astype(float)
