"""The one compiled optax loop."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend import core
from jaxtyping import Array, Float, Int, PyTree

from .._device.precision import Tree, full_products, is_floating
from .._device.sharding import device_count, parked, place, stacked
from .._jaxpr.compiling import LOOP_STEPS, filter_jit, repeated
from .._jaxpr.convolution import for_loops
from .optimizers import Optimizer, accepting_extras, blaming_optimizer

_STRETCH_STEPS = 256
_STRETCH_BYTES = 2**26


class Step(NamedTuple):
    """What a rule finds at one step. `extra` goes to optimizers that search along a line."""

    gradient: PyTree
    record: PyTree
    state: PyTree = None
    extra: Mapping[str, Any] = {}


# Maps the parameters, its own state and the step's number to a `Step`. Keep its arrays in an
# equinox module, so that new values do not compile the loop again.
Rule = Callable[[PyTree, PyTree, Int[Array, ""]], Step]


class Carry(NamedTuple):
    """Where a run stands. `state` is its rule's."""

    parameters: PyTree
    optimizer_state: PyTree
    state: PyTree


class Stretch(NamedTuple):
    """`updates` steps from number `first` on, in a run of `total` steps.

    `length` is the most records that it may hold.
    """

    first: int
    updates: int
    length: int
    is_last: bool
    total: int

    @property
    def steps(self) -> Int[np.ndarray, " steps"]:
        """Each is recorded before its update, and the run's end after the last one."""
        return np.arange(self.first, self.first + self.updates + self.is_last)

    def cut_at(self, steps: Int[np.ndarray, " cuts"]) -> list["Stretch"]:
        """In pieces, so that one begins at each of these steps that it holds."""
        starts = np.union1d([self.first], np.intersect1d(steps, self.steps)).tolist()
        ends = [*starts[1:], self.first + self.updates]
        return [
            self._replace(
                first=start, updates=end - start, is_last=self.is_last and start == starts[-1]
            )
            for start, end in zip(starts, ends, strict=True)
        ]


