from typing import Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ..._device.precision import AnyArray
from ..._errors import InputError
from ..._input.validation import count, floating_array
from .limits import require_weights
from .machine import AbstractMachine, Rows, Vector, normal_weights, numpy_for, one_each
from .sums import layer_scores, over_blocks


@final
class RBM(AbstractMachine):
    """A restricted Boltzmann machine, whose edges only join visible units to hidden ones.

    It goes wherever a `BoltzmannMachine` does. Exact sums run over its smaller layer only, so the
    other layer can be large. Where all units are listed, the visible ones come first.

    **Arguments:**

    - `weights`: of shape (visible, hidden).
    - `visible_biases`, `hidden_biases`: of shapes (visible,) and (hidden,).

    **Attributes:**

    - `weights`, `visible_biases`, `hidden_biases`: as given.
    - `visible`, `hidden`, `units`: the number of units in each layer, and in both.
    - `edge_count`: the number of edges, visible × hidden.

    **Example:**

    ```python
    import jax
    from jaxcond import boltzmann

    model = boltzmann.RBM.random(6, 2, key=jax.random.key(0))
    print(model.weights.shape, model.units)  # (6, 2) 8
    ```
    """

    weights: Float[AnyArray, "visible hidden"]
    visible_biases: Float[AnyArray, " visible"]
    hidden_biases: Float[AnyArray, " hidden"]

    def __init__(
        self,
        weights: Float[ArrayLike, "visible hidden"],
        visible_biases: Float[ArrayLike, " visible"],
        hidden_biases: Float[ArrayLike, " hidden"],
    ):
        self.weights = floating_array("weights", weights)
        if self.weights.ndim != 2 or not self.weights.size:
            raise InputError(
                f"`weights` must have shape (visible, hidden), not {self.weights.shape}."
            )
        self.visible_biases = one_each("visible_biases", visible_biases, self.weights.shape[0])
        self.hidden_biases = one_each("hidden_biases", hidden_biases, self.weights.shape[1])

    @staticmethod
    def random(visible: int, hidden: int, *, scale: float = 0.1, key: PRNGKeyArray) -> "RBM":
        """An RBM with normal weights and zero biases, as a start for `fit`.

        **Arguments:**

        - `visible`, `hidden`: the number of units in each layer, at least 1.
        - `scale`: the standard deviation of the weights, 0.1 by default.
        - `key`: a JAX random key.

        **Returns:** an `RBM`.
        """
        shape = count("visible", visible), count("hidden", hidden)
        require_weights(*shape, "Use fewer `visible` or `hidden` units.")
        return RBM(normal_weights(scale, shape, key), np.zeros(visible), np.zeros(hidden))

    @property
    def hidden(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.weights.shape[-1]

    @property
    def units(self) -> int:
        return sum(self.weights.shape[-2:])

    @property
    def edge_count(self) -> int:
        return self.visible * self.hidden

    def edges(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns two arrays with the lower and the higher unit of each edge, row by row."""
        lower, upper = np.indices(self.weights.shape).reshape(2, -1)
        return lower, upper + self.visible

    def to_vector(self) -> Vector:
        """Returns one vector: the weights row by row, the visible biases, the hidden biases."""
        parts = self.weights.ravel(), self.visible_biases, self.hidden_biases
        return numpy_for(*parts).concatenate(parts)

    def with_vector(self, vector: Vector) -> Self:
        """The same machine with other parameters.

        **Arguments:**

        - `vector`: of shape (edges + units,), in the order of `to_vector()`.

        **Returns:** a new `RBM`.
        """
        weights, biases = vector[: self.weights.size], vector[self.weights.size :]
        leaves = [
            weights.reshape(self.weights.shape),
            biases[: self.visible],
            biases[self.visible :],
        ]
        return jax.tree.unflatten(jax.tree.structure(self), leaves)

    def couplings(self) -> tuple[AnyArray, AnyArray]:
        """Returns symmetric weights of shape (units, units), and the biases of all units."""
        require_weights(self.units, self.units, "Use a smaller model.")
        xp = numpy_for(*jax.tree.leaves(self))
        upper = xp.pad(self.weights, ((0, self.hidden), (self.visible, 0)))
        return upper + upper.T, xp.concatenate([self.visible_biases, self.hidden_biases])

    def from_smaller_layer(self) -> tuple[Array, Array, Array]:
        """Internal: the weights and both biases, in the order that `layer_scores` takes."""
        weights, seen, unseen = map(jnp.asarray, jax.tree.leaves(self))
        return (weights, seen, unseen) if self.visible <= self.hidden else (weights.T, unseen, seen)

    def log_sum(self) -> Array:
        layer = self.from_smaller_layer()

        def block(states: Array) -> Array:
            return jax.nn.logsumexp(layer_scores(states, *layer))

        return over_blocks(block, layer[0])

    def visible_scores(self, rows: Rows) -> Array:
        return layer_scores(rows, *map(jnp.asarray, jax.tree.leaves(self)))

    def visible_fields(self, unseen: Float[Array, "rows hidden"]) -> Rows:
        """Internal: each visible unit's log-odds of being on, given the hidden units."""
        return jnp.tensordot(unseen, self.weights, (1, 1)) + self.visible_biases[None]

    def hidden_fields(self, seen: Rows) -> Float[Array, "rows hidden"]:
        """Internal: each hidden unit's log-odds of being on, given the visible units."""
        return seen @ self.weights + self.hidden_biases[None]

    def statistics_given(self, seen: Rows, shares: Array) -> Self:
        """Internal: moments, shaped like the model. Hidden means are less noisy than states."""
        unseen = jax.nn.sigmoid(self.hidden_fields(seen)) * shares[:, None]
        leaves = seen.T @ unseen, shares @ seen, unseen.sum(axis=0)
        return jax.tree.unflatten(jax.tree.structure(self), leaves)

    def statistics(self, states: Array, shares: Array) -> Array:
        return jnp.asarray(self.statistics_given(states[: self.visible].T, shares).to_vector())
