import abc
import functools
from typing import Any, Self, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from .._errors import InputError
from .._parameters import FixedArray
from .._precision import AnyArray, coarsest_dtype, epsilon
from .._validation import count, floating_array, host_generator, is_concrete, positive, real_array
from ._sums import FEW_UNITS, dense_log_sum, layer_scores, over_blocks, scores

Vector = Float[AnyArray, " parameters"]
Rows = Float[Array, "rows visible"]

_ROW_NUMBERS = 2**20


class AbstractMachine(eqx.Module):
    """p(s) ∝ exp(Σ_{i<j} w_ij·s_i·s_j + Σ b_i·s_i) on 0/1 units, the hidden ones last.

    Its parameter vector has each allowed edge once, row by row, and then the biases.
    """

    hidden: eqx.AbstractVar[int]

    @property
    @abc.abstractmethod
    def units(self) -> int: ...

    @property
    def visible(self) -> int:
        return self.units - self.hidden

    @abc.abstractmethod
    def edges(self) -> tuple[Int[np.ndarray, " edges"], Int[np.ndarray, " edges"]]:
        """The two ends of each allowed edge, the lower first."""

    @abc.abstractmethod
    def to_vector(self) -> Vector: ...

    @abc.abstractmethod
    def with_vector(self, vector: Vector) -> Self: ...

    @abc.abstractmethod
    def couplings(self) -> tuple[Float[AnyArray, "units units"], Float[AnyArray, " units"]]:
        """The symmetric weights, zero outside the allowed edges, and all biases."""

    @abc.abstractmethod
    def log_sum(self) -> Float[Array, ""]:
        """log Z, with no check of size."""

    @abc.abstractmethod
    def visible_scores(self, rows: Rows) -> Float[Array, " rows"]:
        """log p(v) + log Z."""

    @abc.abstractmethod
    def statistics(self, states: Float[Array, "units chains"], shares: Array) -> Array:
        """The weighted sum of the states' statistics, laid out like the parameter vector."""

    def to_spins(self) -> tuple[Float[AnyArray, "units units"], Float[AnyArray, " units"]]:
        """Couplings and fields of the same distribution over σ = 2s − 1."""
        weights, biases = self.couplings()
        return weights / 4, biases / 2 + weights.sum(axis=1) / 4


def _numpy_for(*arrays: Any) -> Any:
    return np if all(isinstance(array, np.ndarray) for array in arrays) else jnp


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


def _one_each(name: str, value: Any, units: int) -> AnyArray:
    vector = floating_array(name, value)
    if vector.shape != (units,):
        raise InputError(f"`{name}` must have shape ({units},), not {vector.shape}.")
    return vector


@functools.lru_cache(maxsize=32)
def _allowed(units: int, mask: FixedArray | None) -> Bool[np.ndarray, "units units"]:
    return ~np.eye(units, dtype=bool) & (True if mask is None else mask.array)


