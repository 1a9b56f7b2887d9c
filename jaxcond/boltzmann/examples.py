"""Ready data and models."""

import numpy as np
from jaxtyping import Int

from .._input.validation import count
from ._machines.general import BoltzmannMachine
from ._machines.limits import require_weights
from ._machines.sums import all_states


def bars_and_stripes(size: int = 3) -> Int[np.ndarray, "patterns pixels"]:
    """The square images in which each row, or else each column, is all on or all off.

    **Arguments:**

    - `size`: the pixels on a side, 3 by default and at most 18.

    **Returns:** each distinct image as one row of 0 and 1, of shape (2^(size + 1) − 2, size²).

    **Example:**

    ```python
    from jaxcond import boltzmann

    print(boltzmann.examples.bars_and_stripes(3).shape)  # (14, 9)
    ```
    """
    lines = all_states(count("size", size, most=18))
    return np.unique(np.vstack([np.repeat(lines, size, axis=1), np.tile(lines, size)]), axis=0)


def parity(bits: int = 3) -> Int[np.ndarray, "patterns bits"]:
    """The rows of 0 and 1 that have an even number of ones.

    From three bits on, every pair of bits looks independent. So a machine needs hidden units to
    learn anything about these rows.

    **Arguments:**

    - `bits`: the length of a row, 3 by default and at most 24.

    **Returns:** an array of shape (2^(bits − 1), bits).

    **Example:**

    ```python
    from jaxcond import boltzmann

    print(boltzmann.examples.parity(3).shape)  # (4, 3)
    ```
    """
    rows = all_states(count("bits", bits, most=24))
    return rows[rows.sum(axis=1) % 2 == 0]


def ising_lattice(size: int, coupling: float) -> BoltzmannMachine:
    """The Ising model on a periodic square lattice, as a machine of 0/1 units.

    **Arguments:**

    - `size`: the spins on a side, at least 3.
    - `coupling`: the coupling J between neighbouring ±1 spins. There is no field.

    **Returns:** a `BoltzmannMachine` of size² units. The spins' log Z is the machine's plus
    2·size²·coupling.

    **Example:**

    ```python
    from jaxcond import boltzmann

    lattice = boltzmann.examples.ising_lattice(4, 0.3)
    print(lattice.units, lattice.edge_count)  # 16 32
    ```
    """
    size = count("size", size, least=3)
    require_weights(size**2, size**2, "Use a smaller `size`.")
    ring = np.roll(np.eye(size), 1, axis=0)
    edges = np.kron(ring + ring.T, np.eye(size)) + np.kron(np.eye(size), ring + ring.T)
    return BoltzmannMachine.from_spins(coupling * edges, np.zeros(size**2), mask=edges > 0)
