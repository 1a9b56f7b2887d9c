"""What a model predicts of the visible units together, beside what the data show."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float
from scipy import special

from ..._device.precision import to_float64
from .._machines.limits import sweep_work
from .._machines.machine import AbstractMachine
from .._machines.patterns import Patterns
from .._machines.sums import all_states
from .._sampling.sample import sample

_LISTED_UNITS = 18
_PAIR_UNITS, _TRIPLET_UNITS = 200, 24
_CHAINS, _SWEEP_WORK = (64, 4096), 2 * 10**8
_BURN_IN, _DRAWS, _THINNING = 30, 40, 3


class Population(NamedTuple):
    """Each array has the data in its first row, and the model in its second.

    `pairs` are covariances, and `triplets` are E[(s_i − μ_i)(s_j − μ_j)(s_k − μ_k)], in the order
    of `itertools.combinations` over `pair_units` and `triplet_units`. `active` has the chance that
    0, 1, 2, … units are on. Unless `is_exact`, the model's side is from chains that start at the
    data's rows, and leaves out a mode that they do not reach. A fully connected machine's
    `pairs` are the check's own, which are more precise.
    """

    pairs: Float[np.ndarray, "2 pairs"]
    active: Float[np.ndarray, "2 counts"]
    triplets: Float[np.ndarray, "2 triplets"]
    pair_units: np.ndarray
    triplet_units: np.ndarray
    is_exact: bool


def compare_population(
    model: AbstractMachine, data: Patterns, free: Float[np.ndarray, " parameters"]
) -> Population:
    """`free` has the model's statistics, as the check measured them."""
    is_exact = model.units <= _LISTED_UNITS
    sides = data, _listed(model) if is_exact else _sampled(model, data)
    # The units that vary most are the best measured.
    order = np.argsort(np.abs(data.shares @ data.rows - 0.5), kind="stable")
    pair_units, triplet_units = np.sort(order[:_PAIR_UNITS]), np.sort(order[:_TRIPLET_UNITS])
    active = [np.bincount(rows.sum(axis=1), shares, model.visible + 1) for rows, shares in sides]
    pairs = np.array([_covariances(_centred(side, pair_units), side.shares) for side in sides])
    if joins_all_pairs(model):
        both, means = model.with_vector(free).couplings()
        covariances = np.asarray(both - np.outer(means, means))[np.ix_(pair_units, pair_units)]
        pairs[1] = covariances[np.triu_indices(len(pair_units), 1)]
    return Population(
        pairs,
        np.array(active),
        np.array([_triplets(_centred(side, triplet_units), side.shares) for side in sides]),
        pair_units,
        triplet_units,
        is_exact,
    )


def joins_all_pairs(model: AbstractMachine) -> bool:
    return 2 * model.edge_count == model.units * (model.units - 1) and model.visible > 1


def _listed(model: AbstractMachine) -> Patterns:
    (weights, biases), states = to_float64(model).couplings(), all_states(model.units)
    scores = np.sum(states * (states @ np.asarray(weights) / 2 + np.asarray(biases)), axis=1)
    return Patterns.of(states[:, : model.visible], special.softmax(scores), model.visible)


def _sampled(model: AbstractMachine, data: Patterns) -> Patterns:
    chains = int(np.clip(_SWEEP_WORK // sweep_work(model, 1), *_CHAINS))
    rows = data.rows[np.random.default_rng(0).choice(len(data.rows), chains, p=data.shares)]
    states, draws = np.pad(rows, ((0, 0), (0, model.hidden))), []
    for step, key in enumerate(jax.random.split(jax.random.key(0), _BURN_IN + _DRAWS)):
        # The hidden units first settle around the rows.
        held = np.arange(model.units) < model.visible * (step == 0)
        states = sample(model, chains=chains, sweeps=_THINNING, key=key, start=states, clamp=held)
        states = np.asarray(states, bool)
        if step >= _BURN_IN:
            draws.append(states[:, : model.visible])
    return Patterns.of(np.vstack(draws), None, model.visible)


def _centred(side: Patterns, units: np.ndarray) -> Float[np.ndarray, "rows units"]:
    return side.rows[:, units] - side.shares @ side.rows[:, units]


def _covariances(centred: np.ndarray, shares: np.ndarray) -> Float[np.ndarray, " pairs"]:
    return (centred.T * shares @ centred)[np.triu_indices(centred.shape[1], 1)]


def _triplets(centred: np.ndarray, shares: np.ndarray) -> Float[np.ndarray, " triplets"]:
    return np.concatenate(
        [
            _covariances(centred[:, first + 1 :], shares * centred[:, first])
            for first in range(centred.shape[1])
        ]
    )
