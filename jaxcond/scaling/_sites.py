"""Where each parameter of a traced model first meets the data, and the constant factors there.

A layer may scale its product, as in `(W @ x) / sqrt(n)`, or its input, as in `W @ (x / n)`. Either
factor belongs to the layer, and neither to its neighbour.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, final

import equinox as eqx
import jax
import numpy as np
from jax.extend.core import primitives

from .._jaxpr.program import Program, Slot, Step, plain_softmax
from .._jaxpr.walks import CUSTOM_RULES, is_inexact, scan_counts
from .._network.network import Network
from .._network.parameters import is_key

Kind = Literal["summed", "looked up", "multiplied", "added"]

_KINDS: dict[Any, Kind] = {
    primitives.dot_general_p: "summed",
    primitives.conv_general_dilated_p: "summed",
    primitives.gather_p: "looked up",
    primitives.dynamic_slice_p: "looked up",
    primitives.mul_p: "multiplied",
    primitives.div_p: "multiplied",
}
_VIEWS = (
    primitives.broadcast_in_dim_p,
    primitives.convert_element_type_p,
    primitives.copy_p,
    primitives.reshape_p,
    primitives.slice_p,
    primitives.squeeze_p,
    primitives.transpose_p,
)
_SUMS = (primitives.add_p, primitives.sub_p)


@final
@dataclasses.dataclass(eq=False)
class Site:
    """One use of the parameter with this `number`, among the leaves of the model's parameters.

    `size` and `input_size` count the entries that it gives and takes. Its input was multiplied by
    `factor_before`, and its result will be by `factor_after`. A product that is summed at once
    over `summed_axes`, as in `(a * h).sum()`, is one use with that sum of so many `terms`.
    """

    number: int
    kind: Kind
    operand: int
    data: int | None
    size: int
    input_size: int
    summed_axes: tuple[int, ...] = ()
    terms: int = 1
    factor_before: float = 1.0
    factor_after: float = 1.0

    @property
    def factor(self) -> float:
        return self.factor_before * self.factor_after


@final
@dataclasses.dataclass(eq=False)
class Logits:
    """Products of two activations that go into a softmax, each a sum of `terms` times `factor`.

    `makers` are the numbers of the weights that made the two.
    """

    terms: int
    factor: float
    makers: list[int]


class Origin(NamedTuple):
    """What a value depends on. One that depends on neither may be a known `scalar`."""

    has_data: bool = False
    parameters: frozenset[int] = frozenset()
    scalar: float | None = None


DATA = Origin(has_data=True)


@final
class Scope:
    """The model's program, or the body of a loop or a branch. Steps are named by a first result."""

    def __init__(self, traced: Any, origins: Sequence[Origin]):
        self.program = Program(traced)
        self.origins = dict(zip(self.program.arguments, origins, strict=True))
        self.origins |= {
            slot: Origin(scalar=_scalar(v)) for slot, v in self.program.constants.items()
        }
        self.sites: dict[Slot, list[Site]] = {}
        self.logits: dict[Slot, Logits] = {}
        self.inner: dict[Slot, list[Scope]] = {}
        self._makers: dict[Slot, Step] = {}
        self._readers: dict[Slot, list[Step | None]] = collections.defaultdict(list)
        self._claimed: set[Slot] = set()
        self._shared: set[Slot] = set()
        for step in filter(lambda step: step.outputs, self.program.steps):
            self._read(step)
        for slot in self.program.outputs:
            self._readers[slot].append(None)
        self._share_out_factors()

    def all_sites(self) -> list[Site]:
        return [
            site for scope in self._scopes() for sites in scope.sites.values() for site in sites
        ]

    def all_logits(self) -> list[Logits]:
        return [logits for scope in self._scopes() for logits in scope.logits.values()]

    def _scopes(self) -> Iterator["Scope"]:
        yield self
        for scopes in self.inner.values():
            for scope in scopes:
                yield from scope._scopes()

    def _read(self, step: Step) -> None:
        origins, name = [self.origins[slot] for slot in step.inputs], step.outputs[0]
        for slot in dict.fromkeys(step.inputs):
            self._readers[slot].append(step)
        self._makers |= dict.fromkeys(step.outputs, step)
        parameters = frozenset().union(*(origin.parameters for origin in origins))
        if not any(origin.has_data for origin in origins):
            for slot in step.outputs:
                own = parameters if is_inexact(slot) else frozenset()
                self.origins[slot] = Origin(False, own, _folded(step, origins))
            return
        self.origins |= dict.fromkeys(step.outputs, DATA)
        if not parameters:
            return
        bodies, operands = _bodies(step, origins)
        if bodies:
            self.inner[name] = [Scope(*body) for body in bodies]
        data = next(
            (i for i, o in enumerate(origins) if o.has_data and is_inexact(step.inputs[i])), None
        )
        kind = _KINDS.get(step.equation.primitive, "added")
        self.sites[name] = [
            Site(
                number,
                kind,
                operand,
                data,
                (step.inputs[operand] if bodies else name).size,
                0 if data is None else step.inputs[data].size,
            )
            for operand in operands
            for number in sorted(origins[operand].parameters)
        ]

    def _share_out_factors(self) -> None:
        """Each constant factor goes to the first of these that claims it."""
        for step in self._makers.values():
            if step.equation.primitive is primitives.dot_general_p:
                self._find_logits(step)
        ends = {}
        for name, sites in self.sites.items():
            ends[name] = self._with_own_sum(name, sites)
            if sites and sites[0].kind in ("summed", "looked up"):
                factor, ends[name] = self._claim_after(ends[name])
                for site in sites:
                    site.factor_after = factor
        for name, sites in self.sites.items():
            for site in sites:
                if site.kind == "summed" and site.data is not None:
                    site.factor_before = self._claim_before(self._makers[name].inputs[site.data])
        for name, sites in self.sites.items():
            for site in sites if name not in self.inner else ():
                site.factor_after *= self._later_factors(ends[name])

    def _only_reader(self, slot: Slot) -> Step | None:
        readers = self._readers[slot]
        return readers[0] if len(readers) == 1 else None

    def _scaling(self, step: Step) -> tuple[Slot, float] | None:
        """The input and the factor, if the step only moves or scales one array."""
        primitive, inputs = step.equation.primitive, step.inputs
        if primitive in _VIEWS:
            return inputs[0], 1.0
        scalars = [self.origins[slot].scalar for slot in inputs]
        if primitive in (primitives.mul_p, primitives.div_p) and scalars[1]:
            return inputs[0], abs(scalars[1]) ** (1 if primitive is primitives.mul_p else -1)
        return (
            (inputs[1], abs(scalars[0])) if primitive is primitives.mul_p and scalars[0] else None
        )

    def _with_own_sum(self, name: Slot, sites: list[Site]) -> Slot:
        reader = self._only_reader(name)
        if not reader or reader.equation.primitive is not primitives.reduce_sum_p:
            return name
        axes, step = reader.equation.params["axes"], self._makers[name]
        own = [
            site
            for site in sites
            if step.equation.primitive is primitives.mul_p
            and any(n > 1 and a in axes for a, n in enumerate(step.inputs[site.operand].aval.shape))
        ]
        for site in own:
            site.kind, site.summed_axes, site.size = "summed", axes, reader.outputs[0].size
            site.terms = name.size // site.size
        return reader.outputs[0] if own else name

    def _claim_after(self, slot: Slot) -> tuple[float, Slot]:
        factor = 1.0
        while (reader := self._only_reader(slot)) and (found := self._scaling(reader)):
            slot = reader.outputs[0]
            if slot not in self._claimed:
                factor *= found[1]
                self._claimed.add(slot)
        return factor, slot

    def _claim_before(self, slot: Slot) -> float:
        """Several layers may read one scaled input, and then each has that factor."""
        factor = 1.0
        for result, own in self._factors_before(slot):
            if result in self._claimed and result not in self._shared:
                break
            factor *= own
            self._claimed.add(result)
            self._shared.add(result)
        return factor

    def _factors_before(self, slot: Slot) -> Iterator[tuple[Slot, float]]:
        """Back through views and pooling. A sum counts as its mean times its length."""
        while maker := self._makers.get(slot):
            found = self._scaling(maker) or _pooling(maker)
            if found is None:
                return
            yield slot, found[1]
            slot = found[0]

    def _later_factors(self, slot: Slot) -> float:
        """Those that no other layer has claimed, past any sums, as in `(W @ x + b) / n`."""
        factor = 1.0
        while reader := self._only_reader(slot):
            found, slot = self._scaling(reader) or _pooling(reader), reader.outputs[0]
            if found is None and reader.equation.primitive not in _SUMS:
                break
            factor *= found[1] if found and slot not in self._claimed else 1.0
        return factor

    def _find_logits(self, step: Step) -> None:
        name = step.outputs[0]
        if not all(
            self.origins[slot].has_data for slot in step.inputs
        ) or not self._reaches_softmax(name):
            return
        terms = math.prod(
            step.inputs[0].aval.shape[a] for a in step.equation.params["dimension_numbers"][0][0]
        )
        after, _ = self._claim_after(name)
        own = self._factors_for_logits(step, terms)
        before = math.prod(factor for _, factor in own)
        self._claimed.update(slot for slot, _ in own)
        makers = [number for slot in step.inputs for number in self._weights_before(slot)]
        self.logits[name] = Logits(terms, before * after, list(dict.fromkeys(makers)))

    def _factors_for_logits(self, step: Step, terms: int) -> list[tuple[Slot, float]]:
        """Those on the queries alone, or on the keys alone, and a fourth root on both.

        What the two have in common belongs to the layers that made them.
        """
        first, second = (self._factors_since_weights(slot) for slot in step.inputs)
        roots = []
        while first and second and math.isclose(first[-1][1], second[-1][1], rel_tol=1e-3):
            pair = first.pop(), second.pop()
            roots += pair * math.isclose(pair[0][1], terms**-0.25, rel_tol=1e-2)
        if first and second:
            # Each has a gain of its own, so only a usual factor counts for the logits.
            usual = terms**-0.5, 1 / terms
            return [
                each
                for each in (first[0], second[0])
                if np.isclose(each[1], usual, rtol=1e-2).any()
            ][:1]
        return [*roots, *first, *second]

    def _factors_since_weights(self, slot: Slot) -> list[tuple[Slot, float]]:
        """The latest first, and past any bias."""
        factors = []
        while maker := self._makers.get(slot):
            data = [each for each in maker.inputs if self.origins[each].has_data]
            found = self._scaling(maker)
            if found is None and (maker.equation.primitive not in _SUMS or len(data) != 1):
                break
            factors += [(slot, found[1])] if found and found[1] != 1 else []
            slot = found[0] if found else data[0]
        return factors

    def _reaches_softmax(self, slot: Slot) -> bool:
        while reader := self._only_reader(slot):
            primitive = reader.equation.primitive
            if not self._scaling(reader) and primitive not in (
                *_SUMS,
                primitives.select_n_p,
                primitives.tanh_p,
            ):
                return primitive is primitives.exp_p or "softmax" in str(
                    reader.equation.params.get("name")
                )
            slot = reader.outputs[0]
        return any(
            step and step.equation.primitive is primitives.reduce_max_p
            for step in self._readers[slot]
        )

    def _weights_before(self, slot: Slot) -> list[int]:
        """The nearest weights from which a value comes."""
        waiting, seen = collections.deque([slot]), set()
        while waiting:
            step = self._makers.get(waiting.popleft())
            if step is None or step.outputs[0] in seen:
                continue
            seen.add(step.outputs[0])
            if found := [
                s.number for s in self.sites.get(step.outputs[0], ()) if s.kind == "summed"
            ]:
                return found
            waiting += [each for each in step.inputs if self.origins[each].has_data]
        return []


