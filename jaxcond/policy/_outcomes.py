"""What can follow each action, as short lists: read from dense arrays or from gymnasium."""

from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from .._device.precision import AnyArray, coarsest_dtype, epsilon, is_concrete
from .._errors import InputError
from .._input.validation import entry, real_array

_ROUNDING = 1e-5


@final
class Outcomes(eqx.Module):
    """Lists are padded with probability 0. In a terminal state every outcome ends, unpaid.

    If `is_dense`, each list has all states in order, and no index need be followed.
    """

    probabilities: Float[AnyArray, "states actions outcomes"]
    next_states: Int[AnyArray, "states actions outcomes"]
    rewards: Float[AnyArray, "states actions outcomes"]
    ends: Bool[AnyArray, "states actions outcomes"]
    is_dense: bool = eqx.field(static=True, default=False)

    def at_next(
        self, values: Shaped[Array, " states"]
    ) -> Shaped[Array, "#states #actions outcomes"]:
        return values[None, None] if self.is_dense else values[self.next_states]

    def arrivals(self, flows: Float[Array, "states actions outcomes"]) -> Float[Array, " states"]:
        if self.is_dense:
            return flows.sum(axis=(0, 1))
        return jnp.zeros(len(flows), flows.dtype).at[self.next_states].add(flows)

    def as_matrix(
        self, flows: Float[Array, "states actions outcomes"]
    ) -> Float[Array, "states states"]:
        if self.is_dense:
            return flows.sum(axis=1)
        rows = jnp.arange(len(flows))[:, None, None]
        return jnp.zeros((len(flows),) * 2, flows.dtype).at[rows, self.next_states].add(flows)


def distribution(name: str, value: Any) -> Any:
    """Rows along the last axis that sum to 1, rescaled so that rounding leaves no leak."""
    if not is_concrete(value):
        return value
    allowance = max(_ROUNDING, 4 * epsilon(coarsest_dtype(value)))
    rows = np.asarray(value, np.float64)
    if np.any(rows < -(allowance**2)):
        index = np.argwhere(rows < -(allowance**2))[0]
        raise InputError(f"`{entry(name, index)}` is {rows[tuple(index)]:g}, not a probability.")
    rows = np.maximum(rows, 0)
    sums = rows.sum(axis=-1)
    if np.any(np.abs(sums - 1) > allowance):
        index = tuple(np.argwhere(np.abs(sums - 1) > allowance)[0])
        place = " for state {} and action {}".format(*index) if index else ""
        hint = " Its axes are [state, action, next state]; mark states with no move `terminal`."
        raise InputError(
            f"`{name}` sums to {sums[index]:.6g}{place}, not to 1.{hint if index else ''}"
        )
    return rows / sums[..., None]


def from_arrays(transitions: Any, rewards: Any, terminal: Any) -> tuple[Outcomes, Any]:
    """The outcomes, and the mask of terminal states."""
    transitions, rewards = real_array("transitions", transitions), real_array("rewards", rewards)
    shape = transitions.shape
    if len(shape) != 3 or shape[0] != shape[2] or 0 in shape:
        raise InputError(f"`transitions` must have shape [states, actions, states], not {shape}.")
    if rewards.shape not in (shape, shape[:2]):
        raise InputError(f"`rewards` must have shape {shape[:2]} or {shape}, not {rewards.shape}.")
    terminal = real_array("terminal", np.zeros(shape[0], bool) if terminal is None else terminal)
    if terminal.shape != shape[:1] or (
        is_concrete(terminal) and not np.isin(terminal, (0, 1)).all()
    ):
        raise InputError(f"`terminal` must be a mask of {shape[0]} booleans, one for each state.")

    xp = np if is_concrete(transitions, terminal) else jnp
    terminal = xp.asarray(terminal, bool)
    stays = np.eye(shape[0], dtype=bool)[:, None]
    transitions = distribution("transitions", xp.where(terminal[:, None, None], stays, transitions))
    order = np.broadcast_to(np.arange(shape[0], dtype=np.int32), shape)
    most = np.count_nonzero(transitions, axis=2).max() if xp is np else shape[0]
    is_dense = bool(2 * most > shape[0])
    if not is_dense:
        order = np.argsort(transitions == 0, axis=2, kind="stable")[:, :, :most].astype(np.int32)
    probabilities, ends = xp.take_along_axis(transitions, order, 2), terminal[order]

    xp = np if is_concrete(rewards, terminal) else jnp
    rewards = np.asarray(rewards, np.float64) if is_concrete(rewards) else rewards
    rewards = xp.broadcast_to(rewards.reshape(*shape[:2], -1), shape)
    rewards = xp.where(terminal[:, None, None], 0, xp.take_along_axis(rewards, order, 2))
    return Outcomes(probabilities, order, rewards, ends, is_dense), terminal


def from_gymnasium(env: Any) -> tuple[Outcomes, np.ndarray, np.ndarray]:
    """The outcomes, the mask of terminal states, and the start."""
    core = getattr(env, "unwrapped", env)
    table, start = getattr(core, "P", None), getattr(core, "initial_state_distrib", None)
    if table is None or start is None or getattr(core, "fickle_passenger", False):
        raise InputError(
            f"{type(core).__name__} does not publish its whole dynamics as `P` and "
            "`initial_state_distrib`, as FrozenLake, CliffWalking and Taxi do. Build an `MDP` from "
            "arrays, or a `Simulator`."
        )
    lists = [[table[s][a] for a in range(len(table[s]))] for s in range(len(table))]
    most = max(len(outcomes) for row in lists for outcomes in row)
    padded = [
        [[*items, *[(0, 0, 0, True)] * (most - len(items))] for items in row] for row in lists
    ]
    probabilities, targets, rewards, flags = np.moveaxis(np.array(padded, np.float64), -1, 0)
    targets, ends, start = targets.astype(np.int32), flags != 0, np.asarray(start)

    # A state is terminal if episodes enter it only as they end, whatever its own row says.
    live = start > 0
    for _ in range(len(live)):
        before = live.sum()
        live[targets[live[:, None, None] & (probabilities > 0) & ~ends]] = True
        if live.sum() == before:
            break
    terminal = np.zeros_like(live)
    terminal[targets[live[:, None, None] & (probabilities > 0) & ends]] = True
    terminal &= ~live
    targets[terminal] = np.flatnonzero(terminal)[:, None, None]
    rewards[terminal], ends[terminal] = 0, True
    return Outcomes(distribution("env.P", probabilities), targets, rewards, ends), terminal, start
