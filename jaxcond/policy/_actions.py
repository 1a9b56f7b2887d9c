"""What a policy returns in one state: logits, or a Gaussian's mean and log deviation."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from .._device.precision import working_dtype
from .._errors import InputError
from .._jaxpr.closures import Detached
from ._policies import Policy, limited


class Gaussian(NamedTuple):
    mean: Float[Array, "*action"]
    log_deviation: Float[Array, "*action"]


Choice = Float[Array, " actions"] | Gaussian


def choice_in(policy: Policy, state: PyTree) -> Choice:
    try:
        output = Detached(policy)(state)
    except (TypeError, IndexError) as error:
        raise InputError(
            f"`policy` must take one traced state, {eqx.tree_pformat(state)}. Index JAX arrays "
            f"with it, and branch with `jnp.where`. {str(error).splitlines()[0]}"
        ) from error
    if eqx.is_array(output) and output.ndim == 1:
        return output.astype(working_dtype(output))
    if not (isinstance(output, tuple) and len(output) == 2 and all(map(eqx.is_array_like, output))):
        raise InputError(
            "`policy` must return one vector of logits, with an entry for each action, or a tuple "
            f"(mean, log deviation), not {eqx.tree_pformat(output)}."
        )
    mean, log_deviation = map(jnp.asarray, output)
    if log_deviation.size == 1:
        log_deviation = jnp.broadcast_to(log_deviation.reshape(()), mean.shape)
    if log_deviation.shape != mean.shape:
        raise InputError(
            f"The policy's log deviation must be one number or shaped like its mean, {mean.shape}, "
            f"not {log_deviation.shape}."
        )
    dtype = working_dtype(mean)
    return Gaussian(mean.astype(dtype), log_deviation.astype(dtype))


def draw_action(choice: Choice, key: PRNGKeyArray) -> tuple[Array, Bool[Array, ""]]:
    """An action, and whether the choice is no distribution."""
    if isinstance(choice, Gaussian):
        noise = jax.random.normal(key, choice.mean.shape, choice.mean.dtype)
        action = choice.mean + jnp.exp(choice.log_deviation) * noise
        return action, jnp.isnan(action).any()
    logits = limited(choice[None])[0]
    is_undefined = jnp.isnan(logits).any() | jnp.isneginf(logits).all()
    return jax.random.categorical(key, logits).astype(jnp.int32), is_undefined


def log_densities(choices: Choice, actions: Array, mask: Bool[Array, " n"]) -> Float[Array, " n"]:
    """Of a batch of actions, up to a constant. A masked step gives 0."""
    if isinstance(choices, Gaussian):
        if actions.shape != choices.mean.shape:
            raise InputError(
                f"The policy's mean has shape {choices.mean.shape[1:]}, but the episodes' actions "
                f"have shape {actions.shape[1:]}."
            )
        actions = actions.astype(choices.mean.dtype)
        scaled = (actions - choices.mean) * jnp.exp(-choices.log_deviation)
        terms = -(scaled**2) / 2 - choices.log_deviation
        return jnp.where(mask, terms.reshape(len(mask), -1).sum(axis=1), 0)
    if actions.ndim != 1:
        raise InputError("The policy gives logits, so each of the episodes' actions is an integer.")
    table = jax.nn.log_softmax(jnp.where(mask[:, None], limited(choices), 0))
    taken = mask[:, None] & (actions[:, None] == jnp.arange(table.shape[1])[None])
    return jnp.where(taken, table, 0).sum(axis=1)
