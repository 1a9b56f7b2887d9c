import dataclasses
import math
from typing import NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from scipy import special

from ..._device.precision import float64_scope, to_float64
from ..._input.validation import count, host_generator, random_key
from ..._jaxpr.compiling import filter_jit
from ..._stats.estimate import Estimate
from ..._stats.moments import FEWEST_EVENTS
from .._machines.limits import require_chains
from .._machines.machine import AbstractMachine, checked_machine, in_one_dtype
from .._summed.exact import QUICK_EFFORT, effort, log_partition
from .gibbs import Colouring, Heat, States, find_colouring, sweeper_for
from .modes import Means, Modes, find_modes

_DEFAULT_STEPS = (1000, 4000, 16000)
_MOST_MODES, _CHAINS_PER_MODE = 32, 4
# In nats: how far below log Z a mode no longer counts, and the excess that marks one as missed.
_NEGLIGIBLE, _MISSED = 25, 1.5
_SURPRISE = 1e-3


@final
@dataclasses.dataclass(frozen=True)
class AnnealedEstimate(Estimate):
    """With the chains' effective number, and the temperatures that they went through.

    `missed_modes` counts the modes that annealing from the uniform distribution did not reach, and
    that were weighed by chains of their own. An exact sum has 0 `steps`.
    """

    effective_samples: float
    steps: int
    missed_modes: int = 0


def estimate_log_partition(
    model: AbstractMachine,
    *,
    key: PRNGKeyArray,
    chains: int = 512,
    steps: int | None = None,
    exact: bool | None = None,
) -> AnnealedEstimate:
    """log Z with a 95% interval: exact where that is quick, and by annealing elsewhere.

    Chains anneal from the uniform distribution to the model (Neal 2001). Others anneal back from
    the modes that a search of the weights finds. Where the two directions disagree, the first
    missed that mode, and it is weighed by chains that start in it.

    **Arguments:**

    - `model`: a `BoltzmannMachine` or an `RBM`.
    - `key`: a JAX random key.
    - `chains`: how many anneal from the uniform distribution.
    - `steps`: the temperatures. By default 1000, and up to 16,000 while the interval is wide.
    - `exact`: whether to sum exactly. By default, where that is quick and `steps` is not given.

    **Returns:** an `AnnealedEstimate`. Its interval has no upper end if fewer than ten chains
    count, or if too many modes were missed to weigh them all.

    ```python
    import jax
    from jaxcond import boltzmann

    lattice = boltzmann.examples.ising_lattice(8, 0.3)
    print(boltzmann.estimate_log_partition(lattice, key=jax.random.key(0)))
    ```
    """
    chains, key = count("chains", chains, least=2), random_key(key)
    model = to_float64(checked_machine(model))
    lengths = _DEFAULT_STEPS if steps is None else (count("steps", steps),)
    require_chains(model, chains, lengths[0], "Use fewer `chains` or `steps`.")
    if exact or (exact is None and steps is None and effort(model) <= QUICK_EFFORT):
        with float64_scope():
            value = float(log_partition(model))
        rounding = 1e-14 * float(model.units + np.abs(model.to_vector()).sum())
        return AnnealedEstimate(value, value - rounding, value + rounding, math.inf, 0)

    annealer = _Annealer(model, find_colouring(model), host_generator(key))
    modes = find_modes(model, annealer.generator)
    for length in lengths[:-1]:
        estimate = _attempt(annealer, modes, chains, length)
        # The width that the interval has when half of the chains count.
        if estimate.high - estimate.low <= 4 / math.sqrt(chains):
            return estimate
    return _attempt(annealer, modes, chains, lengths[-1])


class _Annealer(NamedTuple):
    model: AbstractMachine
    colouring: Colouring | None
    generator: np.random.Generator

    def run(
        self, means: Means, steps: int, *, backward: bool = False
    ) -> tuple[Means, Float[np.ndarray, " chains"]]:
        """Last states and estimates of log Z, for chains that are drawn with these `means`.

        They go from there to the model or, `backward`, from the model to the uniform distribution.
        """
        starts = (self.generator.random(means.shape) < means).astype(np.float64)
        fields = np.zeros_like(means) if backward else special.logit(means)
        key = jax.random.key(self.generator.integers(2**31))
        with float64_scope():
            arguments: tuple = starts, fields, np.int32(steps), np.asarray(backward), key
            ends, logs = _anneal(self.model, self.colouring, *arguments)
        return np.asarray(ends), np.asarray(logs) + np.logaddexp(0, fields).sum(axis=0)


