"""Learning from samples: contrastive divergence (Hinton 2002) and its persistent form."""

from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..._device.precision import AnyArray
from ..._device.random import uniform
from ..._training.loop import Step
from .._machines.machine import AbstractMachine
from .._machines.restricted import RBM
from .._machines.sums import FEW_UNITS, all_states, scores
from .._sampling.gibbs import AbstractSweeper, Colouring, States, coin_flips, draw, sweeper_for

_CLAMPED_SWEEPS = 10
# 2³² over the golden ratio. Its multiples wrap around, and spread as evenly as any can.
_GOLDEN_TURN = np.uint32(2654435769)


def _complete(
    model: AbstractMachine,
    sweeper: AbstractSweeper,
    seen: Float[Array, "visible chains"],
    key: PRNGKeyArray,
) -> States:
    """Draws the hidden units given the visible ones: exactly, unless many of them are coupled."""
    shape = model.hidden, seen.shape[1]
    if not model.hidden:
        return seen
    if model.hidden <= FEW_UNITS:
        (weights, biases), split = model.couplings(), model.visible
        options = jnp.asarray(all_states(model.hidden), seen.dtype)
        own = scores(weights[split:, split:], biases[split:], options)
        logits = own[:, None] + options @ (weights[split:, :split] @ seen)
        return jnp.vstack([seen, options[jax.random.categorical(key, logits, axis=0)].T])
    start_key, key = jax.random.split(key)
    states = jnp.vstack([seen, coin_flips(start_key, shape, seen.dtype)])
    return sweeper.run(states, key, _CLAMPED_SWEEPS, held=jnp.arange(model.units) < model.visible)


@final
class Contrast(eqx.Module):
    """The rule's state is the persistent chains, or `None` if they start from each batch.

    Rows are drawn by their shares, so that each has its own weight in the expected update. The
    draws are spread evenly, so that the batches' noise cancels as it does over an epoch.
    """

    colouring: Colouring | None
    rows: AnyArray
    # Running sums of the shares, in units of 2⁻³², which float32 could not resolve.
    bounds: Int[AnyArray, " rows"]
    batch_size: int
    sweeps: int
    key: PRNGKeyArray
    decay: Float[AnyArray, ""] | None

    def __call__(self, model: AbstractMachine, chains: Array | None, step: Int[Array, ""]) -> Step:
        batch_key, key = jax.random.split(self.key)
        key = jax.random.fold_in(key, step)
        dtype = jax.tree.leaves(model)[0].dtype
        turns = step.astype(jnp.uint32) * self.batch_size + jnp.arange(
            self.batch_size, dtype=jnp.uint32
        )
        places = jax.random.bits(batch_key, (), jnp.uint32) + turns * _GOLDEN_TURN
        picks = jnp.searchsorted(self.bounds, places)
        batch = jnp.asarray(self.rows)[picks].astype(dtype)
        shares = jnp.full(self.batch_size, 1 / self.batch_size, dtype)
        if isinstance(model, RBM):
            gradient, free = self._by_layers(model, batch, shares, chains, key)
        else:
            sweeper, keys = sweeper_for(model, self.colouring), jax.random.split(key)
            clamped = _complete(model, sweeper, batch.T, keys[0])
            free = sweeper.run(clamped if chains is None else chains, keys[1], self.sweeps)
            gradient = model.with_vector(
                model.statistics(free, shares) - model.statistics(clamped, shares)
            )
        if self.decay is not None:
            (by_weight, *by_bias), layout = jax.tree.flatten(gradient)
            by_weight += self.decay * jax.tree.leaves(model)[0]
            gradient = jax.tree.unflatten(layout, [by_weight, *by_bias])
        return Step(gradient, (), None if chains is None else free)

    def _by_layers(
        self, model: RBM, batch: Array, shares: Array, unseen: Array | None, key: PRNGKeyArray
    ) -> tuple[RBM, Float[Array, "chains hidden"]]:
        """Only the hidden layer is carried, and the layers are never joined or transposed."""

        def drawn(fields: Array, index: Any) -> Array:
            return draw(fields, uniform(jax.random.fold_in(key, index), fields.shape))

        def sweep(index: Array, seen: Array) -> Array:
            return drawn(
                model.visible_fields(drawn(model.hidden_fields(seen), 2 * index + 1)), 2 * index + 2
            )

        unseen = drawn(model.hidden_fields(batch), 0) if unseen is None else unseen
        seen = jax.lax.fori_loop(1, self.sweeps, sweep, drawn(model.visible_fields(unseen), 1))
        phases = (model.statistics_given(rows, shares) for rows in (seen, batch))
        return jax.tree.map(jnp.subtract, *phases), drawn(model.hidden_fields(seen), 2)


def first_chains(model: AbstractMachine, chains: int, key: PRNGKeyArray) -> Array:
    shape = (chains, model.hidden) if isinstance(model, RBM) else (model.units, chains)
    return coin_flips(key, shape, jax.tree.leaves(model)[0].dtype)


def bounds_of(shares: np.ndarray) -> Int[np.ndarray, " rows"]:
    sums = np.cumsum(shares)
    return (sums / sums[-1] * (2**32 - 1)).astype(np.uint32)
