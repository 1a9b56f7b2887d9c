"""A search for the modes that a chain might never reach by itself."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy import special

from ..._device.precision import to_float64
from .._machines.machine import AbstractMachine
from .._machines.restricted import RBM

Means = Float[np.ndarray, "units points"]

_BLOCKS, _PASSES = 32, 20
_RANDOM_STARTS, _MOST_LEADERS = 32, 256
_MOST_ROUNDS, _MOST_WORK = 12, 3e10
_SAME_MODE = 0.25
_MOST_MODES = 64


class Modes(NamedTuple):
    """Independent units that approximate each mode, and its log mass, the heaviest first."""

    means: Means
    log_masses: Float[np.ndarray, " points"]


class MeanField:
    """A model, as seen by distributions whose units are independent."""

    def __init__(self, model: AbstractMachine):
        model = to_float64(model)
        # Each block has some units, their weights, and the units at the weights' other ends.
        if isinstance(model, RBM):
            seen, unseen = slice(0, model.visible), slice(model.visible, model.units)
            self.blocks = [(seen, model.weights, unseen), (unseen, model.weights.T, seen)]
            self.biases = np.concatenate([model.visible_biases, model.hidden_biases])
        else:
            (weights, biases), size = model.couplings(), -(-model.units // _BLOCKS)
            parts = [slice(first, first + size) for first in range(0, model.units, size)]
            self.blocks = [(part, weights[part], slice(None)) for part in parts]
            self.biases = np.asarray(biases)

    def inputs(self, means: Means) -> Means:
        return np.vstack([weights @ means[others] for _, weights, others in self.blocks])

    def log_masses(self, means: Means) -> Float[np.ndarray, " points"]:
        """Score plus entropy. By Jensen's inequality, each is at most log Z."""
        scores = np.sum(means * (self.inputs(means) / 2 + self.biases[:, None]), axis=0)
        return scores + entropies(means)

    def climb(self, means: Means, biases: Float[np.ndarray, " units"], gain: float = 1) -> Means:
        means = means.copy()
        for _ in range(_PASSES):
            moved = 0.0
            for part, weights, others in self.blocks:
                # The logistic function, several times as fast as SciPy's.
                new = (1 + np.tanh(gain / 2 * (weights @ means[others] + biases[part, None]))) / 2
                moved, means[part] = max(moved, np.abs(new - means[part]).max()), new
            if moved < 1e-2:
                break
        return means


def entropies(means: Means) -> Float[np.ndarray, " points"]:
    means = np.clip(means, 0, 1)
    return np.sum(special.entr(means) + special.entr(1 - means), axis=0)


def find_modes(model: AbstractMachine, generator: np.random.Generator) -> Modes:
    """Climbs from states that the weights themselves favour, which a narrow mode cannot hide.

    A unit leads a move by setting its neighbours as its weights would have them, or the other way.
    Moves start from the heaviest modes so far, so that modes in separate parts can combine.
    """
    field, units = MeanField(model), model.units
    strengths = np.concatenate([np.abs(weights).sum(axis=1) for _, weights, _ in field.blocks])
    leaders = np.argsort(-strengths)[:_MOST_LEADERS]
    alone = (np.arange(units)[:, None] == leaders[None]).astype(float)
    pulls = field.inputs(alone)
    moves = np.sign(pulls) * (np.abs(pulls) >= np.abs(pulls).max(axis=0) / 10) + alone
    moves = np.hstack([moves, -moves])

    random = (generator.random((units, _RANDOM_STARTS)) < 0.5).astype(float)
    # Without the spins' fields, a pattern that is spread over all the weights has a wide basin.
    patterns = field.climb(random, -field.inputs(np.full((units, 1), 0.5))[:, 0], gain=100)
    level = np.tile([0, 0.5, 1], (units, 1))
    starts = np.hstack([level, random, patterns, 1 - patterns, (moves + 1) / 2, moves > 0])
    modes = _distinct(field, field.climb(starts, field.biases))

    work = _PASSES * moves.shape[1] * sum(weights.size for _, weights, _ in field.blocks)
    tried = np.empty((units, 0))
    for _ in range(int(np.clip(_MOST_WORK / work, 1, _MOST_ROUNDS))):
        fresh = [k for k, mode in enumerate(modes.means.T[:4]) if _differs(mode, tried).all()]
        if not fresh:
            break
        base = modes.means[:, fresh[:1]]
        ends = field.climb(np.clip(base + moves, 0, 1), field.biases)
        gains = (ends - base)[:, field.log_masses(ends) > modes.log_masses[fresh[0]]]
        together = np.clip(base + (gains * (np.abs(gains) > _SAME_MODE)).sum(1)[:, None], 0, 1)
        found = np.hstack([modes.means, ends, field.climb(together, field.biases)])
        modes, tried = _distinct(field, found), np.hstack([tried, base])
    return modes


def _differs(point: Float[np.ndarray, " units"], others: Means) -> Bool[np.ndarray, " points"]:
    return np.abs(others - point[:, None]).max(axis=0) > _SAME_MODE


def _distinct(field: MeanField, means: Means) -> Modes:
    log_masses, kept = field.log_masses(means), []
    left = np.argsort(-log_masses)
    while len(left) and len(kept) < _MOST_MODES:
        kept.append(left[0])
        left = left[_differs(means[:, left[0]], means[:, left])]
    return Modes(means[:, kept], log_masses[kept])
