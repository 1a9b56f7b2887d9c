"""J and the expected updates, without sampling."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from .._device.memory import require_memory
from .._device.precision import epsilon, full_products, is_concrete
from .._errors import InputError
from .._jaxpr.compiling import filter_jit
from .._network.parameters import as_complex, join_parameters, split_parameters
from ._chain import Chain, Mask, PerAction, PerState, Solve
from ._mdp import MDP, checked_mdp
from ._policies import Policy, action_probabilities, require_defined, undefined_states

# Whether the update has γ^t. As an array, one compiled program serves both answers.
Flag = bool | np.bool_ | Bool[Array, ""]


class Faults(NamedTuple):
    """States where the policy is not defined, and those visited forever to no finite sum."""

    undefined: Mask
    endless_return: Mask
    endless_update: Mask


class Credits(NamedTuple):
    """With w = γ or 1: Σ_t w^t·P(s_t = s), and Σ_t w^t·P(s_t = s)·A_t(s, a), the weight of ∇π."""

    visits: PerState
    actions: PerAction


class _Solved(NamedTuple):
    """Without a horizon: the values, the states that collect rewards forever, and the solver."""

    values: PerState
    endless: Mask
    solve: Solve


class _Recursed(NamedTuple):
    """The values at the start, and those after each step up to the horizon."""

    values: PerState
    later: Float[Array, "steps states"]


def _valued(chain: Chain) -> _Solved | _Recursed:
    return _solved(chain) if chain.mdp.horizon is None else _backward(chain)


def _solved(chain: Chain) -> _Solved:
    require_memory(
        4 * chain.mdp.states**2 * chain.policy.dtype.itemsize,
        f"A linear solve over {chain.mdp.states:,} states",
        "Give the MDP a `horizon`, which needs none.",
    )
    rewards, discount = chain.policy * chain.mdp.rewards, jnp.asarray(chain.mdp.discount)
    paid = jnp.any(rewards != 0, axis=1)
    kept, endless = jax.lax.cond(
        discount < 1,
        lambda: (jnp.ones_like(paid), jnp.zeros_like(paid)),
        lambda: chain.sort_states(paid),
    )
    solve, too_long = chain.solver(kept, discount)
    values = jnp.where(too_long, 0, solve(rewards.sum(axis=1), False))
    return _Solved(values, endless | too_long, solve)


def _backward(chain: Chain) -> _Recursed:
    # Differentiating keeps a value for each action at each step.
    require_memory(
        4 * (chain.mdp.horizon or 0) * chain.policy.size * chain.policy.dtype.itemsize,
        f"A `horizon` of {chain.mdp.horizon:,} steps over {chain.mdp.states:,} states",
        "Shorten it, or leave it out.",
    )

    def earlier(values: PerState, _: None) -> tuple[PerState, PerState]:
        return jnp.sum(chain.policy * chain.action_values(values), axis=1), values

    last = jnp.zeros_like(chain.policy[:, 0])
    return _Recursed(*jax.lax.scan(earlier, last, length=chain.mdp.horizon, reverse=True))


def _advantages(chain: Chain, values: PerState) -> PerAction:
    actions = chain.action_values(values)
    return actions - jnp.sum(chain.policy * actions, axis=1, keepdims=True)


def _visited(chain: Chain, marked: Bool[Array, "sets states"]) -> Bool[Array, "sets states"]:
    return jax.lax.cond(marked.any(), lambda: marked & chain.reached()[None], lambda: marked)


def _infinite(chain: Chain, values: PerState, endless: Mask) -> PerState:
    """±∞ where rewards of one sign go on forever, and NaN where both signs do."""

    def signed() -> PerState:
        rewards = jax.lax.stop_gradient(jnp.sum(chain.policy * chain.mdp.rewards, axis=1))
        sides = jnp.stack([endless & (rewards > 0), endless & (rewards < 0)])
        up, down = jax.vmap(chain.leading_to)(sides)
        return (jnp.where(up, jnp.inf, 0) - jnp.where(down, jnp.inf, 0)).astype(values.dtype)

    return values + jax.lax.cond(endless.any(), signed, lambda: jnp.zeros_like(values))


def _returns(chain: Chain, valued: _Solved | _Recursed) -> tuple[Float[Array, ""], PerState]:
    """J and the state values, which are infinite where rewards go on forever."""
    state_values, start = valued.values, jnp.asarray(chain.mdp.start)
    if isinstance(valued, _Solved):
        state_values = _infinite(chain, state_values, valued.endless)
    return start @ jnp.where(start > 0, state_values, valued.values), state_values


@filter_jit
def evaluate(mdp: MDP, policy: Policy) -> tuple[Float[Array, ""], PerState, Faults]:
    """J, the state values, and the faults."""
    with full_products():
        chain = Chain.of(mdp, action_probabilities(mdp, policy))
        valued = _valued(chain)
        total, state_values = _returns(chain, valued)
    none = jnp.zeros(mdp.states, bool)
    endless = _visited(chain, valued.endless[None])[0] if isinstance(valued, _Solved) else none
    return total, state_values, Faults(undefined_states(chain.policy), endless, none)


def _credits(chain: Chain, valued: _Solved | _Recursed, gamma_t: Flag) -> tuple[Credits, Faults]:
    start, discount = jnp.asarray(chain.mdp.start), jnp.asarray(chain.mdp.discount)
    undefined, none = undefined_states(chain.policy), jnp.zeros(chain.mdp.states, bool)
    weight = jnp.where(gamma_t, discount, 1)
    if isinstance(valued, _Recursed):

        def later(carry: tuple[PerState, Credits], values: PerState) -> tuple[tuple, None]:
            mass, total = carry
            earned = mass[:, None] * _advantages(chain, values)
            total = Credits(total.visits + mass, total.actions + earned)
            return (weight * chain.spread(mass), total), None

        begin = start, Credits(jnp.zeros_like(start), jnp.zeros_like(chain.policy))
        total = jax.lax.scan(jax.checkpoint(later), begin, valued.later)[0][1]
        return total, Faults(undefined, none, none)

    state_values, endless_return, solve = valued
    advantages = _advantages(chain, state_values)

    def discounted() -> tuple[PerState, Mask]:
        return solve(start, True), none

    def undiscounted() -> tuple[PerState, Mask]:
        noise = 64 * epsilon(start.dtype) * jnp.abs(chain.action_values(state_values))
        has_choice = jnp.any((chain.policy > 0) & (jnp.abs(advantages) > noise), axis=1)
        kept, endless = chain.sort_states(has_choice)
        solve, too_long = chain.solver(kept, weight)
        return solve(start, True), endless | too_long

    if isinstance(gamma_t, bool):
        visits, endless_update = discounted() if gamma_t else undiscounted()
    else:
        visits, endless_update = jax.lax.cond(gamma_t, discounted, undiscounted)
    endless = _visited(chain, jnp.stack([endless_return, endless_update]))
    return Credits(visits, visits[:, None] * advantages), Faults(undefined, *endless)


@filter_jit
def expected_update(
    mdp: MDP, parameters: PyTree, rest: PyTree, gamma_t: Flag
) -> tuple[PyTree, Faults, Credits]:
    return _expected(mdp, parameters, rest, gamma_t)[:3]


def objective_and_update(
    mdp: MDP, parameters: PyTree, rest: PyTree, gamma_t: Flag
) -> tuple[Float[Array, ""], PyTree, Faults]:
    """Both from one factorisation."""
    update, faults, _, chain, valued = _expected(mdp, parameters, rest, gamma_t)
    with full_products():
        return _returns(chain, valued)[0], update, faults


def _expected(
    mdp: MDP, parameters: PyTree, rest: PyTree, gamma_t: Flag
) -> tuple[PyTree, Faults, Credits, Chain, _Solved | _Recursed]:
    with full_products():
        probabilities, pull_back = jax.vjp(
            lambda parameters: action_probabilities(mdp, join_parameters(parameters, rest)),
            parameters,
        )
        chain = Chain.of(mdp, probabilities)
        valued = _valued(chain)
        credits, faults = _credits(chain, valued, gamma_t)
        (update,) = pull_back(credits.actions)
    is_endless = jnp.any(faults.endless_return | faults.endless_update)
    update = jax.tree.map(lambda leaf: jnp.where(is_endless, jnp.inf, leaf), update)
    return update, faults, credits, chain, valued


def describe_endless(faults: Faults) -> str | None:
    returns, updates = np.asarray(faults.endless_return), np.asarray(faults.endless_update)
    if returns.any():
        return (
            f"Under this policy, an episode that reaches state {returns.argmax()} never ends, as "
            "far as rounding can tell, so J is not finite. Lower the discount or set a `horizon`."
        )
    if updates.any():
        return (
            f"An episode that reaches state {updates.argmax()} never ends, so the update without "
            "γ^t is infinite. Keep γ^t, mark `terminal` states, or set a `horizon`."
        )
    return None


def require_finite(faults: Faults) -> None:
    if not is_concrete(faults):
        return
    require_defined(faults.undefined)
    if message := describe_endless(faults):
        raise InputError(message)


def objective(mdp: MDP, policy: Policy) -> Float[Array, ""]:
    """Computes the expected discounted return, J = E[Σ_t γ^t r_t], without sampling.

    It solves a linear system, or recurses backwards if the MDP has a horizon. If γ = 1 and rewards
    go on forever, it raises `InputError`; under `jit` it gives ±∞.

    **Arguments:**

    - `mdp`: an `MDP`.
    - `policy`: a function or module from a state's index to logits.

    **Returns:**

    J, a scalar array that is differentiable in the policy.

    **Example:**

    ```python
    from jaxcond import policy

    mdp, start = policy.examples.not_a_gradient()
    print(f"{policy.objective(mdp, start):.3f}")  # 0.125
    ```
    """
    total, _, faults = evaluate(checked_mdp(mdp), policy)
    require_finite(faults)
    return total


def values(mdp: MDP, policy: Policy) -> PerState:
    """Computes the expected discounted return from each state, without sampling.

    If the MDP has a horizon, each state has the whole of it ahead. The result can serve as the
    `baseline` of `reinforce`. It raises `InputError` where `objective` does.

    **Arguments:**

    - `mdp`: an `MDP`.
    - `policy`: a function or module from a state's index to logits.

    **Returns:**

    The values, shape (states,).

    **Example:**

    ```python
    from jaxcond import policy

    mdp, start = policy.examples.not_a_gradient()
    print(f"{policy.values(mdp, start)[1]:.2f}")  # 0.50
    ```
    """
    _, state_values, faults = evaluate(checked_mdp(mdp), policy)
    require_finite(faults)
    return state_values


def exact_gradient(
    mdp: MDP, policy: Policy, *, gamma_t: bool = True, trainable: PyTree | None = None
) -> PyTree:
    """Computes the expected update of REINFORCE, without sampling.

    With γ^t, that is E[Σ_t γ^t G_t ∇log π(a_t|s_t)] = ∇J. Without it, the update is in general not
    the gradient of anything (Nota and Thomas 2020). If the update is infinite, this raises
    `InputError`; under `jit` it gives ∞.

    **Arguments:**

    - `mdp`: an `MDP`.
    - `policy`: a module from a state's index to logits.
    - `gamma_t`: whether step t is weighted by γ^t. The default is `True`.
    - `trainable`: an equinox filter spec that selects the policy's parameters. By default, all its
      inexact arrays.

    **Returns:**

    The direction of ascent, as a pytree like the policy.

    **Example:**

    ```python
    from jaxcond import policy

    mdp, start = policy.examples.not_a_gradient()
    print(f"{policy.exact_gradient(mdp, start).weights[1]:.4f}")  # 0.0625
    print(f"{policy.exact_gradient(mdp, start, gamma_t=False).weights[1]:.4f}")  # 0.1250
    ```
    """
    parts = split_parameters(policy, trainable)
    update, faults, _ = expected_update(checked_mdp(mdp), *parts, bool(gamma_t))
    require_finite(faults)
    return as_complex(update)
