"""The Markov chain that a policy makes of a process: who reaches whom, and its linear systems."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._device.precision import epsilon
from .._jaxpr.compiling import LOOP_STEPS, repeated
from .._jaxpr.rewriting import without_derivative
from ._mdp import MDP

PerState = Float[Array, " states"]
PerAction = Float[Array, "states actions"]
Mask = Bool[Array, " states"]
Solve = Callable[[PerState, bool], PerState]

_FEW_STATES = 24
# A search for the states that can be reached is taken to end after so many rounds.
_USUAL_ROUNDS = 4


def weighing_searches(mdp: MDP) -> AbstractContextManager[None]:
    """Around exact solves, whose searches would otherwise be weighed as long loops."""
    has_open_loops = mdp.horizon is None and mdp.states > _FEW_STATES
    return repeated(_USUAL_ROUNDS / LOOP_STEPS if has_open_loops else 1)


class Chain(NamedTuple):
    """The process under one policy. `moves` has the probabilities of outcomes that go on."""

    mdp: MDP
    policy: PerAction
    moves: Float[Array, "states actions outcomes"]

    @staticmethod
    def of(mdp: MDP, probabilities: PerAction) -> "Chain":
        def cast(leaf: Array) -> Array:
            return jnp.asarray(leaf, probabilities.dtype if eqx.is_inexact_array(leaf) else None)

        mdp = jax.tree.map(cast, mdp)
        return Chain(
            mdp, probabilities, jnp.where(mdp.outcomes.ends, 0, mdp.outcomes.probabilities)
        )

    def action_values(self, values: PerState) -> PerAction:
        onward = jnp.sum(self.moves * self.mdp.outcomes.at_next(values), axis=2)
        return onward * self.mdp.discount + self.mdp.rewards

    def spread(self, mass: PerState) -> PerState:
        """Where the mass is a step later."""
        flows = mass[:, None, None] * self.policy[:, :, None] * self.moves
        return self.mdp.outcomes.arrivals(flows)

    @property
    def _possible(self) -> Bool[Array, "states actions outcomes"]:
        return (self.policy[:, :, None] > 0) & (self.mdp.outcomes.probabilities > 0)

    def leading_to(self, goals: Mask) -> Mask:
        outcomes = self.mdp.outcomes
        edges = self._possible & ~outcomes.ends
        return _closure(lambda found: jnp.any(edges & outcomes.at_next(found), axis=(1, 2)), goals)

    def reached(self) -> Mask:
        outcomes = self.mdp.outcomes
        edges = self._possible & ~outcomes.ends

        def onward(found: Mask) -> Mask:
            return outcomes.arrivals((edges & found[:, None, None]).astype(jnp.float32)) > 0

        return _closure(onward, jnp.asarray(self.mdp.start > 0))

    def sort_states(self, sources: Mask) -> tuple[Mask, Mask]:
        """For the undiscounted visits to `sources`: the states to solve for, and the endless ones.

        States that never meet a source must leave the system, or it is singular.
        """
        matters, outcomes = self.leading_to(sources), self.mdp.outcomes
        exits = self._possible & (outcomes.ends | ~outcomes.at_next(matters))
        endless = matters & ~self.leading_to(exits.any(axis=(1, 2)))
        return matters & ~endless, endless

    def solver(self, kept: Mask, weight: Array) -> tuple[Solve, Mask]:
        """Solves (I − weight·P)v = b among the `kept` states, or the transposed system.

        The mask has the states whose episodes are too long for this dtype to tell from endless.
        """
        size, outcomes = self.mdp.states, self.mdp.outcomes
        flows = jnp.where(kept[:, None, None] & outcomes.at_next(kept), weight * self.moves, 0)
        flows *= self.policy[:, :, None]
        matrix = jnp.eye(size, dtype=flows.dtype) - outcomes.as_matrix(flows)
        # The transpose needs no row swaps, so a rare state's visits keep all their digits.
        factors = jax.scipy.linalg.lu_factor(without_derivative(matrix.T))

        def solve(vector: PerState, transposed: bool) -> PerState:
            return jax.lax.custom_linear_solve(
                lambda v: v @ matrix if transposed else matrix @ v,
                jnp.where(kept, vector, 0),
                lambda _, b: jax.scipy.linalg.lu_solve(factors, b, int(not transposed)),
                lambda _, b: jax.scipy.linalg.lu_solve(factors, b, int(transposed)),
            )

        lengths = jax.scipy.linalg.lu_solve(factors, jnp.ones(size, flows.dtype), 1)
        return solve, ~((lengths > 0) & (lengths < 0.1 / epsilon(flows.dtype)))


def _closure(neighbours: Callable[[Mask], Mask], found: Mask) -> Mask:
    def grow(carry: tuple[Mask, Array]) -> tuple[Mask, Array]:
        grown = carry[0] | neighbours(carry[0])
        return grown, jnp.any(grown != carry[0])

    carry = found, jnp.array(True)
    if len(found) <= _FEW_STATES:
        # A known length lets a small problem be compiled as the light program that it is.
        return jax.lax.fori_loop(1, len(found), lambda _, carry: grow(carry), carry)[0]
    return jax.lax.while_loop(lambda carry: carry[1], grow, carry)[0]
