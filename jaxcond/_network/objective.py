"""The loss as a function of the outputs, batch by batch."""

from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._device.precision import AnyArray
from .._errors import InputError
from .._input.validation import count
from .._jaxpr.closures import Detached
from .._jaxpr.compiling import filter_jit

Loss = Callable[[Array, Array], Float[Array, ""]]
Outputs = Float[Array, "examples *outputs"]


def half_squared_error(f: Any, y: Any) -> Float[Array, ""]:
    return ((f - y) ** 2).sum() / 2


@final
class Objective(eqx.Module):
    loss: Loss
    y: Array
    batch_size: int | None
    key: PRNGKeyArray

    @staticmethod
    def of(
        loss: Loss | None,
        y: Any,
        outputs: jax.ShapeDtypeStruct,
        batch_size: int | None,
        key: PRNGKeyArray,
    ) -> "Objective":
        size = outputs.shape[0]
        if len(y) != size:
            raise InputError(f"`x` has {size} examples but `y` has {len(y)}.")
        if batch_size is not None and count("batch_size", batch_size) > size:
            raise InputError(f"`batch_size` is {batch_size}, but there are only {size} examples.")
        batch_size = None if batch_size in (None, size) else int(batch_size)
        if loss is not None:
            loss = Detached(loss)
            return Objective(loss, _shaped_for(loss, y, outputs), batch_size, key)
        if [n for n in y.shape[1:] if n > 1] != [n for n in outputs.shape[1:] if n > 1] and not (
            y.size == outputs.size and 2 in (y.ndim, outputs.ndim)
        ):
            raise InputError(
                f"The model's outputs have shape {outputs.shape} but `y` has shape {y.shape}. For "
                "class labels, encode them one-hot or pass a `loss` such as cross-entropy."
            )
        return Objective(half_squared_error, y.reshape(outputs.shape), batch_size, key)

    def rows(self, step: Int[Array, ""]) -> Int[Array, " batch"] | slice:
        """Each epoch is a new shuffle, without the rows that do not fill a batch."""
        if self.batch_size is None:
            return slice(None)
        epoch, position = jnp.divmod(step, len(self.y) // self.batch_size)
        order = jax.random.permutation(jax.random.fold_in(self.key, epoch), len(self.y))
        return jax.lax.dynamic_slice_in_dim(order, position * self.batch_size, self.batch_size)

    def at_step(self, f: Outputs, step: Int[Array, ""]) -> Float[Array, ""]:
        rows = self.rows(step)
        return self.loss(f[rows], self.y[rows])


def _shaped_for(loss: Loss, y: Any, outputs: jax.ShapeDtypeStruct) -> Any:
    """`y` as given, unless (N, 1) outputs would broadcast against it into an N × N table."""

    def outcome(labels: Any, promotion: str) -> Any:
        with jax.numpy_rank_promotion(promotion):
            try:
                return eqx.filter_eval_shape(loss, outputs, labels)
            except Exception as error:
                return error

    if y.size == outputs.size and isinstance(outcome(y, "raise"), Exception):
        reshaped = y.reshape(outputs.shape)
        y = y if isinstance(outcome(reshaped, "raise"), Exception) else reshaped
    value = outcome(y, "allow")
    if isinstance(value, Exception):
        raise InputError(
            f"`loss(f, y)` cannot run on outputs of shape {outputs.shape} and `y` of shape "
            f"{y.shape}: {value}"
        ) from value
    if getattr(value, "shape", None) != ():
        raise InputError(f"`loss` must return one number, not {value}. Take the sum or the mean.")
    return y


@filter_jit
def _output_gradients(objective: Objective, points: AnyArray) -> Array:
    return jax.vmap(jax.grad(objective.loss), (0, None))(points, objective.y)


def starting_gradient(objective: Objective, f0: np.ndarray) -> np.ndarray:
    if objective.loss is half_squared_error:
        return f0 - np.asarray(objective.y)
    return np.asarray(_output_gradients(objective, np.stack([f0] * 4)))[0]


def squared_scale(objective: Objective, f0: np.ndarray) -> float | None:
    """c if the loss is c·½·Σ(f − y)² plus a constant, near the targets and far from them."""
    if objective.loss is half_squared_error:
        return 1.0
    if objective.y.size != f0.size:
        return None
    y = np.asarray(objective.y, np.float64).reshape(f0.shape)
    noise = np.random.default_rng(0).normal(size=f0.shape) * (np.abs(f0 - y).max() or 1.0)
    points = np.stack([f0, *(y + size * noise for size in (1e-3, 1, 1e3))])
    residuals = (points - y).reshape(4, -1)
    gradients = np.asarray(_output_gradients(objective, points)).reshape(4, -1)
    if not np.isfinite(gradients).all():
        return None
    scale = float(gradients[-1] @ residuals[-1] / (residuals[-1] @ residuals[-1]))
    misfit = np.linalg.norm(gradients - scale * residuals, axis=1)
    is_squared = scale > 0 and np.all(misfit <= 1e-6 * scale * np.linalg.norm(residuals, axis=1))
    return scale if is_squared else None
