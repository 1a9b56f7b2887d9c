"""Each parameter's Jacobian as an outer product, found from the jaxpr.

Follow a parameter forward for as long as its value is read once and only rearranged, scaled by a
number, added to something, or (at most once) contracted with a vector. Where that ends, at a value
z, the parameter's Jacobian is ∂f/∂z ⊗ a up to order and sign, with a the product of those numbers
and that vector. A layer's weight and bias end at the same z, and share its cotangents. A parameter
that cannot be followed ends at itself with a = 1, so the general case is the same formula.

A weight that ends in a step which applies it at many positions has a sum of such products. They
are kept apart where that takes less memory than their sum.
"""

import collections
import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
from jax.extend.core import primitives
from jaxtyping import Array, Float

from ..._device.precision import working_dtype
from ..._jaxpr.convolution import (
    channel_axis,
    filter_axes,
    is_convolution,
    patch_numbers,
    with_patch_derivative,
)
from ..._jaxpr.program import Program, Slot, Step
from ..._network.network import Network
from .channels import pooled_channels
from .position_sums import PositionFactor
from .positions import Site, site_of

# Where the size is unchanged, these keep every inner product of perturbations.
_ISOMETRIES = (
    primitives.add_p,
    primitives.broadcast_in_dim_p,
    primitives.convert_element_type_p,
    primitives.copy_p,
    primitives.neg_p,
    primitives.reshape_p,
    primitives.squeeze_p,
    primitives.sub_p,
    primitives.transpose_p,
)
# The Jacobian of fewer weights than this takes less time than the loops that would avoid it.
_FEW_WEIGHTS = 1024
# Patches are a copy, which repays keeping only if it is below this share of the Jacobian's size.
_MOST_PATCH_SHARE = 0.6


class Route(NamedTuple):
    """How one parameter reaches `end`. At most one of the multipliers is more than a number."""

    end: Slot
    multipliers: tuple[Slot, ...] = ()
    divisors: tuple[Slot, ...] = ()

    @property
    def input_size(self) -> int:
        return math.prod(slot.size for slot in self.multipliers)

    def input(self, values: Mapping[Slot, Any], dtype: Any) -> Float[Array, " input"]:
        product = jnp.ones(1, dtype)
        for slot in self.multipliers:
            product *= jnp.asarray(values[slot], dtype).ravel()
        for slot in self.divisors:
            product /= jnp.asarray(values[slot], dtype).ravel()
        return product


class Factor(NamedTuple):
    """Jacobians `cotangents` ⊗ `inputs[i]`, where i counts the leaves of the parameters.

    Inputs with a `size` axis have a vector of their own for each of the cotangents' columns.
    """

    cotangents: Float[Array, "*examples outputs size"]
    inputs: dict[int, Float[Array, "*examples _"] | Float[Array, "*examples size _"]]


class _Pooled(NamedTuple):
    """The filters of a convolution, each of which moves one number of `end` and nothing else."""

    leaf: int
    route: Route
    end: Slot


class _Repeated(NamedTuple):
    """A weight that is applied at many positions."""

    leaf: int
    route: Route
    site: Site


class Factors(NamedTuple):
    """The Jacobians of all parameters."""

    single: list[Factor]
    repeated: list[PositionFactor]


