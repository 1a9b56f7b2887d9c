"""Training to the end, with records at log-spaced steps."""

import dataclasses
from collections.abc import Callable
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from .._errors import InputError
from .._input.validation import count, random_key
from .._network.parameters import join_parameters, split_parameters
from .loop import Rule, Step, descent_step, run_chunks
from .optimizers import Optimizer, checked_optimizer

Progress = Callable[[int, int], None]

STORED_STEPS = 64
MOST_STEPS = 10**8


def log_spaced(steps: int, stored: int = STORED_STEPS) -> Int[np.ndarray, " stored"]:
    """About `stored` step numbers, among them 0, 1 and the last."""
    if steps < stored:
        return np.arange(steps + 1)
    return np.unique([0, 1, steps, *np.geomspace(1, steps, stored - 1).round().astype(int)])


@final
class Recorder:
    """Keeps records at the wanted steps, and their maxima over all steps. A NaN stays a NaN."""

    def __init__(self, wanted: Int[np.ndarray, " stored"]):
        self._wanted = wanted
        self._kept: list[tuple[np.ndarray, PyTree]] = []
        self.maxima: PyTree = None

    def add(self, steps: Int[np.ndarray, " length"], records: PyTree[np.ndarray]) -> None:
        keep = np.isin(steps, self._wanted)
        if keep.any():
            self._kept.append(jax.tree.map(lambda leaf: leaf[keep], (steps, records)))
        with np.errstate(invalid="ignore"):
            maxima = jax.tree.map(lambda leaf: leaf.max(axis=0), records)
            self.maxima = (
                maxima if self.maxima is None else jax.tree.map(np.maximum, self.maxima, maxima)
            )

    def stored(self) -> tuple[Int[np.ndarray, " stored"], PyTree[np.ndarray]]:
        return jax.tree.map(lambda *parts: np.concatenate(parts), *self._kept)


@final
@dataclasses.dataclass(frozen=True, eq=False)
class TrainingRun:
    """A trained model, and what was recorded on the way. `train` returns it.

    **Attributes:**

    - `model`: the model after the last step.
    - `steps`: the numbers of the stored steps. 0 is the model before training, and the last step is
      always among them.
    - `losses`: the loss at each stored step.
    - `records`: what `record` returned, with a leading axis for the stored steps. It is `None`
      without `record`.
    - `maxima`: the largest value of each entry of the record, over every step, stored or not. It is
      shaped like one record.

    **Example:**

    ```python
    import jax.numpy as jnp
    import optax

    import jaxcond


    def loss(point, target):
        return jnp.sum((point - target) ** 2)


    run = jaxcond.train(jnp.zeros(1), loss, optax.sgd(0.25), steps=2, args=(1.0,), record=jnp.sum)
    print(run.steps.tolist(), run.losses.tolist())  # [0, 1, 2] [1.0, 0.25, 0.0625]
    print(run.records.tolist(), run.maxima)  # [0.0, 0.5, 0.75] 0.75
    ```
    """

    model: PyTree
    steps: Int[np.ndarray, " stored"]
    losses: Float[np.ndarray, " stored"]
    records: PyTree[np.ndarray]
    maxima: PyTree[np.ndarray]


def follow(
    rule: Rule,
    parameters: PyTree,
    optimizer: Optimizer,
    steps: int,
    *,
    state: PyTree = None,
    stored: int = STORED_STEPS,
    progress: Progress | None = None,
) -> tuple[PyTree, Recorder]:
    """Runs to the end, and gives the last parameters with what was recorded on the way."""
    steps = count("steps", steps, least=0, most=MOST_STEPS)
    recorder = Recorder(log_spaced(steps, count("stored", stored)))
    for chunk in run_chunks(rule, parameters, checked_optimizer(optimizer), steps, state=state):
        recorder.add(chunk.steps, chunk.records)
        parameters = chunk.parameters
        if progress is not None:
            progress(int(chunk.steps[-1]), steps)
    return parameters, recorder


@final
class _LossRule(eqx.Module):
    rest: PyTree
    loss: Callable[..., Float[Array, ""]]
    args: tuple
    record: Callable[[PyTree], PyTree] | None
    key: PRNGKeyArray | None

    def __call__(self, parameters: PyTree, state: None, step: Int[Array, ""]) -> Step:
        keys = () if self.key is None else (jax.random.fold_in(self.key, step),)

        def loss(parameters: PyTree) -> tuple[Array, PyTree]:
            model = join_parameters(parameters, self.rest)
            value = self.loss(model, *self.args, *keys)
            if jnp.shape(value) != ():
                raise InputError(f"`loss` must return a scalar, not shape {jnp.shape(value)}.")
            return value, None if self.record is None else self.record(model)

        return descent_step(loss, parameters)


def train(
    model: PyTree,
    loss: Callable[..., Float[Array, ""]],
    optimizer: Optimizer,
    *,
    steps: int,
    args: tuple = (),
    key: PRNGKeyArray | None = None,
    trainable: PyTree | None = None,
    record: Callable[[PyTree], PyTree] | None = None,
    stored: int = STORED_STEPS,
    progress: Progress | None = None,
) -> TrainingRun:
    """Trains a model with an optax optimizer, in the compiled loop that the checks use.

    Only a few steps are stored, so memory does not grow with `steps`. The run keeps the model's
    dtype, with matrix products at full precision. To reuse the compiled loop, pass the same `loss`
    and `optimizer` objects again.

    **Arguments:**

    - `model`: any pytree, such as an equinox module. Its inexact arrays are the parameters.
    - `loss`: `loss(model, *args)`, the scalar to minimise.
    - `optimizer`: any of optax's.
    - `steps`: the number of updates, from 0 to 10⁸.
    - `args`: a tuple of further arguments for `loss`, such as the data. By default there are none.
    - `key`: a JAX random key. If you give one, `loss` gets a fresh key at each step as its last
      argument.
    - `trainable`: an equinox filter spec that selects the parameters to train. By default all are
      trained.
    - `record`: `record(model)`, which returns any pytree of arrays to keep. By default only the
      loss is kept.
    - `stored`: about how many steps to store, 64 by default. They are log-spaced.
    - `progress`: called with the steps done and their total, after each compiled chunk of steps.

    **Returns:** a `TrainingRun`.

    **Example:**

    ```python
    import jax.numpy as jnp
    import optax

    import jaxcond


    def loss(point, target):
        return jnp.sum((point - target) ** 2)


    run = jaxcond.train(jnp.zeros(1), loss, optax.sgd(0.1), steps=100, args=(3.0,))
    print(f"{run.model[0]:.2f}")  # 3.00
    ```
    """
    parameters, rest = split_parameters(model, trainable)
    key = None if key is None else random_key(key)
    args = jax.tree.map(lambda leaf: jnp.asarray(leaf) if eqx.is_array(leaf) else leaf, args)
    rule = _LossRule(rest, loss, args, record, key)
    parameters, recorder = follow(
        rule, parameters, optimizer, steps, stored=stored, progress=progress
    )
    kept, (losses, records) = recorder.stored()
    return TrainingRun(join_parameters(parameters, rest), kept, losses, records, recorder.maxima[1])
