"""How many steps a sampled episode needs."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._precision import float64_scope, to_float64
from ._chain import Chain
from ._mdp import MDP
from ._policies import Policy, action_probabilities

_MOST_STEPS = 4096
_NEGLIGIBLE = 1e-4


def default_steps(mdp: MDP, policy: Policy, gamma_t: bool = True) -> int:
    """The horizon, or enough that the weight of episodes still running is negligible."""
    with float64_scope():
        needed = int(_needed(*to_float64((mdp, policy)), np.bool_(gamma_t)))
    # Few different lengths, so that few are compiled.
    rounded = 1 << (needed - 1).bit_length()
    return min(rounded, mdp.horizon or rounded)


@eqx.filter_jit
def _needed(mdp: MDP, policy: Policy, gamma_t: np.bool_) -> Array:
    chain = Chain.of(mdp, action_probabilities(mdp, policy))
    weight = jnp.where(gamma_t, chain.mdp.discount, 1)

    def goes_on(carry: tuple[Array, Array, Array]) -> Any:
        steps, mass, has_paid = carry
        # However unlikely a distant reward is, it may be all that there is to learn from.
        pays = (steps + 1) * mass.sum() > _NEGLIGIBLE * jnp.minimum(has_paid, 1)
        return pays & (steps < _MOST_STEPS)

    rewards = jnp.sum(chain.policy * jnp.abs(chain.mdp.rewards), axis=1)
    shares = rewards / jnp.maximum(rewards.max(), jnp.finfo(rewards.dtype).tiny)

    def advance(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        steps, mass, has_paid = carry
        return steps + 1, chain.spread(mass) * weight, has_paid + mass @ shares

    start = jnp.asarray(chain.mdp.start)
    return jax.lax.while_loop(goes_on, advance, (jnp.array(0), start, jnp.zeros(())))[0]
