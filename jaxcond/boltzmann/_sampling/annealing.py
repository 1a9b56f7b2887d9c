import dataclasses
import functools
import math
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray
from scipy import special

from ..._device.precision import (
    AnyArray,
    coarsest_dtype,
    current_device,
    epsilon,
    float64_scope,
    to_float64,
    to_numpy,
)
from ..._device.tiles import by_device
from ..._input.validation import count, host_generator, random_key
from ..._jaxpr.compiling import LOOP_STEPS, filter_jit, repeated
from ..._stats.estimate import Estimate
from ..._stats.moments import FEWEST_EVENTS
from .._machines.limits import require_chains
from .._machines.machine import AbstractMachine, checked_machine, in_one_dtype
from .._summed.exact import QUICK_EFFORT, effort, log_partition
from .gibbs import Colouring, Heat, States, find_colouring, sweeper_for
from .modes import Means, Modes, find_modes
from .splitmix import split_mix

_DEFAULT_STEPS = (1000, 4000, 16000)
_MOST_MODES, _CHAINS_PER_MODE, _MOST_CHAINS_PER_MODE = 32, 4, 32
# Not the number of cores, so that a key gives the same estimate on every machine.
_PARTS = 4
# In nats: how far below log Z a mode no longer counts, and the excess that marks one as missed.
_NEGLIGIBLE, _MISSED = 25, 1.5
_SURPRISE = 1e-3