def _pooling(step: Step) -> tuple[Slot, float] | None:
    is_sum = step.equation.primitive is primitives.reduce_sum_p
    return (step.inputs[0], step.inputs[0].size / step.outputs[0].size) if is_sum else None


def _scalar(value: Any) -> float | None:
    is_number = np.size(value) == 1 and not is_key(value)
    return float(np.real(np.asarray(value)).item()) if is_number else None


def _folded(step: Step, origins: Sequence[Origin]) -> float | None:
    """The result of a step on known scalars, such as the square root of a width."""
    scalars = [origin.scalar for origin in origins]
    if not scalars or None in scalars or len(step.outputs) > 1:
        return None
    if step.equation.primitive in _VIEWS:
        return scalars[0]
    if any(slot.size > 1 for slot in (*step.inputs, *step.outputs)):
        return None
    arrays = [
        np.full(slot.aval.shape, value, slot.aval.dtype)
        for slot, value in zip(step.inputs, scalars, strict=True)
    ]
    return _scalar(jax.tree.leaves(step.apply(*arrays))[0])


def _bodies(step: Step, origins: list[Origin]) -> tuple[list[tuple[Any, list[Origin]]], range]:
    """The programs inside a step with their arguments, and the operands that it uses itself."""
    primitive, params = step.equation.primitive, step.equation.params
    if primitive is primitives.scan_p:
        fixed, carried = scan_counts(step.equation)
        inside = [*origins[:fixed], *[DATA] * carried, *origins[fixed + carried :]]
        return [(params["jaxpr"], inside)], range(fixed, fixed + carried)
    if primitive is primitives.cond_p:
        return [(branch, origins[1:]) for branch in params["branches"]], range(0)
    if primitive in CUSTOM_RULES:
        return [(params["call_jaxpr"], origins)], range(0)
    return [], range(len(origins))


