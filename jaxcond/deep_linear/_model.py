import functools
import itertools
import math
from collections.abc import Sequence
from typing import final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._device.memory import require_memory
from .._device.precision import full_products
from .._errors import InputError
from .._input.validation import count, host_generator, positive, real_array
from ._data import Statistics

MOST_LAYERS = 100


@final
class DeepLinear(eqx.Module):
    """A network of matrices with no biases and no activations: x ↦ W_L…W_1 x.

    Call it on one example of shape (inputs,). To draw a start, use `aligned`, `random` or
    `balanced`.

    **Arguments:**

    - `weights`: the matrices, first layer first. Each has the shape (outputs, inputs).

    **Attributes:**

    - `weights`: those matrices, as a tuple.
    - `layers`: their number, L.
    - `sizes`: the number of inputs, then each hidden width, then the number of outputs.

    **Example:**

    ```python
    import numpy as np
    from jaxcond import deep_linear

    model = deep_linear.DeepLinear([np.ones((4, 2)), np.ones((3, 4))])
    print(model.layers, model.sizes)  # 2 (2, 4, 3)
    ```
    """

    weights: tuple[Float[Array, "out in"], ...]

    def __init__(self, weights: Sequence[Float[ArrayLike, "out in"]]):
        arrays = [real_array(f"weights[{index}]", item) for index, item in enumerate(weights)]
        shapes = [array.shape for array in arrays]
        if not shapes or any(len(shape) != 2 or 0 in shape for shape in shapes):
            raise InputError(f"`weights` must list one or more matrices, not shapes {shapes}.")
        if any(before[0] != after[1] for before, after in itertools.pairwise(shapes)):
            raise InputError(
                f"`weights` has shapes {shapes}, which do not chain. List the first layer first, "
                "each as (outputs, inputs)."
            )
        self.weights = tuple(jnp.asarray(item, jnp.result_type(item, float)) for item in arrays)

    @property
    def layers(self) -> int:
        return len(self.weights)

    @property
    def sizes(self) -> tuple[int, ...]:
        return (self.weights[0].shape[1], *(weight.shape[0] for weight in self.weights))

    def product(self) -> Float[Array, "outputs inputs"]:
        """Multiplies the layers out.

        **Returns:**

        The matrix W_L…W_1, shape (outputs, inputs).
        """
        with full_products():
            return functools.reduce(jnp.matmul, reversed(self.weights))

    def __call__(
        self, x: Float[Array, " inputs"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, " outputs"]:
        with full_products():
            for weight in self.weights:
                x = weight @ x
        return x

    @staticmethod
    def aligned(
        x: Float[ArrayLike, "examples inputs"],
        y: Float[ArrayLike, "examples outputs"],
        *,
        layers: int,
        a0: float | Float[ArrayLike, " modes"],
        width: int | None = None,
        key: PRNGKeyArray,
    ) -> "DeepLinear":
        """Builds the start that the S-curve assumes.

        It is aligned: each mode of E[yxᵀ] has its own path through the layers. It is also balanced:
        a mode is equally strong in every layer.

        **Arguments:**

        - `x`, `y`: the data, of shapes (examples, inputs) and (examples, outputs).
        - `layers`: the number of weight matrices, at most 100.
        - `a0`: the modes' strength at the start. It is one number, or one for each mode in the
          order of falling singular value.
        - `width`: the units in each hidden layer. By default, the smaller of the numbers of inputs
          and outputs.
        - `key`: the random key, which rotates the hidden layers.

        **Returns:**

        A `DeepLinear`.
        """
        layers, data = count("layers", layers, most=MOST_LAYERS), Statistics.of(x, y)
        most, modes = int(min(data.cross_moment.shape)), len(data.singular_values)
        width = most if width is None else count("width", width)
        starts = np.asarray(real_array("a0", a0), np.float64)
        if starts.shape not in ((), (modes,), (most,)) or np.any(starts < 0):
            raise InputError(
                f"`a0` must be one number of at least 0, or {modes} of them, not {a0}."
            )
        _require_room([data.right.shape[0], *[width] * (layers - 1), data.left.shape[0]])
        modes = min(modes, width) if layers > 1 else modes
        gains = np.resize(starts, modes) ** (1 / layers)
        generator = host_generator(key)
        hidden = [_frame(generator, width, modes) for _ in range(layers - 1)]
        frames = [data.right[:, :modes], *hidden, data.left[:, :modes]]
        return DeepLinear(
            [after * gains @ before.T for before, after in itertools.pairwise(frames)]
        )

    @staticmethod
    def random(sizes: Sequence[int], *, scale: float, key: PRNGKeyArray) -> "DeepLinear":
        """Draws independent normal weights, which are neither aligned nor balanced.

        **Arguments:**

        - `sizes`: the number of inputs, then each hidden width, then the number of outputs.
        - `scale`: the standard deviation of every weight.
        - `key`: the random key.

        **Returns:**

        A `DeepLinear`.
        """
        sizes, scale = _checked_sizes(sizes), positive("scale", scale, or_zero=True)
        generator = host_generator(key)
        shapes = [(after, before) for before, after in itertools.pairwise(sizes)]
        return DeepLinear([scale * generator.normal(size=shape) for shape in shapes])

    @staticmethod
    def balanced(
        sizes: Sequence[int], *, scale: float, imbalance: float = 0.0, key: PRNGKeyArray
    ) -> "DeepLinear":
        """Draws two layers with W₂ᵀW₂ − W₁W₁ᵀ = λI, the start that `exact_two_layer` needs.

        The singular vectors of their product are random, so the start is not aligned.

        **Arguments:**

        - `sizes`: (inputs, hidden, outputs).
        - `scale`: the product's nonzero singular values lie between `scale`/2 and `scale`.
        - `imbalance`: λ, by default 0. A positive one needs hidden ≤ outputs, and a negative one
          needs hidden ≤ inputs.
        - `key`: the random key.

        **Returns:**

        A `DeepLinear`.
        """
        sizes, scale = _checked_sizes(sizes), positive("scale", scale, or_zero=True)
        imbalance, generator = float(real_array("imbalance", imbalance)), host_generator(key)
        if len(sizes) != 3:
            raise InputError(f"`sizes` must be (inputs, hidden, outputs), not {sizes}.")
        inputs, hidden, outputs = sizes
        if imbalance and hidden > (outputs if imbalance > 0 else inputs):
            side = "outputs" if imbalance > 0 else "inputs"
            raise InputError(f"An `imbalance` of {imbalance:g} needs hidden ≤ {side}, not {sizes}.")
        strengths = scale * generator.uniform(0.5, 1, hidden) * (np.arange(hidden) < min(sizes))
        larger = np.sqrt(np.hypot(imbalance / 2, strengths) + abs(imbalance) / 2)
        smaller = strengths / np.where(larger > 0, larger, 1)
        first, second = (smaller, larger) if imbalance > 0 else (larger, smaller)
        rotation = _frame(generator, hidden, hidden)
        return DeepLinear(
            [
                rotation * first @ _frame(generator, inputs, hidden).T,
                _frame(generator, outputs, hidden) * second @ rotation.T,
            ]
        )


def _frame(generator: np.random.Generator, rows: int, columns: int) -> np.ndarray:
    """Random orthonormal columns, and zero ones where `rows` has no room for more."""
    basis = np.linalg.qr(generator.normal(size=(rows, min(rows, columns)))).Q
    return np.pad(basis, ((0, 0), (0, columns - basis.shape[1])))


def _checked_sizes(sizes: Sequence[int]) -> list[int]:
    if np.ndim(sizes) != 1 or len(sizes) < 2:
        raise InputError(
            f"`sizes` must list the inputs, any hidden widths and the outputs: {sizes}."
        )
    checked = [count("sizes", size) for size in sizes]
    _require_room(checked)
    return checked


def require_trainable(sizes: Sequence[int]) -> None:
    """Each layer is compiled on its own, and the flow's solver holds many copies of the weights."""
    count("layers", len(sizes) - 1, most=MOST_LAYERS)
    _require_room(sizes, bytes_each=400)


def _require_room(sizes: Sequence[int], bytes_each: int = 32) -> None:
    size = sum(map(math.prod, itertools.pairwise(sizes)))
    require_memory(
        bytes_each * size, f"A network of {size:,} weights", "Use a smaller width.", on_host=True
    )
