import dataclasses
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from .._device.precision import on_device
from .._errors import InputError
from .._input.validation import count, random_key
from .._jaxpr.compiling import repeated
from .._network.parameters import join_parameters, split_parameters
from .._training.loop import Step
from .._training.optimizers import Optimizer
from .._training.train import Progress, follow
from ._episode_length import default_length, probabilities_of
from ._estimators import Estimator, Reinforce, SampledUpdate
from ._exact import Flag, evaluate, objective_and_update, require_finite
from ._mdp import MDP, MOST_STEPS, checked_mdp
from ._policies import Policy

MOST_UPDATES = 10**8


@final
@dataclasses.dataclass(frozen=True, eq=False)
class PolicyRun:
    """The trained policy, and the true J at the stored `steps`."""

    policy: Policy
    steps: Int[np.ndarray, " stored"]
    objectives: Float[np.ndarray, " stored"]


@final
class _Ascent(eqx.Module):
    mdp: MDP
    rest: PyTree
    gamma_t: Flag
    sampled: SampledUpdate | None
    key: PRNGKeyArray | None

    def __call__(self, parameters: PyTree, state: None, step: Int[Array, ""]) -> Step:
        def loss(parameters: PyTree) -> Array:
            return -evaluate(self.mdp, join_parameters(parameters, self.rest))[0]

        if self.sampled is None or self.key is None:
            total, update, faults = objective_and_update(
                self.mdp, parameters, self.rest, self.gamma_t
            )
        else:
            total, _, faults = evaluate(self.mdp, join_parameters(parameters, self.rest))
            sampled = dataclasses.replace(self.sampled, parameters=parameters)
            update = sampled(jax.random.fold_in(self.key, step))
        gradient = jax.tree.map(jnp.negative, update)
        extra = {"value": -total, "grad": gradient, "value_fn": loss}
        return Step(gradient, (total, faults), extra=extra)


@repeated()
def train(
    mdp: MDP,
    policy: Policy,
    optimizer: Optimizer,
    *,
    steps: int,
    gamma_t: bool = True,
    episodes: int | None = None,
    episode_steps: int | None = None,
    estimator: Estimator | None = None,
    key: PRNGKeyArray | None = None,
    trainable: PyTree | None = None,
    progress: Progress | None = None,
) -> PolicyRun:
    """Ascends with an optax optimizer for `steps` updates, and records the true J.

    Updates are exact unless `episodes` gives a batch size. Then they come from `reinforce`, or from
    `estimator(policy, episodes, key)`, on episodes of `episode_steps` steps. By default that is at
    least 256, and enough for the starting policy.
    """
    parameters, rest = on_device(split_parameters(policy, trainable))
    mdp, sampled = checked_mdp(mdp), None
    steps = count("steps", steps, least=0, most=MOST_UPDATES)
    if episodes is None:
        if estimator is not None:
            raise InputError("An `estimator` needs `episodes`, the number in each batch.")
    else:
        key = random_key(key)
        if episode_steps is None:
            # Episodes often grow longer as a policy learns.
            start = probabilities_of(mdp, policy)
            length = default_length(mdp, start, None if estimator else bool(gamma_t))
            episode_steps = max(length.steps, min(256, mdp.horizon or 256))
        own = Reinforce(mdp.discount, np.bool_(gamma_t), trainable)
        sizes = count("episodes", episodes), count("episode_steps", episode_steps, most=MOST_STEPS)
        sampled = SampledUpdate(mdp, None, rest, estimator or own, *sizes)
    rule = _Ascent(on_device(mdp), rest, np.bool_(gamma_t), sampled, key)
    # No step is taken yet. This loop is the one that trains, so it compiles only once.
    with repeated(steps + 1):
        _, (_, faults) = follow(rule, parameters, optimizer, 0)[1].stored()
    require_finite(jax.tree.map(lambda leaf: leaf[0], faults))
    parameters, recorder = follow(rule, parameters, optimizer, steps, progress=progress)
    stored, (objectives, _) = recorder.stored()
    return PolicyRun(join_parameters(parameters, rest), stored, objectives)
