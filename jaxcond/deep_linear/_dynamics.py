"""Descent and gradient flow on ½·mean‖y − Wx‖², which cost the same for any number of examples."""

from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int

from .._device.precision import AnyArray
from .._jaxpr.compiling import filter_jit
from .._training.loop import Step
from ._model import DeepLinear
from ._solver import integrate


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


@filter_jit
def flow(
    dynamics: Dynamics,
    model: DeepLinear,
    times: Float[AnyArray, " times"],
    smallest: Float[AnyArray, ""],
) -> tuple[DeepLinear, Float[Array, "times modes"]]:
    """The model after the last of `times`, and its strengths at each; infinite if the solver fails.

    `smallest` is the size of weight that must still be followed accurately.
    """
    start, as_model = ravel_pytree(model)
    last, strengths = integrate(
        lambda point: -ravel_pytree(dynamics.gradient(as_model(point)))[0],
        lambda point: dynamics.measure(as_model(point))[0],
        start,
        jnp.asarray(times),
        jnp.asarray(smallest),
    )
    return as_model(last), strengths
