"""Descent and gradient flow on ½·mean‖y − Wx‖², which cost the same for any number of examples."""

from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._device.precision import AnyArray
from .._jaxpr.compiling import filter_jit
from .._training.loop import Step
from ._model import DeepLinear

_SOLVER_STEPS_PER_TIME = 16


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


def _field(t: Array, model: DeepLinear, dynamics: Dynamics) -> DeepLinear:
    return jax.tree.map(jnp.negative, dynamics.gradient(model))


def _strengths(t: Array, model: DeepLinear, dynamics: Dynamics) -> Array:
    return dynamics.measure(model)[0]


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
    import diffrax

    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(_field),  # pyright: ignore[reportArgumentType]
        diffrax.Tsit5(),
        t0=0.0,
        t1=times[-1],
        dt0=times[1],
        y0=model,
        args=dynamics,
        saveat=diffrax.SaveAt(
            subs=[
                diffrax.SubSaveAt(t1=True),
                diffrax.SubSaveAt(ts=jnp.asarray(times), fn=_strengths),
            ]
        ),
        stepsize_controller=diffrax.PIDController(rtol=1e-8, atol=1e-8 * smallest),  # pyright: ignore[reportArgumentType]
        adjoint=diffrax.ForwardMode(),
        max_steps=_SOLVER_STEPS_PER_TIME * len(times),
        throw=False,
    )
    last, strengths = solution.ys  # pyright: ignore[reportGeneralTypeIssues]
    return jax.tree.map(lambda leaf: leaf[0], last), strengths
