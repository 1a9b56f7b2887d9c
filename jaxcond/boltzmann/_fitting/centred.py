"""The default start and steps of a sampled fit, in which each unit has its own scale."""

from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float
from scipy import special

from ..._device.precision import AnyArray
from .._machines.machine import AbstractMachine
from .._machines.patterns import Patterns
from .._machines.restricted import RBM
from .._sampling.modes import MeanField

_RAREST = 1e-8
_RATE, _WHOLE_RATE, _MOST_BOOST = 0.1, 1.5, 5
# A smaller `eps` would make whole steps of gradients that no chain can measure.
_EPS, _PRECISE_EPS = 1e-3, 1e-4


def _unit_means(model: AbstractMachine, data: Patterns) -> Float[np.ndarray, " units"]:
    seen = np.clip(np.einsum("r,rv->v", data.shares, data.rows), _RAREST, 1 - _RAREST)
    return np.pad(seen, (0, model.hidden), constant_values=0.5)


def with_matched_biases(model: Any, data: Patterns) -> Any:
    """If all biases are still 0, sets them so that each unit is on about as often as it should."""
    vector, means = np.array(model.to_vector()), _unit_means(model, data)
    if vector[-model.units :].any():
        return model
    vector[-model.units :] = special.logit(means) - MeanField(model).inputs(means[:, None])[:, 0]
    return model.with_vector(vector)


@final
class CentredAdam(eqx.Module):
    """Adam with a cosine decay, on the weights of (s_i − μ_i)·(s_j − μ_j) for the units' means μ.

    A step in such a weight leaves the means where they were. After `steps` it stands still. `pace`
    scales every step, and `is_precise` says that the gradients resolve rare pairs.
    """

    means: Float[AnyArray, " units"]
    rates: AbstractMachine
    steps: Float[AnyArray, ""]
    eps: float

    def __init__(
        self,
        model: AbstractMachine,
        data: Patterns,
        steps: int,
        *,
        decay: float = 0,
        pace: float = 1,
        is_precise: bool = False,
    ):
        means = _unit_means(model, data)
        deviations, (first, second) = 2 * np.sqrt(means * (1 - means)), model.edges()
        # A rare event moves its parameter less, and a field sums over all units.
        scales = np.concatenate([deviations[first] * deviations[second], deviations])
        rates = pace * min(_RATE, _WHOLE_RATE / model.units) * np.minimum(1 / scales, _MOST_BOOST)
        # A constant unit needs only its bias. Its weights would wander, and make false modes,
        # unless a penalty holds them.
        varies = (np.minimum(means, 1 - means) > 2 * _RAREST) | (decay > 0)
        rates[: len(first)] *= varies[first] & varies[second]
        dtype = jax.tree.leaves(model)[0].dtype
        self.means, self.rates = means.astype(dtype), model.with_vector(rates.astype(dtype))
        self.steps, self.eps = np.asarray(steps, dtype), _PRECISE_EPS if is_precise else _EPS

    def init(self, model: Any) -> Any:
        return optax.scale_by_adam().init(model)

    def update(self, gradient: Any, state: Any, model: Any = None) -> tuple[Any, Any]:
        elapsed = jnp.minimum(state.count.astype(self.steps.dtype) / self.steps, 1)
        decay, adam = (1 + jnp.cos(jnp.pi * elapsed)) / 2, optax.scale_by_adam(eps=self.eps)
        means, layout = jnp.asarray(self.means), jax.tree.structure(gradient)
        weights, *biases = jax.tree.leaves(gradient)
        # The two ends of the weights: the same units, or an RBM's two layers.
        ends = jnp.split(means, [gradient.visible]) if isinstance(gradient, RBM) else [means]
        weights -= jnp.outer(biases[0], ends[-1]) + jnp.outer(ends[0], biases[-1])
        direction, state = adam.update(jax.tree.unflatten(layout, [weights, *biases]), state)
        weights, *biases = jax.tree.leaves(
            jax.tree.map(lambda rate, part: -decay * rate * part, self.rates, direction)
        )
        shifts: list[Array] = [weights @ ends[-1], ends[0] @ weights]
        biases = [bias - shift for bias, shift in zip(biases, shifts, strict=False)]
        return jax.tree.unflatten(layout, [weights, *biases]), state
