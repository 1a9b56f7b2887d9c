import functools
from typing import Any, Self, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from ..._device.precision import AnyArray, coarsest_dtype, epsilon, is_concrete
from ..._errors import InputError
from ..._input.validation import count, floating_array, real_array
from ..._network.parameters import FixedArray
from .limits import require_weights
from .machine import AbstractMachine, Rows, Vector, normal_weights, numpy_for, one_each
from .sums import FEW_UNITS, dense_log_sum, scores

_ROW_NUMBERS = 2**20


def _symmetric(name: str, value: Any) -> AnyArray:
    matrix = floating_array(name, value)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.size:
        raise InputError(f"`{name}` must be a square matrix, not of shape {matrix.shape}.")
    if is_concrete(matrix):
        host = np.asarray(matrix, np.float64)
        if np.any(diagonal := np.diag(host)):
            i = np.flatnonzero(diagonal)[0]
            raise InputError(f"`{name}[{i}, {i}]` is {host[i, i]:g}, but the diagonal must be 0.")
        gaps = np.abs(host - host.T)
        if gaps.max() > 16 * epsilon(coarsest_dtype(matrix)) * np.abs(host).max():
            i, j = np.unravel_index(gaps.argmax(), gaps.shape)
            raise InputError(
                f"`{name}[{i}, {j}]` is {host[i, j]:g} but `{name}[{j}, {i}]` is {host[j, i]:g}. "
                "The matrix must be symmetric: give each edge's weight in both places."
            )
    return matrix


@functools.lru_cache(maxsize=32)
def _allowed(units: int, mask: FixedArray | None) -> Bool[np.ndarray, "units units"]:
    return ~np.eye(units, dtype=bool) & (True if mask is None else mask.array)