@final
@dataclasses.dataclass(frozen=True)
class AnnealedEstimate(Estimate):
    """The estimate of log Z that `estimate_log_partition` gives.

    **Attributes:**

    - `value`: the estimate.
    - `low`, `high`: the ends of its 95% interval. `high` is infinite where the chains cannot bound
      log Z.
    - `effective_samples`: how many chains of equal weight would be as precise. It is infinite for
      an exact sum.
    - `steps`: the number of temperatures that the chains went through. It is 0 for an exact sum.
    - `missed_modes`: how many modes the annealing did not reach, and were weighed by chains of
      their own.

    **Example:**

    ```python
    import jax
    from jaxcond import boltzmann

    pair = boltzmann.BoltzmannMachine([[0, 1], [1, 0]], [0, 0])
    estimate = boltzmann.estimate_log_partition(pair, key=jax.random.key(0))
    print(f"{estimate.value:.3f}", estimate.steps)  # 1.744 0
    ```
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
    """log Z with a 95% interval, also for a model that is too large to sum.

    It sums exactly where that is quick. Otherwise chains anneal from the uniform distribution to
    the model (Neal 2001), and others anneal back from the modes that a search of the weights finds.
    If the two directions disagree, the first missed that mode. It is then weighed by chains that
    start in it.

    **Arguments:**

    - `model`: a `BoltzmannMachine` or an `RBM`.
    - `key`: a JAX random key.
    - `chains`: how many chains anneal from the uniform distribution, 512 by default.
    - `steps`: the number of temperatures. By default 1000, and up to 16,000 while the interval is
      wide.
    - `exact`: whether to sum exactly. By default it does so up to 32 units, or for an RBM of like
      cost, unless `steps` is given.

    **Returns:** an `AnnealedEstimate`.

    **Example:**

    ```python
    import jax
    from jaxcond import boltzmann

    pair = boltzmann.BoltzmannMachine([[0, 1], [1, 0]], [0, 0])
    estimate = boltzmann.estimate_log_partition(pair, steps=100, key=jax.random.key(0))
    print(f"{estimate.value:.1f}")  # 1.7
    ```
    """
    chains, key = count("chains", chains, least=2), random_key(key)
    model = to_float64(checked_machine(model))
    lengths = _DEFAULT_STEPS if steps is None else (count("steps", steps),)
    require_chains(model, chains, lengths[0], "Use fewer `chains` or `steps`.")
    size = float(np.abs(model.to_vector()).sum())
    if exact or (exact is None and steps is None and effort(model) <= QUICK_EFFORT):
        with float64_scope(), repeated():
            value = float(log_partition(model))
        rounding = 1e-14 * (model.units + size)
        return AnnealedEstimate(value, value - rounding, value + rounding, math.inf, 0)

    # The width that the interval has when half of the chains count.
    narrow = 4 / math.sqrt(chains)
    # Chains run in float32 where its rounding of a score, at its very worst, is far below that.
    dtype = np.float32 if epsilon(np.float32) * size < narrow / 40 else np.float64
    rounded = jax.tree.map(lambda leaf: leaf.astype(dtype), model)
    annealer = _Annealer(rounded, find_colouring(model), host_generator(key))
    modes = find_modes(model, annealer.generator)
    for length in lengths[:-1]:
        estimate = _attempt(annealer, modes, chains, length)
        if estimate.high - estimate.low <= narrow:
            return estimate
    return _attempt(annealer, modes, chains, lengths[-1])


class _Annealer(NamedTuple):
    model: AbstractMachine
    colouring: Colouring | None
    generator: np.random.Generator

    def run(
        self, means: Means, steps: int, *, backward: Bool[np.ndarray, " chains"] | None = None
    ) -> tuple[Means, Float[np.ndarray, " chains"]]:
        """Last states and estimates of log Z, for chains that are drawn with these `means`.

        They go from there to the model. If `backward` is given, they go from the uniform
        distribution to the model, or the other way where it is true.
        """
        chains, dtype = means.shape[1], coarsest_dtype(self.model)
        starts = (self.generator.random(means.shape) < means).astype(dtype)
        fields = special.logit(means).astype(dtype) if backward is None else None
        backward = np.zeros(chains, bool) if backward is None else backward
        with float64_scope():
            # XLA keeps one core busy with a sweep, so a CPU takes the chains in parts.
            device, parts = current_device(), by_device(cpu=_PARTS, accelerator=1)
        columns = np.resize(np.arange(chains), (parts, -(-chains // parts)))
        seeds = self.generator.integers(2**64, size=parts, dtype=np.uint64)

        def run_part(own: np.ndarray, seed: np.uint64) -> tuple[AnyArray, AnyArray]:
            own_fields = None if fields is None else fields[:, own]
            arguments: tuple = starts[:, own], own_fields, np.int32(steps), backward[own], seed
            with jax.default_device(device), float64_scope(), repeated(parts * steps / LOOP_STEPS):
                return to_numpy(_anneal(self.model, self.colouring, *arguments))

        with ThreadPoolExecutor(parts) as pool:
            results = zip(*pool.map(run_part, columns, seeds), strict=True)
            ends, logs = (np.hstack(each)[..., :chains].astype(np.float64) for each in results)
        fields = np.zeros_like(means) if fields is None else fields.astype(np.float64)
        return ends, logs + np.logaddexp(0, fields).sum(axis=0)


def _attempt(annealer: _Annealer, modes: Modes, chains: int, steps: int) -> AnnealedEstimate:
    heavy = modes.means[:, modes.log_masses > modes.log_masses[0] - _NEGLIGIBLE]
    ends, logs, returns = _both_ways(annealer, heavy[:, :_MOST_MODES], chains, steps)
    reached = float(np.logaddexp.reduce(logs)) - math.log(chains)
    heavy = heavy[:, modes.log_masses[: heavy.shape[1]] > reached - _NEGLIGIBLE]
    missed = heavy[:, np.flatnonzero(returns[: heavy.shape[1]] > reached + _MISSED)]
    groups, has_strayed = [logs], False
    if missed.size:
        groups, has_strayed = _weigh_apart(annealer, missed, ends, logs, steps)

    peak = max(group.max() for group in groups)
    weights = [np.exp(group - peak) / len(group) for group in groups]
    total = sum(part.sum() for part in weights)
    effective = float(total**2 / sum(part @ part for part in weights))
    error = math.sqrt(sum(len(part) * part.var(ddof=1) for part in weights)) / total
    found = Estimate.around(peak + math.log(total), error, max(effective - 1, 1))
    is_crowded = heavy.shape[1] > _MOST_MODES and missed.shape[1] > _MOST_MODES / 2
    is_bounded = effective >= FEWEST_EVENTS and not is_crowded and not has_strayed
    high = found.high if is_bounded else math.inf
    return AnnealedEstimate(found.value, found.low, high, effective, steps, missed.shape[1])


def _both_ways(
    annealer: _Annealer, modes: Means, chains: int, steps: int
) -> tuple[Means, Float[np.ndarray, " chains"], Float[np.ndarray, " modes"]]:
    """The forward chains' last states and estimates, and the mean estimate back from each mode.

    Going back from a mode estimates its mass over the share of forward chains that end in it.
    """
    size = min(_MOST_MODES * _CHAINS_PER_MODE, _MOST_CHAINS_PER_MODE * modes.shape[1])
    owners = np.arange(size) % modes.shape[1]
    means = np.hstack([np.full((len(modes), chains), 0.5), modes[:, owners]])
    ends, logs = annealer.run(means, steps, backward=np.arange(chains + size) >= chains)
    return ends[:, :chains], logs[:chains], np.bincount(owners, logs[chains:]) / np.bincount(owners)


def _weigh_apart(
    annealer: _Annealer, missed: Means, ends: Means, logs: np.ndarray, steps: int
) -> tuple[list[np.ndarray], bool]:
    """Each state belongs to the group that it is most like, and counts only among its chains.

    However the states are divided, the groups' mean weights then add up to Z without bias.
    Also says whether a chain that left its group outweighs all that stayed.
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
    has_strayed = bool((nearest != owners)[logs.argmax()])
    return [logs[owners == group] for group in range(centres.shape[1])], has_strayed


@filter_jit
def _anneal(
    model: AbstractMachine,
    colouring: Colouring | None,
    starts: States,
    fields: States | None,
    steps: np.int32,
    is_backward: Bool[Array, " chains"],
    seed: np.uint64,
) -> tuple[States, Float[Array, " chains"]]:
    """Along β·score + (1 − β)·fields·s, with β from 0 to 1 or back. The sum is in float64."""
    sweeper = sweeper_for(in_one_dtype(model), colouring)

    def advance(index: Array, carry: tuple[States, Array]) -> tuple[States, Array]:
        states, total = carry
        beta = (jnp.where(is_backward, steps - index, index) / steps).astype(states.dtype)
        heat = Heat(beta, None if fields is None else (1 - beta[None]) * fields)
        states = sweeper.sweep(states, functools.partial(split_mix, seed, index), heat)
        # Right after the sweep, an RBM's scores share its last product.
        gains = sweeper.scores(states) - (0 if fields is None else jnp.sum(fields * states, axis=0))
        return states, total + jnp.where(index < steps, gains.astype(float), 0) / steps

    return jax.lax.fori_loop(jnp.int32(0), steps + 1, advance, (starts, jnp.zeros(starts.shape[1])))
