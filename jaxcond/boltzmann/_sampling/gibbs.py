"""One Gibbs sweep over many chains, in the way that suits a model's graph."""

import abc
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ..._device.precision import AnyArray, is_concrete
from ..._device.random import uniform
from ..._device.tiles import even_size
from ..._network.parameters import FixedArray
from .._machines.general import BoltzmannMachine
from .._machines.machine import AbstractMachine
from .._machines.restricted import RBM

States = Float[Array, "units chains"]
# The units that stay as they are.
Held = Bool[Array, " units"] | None
# Gives uniform numbers of a shape, once for each sweep.
Noise = Callable[[tuple[int, ...]], Array]

_BLOCK = 16
_SMALL, _MOST_COLOURS = 32, 12


class Heat(NamedTuple):
    """Each chain's inverse temperature, and fields that are added after it is applied."""

    beta: Float[Array, " chains"]
    fields: States | None = None


def _heated(heat: Heat | None, part: Any, fields: Array) -> Array:
    if heat is None:
        return fields
    return fields * heat.beta[None] + (0 if heat.fields is None else heat.fields[part])


def draw(fields: Array, noise: Array) -> Array:
    return (noise < jax.nn.sigmoid(fields)).astype(fields.dtype)


def _keep(held: Held, part: Any, old: Array, new: Array) -> Array:
    return new if held is None else jnp.where(held[part, None], old, new)


class AbstractSweeper(eqx.Module):
    @abc.abstractmethod
    def sweep(
        self, states: States, source: Noise, heat: Heat | None, held: Held = None
    ) -> States: ...

    @abc.abstractmethod
    def scores(self, states: States) -> Float[Array, " chains"]:
        """The logarithm of each chain's unnormalised probability."""

    def run(self, states: States, key: PRNGKeyArray, sweeps: Any, held: Held = None) -> States:
        def advance(index: Array, states: States) -> States:
            return self.sweep(states, noise_at(key, index), None, held)

        return jax.lax.fori_loop(jnp.int32(0), sweeps, advance, states)


@final
class _Layers(AbstractSweeper):
    """All visible units at once, and then all hidden ones."""

    model: RBM

    def sweep(self, states: States, source: Noise, heat: Heat | None, held: Held = None) -> States:
        model, noise = self.model, source(states.shape)
        seen, unseen = slice(model.visible), slice(model.visible, None)
        first = draw(_heated(heat, seen, model.visible_fields(states[unseen].T).T), noise[seen])
        first = _keep(held, seen, states[seen], first)
        second = draw(_heated(heat, unseen, model.hidden_fields(first.T).T), noise[unseen])
        return jnp.vstack([first, _keep(held, unseen, states[unseen], second)])

    def scores(self, states: States) -> Array:
        seen, unseen = states[: self.model.visible].T, states[self.model.visible :].T
        return (
            jnp.sum(unseen * self.model.hidden_fields(seen), 1) + seen @ self.model.visible_biases
        )