@final
class BoltzmannMachine(AbstractMachine):
    """A distribution over 0/1 units, in which any two units may be joined by an edge.

    The chance of a state s is exp(Σ_{i<j} w_ij·s_i·s_j + Σ b_i·s_i) / Z, so each edge counts once.
    Under `jax.grad`, the two entries of an edge each carry half of its gradient.

    **Arguments:**

    - `weights`: a symmetric matrix with a zero diagonal, of shape (units, units).
    - `biases`: of shape (units,).
    - `hidden`: how many units the data do not show, 0 by default. They are the last ones.
    - `mask`: a symmetric matrix of booleans that marks the allowed edges. Fitting leaves the others
      at 0. By default all are allowed.

    **Attributes:**

    - `weights`, `biases`, `hidden`: as given.
    - `units`, `visible`: the number of all units, and of those that are not hidden.
    - `edge_count`: the number of allowed edges.

    **Example:**

    ```python
    from jaxcond import boltzmann

    pair = boltzmann.BoltzmannMachine([[0, 1], [1, 0]], [0, 0])
    print(pair.units, pair.edge_count)  # 2 1
    print(pair.to_vector().tolist())  # [1.0, 0.0, 0.0]
    ```
    """

    weights: Float[AnyArray, "units units"]
    biases: Float[AnyArray, " units"]
    hidden: int = eqx.field(static=True)
    mask: FixedArray | None = eqx.field(static=True)

    def __init__(
        self,
        weights: Float[ArrayLike, "units units"],
        biases: Float[ArrayLike, " units"],
        *,
        hidden: int = 0,
        mask: Bool[ArrayLike, "units units"] | None = None,
    ):
        self.weights = _symmetric("weights", weights)
        self.biases = one_each("biases", biases, len(self.weights))
        self.hidden = count("hidden", hidden, least=0)
        if self.hidden >= len(self.biases):
            raise InputError(f"`hidden` is {hidden}, which leaves none of the units visible.")
        self.mask = None if mask is None else _checked_mask(mask, self.weights)

    @staticmethod
    def from_spins(
        couplings: Float[ArrayLike, "units units"],
        fields: Float[ArrayLike, " units"],
        **options: Any,
    ) -> "BoltzmannMachine":
        """The machine that has the distribution of a model of ±1 spins.

        The spins σ have a chance proportional to exp(Σ_{i<j} J_ij·σ_i·σ_j + Σ h_i·σ_i), and s = (σ
        + 1)/2. Their log Z is the machine's plus Σ_{i<j} J_ij − Σ h_i.

        **Arguments:**

        - `couplings`: J, a symmetric matrix with a zero diagonal.
        - `fields`: h, of shape (units,).
        - `options`: `hidden` and `mask`, as in the constructor.

        **Returns:** a `BoltzmannMachine`.
        """
        matrix = _symmetric("couplings", couplings)
        vector = one_each("fields", fields, len(matrix))
        return BoltzmannMachine(4 * matrix, 2 * vector - 2 * matrix.sum(axis=1), **options)

    @staticmethod
    def random(
        visible: int, hidden: int = 0, *, scale: float = 0.1, key: PRNGKeyArray
    ) -> "BoltzmannMachine":
        """A fully connected machine with normal weights and zero biases, as a start for `fit`.

        **Arguments:**

        - `visible`, `hidden`: the numbers of units. By default none is hidden.
        - `scale`: the standard deviation of the weights, 0.1 by default.
        - `key`: a JAX random key.

        **Returns:** a `BoltzmannMachine`.
        """
        units = count("visible", visible) + count("hidden", hidden, least=0)
        require_weights(units, units, "Use fewer `visible` or `hidden` units.")
        upper = np.triu(normal_weights(scale, (units, units), key), 1)
        return BoltzmannMachine(upper + upper.T, np.zeros(units), hidden=hidden)

    @property
    def units(self) -> int:
        return self.biases.shape[-1]

    @property
    def edge_count(self) -> int:
        return int(np.count_nonzero(_allowed(self.units, self.mask))) // 2

    def edges(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns two arrays with the lower and the higher unit of each edge, row by row."""
        lower, upper = np.nonzero(np.triu(_allowed(self.units, self.mask)))
        return lower, upper

    def to_vector(self) -> Vector:
        """Returns one vector: the weight of each edge in `edges()`, and then the biases."""
        xp = numpy_for(self.weights, self.biases)
        return xp.concatenate([self.weights[self.edges()], self.biases])

    def with_vector(self, vector: Vector) -> Self:
        """The same machine with other parameters.

        **Arguments:**

        - `vector`: of shape (edges + units,), in the order of `to_vector()`.

        **Returns:** a new `BoltzmannMachine`.
        """
        ends, xp = self.edges(), numpy_for(vector)
        places = np.zeros((self.units, self.units), np.int32)
        places[ends] = places[ends[::-1]] = np.arange(len(ends[0]))
        weights = xp.where(_allowed(self.units, self.mask), vector[places], 0)
        return jax.tree.unflatten(jax.tree.structure(self), [weights, vector[len(ends[0]) :]])

    def couplings(self) -> tuple[AnyArray, AnyArray]:
        # Through both triangles, so that a gradient is symmetric and keeps the zeros.
        """Returns the weights and the biases. `RBM.couplings` has the same form."""
        both = (self.weights + self.weights.T) / 2
        return numpy_for(both).where(_allowed(self.units, self.mask), both, 0), self.biases

    def log_sum(self) -> Array:
        return dense_log_sum(*map(jnp.asarray, self.couplings()))

    def visible_scores(self, rows: Rows) -> Array:
        weights, biases = map(jnp.asarray, self.couplings())
        seen, unseen = slice(self.visible), slice(self.visible, None)
        own = scores(weights[seen, seen], biases[seen], rows)
        if not self.hidden:
            return own
        fields = rows @ weights[seen, unseen] + biases[None, unseen]
        # Under `vmap`, a large sum would always take its slow branch too.
        batch = _ROW_NUMBERS >> self.hidden if self.hidden <= FEW_UNITS else None
        summed = jax.checkpoint(functools.partial(dense_log_sum, weights[unseen, unseen]))
        return own + jax.lax.map(summed, fields, batch_size=batch)

    def statistics(self, states: Array, shares: Array) -> Array:
        weighted = states * shares[None]
        return jnp.concatenate([(weighted @ states.T)[self.edges()], weighted.sum(axis=1)])


def _checked_mask(mask: Any, weights: AnyArray) -> FixedArray:
    allowed = np.asarray(real_array("mask", mask)) != 0
    if allowed.shape != weights.shape or np.any(allowed != allowed.T):
        raise InputError(
            f"`mask` must be a symmetric matrix of booleans, of shape {weights.shape}."
        )
    if is_concrete(weights) and len(outside := np.argwhere(~allowed & (np.asarray(weights) != 0))):
        raise InputError(f"`weights{outside[0].tolist()}` is not 0, but `mask` forbids that edge.")
    return FixedArray.of(allowed)
