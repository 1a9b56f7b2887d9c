"""Ready responses and transforms."""

from typing import final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._device.precision import AnyArray
from .._input.validation import count

_MOST = 10_000


@final
class TuningCurves(eqx.Module):
    """A population of units, each with a Gaussian tuning curve of width 1.

    **Arguments:**

    - `preferred`: the stimulus at which each unit responds most, of shape (units, dimensions).

    **Example:**

    ```python
    import numpy as np
    from jaxcond import readout

    response = readout.examples.TuningCurves(np.array([[0.0], [1.0]]))
    near, far = response(np.zeros(1))
    print(f"{near:.2f} {far:.2f}")  # 1.00 0.61
    ```
    """

    preferred: Float[AnyArray, "units dimensions"]

    def __call__(self, stimulus: Float[Array, " dimensions"]) -> Float[Array, " units"]:
        return jnp.exp(-jnp.sum((stimulus[None] - self.preferred) ** 2, axis=1) / 2)


def population(
    units: int = 12, dimensions: int = 3, seed: int = 0
) -> tuple[TuningCurves, Float[np.ndarray, " units"], Float[np.ndarray, " dimensions"]]:
    """A random population, with a readout and a stimulus to try the checks on.

    **Arguments:**

    - `units`: the number of units, 12 by default and at most 10,000.
    - `dimensions`: the length of a stimulus, 3 by default and at most 10,000.
    - `seed`: the seed of the preferred stimuli and the weights, 0 by default.

    **Returns:** `TuningCurves`, normal weights of shape (units,), and a stimulus of zeros.

    **Example:**

    ```python
    from jaxcond import readout

    response, weights, stimulus = readout.examples.population()
    print(response(stimulus).shape, weights.shape)  # (12,) (12,)
    ```
    """
    units = count("units", units, most=_MOST)
    dimensions = count("dimensions", dimensions, most=_MOST)
    generator = np.random.default_rng(seed)
    preferred = generator.normal(size=(units, dimensions))
    return TuningCurves(preferred), generator.normal(size=units), np.zeros(dimensions)


def mixing(units: int = 12, seed: int = 0) -> Float[np.ndarray, "units units"]:
    """An invertible change of coordinates: gains from 1/3 to 3, and then a random rotation.

    **Arguments:**

    - `units`: the number of units, 12 by default and at most 10,000.
    - `seed`: the seed of the rotation, 0 by default.

    **Returns:** a matrix of shape (units, units).

    **Example:**

    ```python
    import numpy as np
    from jaxcond import readout

    print(f"{np.linalg.cond(readout.examples.mixing()):.1f}")  # 9.0
    ```
    """
    units = count("units", units, most=_MOST)
    rotation = np.linalg.qr(np.random.default_rng(seed).normal(size=(units, units))).Q
    return rotation * np.geomspace(1 / 3, 3, units)
