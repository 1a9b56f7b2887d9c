"""A model's infinite-width kernels, as read from its code and its arrays."""

import collections
import contextlib
import weakref
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ..._device.precision import is_concrete, is_floating
from ..._errors import InputError
from ..._jaxpr.compiling import filter_jit
from ..._network.network import Network
from ..._network.parameters import ComplexParts
from .graph.algebra import add, parts_of
from .graph.bending import few_inputs_taken_as_gaussian
from .graph.plain import Input, NoRule, Plain
from .graph.signals import Activation, Atom, Flattened, Level, Node, Sum, Take, Weights
from .laws import declared_laws
from .reading.marks import mark_all, mark_registered, registered_layers
from .reading.reader import Reader
from .reading.values import Parameter, Signal, Source, Value, type_of
from .registry import REGISTERED
from .schedule import Schedule, schedule_of

_REMEMBERED = 16
# A layer of at most this many units is not wide beside one that has this many times more.
_BOTTLENECK, _WIDER = 4, 16


class Reading(NamedTuple):
    """The steps that compute the kernels, their `numbers`, and what a check should know of them.

    - `poison`: NaN if traced weights contradict what had to be assumed of them, and else 0.
    - `caveat`: why the kernel is not the limit of one network's kernel for each output.
    - `off_law`: a sentence on the first array that does not follow its layer's initial law.
    - `uniform_inputs`: the fan-in of a first layer whose output is only roughly Gaussian.
    """

    schedule: Schedule
    numbers: list
    poison: Any
    caveat: str | None
    off_law: str | None
    uniform_inputs: int | None

    def has_kernels_of(self, other: "Reading") -> bool:
        """For two readings of concrete weights."""
        own, others = jax.tree.leaves(self.numbers), jax.tree.leaves(other.numbers)
        return self.schedule == other.schedule and all(map(np.array_equal, own, others))


_readings: collections.OrderedDict[Any, tuple[Reading, list[weakref.ref]]] = (
    collections.OrderedDict()
)


