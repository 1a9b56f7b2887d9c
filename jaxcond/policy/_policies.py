"""Policies: a state's index in, the logits of its actions out."""

from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from .._device.precision import AnyArray, is_concrete, working_dtype
from .._errors import InputError
from .._input.validation import count, floating_array, real_array
from .._jaxpr.closures import Detached
from .._network.parameters import FixedArray
from ..nn import MLP
from ._mdp import MDP

# In a `Simulator`, it takes the state itself, and may return a mean and a log deviation.
Policy = Callable[[Any], Any]


def _features(value: Any, axes: tuple[str, ...]) -> FixedArray:
    array = np.asarray(real_array("features", value), np.float64)
    if array.ndim != len(axes):
        raise InputError(f"`features` must have shape [{', '.join(axes)}], not {array.shape}.")
    return FixedArray.of(array)


def _row(features: FixedArray, state: Int[Array, ""], dtype: Any) -> Array:
    return jnp.asarray(features.array, jax.dtypes.canonicalize_dtype(dtype))[state]


@final
class TabularPolicy(eqx.Module):
    """A policy with one parameter for each state and action.

    Called with a state's index, it returns that state's logits. Their softmax gives the
    probabilities of the actions.

    **Arguments:**

    - `logits`: the parameters, shape (states, actions). A logit of −∞ masks its action.

    **Attributes:**

    - `logits`: the parameters.
    - `states`: the number of states.

    **Example:**

    ```python
    from jaxcond import policy

    actor = policy.TabularPolicy([[0.0, 1.0], [2.0, 0.0], [0.0, 0.0]])
    print(actor(1))  # [2. 0.]
    ```
    """

    logits: Float[AnyArray, "states actions"]

    def __init__(self, logits: Float[ArrayLike, "states actions"]):
        self.logits = floating_array("logits", logits, finite=False)
        if self.logits.ndim != 2:
            raise InputError(
                f"`logits` must have shape [states, actions], not {self.logits.shape}."
            )

    @property
    def states(self) -> int:
        return self.logits.shape[0]

    def __call__(self, state: Int[Array, ""]) -> Float[Array, " actions"]:
        return jnp.asarray(self.logits)[state]


@final
class LinearPolicy(eqx.Module):
    """A policy whose logits are `features[state] @ weights`, so that states share parameters.

    **Arguments:**

    - `features`: a fixed vector for each state and action, shape (states, actions, size).
    - `weights`: the parameters, shape (size,).

    **Attributes:**

    - `weights`: the parameters.
    - `states`: the number of states.
    - `features`: internal. It keeps the features out of the parameters.

    **Example:**

    ```python
    from jaxcond import policy

    # In all three states, one weight is the logit of the first action.
    actor = policy.LinearPolicy([[[1.0], [0.0]]] * 3, weights=[2.0])
    print(actor(1))  # [2. 0.]
    ```
    """

    weights: Float[AnyArray, " size"]
    features: FixedArray = eqx.field(static=True)

    def __init__(
        self, features: Float[ArrayLike, "states actions size"], weights: Float[ArrayLike, " size"]
    ):
        self.features = _features(features, ("states", "actions", "size"))
        self.weights = floating_array("weights", weights)
        if self.weights.shape != self.features.shape[2:]:
            raise InputError(
                f"`weights` must have shape {self.features.shape[2:]}, not {self.weights.shape}."
            )

    @property
    def states(self) -> int:
        return self.features.shape[0]

    def __call__(self, state: Int[Array, ""]) -> Float[Array, " actions"]:
        return _row(self.features, state, self.weights.dtype) @ self.weights


@final
class MLPPolicy(eqx.Module):
    """A policy whose logits come from a small neural network on each state's features.

    **Arguments:**

    - `features`: a fixed vector for each state, shape (states, size). Give the number of states
      instead for one-hot features.
    - `actions`: the number of actions.
    - `width`: the units in each hidden layer. The default is 32.
    - `depth`: the number of hidden layers. The default is 1.
    - `activation`: a name or a function, as for `nn.MLP`. The default is `"tanh"`.
    - `key`: the random key for the weights.

    **Attributes:**

    - `network`: the `nn.MLP`, which holds the parameters.
    - `states`: the number of states.
    - `features`: internal. It keeps the features out of the parameters.

    **Example:**

    ```python
    import jax
    from jaxcond import policy

    actor = policy.MLPPolicy(3, actions=2, width=8, key=jax.random.key(0))
    print(actor(1).shape)  # (2,)
    ```
    """

    network: MLP
    features: FixedArray | None = eqx.field(static=True)
    states: int = eqx.field(static=True)

    def __init__(
        self,
        features: int | Float[ArrayLike, "states size"],
        actions: int,
        width: int = 32,
        depth: int = 1,
        *,
        activation: str | Callable[[Array], Array] = "tanh",
        key: PRNGKeyArray,
    ):
        if np.ndim(features) == 0:
            self.features, self.states = None, count("features", features)
            size = self.states
        else:
            self.features = _features(features, ("states", "size"))
            self.states, size = self.features.shape
        self.network = MLP(
            size,
            count("actions", actions),
            width,
            depth,
            activation=activation,
            w_std=1.0,
            parameterization="standard",
            key=key,
        )

    def __call__(self, state: Int[Array, ""]) -> Float[Array, " actions"]:
        dtype = jax.tree.leaves(self.network)[0].dtype
        if self.features is None:
            return self.network(jax.nn.one_hot(state, self.states, dtype=dtype))
        return self.network(_row(self.features, state, dtype))


def logits_at(policy: Policy, states: Int[Array, " n"]) -> Float[Array, "n actions"]:
    try:
        logits = jax.vmap(Detached(policy))(states)
    except (TypeError, IndexError) as error:
        raise InputError(
            "`policy` must map a state's index, a traced integer, to logits. Index JAX arrays with "
            f"it, and branch with `jnp.where`. {str(error).splitlines()[0]}"
        ) from error
    if not eqx.is_array(logits) or logits.ndim != 2:
        raise InputError(
            "`policy` must return one vector of logits, with an entry for each action."
        )
    return logits


def action_probabilities(mdp: MDP, policy: Policy) -> Float[Array, "states actions"]:
    # JAX would clamp a state beyond a table's last row without a word.
    if isinstance(policy, TabularPolicy | LinearPolicy | MLPPolicy) and policy.states != mdp.states:
        raise InputError(f"`policy` covers {policy.states} states, but the MDP has {mdp.states}.")
    logits = logits_at(policy, jnp.arange(mdp.states, dtype=jnp.int32))
    if logits.shape[1] != mdp.actions:
        raise InputError(
            f"`policy` gives {logits.shape[1]} logits, but the MDP has {mdp.actions} actions."
        )
    logits = logits.astype(working_dtype(logits))
    return jax.nn.softmax(jnp.where(mdp.terminal[:, None], 0, limited(logits)))


def limited(logits: Float[Array, "n actions"]) -> Float[Array, "n actions"]:
    """A logit of +∞ takes all the probability."""
    is_certain = jnp.isposinf(logits)
    return jnp.where(
        is_certain.any(axis=1, keepdims=True), jnp.where(is_certain, 0, -jnp.inf), logits
    )


def undefined_states(probabilities: Float[Array, "states actions"]) -> Bool[Array, " states"]:
    return jnp.isnan(probabilities).any(axis=1)


def require_defined(undefined: Bool[Array, " states"]) -> None:
    if is_concrete(undefined) and np.any(np.asarray(undefined)):
        raise InputError(
            f"In state {np.argmax(np.asarray(undefined))}, the policy's logits are NaN or all −∞."
        )