def _attempt(annealer: _Annealer, modes: Modes, chains: int, steps: int) -> AnnealedEstimate:
    ends, logs = annealer.run(np.full((annealer.model.units, chains), 0.5), steps)
    reached = float(np.logaddexp.reduce(logs)) - math.log(chains)
    heavy = modes.means[:, modes.log_masses > max(reached, modes.log_masses[0]) - _NEGLIGIBLE]
    missed = _missed(annealer, heavy[:, :_MOST_MODES], reached, steps)
    groups = _weigh_apart(annealer, missed, ends, logs, steps) if missed.size else [logs]

    peak = max(group.max() for group in groups)
    weights = [np.exp(group - peak) / len(group) for group in groups]
    total = sum(part.sum() for part in weights)
    effective = float(total**2 / sum(part @ part for part in weights))
    error = math.sqrt(sum(len(part) * part.var(ddof=1) for part in weights)) / total
    found = Estimate.around(peak + math.log(total), error, max(effective - 1, 1))
    is_crowded = heavy.shape[1] > _MOST_MODES and missed.shape[1] > _MOST_MODES / 2
    is_bounded = effective >= FEWEST_EVENTS and not is_crowded
    high = found.high if is_bounded else math.inf
    return AnnealedEstimate(found.value, found.low, high, effective, steps, missed.shape[1])


def _missed(annealer: _Annealer, modes: Means, reached: float, steps: int) -> Means:
    """Going back from a mode estimates its mass over the share of forward chains that end in it."""
    if not modes.size:
        return modes
    owners = np.arange(_MOST_MODES * _CHAINS_PER_MODE) % modes.shape[1]
    logs = annealer.run(modes[:, owners], steps, backward=True)[1]
    return modes[:, np.bincount(owners, logs) / np.bincount(owners) > reached + _MISSED]


def _weigh_apart(
    annealer: _Annealer, missed: Means, ends: Means, logs: np.ndarray, steps: int
) -> list[np.ndarray]:
    """Each state belongs to the group that it is most like, and counts only among its chains.

    However the states are divided, the groups' mean weights then add up to Z without bias.
    """
    centres = np.clip(np.column_stack([ends.mean(axis=1), missed]), _SURPRISE, 1 - _SURPRISE)
    size = max(len(logs), _MOST_MODES * _CHAINS_PER_MODE)
    owners = 1 + np.arange(size) % missed.shape[1]
    own_ends, own_logs = annealer.run(centres[:, owners], steps)
    ends, logs = np.hstack([ends, own_ends]), np.concatenate([logs, own_logs])
    owners = np.pad(owners, (len(logs) - size, 0))
    nearest = np.argmax(np.log(centres).T @ ends + np.log1p(-centres).T @ (1 - ends), axis=0)
    # Not −∞, so that a run in which no chain stays at home still gives a lower bound.
    logs = np.where(nearest == owners, logs, logs - 50)
    return [logs[owners == group] for group in range(centres.shape[1])]


@filter_jit
def _anneal(
    model: AbstractMachine,
    colouring: Colouring | None,
    starts: States,
    fields: States,
    steps: np.int32,
    is_backward: np.ndarray,
    key: PRNGKeyArray,
) -> tuple[States, Float[Array, " chains"]]:
    """Along β·score + (1 − β)·fields·s, with β from 0 to 1 or back."""
    sweeper = sweeper_for(in_one_dtype(model), colouring)

    def advance(index: Array, carry: tuple[States, Array]) -> tuple[States, Array]:
        states, logs = carry
        gains = sweeper.scores(states) - jnp.sum(fields * states, axis=0)
        beta = jnp.where(is_backward, steps - index - 1.0, index + 1.0).astype(float) / steps
        heat = Heat(jnp.full(len(logs), beta), (1 - beta) * fields)
        return sweeper.sweep(states, jax.random.fold_in(key, index), heat), logs + gains / steps

    return jax.lax.fori_loop(jnp.int32(0), steps, advance, (starts, jnp.zeros(starts.shape[1])))
