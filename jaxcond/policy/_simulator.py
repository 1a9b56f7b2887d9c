"""A process given by its code, and episodes drawn from it."""

from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree

from .._device.precision import AnyArray, full_products, working_dtype
from .._errors import InputError
from .._input.validation import count
from .._jaxpr.closures import Detached
from ._actions import choice_in, draw_action
from ._mdp import MOST_STEPS, checked_discount
from ._policies import Policy


@final
class Simulator(eqx.Module):
    """An environment that is given by two pure JAX functions, `reset` and `step`.

    Its objective is J = E[Σ_{t < horizon} γ^t r_t]. `rollout` and `check` take it in place of an
    `MDP`. The exact functions, `train` and `compare` do not.

    The policy takes the state itself. If it returns one array, those are logits and the action is
    an integer. If it returns a tuple (mean, log deviation), the action is Gaussian and shaped like
    the mean.

    **Arguments:**

    - `reset`: `reset(key)` gives a first state, an array or any pytree of arrays.
    - `step`: `step(state, action, key)` gives (next state, reward, done).
    - `discount`: γ, from 0 to 1.
    - `horizon`: the most steps that an episode has.

    **Example:**

    ```python
    import jax
    from jaxcond import policy


    def step(x, push, key):
        return x + push, -(x**2), False


    walk = policy.Simulator(jax.random.normal, step, discount=0.9, horizon=3)
    key = jax.random.key(0)
    drawn = policy.rollout(walk, lambda x: (-x / 2, -1.0), episodes=2, steps=3, key=key)
    print(drawn.actions.shape)  # (2, 3)
    ```
    """

    reset: Callable[[PRNGKeyArray], PyTree]
    step: Callable[[Any, Array, PRNGKeyArray], tuple[PyTree, ArrayLike, ArrayLike]]
    discount: Float[AnyArray, ""]
    horizon: int = eqx.field(static=True)

    def __init__(
        self,
        reset: Callable[[PRNGKeyArray], PyTree],
        step: Callable[[Any, Array, PRNGKeyArray], tuple[PyTree, ArrayLike, ArrayLike]],
        discount: float | Float[ArrayLike, ""],
        horizon: int,
    ):
        if not (callable(reset) and callable(step)):
            raise InputError(
                "`reset(key)` and `step(state, action, key)` must be functions, in that order."
            )
        self.reset, self.step = reset, step
        self.discount = checked_discount(discount)
        self.horizon = count("horizon", horizon, most=MOST_STEPS)


def _called(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return Detached(function)(*arguments)
    except (TypeError, IndexError) as error:
        raise InputError(
            f"`{name}` must be a pure JAX function of those arguments: use `jax.numpy`, and "
            f"branch with `jnp.where`. {str(error).splitlines()[0]}"
        ) from error


def _first_state(simulator: Simulator, key: PRNGKeyArray) -> PyTree:
    state = _called("reset(key)", simulator.reset, key)
    if not all(map(eqx.is_array_like, jax.tree.leaves(state))):
        raise InputError("`reset(key)` must return an array, or a pytree of arrays.")
    return jax.tree.map(jnp.asarray, state)


def state_bytes(simulator: Simulator) -> int:
    state = eqx.filter_eval_shape(_first_state, simulator, jax.random.key(0))
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))


def _stepped(
    simulator: Simulator, state: PyTree, action: Array, key: PRNGKeyArray
) -> tuple[PyTree, Float[Array, ""], Bool[Array, ""]]:
    name = "step(state, action, key)"
    result = _called(name, simulator.step, state, action, key)
    if not (isinstance(result, tuple | list) and len(result) == 3):
        raise InputError(f"`{name}` must return three things: (state, reward, done).")
    after, reward, done = jax.tree.map(jnp.asarray, tuple(result))
    if not all(eqx.is_array(part) and part.size == 1 for part in (reward, done)):
        raise InputError(f"`{name}` must return one number as the reward, and one flag as done.")

    def fits(old: Array, new: Array) -> bool:
        is_rounded = eqx.is_inexact_array(new) and not eqx.is_inexact_array(old)
        return old.shape == new.shape and not is_rounded

    is_alike = jax.tree.structure(state) == jax.tree.structure(after)
    if not (is_alike and jax.tree.all(jax.tree.map(fits, state, after))):
        raise InputError(
            f"`{name}` must return a state like that of `reset`, {eqx.tree_pformat(state)}, not "
            f"{eqx.tree_pformat(after)}."
        )
    after = jax.tree.map(
        lambda old, new: new if new.dtype == old.dtype else new.astype(old.dtype), state, after
    )
    return after, reward.reshape(()).astype(working_dtype(reward)), done.reshape(()).astype(bool)


def play(
    simulator: Simulator, policy: Policy, steps: int, key: PRNGKeyArray
) -> tuple[tuple, Bool[Array, ""]]:
    """One episode, in the order of `Episodes`' fields, and whether the policy failed in it."""

    def advance(carry: tuple[PyTree, Array], now: tuple[Array, PRNGKeyArray]) -> tuple:
        (state, is_live), (time, keys) = carry, now
        action, is_undefined = draw_action(choice_in(policy, state), keys[0])
        after, reward, done = _stepped(simulator, state, action, keys[1])
        after = jax.tree.map(lambda old, new: jnp.where(is_live, new, old), state, after)
        ends = is_live & (done | (time == simulator.horizon - 1))
        action, reward = jnp.where(is_live, action, 0), jnp.where(is_live, reward, 0)
        record = state, action, reward, after, ends, is_live
        return (after, is_live & ~ends), (record, is_live & is_undefined)

    first_key, later_key = jax.random.split(key)
    times = jnp.arange(steps), jax.random.split(later_key, (steps, 2))
    with full_products():
        start = _first_state(simulator, first_key), jnp.array(True)
        record, is_undefined = jax.lax.scan(advance, start, times)[1]
    # Episodes are data: no derivative goes through the simulator or the draws.
    record = jax.tree.map(
        lambda leaf: jax.lax.stop_gradient(leaf) if eqx.is_inexact_array(leaf) else leaf, record
    )
    return record, is_undefined.any()