@final
class _Dense(AbstractSweeper):
    """One unit after another. A block's fields come from one product, and are then corrected."""

    weights: Float[Array, "units units"]
    biases: Float[Array, " units"]

    def sweep(self, states: States, source: Noise, heat: Heat | None, held: Held = None) -> States:
        units = len(states)
        size = even_size(units, _BLOCK)
        blocks = -(-units // size)
        extra = (0, blocks * size - units)
        weights, biases = jnp.pad(self.weights, (extra, extra)), jnp.pad(self.biases, extra)
        # A unit turns on when its field passes this, so that the inner loop only compares.
        noise = source((blocks * size, states.shape[1])).astype(states.dtype)
        bars = jnp.log(noise / (1 - noise))
        if heat is not None:
            bars -= 0 if heat.fields is None else jnp.pad(heat.fields, (extra, (0, 0)))
            bars = jnp.where(bars == 0, 0, bars / heat.beta[None])
        states = jnp.pad(states, (extra, (0, 0)))
        if held is not None:
            bars = jnp.where(jnp.pad(held, extra)[:, None], (0.5 - states) * jnp.inf, bars)
        bars -= biases[:, None]

        def block(index: Array, states: States) -> States:
            cut = functools.partial(
                jax.lax.dynamic_slice_in_dim, start_index=index * size, slice_size=size
            )
            rows, old = cut(weights), cut(states)
            within = cut(rows, axis=1)

            def unit(place: Array, margins: Array) -> Array:
                change = (margins[place] >= 0).astype(old.dtype) - old[place]
                later = jnp.where(jnp.arange(size) > place, within[place], 0)
                return margins + later[:, None] * change[None]

            margins = jax.lax.fori_loop(0, size - 1, unit, rows @ states - cut(bars))
            new = (margins >= 0).astype(old.dtype)
            return jax.lax.dynamic_update_slice_in_dim(states, new, index * size, 0)

        return jax.lax.fori_loop(0, blocks, block, states)[:units]

    def scores(self, states: States) -> Array:
        return jnp.sum(states * (self.weights @ states / 2 + self.biases[:, None]), axis=0)


@final
class Colouring(eqx.Module):
    """For each colour: its units, their neighbours, and which of those are real and not padding."""

    units: tuple[Int[AnyArray, " members"], ...]
    neighbours: tuple[Int[AnyArray, "degree members"], ...]
    is_real: tuple[Bool[AnyArray, "degree members"], ...]


@final
class _Coloured(AbstractSweeper):
    """Units of one colour share no edge, so they change together."""

    colouring: Colouring
    weights: tuple[Float[Array, "degree members"], ...]
    biases: Float[Array, " units"]

    def _inputs(self, colour: int, states: States) -> Float[Array, "members chains"]:
        pairs = zip(self.weights[colour], self.colouring.neighbours[colour], strict=True)
        terms = [w[:, None] * states.at[rows].get(mode="promise_in_bounds") for w, rows in pairs]
        return functools.reduce(jnp.add, terms)

    def sweep(self, states: States, source: Noise, heat: Heat | None, held: Held = None) -> States:
        noise, first = source(states.shape), 0
        for colour, units in enumerate(self.colouring.units):
            fields = self._inputs(colour, states) + self.biases[units, None]
            new = draw(_heated(heat, units, fields), noise[first : first + len(units)])
            new = _keep(held, units, states[units], new)
            states = states.at[units].set(new, unique_indices=True, mode="promise_in_bounds")
            first += len(units)
        return states

    def scores(self, states: States) -> Array:
        pairs = [
            jnp.sum(states[units] * self._inputs(colour, states), axis=0)
            for colour, units in enumerate(self.colouring.units)
        ]
        # Of two colours, each has an end of every edge.
        edges = pairs[1] if len(pairs) == 2 else functools.reduce(jnp.add, pairs) / 2
        return edges + self.biases @ states


def find_colouring(model: AbstractMachine, *, is_fixed: bool = True) -> Colouring | None:
    """For a sparse graph: that of the mask, or of the nonzero weights if those will stay."""
    if not isinstance(model, BoltzmannMachine) or model.units <= _SMALL:
        return None
    if model.mask is not None:
        return _colour(model.mask)
    if is_fixed and is_concrete(model):
        return _colour(FixedArray.of(np.asarray(model.weights) != 0))
    return None


@functools.lru_cache(maxsize=8)
def _colour(graph: FixedArray) -> Colouring | None:
    edges = graph.array | graph.array.T
    degrees = edges.sum(axis=1)
    if degrees.max() > min(len(edges) // 8, 32):
        return None
    colours = np.full(len(edges), -1)
    for unit in range(len(edges)):
        colours[unit] = np.setdiff1d(np.arange(degrees[unit] + 1), colours[edges[unit]])[0]
    if colours.max() >= _MOST_COLOURS:
        return None
    groups = [
        np.flatnonzero(colours == colour).astype(np.int32) for colour in range(colours.max() + 1)
    ]
    lists = [
        np.argsort(~edges[units], axis=1, kind="stable")[
            :, : max(degrees[units].max(), 1)
        ].T.astype(np.int32)
        for units in groups
    ]
    real = [edges[units[None], rows] for units, rows in zip(groups, lists, strict=True)]
    return Colouring(tuple(groups), tuple(lists), tuple(real))


def sweeper_for(model: AbstractMachine, colouring: Colouring | None) -> AbstractSweeper:
    if isinstance(model, RBM):
        return _Layers(model)
    weights, biases = map(jnp.asarray, model.couplings())
    if colouring is None:
        return _Dense(weights, biases)
    parts = zip(colouring.units, colouring.neighbours, colouring.is_real, strict=True)
    edges = tuple(jnp.where(real, weights[units[None], rows], 0) for units, rows, real in parts)
    return _Coloured(colouring, edges, biases)


def noise_at(key: PRNGKeyArray, index: Int[Array, ""]) -> Noise:
    return functools.partial(uniform, jax.random.fold_in(key, index))


def coin_flips(key: PRNGKeyArray, shape: tuple[int, ...], dtype: Any) -> States:
    return (uniform(key, shape) < 0.5).astype(dtype)