def read_model(network: Network, x: Any, dtype: Any = np.float32) -> Reading:
    """For examples like those of `x`. Floating arrays are traced in `dtype` if that is wider."""
    if network.is_batched:
        raise InputError(
            "There is no infinite-width rule for a model that takes whole batches, whose examples "
            "may interact."
        )

    def one_example(array: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(array.shape[1:], _traced_dtype(array, dtype))

    example = jax.tree.map(one_example, x if network.table is None else network.table.examples)
    leaves, structure = jax.tree.flatten((network.parameters, network.rest, network.apply, example))
    arrays = [leaf for leaf in leaves if eqx.is_array(leaf)]
    # JAX's arrays never change, so the same ones have the same laws.
    if not all(isinstance(array, jax.Array) for array in arrays) or not is_concrete(arrays):
        return _read(network, x, example, dtype)
    setting = np.dtype(dtype), jnp.result_type(float), tuple(REGISTERED.items())
    key = structure, tuple(id(leaf) if eqx.is_array(leaf) else leaf for leaf in leaves), setting
    if key in _readings:
        _readings.move_to_end(key)
    if key not in _readings or any(reference() is None for reference in _readings[key][1]):
        _readings[key] = _read(network, x, example, dtype), list(map(weakref.ref, arrays))
        if len(_readings) > _REMEMBERED:
            _readings.popitem(last=False)
    return _readings[key][0]


def _traced_dtype(array: Any, dtype: Any) -> Any:
    own: Any = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    return jnp.promote_types(own, dtype) if is_floating(array) else own


@filter_jit
def _call(model: PyTree, apply: Any, example: PyTree) -> Any:
    return Network(*eqx.partition(model, eqx.is_array), apply)(example)


def _read(network: Network, x: Any, example: PyTree, dtype: Any) -> Reading:
    halves = network.parameters, network.rest
    if any(
        isinstance(node, ComplexParts)
        for node in jax.tree.leaves(halves, lambda n: isinstance(n, ComplexParts))
    ):
        raise InputError("There is no infinite-width rule for complex weights.")
    model = network.model()
    is_trained = eqx.combine(
        *(
            jax.tree.map(lambda _, flag=flag: flag, half)
            for half, flag in zip(halves, (True, False), strict=True)
        )
    )
    values: list[Value] = []
    described = zip(
        jax.tree.leaves_with_path(model),
        jax.tree.leaves(is_trained),
        declared_laws(model),
        strict=True,
    )
    for (path, leaf), trained, law in described:
        if is_floating(leaf):
            source = Source(f"model{jax.tree_util.keystr(path)}", leaf, law)
            values.append(Parameter.of(source, _traced_dtype(leaf, dtype), trained))
        elif eqx.is_array(leaf):
            values.append(Plain.constant(leaf))
    arrays = enumerate(jax.tree.leaves(example))
    inputs = [Plain(leaf.shape, leaf.dtype, Input(number)) for number, leaf in arrays]

    def attempt(traced: Any) -> Reading | str:
        reader = Reader(registered_layers(model, is_trained))
        try:
            return _reading(reader, reader.run(traced, [*values, *inputs]), len(inputs))
        except NoRule as error:
            return reader.explain(error)

    try:
        traced = _traced(mark_registered(model), network.apply, example, values)
    except Exception as error:
        network.output_shape("x", x)
        raise InputError(
            f"The model runs in its own dtype, but not in {np.dtype(dtype)}: "
            f"{str(error).rstrip('.')}. Give the examples the model's dtype."
        ) from error
    if isinstance(found := attempt(traced), Reading):
        return found
    # Once more with every layer marked, for a message that names it. Not every layer can be.
    with contextlib.suppress(Exception):
        named = attempt(_traced(mark_all(model), network.apply, example, values))
        found = named if isinstance(named, str) else found
    raise InputError(found)


def _traced(model: PyTree, apply: Any, example: PyTree, values: list[Value]) -> Any:
    arrays, rest = eqx.partition(model, eqx.is_array)
    structure = jax.tree.structure(arrays)

    def call(leaves: list, example: PyTree) -> Any:
        return _call(eqx.combine(structure.unflatten(leaves), rest), apply, example)

    return jax.make_jaxpr(call)(list(map(type_of, values)), example)


def _reading(reader: Reader, results: list[Value], arrays: int) -> Reading:
    if len(results) != 1:
        raise InputError("The model must return one array. Pick it with `apply`.")
    (output,) = results
    if not isinstance(output, Signal):
        raise InputError(
            "There is no infinite-width rule for a model whose output is not a sum of many units "
            "times random weights of mean 0."
        )
    _require_wide_layers(reader)
    parts = [
        (_without_offsets(node), width)
        for node, width in parts_of(output.node, output.layout.width)
    ]
    schedule, numbers = schedule_of(_mean_kernel(parts), arrays)
    misfit = next((use for use in reader.uses if use.law.misfit), None)
    return Reading(
        schedule,
        numbers,
        poison=sum((use.law.poison for use in reader.uses), 0.0),
        caveat=_caveat(reader, [node for node, _ in parts]),
        off_law=misfit
        and f"`{misfit.source.name}` does not follow its layer's initial law: "
        f"{misfit.law.misfit}. Its law was measured instead.",
        uniform_inputs=_uniform_inputs([node for node, _ in parts]),
    )


def _require_wide_layers(reader: Reader) -> None:
    widest = max((width for width, _ in reader.summed), default=0)
    for width, serial in reader.summed:
        if width <= _BOTTLENECK and _WIDER * width <= widest:
            raise NoRule(
                f"sums over only {width} hidden unit(s), beside a layer of {widest}. Such a "
                "bottleneck stays random at any width",
                serial,
            )


def _without_offsets(node: Node) -> Node:
    """Plain numbers that are added to the outputs change neither kernel."""

    def is_offset(term: Node) -> bool:
        return isinstance(term.input if isinstance(term, Take) else term, Level)

    while isinstance(node, Sum) and any(map(is_offset, node.inputs)):
        node = node.inputs[is_offset(node.input)]
    return node


def _mean_kernel(parts: list[tuple[Node, int]]) -> Node:
    """A signal whose kernel is the mean over the outputs of their own."""
    flat = [Flattened((node,), 1, node.size) if node.size > 1 else node for node, _ in parts]
    if len(parts) == 1:
        return flat[0]
    total = sum(width for _, width in parts)
    return add(
        *(
            Weights((node,), 1, Atom.of(draw, 1), 0, (width / total) ** 0.5, 0.0, 1, None)
            for draw, (node, (_, width)) in enumerate(zip(flat, parts, strict=True), 1)
        )
    )


def _caveat(reader: Reader, outputs: list[Node]) -> str | None:
    if not all(node.is_gaussian and reader.averaged.isdisjoint(node.atoms) for node in outputs):
        return (
            "It ends in an activation, a normalisation or a product, and not in weights, so one "
            "network's kernel stays random at any width."
        )
    if outputs[0].size > 1:
        return (
            "Its output still has spatial axes or other positions, and each has a kernel of its "
            "own."
        )
    if len(outputs) > 1:
        return "Its outputs come from several branches, and each has a kernel of its own."
    return None


def _uniform_inputs(outputs: list[Node]) -> int | None:
    seen, waiting = set(outputs), list(outputs)
    while waiting:
        new = set(waiting.pop().inputs) - seen
        seen |= new
        waiting += new
    activations = sorted(
        (node for node in seen if isinstance(node, Activation)), key=lambda node: node.serial
    )
    return next(filter(None, map(few_inputs_taken_as_gaussian, activations[:2])), None)
