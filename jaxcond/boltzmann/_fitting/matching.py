"""The default sampled fit when all units are visible, so that the data's moments are fixed."""

from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..._device.precision import on_device, to_numpy
from ..._device.tiles import by_device
from ..._input.validation import host_generator
from ..._training.loop import Step, begin, stretches, take_stretch
from .._checks.events import REFERENCE_ROWS, event_chances, event_changes
from .._machines.limits import sweep_work
from .._machines.machine import in_one_dtype
from .._machines.patterns import Patterns
from .._sampling.gibbs import Colouring, States, find_colouring, sweeper_for
from .centred import CentredAdam

_ROUNDS = (2000, 4000, 8000, 16_000)
_REPORTS = 50
# In the data's standard errors: the root mean square of the gaps, and the largest.
_TYPICAL_GAP, _LARGEST_GAP = 0.5, 2


@final
class _Matching(eqx.Module):
    """The state is the chains, and the sum of the gradients from step `settled` on."""

    colouring: Colouring | None
    target: Float[Array, " parameters"]
    decay: Float[Array, ""]
    settled: Int[Array, ""]
    sweeps: int
    key: PRNGKeyArray

    def __call__(self, model: Any, state: tuple[States, Array], step: Int[Array, ""]) -> Step:
        (chains, total), (weights, biases) = state, model.couplings()
        key = jax.random.fold_in(self.key, step)
        chains = sweeper_for(model, self.colouring).run(chains, key, self.sweeps)
        # A unit's chance given the others stands for its state. So a rare pair is measured
        # whenever one of the two is on, and not only when both are.
        chances = jax.nn.sigmoid(weights @ chains + biases[:, None])
        # About the data's rates, so that a pair that is rarely off is measured as well.
        rates, means = self.target[-model.units :], chances.mean(axis=1)
        centred = (chances - rates[:, None]) @ (chains - rates[:, None]).T / chains.shape[1]
        pairs = centred + jnp.outer(2 * means - rates, rates)
        pulled = (pairs + pairs.T) / 2 + self.decay * weights
        gradient = jnp.concatenate([pulled[model.edges()], means]) - self.target
        total += jnp.where(step >= self.settled, gradient, 0)
        return Step(model.with_vector(gradient), (), (chains, total))


def rounds_for(model: Any, chains: int, sweeps: int = 1) -> tuple[int, ...]:
    """The steps of each round that a default fit may take. A very large model gets only one."""
    most = by_device(cpu=1e12, accelerator=1e14) / (sweeps * sweep_work(model, chains))
    return (_ROUNDS[0], *(steps for steps in _ROUNDS[1:] if steps <= most))


def match_moments(
    model: Any,
    data: Patterns,
    rows: float,
    decay: float,
    rounds: tuple[int, ...],
    chains: int,
    sweeps: int,
    key: PRNGKeyArray,
    visit: Callable[[int, np.ndarray], None],
) -> np.ndarray:
    """Rounds of ever smaller steps, until the moments agree within the data's sampling error."""
    colouring, model = find_colouring(model, is_fixed=False), in_one_dtype(model)
    seen, dtype = data.rows.astype(float), model.biases.dtype
    moments = seen.T * data.shares @ seen
    target = np.concatenate([moments[model.edges()], np.diag(moments)])
    # Fewer rows are matched as closely as the check asks.
    rows, chances = max(rows, REFERENCE_ROWS), event_chances(model, target)
    errors = np.sqrt(np.maximum(chances * (1 - chances), 1 / rows) / rows)
    picks = host_generator(key).choice(len(seen), chains, p=data.shares)
    states, done = jnp.asarray(seen[picks].T, dtype), 0
    for number, steps in enumerate(rounds, start=1):
        # The optimizer stands still after `steps`, and the chains then measure the result.
        measured = steps // 4 if number < len(rounds) else 0
        fixed = jnp.asarray(target, dtype), jnp.asarray(decay, dtype), jnp.int32(steps)
        rule = _Matching(colouring, *fixed, sweeps, jax.random.fold_in(key, done))
        optimizer = on_device(
            CentredAdam(model, data, steps, decay=decay, pace=rounds[0] / steps, is_precise=True)
        )
        carry = begin(optimizer, model, (states, jnp.zeros_like(rule.target)))
        for stretch in stretches(steps + measured, -(-rounds[0] // _REPORTS)):
            carry = take_stretch(rule, optimizer, carry, stretch._replace(is_last=False))[0]
            if stretch.first < steps:
                reached = min(stretch.first + stretch.updates, steps)
                visit(done + reached, to_numpy(carry.parameters).to_vector())
        model, (states, total), done = carry.parameters, carry.state, done + steps
        gaps = np.abs(event_changes(model, np.asarray(total))) / max(measured, 1) / errors
        if np.sqrt(np.mean(gaps**2)) <= _TYPICAL_GAP and gaps.max() <= _LARGEST_GAP:
            break
    return to_numpy(model).to_vector()