def stretch_length(record_bytes: int) -> int:
    """The steps whose records, of this size each, may be held at once."""
    return int(np.clip(_STRETCH_BYTES // max(record_bytes, 1), 1, _STRETCH_STEPS))


def stretches(steps: int, length: int) -> Iterator[Stretch]:
    for first in range(0, steps + 1, length):
        yield Stretch(first, min(length, steps - first), length, steps - first < length, steps)


@filter_jit
def _one_step(
    rule: Rule, optimizer: Optimizer, carry: Carry, number: Int[Array, ""]
) -> tuple[Carry, PyTree]:
    """Through `jit`, so that the loop reuses the trace that gave the shapes of its records."""

    @for_loops
    def advance() -> tuple[Carry, PyTree]:
        step = rule(carry.parameters, carry.state, number)
        moved = take_step(optimizer, step, carry.parameters, carry.optimizer_state)
        return Carry(*moved, step.state), step.record

    return advance()


def traced_step(
    rule: Rule, optimizer: Optimizer, carry: Carry
) -> tuple[core.ClosedJaxpr, PyTree[jax.ShapeDtypeStruct]]:
    """The program of one step, and the shapes of its record."""
    with full_products():
        trace: Any = eqx.filter_make_jaxpr(_one_step)
        program, (_, record), _ = trace(rule, optimizer, carry, np.zeros((), np.int32))
    return program, record


@filter_jit
def _initial_state(optimizer: Optimizer, parameters: PyTree) -> PyTree:
    with blaming_optimizer():
        return optimizer.init(parameters)


def take_step(
    optimizer: Optimizer, step: Step, parameters: PyTree, state: PyTree
) -> tuple[PyTree, PyTree]:
    """The next parameters and optimizer state. The state keeps its dtypes, as a loop needs."""
    with blaming_optimizer():
        updates, new_state = accepting_extras(optimizer).update(
            step.gradient, state, parameters, **step.extra
        )
        new_state = jax.tree.map(_typed_like, new_state, state)
        return optax.apply_updates(parameters, updates), new_state


def _typed_like(new: Any, old: Array) -> Array:
    return jnp.asarray(new, old.dtype) if is_floating(old) else new


def begin(optimizer: Optimizer, parameters: PyTree, state: PyTree = None) -> Carry:
    # A weak type would become a strong one in the first stretch, and compile the loop twice.
    return jax.tree.map(_strong, Carry(parameters, _initial_state(optimizer, parameters), state))


@filter_jit
def _advance(
    rule: Rule, optimizer: Optimizer, carry: Carry, first: np.int32, updates: np.int32, length: int
) -> tuple[Carry, PyTree]:
    def advance(index: Array, loop: tuple[Carry, PyTree]) -> tuple[Carry, PyTree]:
        carry, record = _one_step(rule, optimizer, loop[0], index + first)
        return carry, jax.tree.map(lambda all_, one: all_.at[index].set(one), loop[1], record)

    shapes = traced_step(rule, optimizer, carry)[1]
    blank = jax.tree.map(lambda leaf: jnp.zeros((length, *leaf.shape), leaf.dtype), shapes)
    # The number of updates is data, so one compilation serves every stretch of every run.
    return jax.lax.fori_loop(jnp.int32(0), updates, advance, (carry, blank))


@filter_jit
def _advance_each(rule: Rule, optimizer: Optimizer, carry: Carry, *span: Any) -> Any:
    return eqx.filter_vmap(lambda *own: _advance(own[0], optimizer, own[1], *span))(rule, carry)


def take_stretch(
    rule: Rule, optimizer: Optimizer, carry: Carry, stretch: Stretch, runs: int = 1
) -> tuple[Carry, PyTree[np.ndarray]]:
    """Where the run then stands, and its records. Several `runs` come from `side_by_side`."""
    advance, axis = (_advance, 0) if runs == 1 else (_advance_each, 1)

    def take(carry: Carry, first: int, updates: int) -> tuple[Carry, PyTree]:
        with full_products(), repeated((stretch.total + 1) / LOOP_STEPS):
            span = np.int32(first), np.int32(updates), stretch.length
            carry, records = advance(rule, optimizer, carry, *span)
        return carry, jax.tree.map(
            lambda leaf: np.split(np.asarray(leaf), [updates], axis)[0], records
        )

    carry, records = take(carry, stretch.first, stretch.updates)
    carry = carry if runs == 1 else place(carry)
    if stretch.is_last:
        # The last record follows the last update, so its own update is thrown away.
        _, last = take(carry, stretch.first + stretch.updates, 1)
        records = jax.tree.map(lambda *parts: np.concatenate(parts, axis), records, last)
    return carry, records


class Chunk(NamedTuple):
    """The records of one stretch, and the parameters after it."""

    steps: Int[np.ndarray, " steps"]
    records: PyTree[np.ndarray]
    parameters: PyTree


def run_chunks(
    rule: Rule,
    parameters: PyTree,
    optimizer: Optimizer,
    steps: int,
    *,
    state: PyTree = None,
    length: int | None = None,
) -> Iterator[Chunk]:
    """Takes `steps` updates, and yields the records of steps 0 to `steps`, `length` at a time."""
    carry = begin(optimizer, parameters, state)
    record = jax.tree.leaves(traced_step(rule, optimizer, carry)[1])
    length = length or stretch_length(sum(leaf.size * leaf.dtype.itemsize for leaf in record))
    for stretch in stretches(steps, length):
        carry, records = take_stretch(rule, optimizer, carry, stretch)
        yield Chunk(stretch.steps, records, carry.parameters)


def side_by_side(runs: Iterable[Tree], count: int) -> Tree:
    """Several runs of the same shapes as one batch over all devices. One alone stays as it is."""
    if count == 1:
        return next(iter(runs))
    # A generator's runs leave the first device one by one, as they are made.
    runs = [parked(run) for run in runs]
    return place(
        jax.tree.map(lambda *each: stacked(each) if eqx.is_array(each[0]) else each[0], *runs)
    )


def one_of_runs(tree: Tree, index: int, runs: int) -> Tree:
    if runs == 1:
        return tree
    # Through the host if it is sharded, or the part would stay bound to every device.
    return jax.tree.map(
        lambda leaf: (leaf if device_count() == 1 else np.asarray(leaf))[index], tree
    )


def _strong(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array) and not jax.typeof(leaf).weak_type:
        return leaf
    host = np.asarray(leaf)
    return jax.device_put(host.astype(jax.dtypes.canonicalize_dtype(host.dtype)))


def descent_step(
    loss: Callable[[PyTree], tuple[Float[Array, ""], PyTree]], parameters: PyTree
) -> Step:
    """The step for a function that returns a loss and a by-product, which are both recorded."""
    (value, by_product), gradient = jax.value_and_grad(loss, has_aux=True)(parameters)
    extra = {"value": value, "grad": gradient, "value_fn": lambda point: loss(point)[0]}
    return Step(gradient, (value, by_product), extra=extra)
