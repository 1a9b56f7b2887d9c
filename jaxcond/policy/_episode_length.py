"""How many steps a sampled episode needs."""

import math
from typing import NamedTuple

import numpy as np
from scipy import sparse

from .._device.precision import float64_scope, to_float64
from .._jaxpr.compiling import filter_jit, repeated
from ._mdp import MDP
from ._parts import PerAction
from ._policies import Policy, action_probabilities

_MOST_STEPS = 4096
_NEGLIGIBLE = 1e-3

_probabilities = filter_jit(action_probabilities)


class Length(NamedTuple):
    steps: int
    is_enough: bool


@repeated()
def probabilities_of(mdp: MDP, policy: Policy) -> PerAction:
    with float64_scope():
        return np.asarray(_probabilities(*to_float64((mdp, policy))))


def default_length(mdp: MDP, probabilities: PerAction, gamma_t: bool | None) -> Length:
    """Long enough for each state's visits to be complete, however rare or late they are.

    `gamma_t` is `None` for a user's estimator, which may weight a step in any way. Its episodes
    run to their end. If they do not end, they reach every state and outlast the discount.
    """
    onward, discount = _onward(mdp, probabilities), float(mdp.discount)
    start, needed = np.asarray(mdp.start), math.inf
    if gamma_t is not False and discount < 1:
        lookahead = math.log(_NEGLIGIBLE) / math.log(max(discount, _NEGLIGIBLE))
        needed = _settled(onward, start, discount, mdp.horizon or math.inf) + lookahead
    ending = _settled(
        onward, start, 1.0, min(mdp.horizon or math.inf, needed if gamma_t else math.inf)
    )
    steps = min(needed if math.isinf(ending) else ending, _MOST_STEPS)
    # Few different lengths, so that few are compiled.
    rounded = 1 << (math.ceil(steps) - 1).bit_length()
    rounded = 3 * rounded // 4 if steps <= 3 * rounded // 4 else rounded
    return Length(min(rounded, mdp.horizon or rounded), min(needed, ending) <= _MOST_STEPS)


def _onward(mdp: MDP, probabilities: np.ndarray) -> sparse.csr_array:
    """The chance that an episode goes on to each state (rows) from each state (columns)."""
    outcomes = mdp.outcomes
    flows = probabilities[:, :, None] * np.where(
        outcomes.ends, 0, np.asarray(outcomes.probabilities)
    )
    index = np.nonzero(flows)
    entries = flows[index], (np.asarray(outcomes.next_states)[index], index[0])
    return sparse.csr_array(entries, shape=(mdp.states, mdp.states))


def _settled(onward: sparse.csr_array, start: np.ndarray, weight: float, most: float) -> float:
    """The step from which no state is new, and none adds much to its own weighted visits."""
    mass, visits, is_seen = start, np.zeros_like(start), np.zeros(len(start), bool)
    for step in range(_MOST_STEPS + 1):
        weighted = weight**step * mass
        is_complete = np.all((step + 1) * weighted <= _NEGLIGIBLE * visits)
        if step >= most or (is_complete and is_seen[mass > 0].all()):
            return step
        mass, visits, is_seen = onward @ mass, visits + weighted, is_seen | (mass > 0)
    return math.inf
