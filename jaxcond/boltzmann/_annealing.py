import dataclasses
import math
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._estimate import Estimate
from .._moments import FEWEST_EVENTS
from .._precision import float64_scope, to_float64
from .._validation import count, random_key
from ._gibbs import Colouring, States, coin_flips, find_colouring, sweeper_for
from ._machine import AbstractMachine, checked_machine, in_one_dtype

_DEFAULT_STEPS = (1000, 4000, 16000)


@final
@dataclasses.dataclass(frozen=True)
class AnnealedEstimate(Estimate):
    """With the chains' effective number, and the temperatures that they went through."""

    effective_samples: float
    steps: int


def estimate_log_partition(
    model: AbstractMachine, *, key: PRNGKeyArray, chains: int = 512, steps: int | None = None
) -> AnnealedEstimate:
    """log Z by annealed importance sampling (Neal 2001), from the uniform distribution.

    By default the schedule has 1000 steps, and grows up to 16,000 until half of the chains count.
    The method can only miss mass, so with fewer than ten effective chains the interval has no upper
    end. No interval can show a mode that no chain found.
    """
    chains, key = count("chains", chains, least=2), random_key(key)
    model, colouring = to_float64(checked_machine(model)), find_colouring(model)

    def attempt(steps: int) -> AnnealedEstimate:
        with float64_scope():
            attempt_key = jax.random.fold_in(key, steps)
            logs = np.asarray(_log_weights(model, colouring, chains, np.int32(steps), attempt_key))
        weights = np.exp(logs - logs.max())
        value = model.units * math.log(2) + logs.max() + math.log(weights.mean())
        effective = float(weights.sum() ** 2 / np.sum(weights**2))
        error = weights.std(ddof=1) / weights.mean() / math.sqrt(chains)
        found = Estimate.around(value, error, max(effective - 1, 1))
        high = found.high if effective >= FEWEST_EVENTS else math.inf
        return AnnealedEstimate(found.value, found.low, high, effective, steps)

    if steps is not None:
        return attempt(count("steps", steps))
    for length in _DEFAULT_STEPS[:-1]:
        if (estimate := attempt(length)).effective_samples >= chains / 2:
            return estimate
    return attempt(_DEFAULT_STEPS[-1])


@eqx.filter_jit
def _log_weights(
    model: AbstractMachine,
    colouring: Colouring | None,
    chains: int,
    steps: np.int32,
    key: PRNGKeyArray,
) -> Float[Array, " chains"]:
    sweeper = sweeper_for(in_one_dtype(model), colouring)
    start_key, key = jax.random.split(key)

    def advance(index: Array, carry: tuple[States, Array]) -> tuple[States, Array]:
        states, logs = carry
        beta = jnp.full(chains, (index + 1.0) / steps, float)
        moved = sweeper.sweep(states, jax.random.fold_in(key, index), beta, None)
        return moved, logs + sweeper.scores(states) / steps

    start = coin_flips(start_key, (model.units, chains), float), jnp.zeros(chains)
    return jax.lax.fori_loop(jnp.int32(0), steps, advance, start)[1]
