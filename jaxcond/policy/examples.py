"""Ready problems. Each gives an MDP and a policy to start from."""

import numpy as np
from jaxtyping import PRNGKeyArray

from .._device.memory import require_memory
from .._input.validation import count, host_generator, positive
from ._mdp import MDP
from ._policies import LinearPolicy, TabularPolicy


def _require_room(states: int, actions: int) -> None:
    what = f"An example with {states:,} states and {actions:,} actions"
    require_memory(48 * states**2 * actions, what, "Make it smaller.", on_host=True)


def _deterministic(next_states: list[list[int]], rewards: np.ndarray, discount: float) -> MDP:
    """Episodes start in the first state and end in the last."""
    states = np.eye(len(next_states))
    return MDP(states[next_states], rewards, states[0], discount, terminal=states[-1])


def _first_action(states: int, parameter_of_state: dict[int, int]) -> LinearPolicy:
    """Two actions. In the listed states the first has probability σ(θᵢ), starting from θ = 0."""
    size = max(parameter_of_state.values()) + 1
    features = np.zeros((states, 2, size))
    features[list(parameter_of_state), 0, list(parameter_of_state.values())] = 1
    return LinearPolicy(features, np.zeros(size))


def not_a_gradient(discount: float = 0.5) -> tuple[MDP, LinearPolicy]:
    """Two choices in a row, on which the update without γ^t is not the gradient of anything.

    The first action leads on from the first state, and pays 1 in the second. The other action ends
    the episode. Each of the two states has its own parameter (after Nota and Thomas 2020).

    **Arguments:**

    - `discount`: γ. The default is 0.5.

    **Returns:**

    The `MDP`, and a `LinearPolicy` that takes both actions equally often.

    **Example:**

    ```python
    from jaxcond import policy

    mdp, start = policy.examples.not_a_gradient()
    print(mdp.states, start.weights)  # 3 [0. 0.]
    ```
    """
    rewards = np.array([[0, 0], [1, 0], [0, 0]])
    mdp = _deterministic([[1, 2], [2, 2], [2, 2]], rewards, discount)
    return mdp, _first_action(3, {0: 0, 1: 1})


def wrong_direction(discount: float = 0.5) -> tuple[MDP, LinearPolicy]:
    """A problem with one parameter, which the update without γ^t moves downhill.

    In the first state, the first action pays 1. In the second state, it pays 100 seven steps later,
    and the other action pays 2 at once. Both states share the parameter (after Nota and Thomas
    2020).

    **Arguments:**

    - `discount`: γ. At the default, 0.5, the two updates have opposite signs.

    **Returns:**

    The `MDP`, and a `LinearPolicy` that takes both actions equally often.

    **Example:**

    ```python
    from jaxcond import policy

    mdp, start = policy.examples.wrong_direction()
    print(mdp.states, start.weights)  # 10 [0.]
    ```
    """
    rewards = np.zeros((10, 2))
    rewards[0, 0], rewards[1, 1], rewards[8] = 1, 2, 100
    moves = [[1, 1], [2, 9], *([min(state + 1, 9)] * 2 for state in range(2, 10))]
    return _deterministic(moves, rewards, discount), _first_action(10, {0: 0, 1: 0})


def short_corridor(discount: float = 1.0) -> tuple[MDP, LinearPolicy]:
    """A corridor of three states that look alike, in which the best policy is random.

    Each step costs 1. The actions are "right" and "left", but the middle state reverses them. One
    parameter θ gives "right" the probability σ(θ). This is example 13.1 of Sutton and Barto (2018).

    **Arguments:**

    - `discount`: γ. The default is 1.

    **Returns:**

    The `MDP`, whose fourth state is the goal, and a `LinearPolicy` with θ = 0.

    **Example:**

    ```python
    from jaxcond import policy

    mdp, start = policy.examples.short_corridor()
    print(mdp.states, start.weights)  # 4 [0.]
    ```
    """
    mdp = _deterministic([[1, 0], [0, 2], [3, 1], [3, 3]], -np.ones((4, 2)), discount)
    return mdp, _first_action(4, {0: 0, 1: 0, 2: 0})


def gridworld(
    discount: float = 0.9, *, size: int = 4, slip: float = 0.1
) -> tuple[MDP, TabularPolicy]:
    """A square grid, to be crossed from one corner to the opposite one, which pays 1.

    **Arguments:**

    - `discount`: γ. The default is 0.9.
    - `size`: the number of cells along a side. The default is 4.
    - `slip`: the probability that a move goes in a random direction. The default is 0.1.

    **Returns:**

    The `MDP`, and a `TabularPolicy` that takes its four actions equally often.

    **Example:**

    ```python
    from jaxcond import policy

    mdp, start = policy.examples.gridworld(size=3)
    print(mdp.states, mdp.actions)  # 9 4
    ```
    """
    size = count("size", size, least=2, most=10**6)
    slip = positive("slip", slip, or_zero=True, below=1)
    _require_room(size**2, 4)
    cells = np.indices((size, size)).reshape(2, -1, 1)
    rows, columns = np.clip(cells + np.array([[[0, 1, 0, -1]], [[-1, 0, 1, 0]]]), 0, size - 1)
    states = np.eye(size**2)
    intended = states[rows * size + columns]
    transitions = (1 - slip) * intended + slip * intended.mean(axis=1, keepdims=True)
    rewards = np.broadcast_to(states[-1], transitions.shape)
    mdp = MDP(transitions, rewards, states[0], discount, terminal=states[-1])
    return mdp, TabularPolicy(np.zeros((size**2, 4)))


def random_mdp(
    discount: float = 0.9,
    *,
    states: int = 6,
    actions: int = 3,
    stop: float = 0.2,
    key: PRNGKeyArray,
) -> tuple[MDP, TabularPolicy]:
    """A problem with random transitions and rewards, which has no symmetry to hide a bug.

    **Arguments:**

    - `discount`: γ. The default is 0.9.
    - `states`: the number of states, of which the last is terminal. The default is 6.
    - `actions`: the number of actions. The default is 3.
    - `stop`: the probability that a step ends the episode. The default is 0.2.
    - `key`: the random key.

    **Returns:**

    The `MDP`, and a `TabularPolicy` with standard normal logits.

    **Example:**

    ```python
    import jax
    from jaxcond import policy

    mdp, start = policy.examples.random_mdp(key=jax.random.key(0))
    print(start.logits.shape)  # (6, 3)
    ```
    """
    states = count("states", states, least=2, most=10**9)
    actions = count("actions", actions, most=10**9)
    stop, generator = positive("stop", stop, or_zero=True, below=1), host_generator(key)
    _require_room(states, actions)
    onward = generator.dirichlet(np.full(states - 1, 0.5), (states, actions))
    transitions = np.dstack([(1 - stop) * onward, np.full((states, actions), stop)])
    first, last = np.eye(states)[[0, -1]]
    mdp = MDP(transitions, generator.normal(size=(states, actions)), first, discount, terminal=last)
    return mdp, TabularPolicy(generator.normal(size=(states, actions)))
