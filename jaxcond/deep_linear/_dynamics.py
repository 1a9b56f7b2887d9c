"""Descent on ½·mean‖y − Wx‖², which costs the same for any number of examples."""

from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._device.precision import AnyArray
from .._training.loop import Step
from ._model import DeepLinear


@final
class Dynamics(eqx.Module):
    """The loss through the data's second moments, and the modes along which to measure.

    The step doubles in size at each of `doublings`.
    """

    input_moment: Float[AnyArray, "inputs inputs"]
    cross_moment: Float[AnyArray, "outputs inputs"]
    left: Float[AnyArray, "outputs modes"]
    right: Float[AnyArray, "inputs modes"]
    doublings: Int[AnyArray, " doublings"]

    def gradient(self, model: DeepLinear) -> DeepLinear:
        product, pull_back = jax.vjp(DeepLinear.product, model)
        return pull_back(product @ self.input_moment - self.cross_moment)[0]

    def measure(self, model: DeepLinear) -> tuple[Float[Array, " modes"], Float[Array, ""]]:
        """Each mode's strength, and the most that one mode's input drives anything else."""
        responses = model.product() @ self.right
        strengths = jnp.sum(responses * self.left, axis=0)
        return strengths, jnp.linalg.norm(responses - strengths[None] * self.left, axis=0).max()

    def __call__(self, model: DeepLinear, state: None, step: Int[Array, ""]) -> Step:
        factor = jnp.prod(jnp.where(step >= self.doublings, 2, 1), dtype=self.left.dtype)
        return Step(
            jax.tree.map(lambda leaf: factor * leaf, self.gradient(model)), self.measure(model)
        )