def scope_of(network: Network, x: Any) -> Scope:
    """Of the program for the batch `x`. It takes the parameters' leaves, the other arrays, and x.

    The network's arrays may be `jax.ShapeDtypeStruct`s.
    """

    leaves, structure = jax.tree.flatten(network.at(None))
    others = tuple(map(_described, leaves))
    parameters, shapes = jax.tree.structure(network.parameters), jax.tree.leaves(network.parameters)
    setting = jax.config.jax_enable_x64, jax.config.jax_default_matmul_precision  # pyright: ignore[reportAttributeAccessIssue]
    return _scope(parameters, tuple(map(_type, shapes)), structure, others, _type(x), setting)


class _Array(NamedTuple):
    """All that a program and its constant factors depend on."""

    type: jax.ShapeDtypeStruct
    scalar: float | None


def _type(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _described(leaf: Any) -> Any:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return _Array(_type(leaf), None)
    return _Array(_type(leaf), _scalar(leaf)) if eqx.is_array(leaf) else leaf


@functools.lru_cache(maxsize=64)
def _scope(
    parameters: Any, types: tuple, structure: Any, others: tuple, x: Any, setting: Any
) -> Scope:
    """Like networks get the same scope, and so share what is compiled from it."""
    arrays = [leaf for leaf in others if isinstance(leaf, _Array)]

    def outputs(own: tuple, values: list, x: Any) -> Any:
        given = iter(values)
        rest = structure.unflatten(
            [next(given) if isinstance(leaf, _Array) else leaf for leaf in others]
        )
        return rest.at(parameters.unflatten(own)).on_batch(x)

    origins = [Origin(parameters=frozenset([number])) for number in range(len(types))]
    origins += [Origin(scalar=array.scalar) for array in arrays]
    with plain_softmax():
        traced = jax.make_jaxpr(outputs)(types, [array.type for array in arrays], x)
    return Scope(traced, [*origins, DATA])
