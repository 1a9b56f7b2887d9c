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
    """The result of `policy.train`.

    **Attributes:**

    - `policy`: the policy after the last update.
    - `steps`: the steps at which J was stored, shape (stored,). The first is 0, and the last is the
      end of the run.
    - `objectives`: the exact J at those steps, shape (stored,).

    **Example:**

    ```python
    import optax
    from jaxcond import policy

    mdp, start = policy.examples.not_a_gradient()
    run = policy.train(mdp, start, optax.sgd(1.0), steps=20)
    print(f"{run.objectives[0]:.3f} at step {run.steps[0]}")  # 0.125 at step 0
    ```
    """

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
    """Trains a policy by gradient ascent, and records the exact objective J on the way.

    Updates are exact unless you give `episodes`. Then each is estimated from a fresh batch.

    **Arguments:**

    - `mdp`: an `MDP`.
    - `policy`: the policy to start from.
    - `optimizer`: any of optax's. It gets the negated update, so that it raises J.
    - `steps`: the number of updates.
    - `gamma_t`: whether step t of an episode is weighted by γ^t. The default is `True`. It is
      ignored if you give an `estimator`.
    - `episodes`: the number of episodes in each batch. By default nothing is sampled.
    - `episode_steps`: the step at which those episodes are cut. By default it is enough for the
      starting policy, and at least 256 unless the horizon is shorter.
    - `estimator`: your own update, `estimator(policy, episodes, key)`, as for `check`. It needs
      `episodes`. The default is `reinforce`.
    - `key`: the random key, which is required with `episodes`.
    - `trainable`: an equinox filter spec that selects the policy's parameters. By default, all its
      inexact arrays.
    - `progress`: a function that is called with the steps done and their total.

    **Returns:**

    A `PolicyRun`.

    **Example:**

    ```python
    import optax
    from jaxcond import policy

    mdp, start = policy.examples.not_a_gradient()
    run = policy.train(mdp, start, optax.sgd(1.0), steps=20)
    print(run.objectives[-1] > run.objectives[0])  # True
    ```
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
