"""A phase's statistics from Gibbs chains, with error bars and a test of mixing."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._memory import require_memory
from .._precision import AnyArray, full_products, on_device
from .._validation import host_generator
from ._gibbs import Colouring, Held, States, find_colouring, sweeper_for
from ._machine import AbstractMachine, in_one_dtype
from ._patterns import Patterns

GROUPS = 16
# Added to a unit's variance, so that one that almost never flips does not look stuck.
_QUIET = 0.01


class Phase(NamedTuple):
    """Statistics with their standard errors.

    `stuck` is the largest share of a variance that lies between chains and not within them.
    """

    mean: Float[np.ndarray, " parameters"]
    error: Float[np.ndarray, " parameters"] | float = 0.0
    stuck: float = 0.0


def free_chains(
    model: AbstractMachine, data: Patterns, chains: int, sweeps: int, key: PRNGKeyArray
) -> Phase:
    """From the data's rows, from all off, from all on and at random, so that modes can disagree."""
    generator, size = host_generator(key), -(-chains // GROUPS)
    starts = generator.random((GROUPS, model.units, size)) < 0.5
    picks = generator.choice(len(data.rows), (GROUPS // 4, size), p=data.shares)
    starts[0::4, : model.visible] = data.rows[picks].transpose(0, 2, 1)
    starts[1::4], starts[2::4] = False, True
    statistics, means, squares = _run(model, starts, np.full(size, 1 / size), None, sweeps, key)
    between, within = means.var(axis=(0, 2)), (squares - means**2).mean(axis=(0, 2))
    return _phase(statistics, between, within, GROUPS * size * sweeps)


def clamped_chains(model: AbstractMachine, data: Patterns, sweeps: int, key: PRNGKeyArray) -> Phase:
    """Every row once in each group, with its hidden units from all off, all on or random."""
    starts = host_generator(key).random((GROUPS, model.units, len(data.rows))) < 0.5
    starts[1::4], starts[2::4] = False, True
    starts[:, : model.visible] = data.rows.T
    held = np.arange(model.units) < model.visible
    statistics, means, squares = _run(model, starts, data.shares, held, sweeps, key)
    between, within = (part @ data.shares for part in (means.var(0), (squares - means**2).mean(0)))
    return _phase(statistics, between, within, GROUPS * sweeps / np.sum(data.shares**2))


def _phase(statistics: np.ndarray, between: np.ndarray, within: np.ndarray, draws: float) -> Phase:
    # An event that no chain saw still has a rate of about one in all their draws.
    error = np.hypot(statistics.std(axis=0, ddof=1) / np.sqrt(GROUPS), 1 / draws)
    return Phase(
        statistics.mean(axis=0), error, float(np.max(between / (between + within + _QUIET)))
    )


def _run(
    model: AbstractMachine,
    starts: np.ndarray,
    shares: np.ndarray,
    held: AnyArray | None,
    sweeps: int,
    key: PRNGKeyArray,
) -> list[np.ndarray]:
    require_memory(40 * starts.size, "Sampling for the check", "Use fewer rows or `chains`.")
    arguments: tuple = (
        *on_device((model, find_colouring(model), starts, shares, held)),
        np.int32(sweeps),
        key,
    )
    return [np.asarray(part, np.float64) for part in _averages(*arguments)]


@eqx.filter_jit
def _averages(
    model: AbstractMachine,
    colouring: Colouring | None,
    starts: Array,
    shares: Array,
    held: Held,
    sweeps: np.int32,
    key: PRNGKeyArray,
) -> tuple[Array, Array, Array]:
    """After as many sweeps of burn-in: each group's statistics, and each chain's own averages."""
    model = in_one_dtype(model)
    sweeper, dtype = sweeper_for(model, colouring), jax.tree.leaves(model)[0].dtype
    burn_key, key = jax.random.split(key)
    groups, units, size = starts.shape

    def by_group(columns: Array) -> Array:
        return columns.reshape(-1, groups, size).transpose(1, 0, 2)

    with full_products():
        states = sweeper.run(
            starts.transpose(1, 0, 2).reshape(units, -1).astype(dtype), burn_key, sweeps, held=held
        )
        typical = sweeper.scores(states).mean()

        def measure(states: States) -> tuple[Array, Array, Array]:
            # Slow collective modes show in the score and in the total activity, if in no one unit.
            watched = jnp.vstack(
                [states, sweeper.scores(states) - typical, states.sum(axis=0) - units / 2]
            )
            statistics = jax.vmap(model.statistics, (0, None))(
                by_group(states), shares.astype(dtype)
            )
            return statistics, watched, watched**2

        def advance(index: Array, carry: tuple) -> tuple:
            states = sweeper.sweep(carry[0], jax.random.fold_in(key, index), None, held)
            return states, jax.tree.map(jnp.add, carry[1], measure(states))

        start = states, jax.tree.map(jnp.zeros_like, measure(states))
        statistics, means, squares = jax.lax.fori_loop(jnp.int32(0), sweeps, advance, start)[1]
    return statistics / sweeps, by_group(means) / sweeps, by_group(squares) / sweeps
