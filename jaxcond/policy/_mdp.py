import copy
from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Bool, Float

from .._device.precision import AnyArray, is_concrete
from .._errors import InputError
from .._input.validation import count, real_array
from ._outcomes import Outcomes, distribution, from_arrays, from_gymnasium

MOST_STEPS = 10**6


@final
class MDP(eqx.Module):
    """A finite Markov decision process, with the objective J = E[Σ_t γ^t r_t].

    `transitions` is [state, action, next state], and `rewards` is [state, action] or like
    `transitions`. `start` is a distribution over states. `terminal` masks the states in which
    nothing more happens; their rows are ignored. `discount` may be 1 where episodes end. With a
    `horizon`, J counts only that many steps.
    """

    outcomes: Outcomes
    terminal: Bool[AnyArray, " states"]
    start: Float[AnyArray, " states"]
    discount: Float[AnyArray, ""]
    horizon: int | None = eqx.field(static=True)

    def __init__(
        self,
        transitions: Float[ArrayLike, "states actions states"] | Outcomes,
        rewards: Float[ArrayLike, "states actions *next_states"] | None,
        start: Float[ArrayLike, " states"],
        discount: float | Float[ArrayLike, ""],
        *,
        terminal: Bool[ArrayLike, " states"] | None = None,
        horizon: int | None = None,
    ):
        if isinstance(transitions, Outcomes):
            self.outcomes, self.terminal = transitions, np.asarray(terminal)
        else:
            self.outcomes, self.terminal = from_arrays(transitions, rewards, terminal)
        start = real_array("start", start)
        if start.shape != self.terminal.shape:
            raise InputError(
                f"`start` must be a distribution over the {len(self.terminal)} states, but its "
                f"shape is {start.shape}."
            )
        self.start = distribution("start", start)
        self.discount = checked_discount(discount)
        self.horizon = None if horizon is None else count("horizon", horizon, most=MOST_STEPS)

    @staticmethod
    def from_gymnasium(env: Any, discount: float, *, horizon: int | None = None) -> "MDP":
        """A toy-text environment's own table. Wrappers are ignored, its step limit among them."""
        outcomes, terminal, start = from_gymnasium(env)
        return MDP(outcomes, None, start, discount, terminal=terminal, horizon=horizon)

    @property
    def states(self) -> int:
        return self.outcomes.probabilities.shape[0]

    @property
    def actions(self) -> int:
        return self.outcomes.probabilities.shape[1]

    @property
    def transitions(self) -> Float[AnyArray, "states actions states"]:
        """As a dense array, in which the outcomes with one next state add up."""
        shape = self.states, self.actions, self.states
        index = (*np.indices(shape[:2])[..., None], self.outcomes.next_states)
        if not is_concrete(self.outcomes):
            return jnp.zeros(shape).at[index].add(self.outcomes.probabilities)
        dense = np.zeros(shape)
        np.add.at(dense, index, self.outcomes.probabilities)
        return dense

    @property
    def rewards(self) -> Float[AnyArray, "states actions"]:
        """The expected reward of each action."""
        return (self.outcomes.probabilities * self.outcomes.rewards).sum(axis=2)

    def cut_at(self, steps: int) -> "MDP":
        """The same process, with a horizon of at most `steps`."""
        cut, shortest = copy.copy(self), min(count("steps", steps), self.horizon or steps)
        object.__setattr__(cut, "horizon", count("horizon", shortest, most=MOST_STEPS))
        return cut


def checked_discount(discount: Any, name: str = "discount") -> Float[AnyArray, ""]:
    value = real_array(name, discount)
    if value.ndim or (is_concrete(value) and not 0 <= float(value) <= 1):
        raise InputError(f"`{name}` must be a number from 0 to 1, not {discount!r}.")
    return np.asarray(value, np.float64) if is_concrete(value) else value


def checked_mdp(mdp: Any) -> MDP:
    if not isinstance(mdp, MDP):
        raise InputError(
            f"`mdp` must be an MDP, not {type(mdp).__name__}. For an environment, use "
            "`MDP.from_gymnasium`. A `Simulator` has no exact answers, and goes only to `rollout` "
            "and `check`."
        )
    return mdp
