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
    """A finite Markov decision process: an environment that is given by its tables.

    Its objective is the expected discounted return, J = E[Σ_t γ^t r_t]. The tables let J and its
    gradient be computed exactly. For an environment that is given by code, use `Simulator`.

    **Arguments:**

    - `transitions`: the probability of each next state, shape (states, actions, states). Each row
      must sum to 1 within 1e-5.
    - `rewards`: the reward of each action, shape (states, actions), or of each transition, shape
      (states, actions, states).
    - `start`: the probability of each first state, shape (states,).
    - `discount`: γ, from 0 to 1. It may be 1 if episodes end.
    - `terminal`: a mask of the states in which an episode is over, shape (states,). Their
      transitions and rewards are ignored. By default there are none.
    - `horizon`: the number of steps that J counts. By default, all of them.

    **Attributes:**

    - `states`, `actions`: how many there are of each.
    - `transitions`: the probabilities as a dense array, shape (states, actions, states).
    - `rewards`: the expected reward of each action, shape (states, actions).
    - `start`, `discount`, `terminal`, `horizon`: as above.
    - `outcomes`: internal. It holds the tables as short lists.

    **Example:**

    ```python
    from jaxcond import policy

    # In state 0, action 0 pays 1 and stays. Action 1 moves to state 1, which ends the episode.
    transitions = [[[1, 0], [0, 1]], [[0, 1], [0, 1]]]
    mdp = policy.MDP(transitions, [[1, 0], [0, 0]], [1, 0], 0.9, terminal=[False, True])
    print(mdp.states, mdp.actions)  # 2 2
    ```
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
        """Reads the table of a gymnasium environment such as FrozenLake, CliffWalking or Taxi.

        Each outcome keeps its own reward and its own ending. Wrappers are ignored, and so is the
        step limit, which is one of them.

        **Arguments:**

        - `env`: the environment, as `gymnasium.make` returns it.
        - `discount`: γ, from 0 to 1.
        - `horizon`: the number of steps that J counts. By default, all of them.

        **Returns:**

        An `MDP`.
        """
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
        """Gives the same process with a horizon of at most `steps`.

        **Arguments:**

        - `steps`: the new horizon. If the present one is shorter, it stays.

        **Returns:**

        A new `MDP`.
        """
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
