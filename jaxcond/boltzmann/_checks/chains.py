"""A phase's statistics from Gibbs chains, with error bars and a test of mixing."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ..._device.precision import full_products, on_device
from ..._jaxpr.compiling import LOOP_STEPS, filter_jit, repeated
from ..._stats.estimate import student_quantile
from .._machines.machine import AbstractMachine, in_one_dtype
from .._machines.patterns import Patterns
from .._sampling.gibbs import Colouring, Held, States, find_colouring, noise_at, sweeper_for
from .._sampling.modes import MeanField, Modes, entropies
from .events import Chances, event_chances, rows_with

Groups = Bool[np.ndarray, "groups units size"]

GROUPS, _DATA_GROUPS = 16, 4
_SETTLING_SWEEPS, _STRETCH_SWEEPS = 5, 10
# The burn-in and the measuring of a check together, in runs of `sweeps`.
_USUAL_RUNS = 8
# Added to a unit's variance, so that one that almost never flips does not look stuck.
_QUIET = 0.01
# A mode with at most this share of the mass is left out, and widens the intervals instead.
_LIGHT = 0.01
# Random numbers are float32, as the statistics may be.
_SAMPLER_ROUNDING = 3e-7


class Phase(NamedTuple):
    """Statistics with their standard errors, and the chances of the events that they describe.

    `draws` is the number of independent draws that each chance is worth, and `None` if it is exact.
    `stuck` is the largest share of a variance that lies between chains and not within them.
    `left_out` bounds the mass of the modes in which no chain was kept. `pull` is what a penalty
    adds to each chance before the phases are compared.
    """

    mean: Float[np.ndarray, " parameters"]
    chances: Chances
    error: Float[np.ndarray, " parameters"] | float = 0.0
    draws: Chances | None = None
    stuck: float = 0.0
    left_out: float = 0.0
    pull: Chances | float = 0.0

    @property
    def compared(self) -> Chances:
        return np.minimum(self.chances + self.pull, 1)

    def interval(self, tail: float) -> tuple[Chances, Chances]:
        low, high = self._unpulled_interval(tail)
        return np.minimum(low + self.pull, 1), np.minimum(high + self.pull, 1)

    def _unpulled_interval(self, tail: float) -> tuple[Chances, Chances]:
        """Wilson's, which has a width even for an event that no chain saw."""
        if self.draws is None:
            return self.chances, self.chances
        chances, weight = self.chances, student_quantile(tail, GROUPS - 1) ** 2 / self.draws
        centre = (chances + weight / 2) / (1 + weight)
        margin = np.sqrt(weight * chances * (1 - chances) + weight**2 / 4) / (1 + weight)
        margin, kept = margin + _SAMPLER_ROUNDING, 1 - self.left_out
        return kept * np.maximum(centre - margin, 0), 1 - kept * np.maximum(1 - centre - margin, 0)


class _Averages(NamedTuple):
    """Each group's statistics, and each chain's mean and mean square of what is watched."""

    statistics: Float[np.ndarray, "groups parameters"]
    means: Float[np.ndarray, "groups watched size"]
    squares: Float[np.ndarray, "groups watched size"]


