"""A few real steps of one network, with what happens at each use of a parameter.

A network's random first outputs fade as it widens, which changes its gradients and would bias every
exponent. Sizes are therefore measured in a run that fits f − f(0) to the targets. The same compiled
program makes the plain run too, from which the losses and outputs come.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from .._device.precision import full_products
from .._jaxpr.compiling import filter_jit
from .._network.network import Network
from .._network.room import data_bytes, model_bytes
from .._network.task import Task
from .._training.grid import AbstractExperiment
from .._training.loop import Step, begin, descent_step, stretches, take_stretch
from .._training.networks import Networks
from .._training.optimizers import at_width
from .._training.train import Progress
from ._family import shapes_of
from ._sites import Scope, scope_of
from ._sizes import LogitSizes, Sizes, Use, logit_sizes, sizes_of
from ._taps import Reading, blank, read_taps

_PROBED_EXAMPLES = 32
# A loss that has risen by this many times its first value has diverged.
RUNAWAY = 1e4


class Curves(NamedTuple):
    """At each step from 0 on: the loss, and the outputs on the probed examples."""

    losses: Float[np.ndarray, " steps"]
    outputs: Float[np.ndarray, "steps entries"]

    @property
    def has_diverged(self) -> bool:
        with np.errstate(invalid="ignore"):
            is_low = self.losses - self.losses[0] <= RUNAWAY * abs(self.losses[0])
        return not (is_low.all() and np.isfinite(self.outputs).all())


class Run(NamedTuple):
    """`doubled` are the sizes under twice the loss, which only one run of a check measures."""

    plain: Curves
    centred: Curves
    sizes: dict[Use, Sizes]
    logits: dict[tuple[str, ...], LogitSizes]
    doubled: dict[Use, Sizes] | None
    dtype: Any

    @property
    def has_diverged(self) -> bool:
        return self.plain.has_diverged or self.centred.has_diverged


@final
class _Rule(eqx.Module):
    """Its state is the parameters of the step before, whose activations each update met."""

    task: Task
    initial: PyTree
    probed: Int[Array, " probed"]
    offsets: Array
    loss_scale: Float[np.ndarray, ""]
    is_measured: np.ndarray
    scope: Scope = eqx.field(static=True)

    def __call__(self, parameters: PyTree, previous: PyTree, step: Int[Array, ""]) -> Step:
        task, rows = self.task, self.task.objective.rows(step)

        def loss(parameters: PyTree) -> tuple[Array, Array]:
            outputs = task.network.at(parameters).on_batch(task.x[rows])
            return self._loss(outputs - self.offsets[rows], task.objective.y[rows]), outputs

        found = descent_step(loss, parameters)
        value, outputs = found.record
        if task.objective.batch_size is None:
            outputs = outputs[self.probed]
        else:
            outputs = task.network.at(parameters).on_batch(task.x[self.probed])
        places = len(self.scope.all_sites()) + len(self.scope.all_logits())
        readings = jax.lax.cond(
            self.is_measured & (step > 0),
            lambda: _readings(self, previous, parameters),
            lambda: blank(jax.tree.leaves(parameters), places),
        )
        return found._replace(record=(value, outputs.ravel(), readings), state=parameters)

    def _loss(self, outputs: Array, targets: Array) -> Array:
        value = self.task.objective.loss(outputs, targets)
        return value * jnp.asarray(self.loss_scale, value.dtype)

    def readings(self, previous: PyTree, parameters: PyTree) -> Reading:
        def loss(outputs: Array) -> Array:
            # On all rows, since a loss may weigh each in its own way.
            changes = (
                jnp.zeros_like(self.offsets)
                .at[self.probed]
                .set(outputs - self.offsets[self.probed])
            )
            return self._loss(changes, self.task.objective.y)

        changes = jax.tree.map(jnp.subtract, parameters, self.initial)
        others = [
            *jax.tree.leaves(eqx.filter(self.task.network, eqx.is_array)),
            self.task.x[self.probed],
        ]
        return read_taps(
            self.scope, jax.tree.leaves(previous), jax.tree.leaves(changes), others, jax.grad(loss)
        )


# One trace for each width, whatever the optimizer.
_readings = filter_jit(_Rule.readings)


@filter_jit
def _outputs(network: Network, x: Array) -> Array:
    return network.on_batch(x)


@final
class Measurement(AbstractExperiment[Run]):
    def __init__(self, networks: Networks, optimizer: Any, steps: int, narrowest: int):
        self._networks, self._steps, self._narrowest = networks, steps, narrowest
        # One optimizer for each width, so that its seeds share their compiled program.
        self._optimizer_at = functools.cache(functools.partial(at_width, optimizer))

    def task(self, width: int, seed: int) -> Task:
        return self._networks.task(width, seed)

    def bytes_needed(self, width: int) -> int:
        task = self.task(width, 0)
        return 2 * model_bytes(task.network) + data_bytes(task.network, task.x, len(task.x), 1)

    def run(
        self, width: int, tasks: Mapping[int, Task], size: int, progress: Progress | None
    ) -> Iterator[Run]:
        for done, (seed, task) in enumerate(tasks.items(), 1):
            yield self._run(width, task, doubles=(width, seed) == (self._narrowest, 0))
            if progress:
                progress(done, len(tasks))

    def _run(self, width: int, task: Task, *, doubles: bool) -> Run:
        initial, paths = task.network.parameters, list(shapes_of(task.network))
        probed = (
            np.random.default_rng(0).permutation(len(task.x))[:_PROBED_EXAMPLES].astype(np.int32)
        )
        bare = dataclasses.replace(task, network=task.network.at(None))
        with full_products():
            example = jax.ShapeDtypeStruct((len(probed), *task.x.shape[1:]), task.x.dtype)
            scope, optimizer = scope_of(task.network, example), self._optimizer_at(width)
            start = np.asarray(_outputs(task.network, task.x))
        carry, (whole,) = (
            begin(optimizer, initial, initial),
            stretches(self._steps, self._steps + 1),
        )

        def train(
            offsets: np.ndarray, loss_scale: float, is_measured: bool
        ) -> tuple[Curves, Reading]:
            rule = _Rule(
                bare,
                initial,
                jax.device_put(probed),
                jax.device_put(offsets),
                np.asarray(loss_scale, np.float32),
                np.asarray(is_measured),
                scope,
            )
            _, records = take_stretch(rule, optimizer, carry, whole)
            losses, outputs, readings = jax.tree.map(
                lambda leaf: np.asarray(leaf, np.float64), records
            )
            return Curves(losses, outputs), jax.tree.map(lambda leaf: leaf[1:], readings)

        centred, readings = train(start, 1.0, True)
        return Run(
            plain=train(np.zeros_like(start), 1.0, False)[0],
            centred=centred,
            sizes=sizes_of(scope, readings, paths),
            logits=logit_sizes(scope, readings, paths),
            doubled=sizes_of(scope, train(start, 2.0, True)[1], paths) if doubles else None,
            dtype=start.dtype,
        )