@final
class BoltzmannMachine(AbstractMachine):
    """Any symmetric `weights` with a zero diagonal; the last `hidden` units are never observed.

    `mask` marks the edges that may be nonzero, and training leaves the others at 0.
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
        self.biases = _one_each("biases", biases, len(self.weights))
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
        """The distribution exp(Σ_{i<j} J_ij·σ_i·σ_j + Σ h_i·σ_i) over σ = ±1, with s = (σ + 1)/2.

        The spin model's log Z is this one's plus Σ_{i<j} J_ij − Σ h_i.
        """
        matrix = _symmetric("couplings", couplings)
        vector = _one_each("fields", fields, len(matrix))
        return BoltzmannMachine(4 * matrix, 2 * vector - 2 * matrix.sum(axis=1), **options)

    @staticmethod
    def random(
        visible: int, hidden: int = 0, *, scale: float = 0.1, key: PRNGKeyArray
    ) -> "BoltzmannMachine":
        """Fully connected, with normal weights of deviation `scale` and zero biases."""
        units = count("visible", visible) + count("hidden", hidden, least=0)
        upper = np.triu(_normal(scale, (units, units), key), 1)
        return BoltzmannMachine(upper + upper.T, np.zeros(units), hidden=hidden)

    @property
    def units(self) -> int:
        return self.biases.shape[-1]

    def edges(self) -> tuple[np.ndarray, np.ndarray]:
        lower, upper = np.nonzero(np.triu(_allowed(self.units, self.mask)))
        return lower, upper

    def to_vector(self) -> Vector:
        xp = _numpy_for(self.weights, self.biases)
        return xp.concatenate([self.weights[self.edges()], self.biases])

    def with_vector(self, vector: Vector) -> Self:
        ends, xp = self.edges(), _numpy_for(vector)
        places = np.zeros((self.units, self.units), np.int32)
        places[ends] = places[ends[::-1]] = np.arange(len(ends[0]))
        weights = xp.where(_allowed(self.units, self.mask), vector[places], 0)
        return jax.tree.unflatten(jax.tree.structure(self), [weights, vector[len(ends[0]) :]])

    def couplings(self) -> tuple[AnyArray, AnyArray]:
        # Through both triangles, so that a gradient is symmetric and keeps the zeros.
        both = (self.weights + self.weights.T) / 2
        return _numpy_for(both).where(_allowed(self.units, self.mask), both, 0), self.biases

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


def _normal(scale: float, shape: tuple[int, int], key: PRNGKeyArray) -> np.ndarray:
    return positive("scale", scale, or_zero=True) * host_generator(key).normal(size=shape)


@final
class RBM(AbstractMachine):
    """A restricted machine: edges join visible to hidden units only."""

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
        self.visible_biases = _one_each("visible_biases", visible_biases, self.weights.shape[0])
        self.hidden_biases = _one_each("hidden_biases", hidden_biases, self.weights.shape[1])

    @staticmethod
    def random(visible: int, hidden: int, *, scale: float = 0.1, key: PRNGKeyArray) -> "RBM":
        """Normal weights of deviation `scale`, and zero biases."""
        shape = count("visible", visible), count("hidden", hidden)
        return RBM(_normal(scale, shape, key), np.zeros(visible), np.zeros(hidden))

    @property
    def hidden(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.weights.shape[-1]

    @property
    def units(self) -> int:
        return sum(self.weights.shape[-2:])

    def edges(self) -> tuple[np.ndarray, np.ndarray]:
        lower, upper = np.indices(self.weights.shape).reshape(2, -1)
        return lower, upper + self.visible

    def to_vector(self) -> Vector:
        parts = self.weights.ravel(), self.visible_biases, self.hidden_biases
        return _numpy_for(*parts).concatenate(parts)

    def with_vector(self, vector: Vector) -> Self:
        weights, biases = vector[: self.weights.size], vector[self.weights.size :]
        leaves = [
            weights.reshape(self.weights.shape),
            biases[: self.visible],
            biases[self.visible :],
        ]
        return jax.tree.unflatten(jax.tree.structure(self), leaves)

    def couplings(self) -> tuple[AnyArray, AnyArray]:
        xp = _numpy_for(*jax.tree.leaves(self))
        upper = xp.pad(self.weights, ((0, self.hidden), (self.visible, 0)))
        return upper + upper.T, xp.concatenate([self.visible_biases, self.hidden_biases])

    def from_smaller_layer(self) -> tuple[Array, Array, Array]:
        """The weights, the smaller layer's biases and the other's, as `layer_scores` takes them."""
        weights, seen, unseen = map(jnp.asarray, jax.tree.leaves(self))
        return (weights, seen, unseen) if self.visible <= self.hidden else (weights.T, unseen, seen)

    def log_sum(self) -> Array:
        layer = self.from_smaller_layer()

        def block(states: Array) -> Array:
            return jax.nn.logsumexp(layer_scores(states, *layer))

        return jax.nn.logsumexp(over_blocks(block, layer[0]))

    def visible_scores(self, rows: Rows) -> Array:
        return layer_scores(rows, *map(jnp.asarray, jax.tree.leaves(self)))

    def visible_fields(self, unseen: Float[Array, "rows hidden"]) -> Rows:
        return jnp.tensordot(unseen, self.weights, (1, 1)) + self.visible_biases[None]

    def hidden_fields(self, seen: Rows) -> Float[Array, "rows hidden"]:
        return seen @ self.weights + self.hidden_biases[None]

    def statistics_given(self, seen: Rows, shares: Array) -> Self:
        """Shaped like the model. Hidden means stand for hidden states, which removes some noise."""
        unseen = jax.nn.sigmoid(self.hidden_fields(seen)) * shares[:, None]
        leaves = seen.T @ unseen, shares @ seen, unseen.sum(axis=0)
        return jax.tree.unflatten(jax.tree.structure(self), leaves)

    def statistics(self, states: Array, shares: Array) -> Array:
        return jnp.asarray(self.statistics_given(states[: self.visible].T, shares).to_vector())


def checked_machine(model: Any) -> AbstractMachine:
    if not isinstance(model, AbstractMachine):
        raise InputError(
            f"`model` must be a BoltzmannMachine or an RBM, not {type(model).__name__}."
        )
    return model


def in_one_dtype(model: Any) -> Any:
    """All parameters in their common dtype, at least float32."""
    dtype = jnp.promote_types(jnp.result_type(*jax.tree.leaves(model)), jnp.float32)
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), model)