@final
class Structure:
    """A network's Jacobian at examples shaped like `example`."""

    def __init__(self, network: Network, example: jax.ShapeDtypeStruct):
        self._leaves, tree = jax.tree.flatten(network.parameters)
        trace = jax.make_jaxpr(lambda example, *leaves: network.at(tree.unflatten(leaves))(example))
        self._program = program = Program(trace(example, *self._leaves))
        readers: dict[Slot, list[Step | None]] = collections.defaultdict(list)
        readers[program.output].append(None)  # The caller reads it too.
        for step in program.steps:
            for slot in step.inputs:
                readers[slot].append(step)
        self.outputs = program.output.size
        self.routes: dict[Slot, dict[int, Route]] = {}
        self._pooled: list[_Pooled] = []
        self.repeated: dict[Hashable, list[_Repeated]] = {}
        self._filter_axes: dict[Slot, tuple[int, ...]] = {}
        self.has_positions = False
        for index, parameter in enumerate(program.arguments[1:]):
            route = _follow(parameter, readers)
            step, pooled = _only_reader(route, readers), None
            site = site_of(route.end, step) if step else None
            self.has_positions |= site is not None and not site.is_lookup
            if step and is_convolution(step) and step.inputs[1] is route.end:
                self._filter_axes[route.end] = filter_axes(step)
                start, axis = step.outputs[0], channel_axis(step)
                if self.outputs > 1 and start.aval.shape[axis] > 1:
                    pooled = pooled_channels(start, axis, program.steps, readers)
            share = _MOST_PATCH_SHARE if route.end in self._filter_axes else 1
            if site and _is_worth_keeping_apart(site, self.outputs, pooled is not None, share):
                self.repeated.setdefault(site.source, []).append(_Repeated(index, route, site))
            elif pooled is None:
                self.routes.setdefault(route.end, {})[index] = route
            else:
                self._pooled.append(_Pooled(index, route, pooled))
        self.has_convolutions = any(map(is_convolution, program.steps))
        # Sums over parameters overflow or stall in half precision.
        self.dtype = working_dtype(program.output.aval.dtype, *self._leaves)

    def factors(self, example: Array) -> Factors:
        ends = list(dict.fromkeys([*self.routes, *(pooled.end for pooled in self._pooled)]))
        nudged = list(dict.fromkeys([*ends, *(site.output for site in self._sites())]))

        def run(nudges: list[Array]) -> tuple[Array, tuple]:
            values = self._run(example, dict(zip(nudged, nudges, strict=True)))
            inputs = [
                {index: route.input(values, self.dtype) for index, route in routes.items()}
                for routes in self.routes.values()
            ]
            at_sites = [self._site_inputs(weights, values) for weights in self.repeated.values()]
            return jnp.ravel(values[self._program.output]), (inputs, at_sites)

        derivatives, (inputs, at_sites) = jax.jacrev(run, has_aux=True)(list(map(_zeros, nudged)))
        jacobians = dict(zip(nudged, derivatives, strict=True))
        cotangents = {
            end: jax.vmap(functools.partial(self._flatten, end))(jacobians[end]) for end in ends
        }
        single = [
            *(Factor(cotangents[end], a) for end, a in zip(self.routes, inputs, strict=True)),
            *(
                Factor(cotangents[pooled.end], {pooled.leaf: self._rows(example, pooled)})
                for pooled in self._pooled
            ),
        ]
        repeated = [
            self._position_factor(weights, shared, scales, jacobians)
            for weights, (shared, scales) in zip(self.repeated.values(), at_sites, strict=True)
        ]
        return Factors(single, repeated)

    def _sites(self) -> list[Site]:
        return [weight.site for weights in self.repeated.values() for weight in weights]

    def _site_inputs(
        self, weights: list[_Repeated], values: Mapping[Slot, Any]
    ) -> tuple[Array, list[Array]]:
        """The inputs that these weights share, and the number by which each weight is scaled."""
        site = weights[0].site
        inputs = site.inputs(values) if site.is_lookup else site.inputs(values).astype(self.dtype)
        return inputs, [weight.route.input(values, self.dtype)[0] for weight in weights]

    def _position_factor(
        self,
        weights: list[_Repeated],
        inputs: Array,
        scales: list[Array],
        jacobians: Mapping[Slot, Array],
    ) -> PositionFactor:
        cotangents = {
            leaf: scale * jax.vmap(site.by_position)(jacobians[site.output]).astype(self.dtype)
            for (leaf, _, site), scale in zip(weights, scales, strict=True)
        }
        return PositionFactor(inputs, cotangents, weights[0].site.input_size)

    def _run(self, example: Array, nudges: Mapping[Slot, Array]) -> dict[Slot, Any]:
        faster = {site.output: site.faster_step for site in self._sites() if site.faster_step}

        def function_of(step: Step) -> Callable[..., Any]:
            if is_convolution(step):
                return with_patch_derivative(step)
            return faster.get(step.outputs[0], step.apply) if step.outputs else step.apply

        return self._program.run([example, *self._leaves], nudges, function_of)

    def _flatten(self, end: Slot, cotangent: Array) -> Array:
        # Any order gives the same kernel, and that of the patches needs no copy.
        axes = self._filter_axes.get(end, tuple(range(cotangent.ndim)))
        return cotangent.transpose(axes).ravel().astype(self.dtype)

    def _rows(self, example: Array, pooled: _Pooled) -> Float[Array, "channels row"]:
        """The derivative of each pooled channel in its own filter."""
        _, route, end = pooled

        def total(nudge: Array) -> tuple[Array, Array]:
            values = self._run(example, {route.end: nudge})
            return values[end].sum(), route.input(values, self.dtype)

        gradient, scale = jax.grad(total, has_aux=True)(_zeros(route.end))
        return (self._flatten(route.end, gradient) * scale).reshape(end.size, -1)

    def examples_for(self, positions: int) -> int:
        """How many examples apply the largest repeated matrix at so many positions, if any."""
        products = [site for site in self._sites() if not site.is_lookup]
        largest = max(products, key=lambda site: site.input_size * site.units, default=None)
        return 1 if largest is None else math.ceil(positions / largest.positions)

    def numbers_per_pair(self, rows: int) -> int:
        """An estimate of the memory a block of the kernel needs, with `rows` rows an example."""
        channels = sum(pooled.end.size for pooled in self._pooled)
        kernels = len(self.routes) + len(self._sites()) + 1
        return kernels * rows**2 + channels * (rows + 1)

    def numbers_in_factors(self) -> int:
        """The size of the result of `factors`."""
        result = sum(
            self.outputs * end.size + sum(route.input_size for route in routes.values())
            for end, routes in self.routes.items()
        )
        result += sum(self.outputs * end.size + route.end.size for _, route, end in self._pooled)
        result += sum(self.outputs * site.output.size for site in self._sites())
        return result + sum(weights[0].site.input_numbers for weights in self.repeated.values())

    def numbers_per_example(self) -> int:
        """An estimate of the memory `factors` needs: its result and both passes."""
        varying = {self._program.arguments[0], *self.routes}
        varying.update(site.output for site in self._sites())
        forward = widest = 0
        for step in self._program.steps:
            if not varying.isdisjoint(step.inputs):
                varying.update(step.outputs)
                forward += step.footprint + (patch_numbers(step) if is_convolution(step) else 0)
                widest = max([widest, *(slot.size for slot in step.outputs)])
        return self.numbers_in_factors() + forward + 2 * self.outputs * widest