class Chains:
    """Groups of chains from different starts, so that modes can disagree, after their burn-in.

    The groups start all off, all on, at random, and in the model's heaviest modes. Free chains
    start from the data's rows too. With `size=None` each group has every row once, clamped.
    `activities` and `mass_bounds` describe where each free chain was at the end of its burn-in.
    """

    def __init__(
        self,
        model: AbstractMachine,
        data: Patterns,
        modes: Modes,
        size: int | None,
        sweeps: int,
        generator: np.random.Generator,
    ):
        self.model, self.data, self.sweeps, self.generator = model, data, sweeps, generator
        self.is_clamped = size is None
        self.shares = data.shares if size is None else np.full(size, 1 / size)
        self.fixed: tuple = on_device((model, find_colouring(model), self.shares))
        self.typical, self.left_out, self.least_log_sum, self.lifetime = 0.0, 0.0, -np.inf, 0.0
        self.runs, self.total = 0, None

        levels = np.tile([0.5] * _DATA_GROUPS + [0, 1, 0.5], (model.units, 1))
        owners = np.arange(GROUPS - levels.shape[1]) % len(modes.log_masses)
        means = np.hstack([levels, modes.means[:, owners]]).T[:, :, None]
        states = generator.random((GROUPS, model.units, len(self.shares))) < means
        if self.is_clamped:
            states[:, : model.visible] = data.rows.T
        else:
            states[:_DATA_GROUPS] = self._from_rows(data.shares)[:_DATA_GROUPS]
        states, early = self._run(self._run(states, sweeps // 3)[0], sweeps // 3)
        self.states, late = self._run(states, sweeps - 2 * (sweeps // 3))
        self.activities = self._activities(late)
        if not self.is_clamped:
            self._leave_light_modes(early, late)
        self.typical = float(np.median(late.means[:, -2]))

    def phase(self, runs: int) -> Phase:
        """The averages over this many runs of `sweeps`, among them those already made."""
        while self.runs < runs:
            # Summed here, since float32 would lose a rare event among so many sweeps.
            self.states, part = self._run(self.states, self.sweeps)
            self.total = part if self.total is None else jax.tree.map(np.add, self.total, part)
            self.runs += 1
        return self._phase(jax.tree.map(lambda sums: sums / runs, self.total), runs * self.sweeps)

    def follow(self, event: int, chance: float) -> None:
        """Measures how long an event lasts, from the rows that show it.

        One that lasts long begins seldom, so the chains may have missed it at any `chance`.
        """
        shares = self.data.shares * rows_with(self.model, self.data.rows, event)
        states, early = self._run(self._from_rows(shares / shares.sum()), self.sweeps // 2)
        late = self._run(states, self.sweeps // 2)[1]
        excess = [
            (event_chances(self.model, part.statistics.mean(axis=0))[event] - chance) / (1 - chance)
            for part in (early, late)
        ]
        if excess[1] > 0.5:
            self.left_out = min(self.left_out + float(np.median(self._mass_bounds(late))), 1)
        else:
            self.lifetime = sum(excess) * self.sweeps / 2

    def activities_from_data(self) -> Float[np.ndarray, "stretches chains"]:
        """The mean number of visible units on, along new chains from the data's rows."""
        states, path = self._from_rows(self.data.shares), []
        for _ in range(4 * self.sweeps // _STRETCH_SWEEPS):
            states, averages = self._run(states, _STRETCH_SWEEPS)
            path.append(self._activities(averages))
        return np.array(path)

    def _activities(self, averages: _Averages) -> Float[np.ndarray, " chains"]:
        return averages.means[:, : self.model.visible].sum(axis=1).ravel()

    def _from_rows(self, shares: Float[np.ndarray, " rows"]) -> Groups:
        picks = self.generator.choice(len(shares), (GROUPS, len(self.shares)), p=shares)
        states = self.generator.random((GROUPS, self.model.units, len(self.shares))) < 0.5
        states[:, : self.model.visible] = self.data.rows[picks].transpose(0, 2, 1)
        return self._run(states, _SETTLING_SWEEPS, clamp=True)[0]

    def _run(self, states: Groups, sweeps: int, clamp: bool = False) -> tuple[Groups, _Averages]:
        held = np.arange(self.model.units) < self.model.visible * (clamp or self.is_clamped)
        key = jax.random.key(self.generator.integers(2**31))
        arguments: tuple = held, states, np.int32(sweeps), np.float32(self.typical), key
        with repeated(_USUAL_RUNS * self.sweeps / LOOP_STEPS):
            ends, sums = _run(*self.fixed, *arguments)
        return np.array(ends, bool), _Averages(*(np.asarray(part, float) / sweeps for part in sums))

    def _mass_bounds(self, averages: _Averages) -> Float[np.ndarray, " chains"]:
        """A mode's log mass is its mean score plus its entropy, at most that of its units."""
        means = np.hstack(list(averages.means))
        units, scores = np.clip(means[:-2], 0, 1), means[-2] + self.typical
        self.least_log_sum = max(self.least_log_sum, MeanField(self.model).log_masses(units).max())
        return np.exp(np.minimum(scores + entropies(units) - self.least_log_sum, 0))

    def _leave_light_modes(self, early: _Averages, late: _Averages) -> None:
        """Moves the chains that are trapped in a mode of little mass, and bounds that mass."""
        before, bounds = self._mass_bounds(early), self._mass_bounds(late)
        is_light = bounds < min(_LIGHT, bounds.max())
        # A chain that has just escaped looks like one in a broad mode, so its past says more.
        self.mass_bounds = bounds = np.minimum(before, bounds)
        states, kept = np.hstack(list(self.states)), np.flatnonzero(~is_light)
        states[:, is_light] = states[:, self.generator.choice(kept, is_light.sum())]
        self.states = np.stack(np.hsplit(states, GROUPS))
        # Chains that hold the same units fixed are in one mode, which counts once.
        order = np.flatnonzero(is_light)[np.argsort(-bounds[is_light])]
        units = np.hstack(list(late.means))[:-2, order]
        fixed = (units > 0.9).astype(int) - (units < 0.1)
        self.left_out = min(bounds[order[np.unique(fixed, axis=1, return_index=True)[1]]].sum(), 1)

    def _phase(self, averages: _Averages, sweeps: int) -> Phase:
        statistics, means, squares = averages
        mean, most = statistics.mean(axis=0), GROUPS * sweeps / np.sum(self.shares**2)
        chances = event_chances(self.model, mean)
        scatter = sum((event_chances(self.model, group) - chances) ** 2 for group in statistics)
        # Correlated sweeps are worth fewer draws, and a rare event is no better than most.
        excess = most * scatter / (GROUPS * (GROUPS - 1)) / (chances * (1 - chances) + 1 / most)
        draws = most / np.maximum(excess, max(float(np.median(excess)), 2 * self.lifetime - 1, 1))

        offsets = means - means.mean(axis=0 if self.is_clamped else (0, 2), keepdims=True)
        within = (squares - means**2).mean(axis=0) @ self.shares
        # One group in another mode is enough, however little it adds to the whole variance.
        apart = np.max((offsets @ self.shares) ** 2, axis=0) / 2
        between = np.maximum(np.mean(offsets**2, axis=0) @ self.shares, apart)
        stuck = float(np.max(between / (between + np.maximum(within, 0) + _QUIET)))
        error = np.hypot(statistics.std(axis=0, ddof=1) / np.sqrt(GROUPS), 1 / most)
        return Phase(mean, chances, error, draws, stuck, self.left_out)


@filter_jit
def _run(
    model: AbstractMachine,
    colouring: Colouring | None,
    shares: Array,
    held: Held,
    starts: Array,
    sweeps: np.int32,
    typical: np.float32,
    key: PRNGKeyArray,
) -> tuple[Array, tuple[Array, Array, Array]]:
    """The last states, and the sums behind `_Averages`. Scores are taken about `typical`."""
    model = in_one_dtype(model)
    sweeper, dtype = sweeper_for(model, colouring), jax.tree.leaves(model)[0].dtype
    groups, units, size = starts.shape

    def by_group(columns: Array) -> Array:
        return columns.reshape(-1, groups, size).transpose(1, 0, 2)

    def measure(states: States) -> tuple[Array, Array, Array]:
        # Slow collective modes show in the score and in the total activity, if in no one unit.
        watched = jnp.vstack(
            [states, sweeper.scores(states) - typical, states.sum(axis=0) - units / 2]
        )
        statistics = jax.vmap(model.statistics, (0, None))(by_group(states), shares.astype(dtype))
        return statistics, watched, watched**2

    def advance(index: Array, carry: tuple) -> tuple:
        states, (statistics, means, squares), lost = carry
        states = sweeper.sweep(states, noise_at(key, index), None, held)
        new = measure(states)
        # Kahan's sum. A plain one would round a unit that is nearly always on to always on.
        added = statistics + (new[0] + lost)
        lost = (new[0] + lost) - (added - statistics)
        return states, (added, means + new[1], squares + new[2]), lost

    with full_products():
        states = starts.transpose(1, 0, 2).reshape(units, -1).astype(dtype)
        zeros = jax.tree.map(jnp.zeros_like, measure(states))
        states, (statistics, means, squares), _ = jax.lax.fori_loop(
            jnp.int32(0), sweeps, advance, (states, zeros, zeros[0])
        )
    return by_group(states), (statistics, by_group(means), by_group(squares))
