"""Ready data whose modes are learned in stages."""

import numpy as np
from jaxtyping import Float

from .._input.validation import count


def hierarchy(
    levels: int = 3,
) -> tuple[Float[np.ndarray, "items items"], Float[np.ndarray, "items features"]]:
    """Items that form a binary tree, whose broad distinctions are learned before the fine ones.

    Each item is a leaf. It has one feature of its own, and one for each of its ancestors. The modes
    are learned in `levels` + 1 stages (Saxe et al. 2019).

    **Arguments:**

    - `levels`: the depth of the tree, which has 2^`levels` items. The default is 3, and the most is
      12.

    **Returns:**

    `x`, shape (items, items), and the 0/1 features `y`, shape (items, 2·items − 1). The inputs are
    one-hot, and scaled so that E[xxᵀ] = I. They are not centred, since that would delete the first
    mode.

    **Example:**

    ```python
    from jaxcond import deep_linear

    x, y = deep_linear.examples.hierarchy(levels=2)
    print(x.shape, y.shape)  # (4, 4) (4, 7)
    ```
    """
    items = 2 ** count("levels", levels, most=12)
    features = [np.repeat(np.eye(2**level), items >> level, axis=0) for level in range(levels + 1)]
    return np.sqrt(items) * np.eye(items), np.hstack(features)