def _zeros(slot: Slot) -> Array:
    return jnp.zeros(slot.aval.shape, slot.aval.dtype)


def _only_reader(route: Route, readers: Mapping[Slot, Sequence[Step | None]]) -> Step | None:
    """The one step that reads the route's end, if that still has the size of the parameter."""
    steps = readers[route.end]
    return steps[0] if len(steps) == 1 and route.input_size == 1 else None


def _is_worth_keeping_apart(site: Site, outputs: int, is_pooled: bool, share: float) -> bool:
    """Whether the inputs and cotangents at each position are better to have than the Jacobian."""
    weights = site.input_size * site.units
    if weights < _FEW_WEIGHTS:
        return False
    if is_pooled:
        # The outputs would share one Jacobian, so only a sum over pairs of positions can gain.
        return site.positions**2 * (site.input_size + outputs**2 * site.units) < weights
    return site.input_numbers + outputs * site.output.size < share * outputs * weights


def _follow(parameter: Slot, readers: Mapping[Slot, Sequence[Step | None]]) -> Route:
    route = Route(parameter)
    while True:
        steps = readers[route.end]
        longer = _extend(route, steps[0]) if len(steps) == 1 and steps[0] is not None else None
        if longer is None:
            return route
        route = longer


def _extend(route: Route, step: Step) -> Route | None:
    if step.primitive not in (
        *_ISOMETRIES,
        primitives.mul_p,
        primitives.div_p,
        primitives.dot_general_p,
    ):
        return None
    (end,) = step.outputs
    if not jnp.issubdtype(end.aval.dtype, jnp.floating):
        return None
    if step.primitive in _ISOMETRIES:
        return route._replace(end=end) if end.size == route.end.size else None
    position = step.inputs.index(route.end)
    other = step.inputs[1 - position]
    if step.primitive is primitives.dot_general_p:
        contracted = step.equation.params["dimension_numbers"][0][1 - position]
        is_vector = other.size == math.prod(other.aval.shape[axis] for axis in contracted)
        if not is_vector or route.input_size != 1:
            return None
    elif other.size != 1:
        return None
    if step.primitive is primitives.div_p:
        return Route(end, route.multipliers, (*route.divisors, other)) if position == 0 else None
    return Route(end, (*route.multipliers, other), route.divisors)
