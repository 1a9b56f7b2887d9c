"""What every Boltzmann machine offers."""

import abc
from typing import Any, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..._device.precision import AnyArray, working_dtype
from ..._errors import InputError
from ..._input.validation import floating_array, host_generator, positive

Vector = Float[AnyArray, " parameters"]
Rows = Float[Array, "rows visible"]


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

    @property
    @abc.abstractmethod
    def edge_count(self) -> int:
        """The number of allowed edges."""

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
        """Internal: log Z, with no check of size."""

    @abc.abstractmethod
    def visible_scores(self, rows: Rows) -> Float[Array, " rows"]:
        """Internal: log p(v) + log Z."""

    @abc.abstractmethod
    def statistics(self, states: Float[Array, "units chains"], shares: Array) -> Array:
        """Internal: the weighted moments of these states, laid out like the parameter vector."""

    def to_spins(self) -> tuple[Float[AnyArray, "units units"], Float[AnyArray, " units"]]:
        """Returns the couplings and the fields of the same distribution over spins σ = 2s − 1."""
        weights, biases = self.couplings()
        return weights / 4, biases / 2 + weights.sum(axis=1) / 4


Machine = TypeVar("Machine", bound=AbstractMachine)


def numpy_for(*arrays: Any) -> Any:
    return np if all(isinstance(array, np.ndarray) for array in arrays) else jnp


def one_each(name: str, value: Any, units: int) -> AnyArray:
    vector = floating_array(name, value)
    if vector.shape != (units,):
        raise InputError(f"`{name}` must have shape ({units},), not {vector.shape}.")
    return vector


def normal_weights(scale: float, shape: tuple[int, int], key: PRNGKeyArray) -> np.ndarray:
    return positive("scale", scale, or_zero=True) * host_generator(key).normal(size=shape)


def checked_machine(model: Any) -> AbstractMachine:
    if not isinstance(model, AbstractMachine):
        raise InputError(
            f"`model` must be a BoltzmannMachine or an RBM, not {type(model).__name__}."
        )
    return model


def in_one_dtype(model: Any) -> Any:
    """All parameters in their common dtype, at least float32."""
    dtype = working_dtype(*jax.tree.leaves(model))
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), model)
