"""Ready data: a table that necessary conditions cannot refute, and a simulated observer."""

import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int
from scipy import special

from .._errors import InputError
from .._input.validation import count, host_generator, real_array


def beyond_cancellation() -> Int[np.ndarray, "3 4"]:
    """A table that passes independence and double cancellation, and still is not additive.

    **Returns:** a 3×4 array of the ranks 1 to 12.

    **Example:**

    ```python
    from jaxcond import conjoint

    print(conjoint.check(conjoint.examples.beyond_cancellation()).failed)  # ('additive',)
    ```
    """
    return np.array([[1, 2, 3, 6], [4, 5, 8, 9], [7, 10, 11, 12]])


def paired_comparisons(
    values: ArrayLike, *, trials: int, key: Array
) -> tuple[Int[np.ndarray, "trials 2"], Int[np.ndarray, "trials 2"], Bool[np.ndarray, " trials"]]:
    """Simulates an observer who chooses between random pairs of a table's cells.

    The first is chosen with probability Φ(its value − the second's), where Φ is the normal
    distribution function.

    **Arguments:**

    - `values`: each cell's true value, of shape (rows, columns).
    - `trials`: the number of pairs, at most 10⁷.
    - `key`: a JAX random key.

    **Returns:** `(first, second, chose_first)`, as `check_trials` takes them. The first two have
    shape (trials, 2), with row and column numbers. The last has one boolean for each trial.

    **Example:**

    ```python
    import jax
    from jaxcond import conjoint

    values = [[0, 0.5], [1, 1.5]]
    trials = conjoint.examples.paired_comparisons(values, trials=4000, key=jax.random.key(0))
    print([part.shape for part in trials])  # [(4000, 2), (4000, 2), (4000,)]
    ```
    """
    table, generator = np.asarray(real_array("values", values), float), host_generator(key)
    if table.ndim != 2:
        raise InputError(f"`values` must have rows and columns, but its shape is {table.shape}.")
    first, second = generator.integers(
        table.shape, size=(2, count("trials", trials, most=10**7), 2)
    )
    chance = special.ndtr(table[*first.T] - table[*second.T])
    return first, second, generator.random(trials) < chance
