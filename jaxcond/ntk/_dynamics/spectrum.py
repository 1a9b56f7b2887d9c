"""A frozen kernel's dynamics, one eigen-direction at a time.

Each formula takes JAX's arrays or NumPy's. A check uses NumPy, which needs no compilation.
"""

import abc
import math
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ..._device.precision import AnyArray, epsilon

# Of either library, whichever the caller gave.
Either = Any
Values = Float[Either, " modes"]
PerTime = Float[Either, "times modes"]


@final
class Spectrum(eqx.Module):
    """Eigenpairs in ascending order. Values that rounding cannot tell from 0 are exactly 0."""

    values: Values
    vectors: Float[Either, "rows modes"]
    most_negative: Float[Either, ""]

    @staticmethod
    def of(kernel: Float[Either, "rows rows"]) -> "Spectrum":
        xp = _library(kernel)
        values, vectors = xp.linalg.eigh((kernel + kernel.T) / 2)
        resolution = Spectrum(values, vectors, values[0]).resolution
        return Spectrum(xp.where(values > resolution, values, 0), vectors, values[0])

    @property
    def resolution(self) -> Float[Either, ""]:
        """A negative eigenvalue shows rounding too, as in a kernel that was cast to float64."""
        share = max(4, math.sqrt(len(self.values))) * epsilon(self.values.dtype)
        return _library(self.values).maximum(share * self.values[-1], -2 * self.most_negative)

    def coordinates(self, outputs: AnyArray) -> Float[Either, "modes columns"]:
        """An (N, N) kernel acts on each output alone, and an (N·O, N·O) one on all at once."""
        return self.vectors.T @ outputs.reshape(len(self.vectors), -1)

    def combine(
        self, factors: PerTime, coordinates: Float[Either, "modes columns"]
    ) -> Float[Either, "times rows columns"]:
        return along(self.vectors, factors, coordinates)

    def condition_number(self) -> Float[Either, ""]:
        xp, smallest = _library(self.values), self.values[0]
        return xp.where(smallest > 0, self.values[-1] / _nonzero(smallest), xp.inf)

    def unlearnable(self, residual: AnyArray) -> Float[Either, ""]:
        """The share of the squared residual that lies in the null space."""
        xp = _library(self.values)
        energy = xp.sum(self.coordinates(residual) ** 2, axis=1)
        return xp.sum(xp.where(self.values == 0, energy, 0)) / _nonzero(energy.sum())


def along(
    vectors: Float[Either, "rows modes"],
    factors: PerTime,
    coordinates: Float[Either, "modes columns"],
) -> Float[Either, "times rows columns"]:
    """The sum of the vectors, each times its coordinates and its factor at each time."""
    weights = factors[:, :, None] * coordinates[None]
    return _library(weights).einsum("rm,tmc->trc", vectors, weights, optimize=True)


def _library(array: AnyArray) -> Any:
    return jnp if isinstance(array, jax.Array) else np


def _nonzero(value: AnyArray) -> AnyArray:
    return _library(value).where(value == 0, 1, value)


class AbstractClock(eqx.Module):
    """Training on ½·Σ(f − y)² for several durations."""

    @abc.abstractmethod
    def learned(self, values: Values) -> PerTime:
        """The share of each direction's residual that is gone."""

    @abc.abstractmethod
    def series(self) -> tuple[Float[Either, " times"], Float[Either, " times"]]:
        """a and b in learned ≈ aλ − bλ² near λ = 0."""

    def dual(self, values: Values) -> PerTime:
        """learned / λ, the factors of α in f = f(0) + Θα."""
        xp = _library(values)
        elapsed, bend = (term[:, None] for term in self.series())
        # In a null direction α grows without bound and the kernel cancels it, but only to
        # rounding. Late in a run it is left out.
        is_early = elapsed * values.max() < epsilon(values.dtype) ** -0.5
        null = xp.where(is_early, elapsed, 0) - xp.where(is_early, bend, 0) * values[None]
        return xp.where(values[None] == 0, null, self.learned(values) / _nonzero(values)[None])


@final
class Flow(AbstractClock):
    times: Float[Either, " times"]

    def learned(self, values: Values) -> PerTime:
        xp = _library(values)
        forever = xp.isinf(self.times)[:, None]
        exponents = xp.where(forever, 0, self.times[:, None]) * values[None]
        return xp.where(forever, values[None] > 0, -xp.expm1(-exponents))

    def series(self) -> tuple[AnyArray, AnyArray]:
        xp = _library(self.times)
        return self.times, xp.where(xp.isinf(self.times), 0, self.times) ** 2 / 2


@final
class Descent(AbstractClock):
    steps: Float[Either, " times"]
    learning_rate: Float[Either, ""]

    def learned(self, values: Values) -> PerTime:
        xp = _library(values)
        rates, steps = self.learning_rate * values[None], self.steps[:, None]
        is_small = rates < 0.5
        # 1 − rate would round a small rate away.
        slow = -xp.expm1(steps * xp.log1p(-xp.where(is_small, rates, 0)))
        fast = 1 - xp.where(is_small | (steps == 0), 1, 1 - rates) ** steps
        return xp.where(is_small, slow, fast)

    def series(self) -> tuple[AnyArray, AnyArray]:
        elapsed = self.learning_rate * self.steps
        return elapsed, elapsed * (elapsed - self.learning_rate) / 2


@final
class Modes(eqx.Module):
    """A spectrum, with the kernel's test rows applied to its vectors."""

    spectrum: Spectrum
    test: Float[Either, "test_rows modes"]
