"""Ready data for trying the kernel's prediction."""

import numpy as np
from jaxtyping import Float


def smooth_regression(
    examples: int = 64, features: int = 6, seed: int = 0
) -> tuple[Float[np.ndarray, "examples features"], Float[np.ndarray, "examples 1"]]:
    """Gaussian inputs, and the target sin(u·x) + ½·tanh(v·x) for two random unit vectors."""
    generator = np.random.default_rng(seed)
    directions = generator.normal(size=(2, features))
    x = generator.normal(size=(examples, features))
    first, second = directions / np.linalg.norm(directions, axis=1, keepdims=True) @ x.T
    return x, (np.sin(first) + np.tanh(second) / 2)[:, None]
