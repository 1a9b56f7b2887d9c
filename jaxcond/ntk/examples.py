"""Ready data for trying the kernel's prediction."""

import numpy as np
from jaxtyping import Float


def smooth_regression(
    examples: int = 64, features: int = 6, seed: int = 0
) -> tuple[Float[np.ndarray, "examples features"], Float[np.ndarray, "examples 1"]]:
    """Makes a small regression task on which to try the checks.

    The inputs are standard normal. The target is sin(u·x) + ½·tanh(v·x), for two random unit
    vectors u and v.

    **Arguments:**

    - `examples`: the number of examples, by default 64.
    - `features`: the length of each input, by default 6.
    - `seed`: the seed of the inputs and of u and v, by default 0.

    **Returns:** `(x, y)`, two NumPy arrays of shapes `(examples, features)` and `(examples, 1)`.

    **Example:**

    ```python
    from jaxcond import ntk

    x, y = ntk.examples.smooth_regression(16)
    print(x.shape, y.shape)  # (16, 6) (16, 1)
    ```
    """
    generator = np.random.default_rng(seed)
    directions = generator.normal(size=(2, features))
    x = generator.normal(size=(examples, features))
    first, second = directions / np.linalg.norm(directions, axis=1, keepdims=True) @ x.T
    return x, (np.sin(first) + np.tanh(second) / 2)[:, None]
