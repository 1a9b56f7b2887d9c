"""Measuring what happens at each site, in one forward and one backward pass.

A tap leaves its value alone, and gives its measurements as the derivative in a dummy input. They
thereby leave loops and branches without any change to those, summed over a loop's rounds.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import primitives
from jaxtyping import Array

from .._jaxpr.program import Slot, Step
from .._jaxpr.walks import is_inexact, scan_counts
from ._sites import Logits, Scope, Site

_SAMPLED = 1024

# For a value that depends on parameters alone: its change with the change of each of them.
Changes = dict[int, Array]


class Reading(NamedTuple):
    """Mean squares at one site, before its constant factors.

    - `effect`: the result with the parameter's change in its place.
    - `input` and `output`: what it takes and gives. An added parameter gives only itself.
    - `signless`: the output that weights of the same sizes and random signs would give.
    - `aligned`: the effect if all terms of its sums had one sign.
    - `features`: a sample of the input's entries.
    - `pull_sum` and `pull_square`: Σ|g| and Σg², for the loss's gradient g in the result.
    - `gain` and `gain_square`: Σt and Σt², for t = g times the effect at a size of 1.
    """

    effect: Any
    input: Any
    output: Any
    signless: Any
    aligned: Any
    features: Any
    pull_sum: Any = 0.0
    pull_square: Any = 0.0
    gain: Any = 0.0
    gain_square: Any = 0.0
    rounds: Any = 1.0


def blank(parameters: list[Array], *places: int) -> Reading:
    zero = jnp.zeros(places, jnp.result_type(np.float32, *parameters))
    blanks = Reading._make([zero] * len(Reading._fields))
    return blanks._replace(features=jnp.zeros((*places, _SAMPLED), zero.dtype))


@jax.custom_vjp
def _tap(value: Array, dummy: Reading, found: Reading, direction: Array) -> Array:
    return value


def _tap_backward(kept: tuple[Reading, Array], pull: Array) -> tuple[Any, ...]:
    found, direction = kept
    wide = pull.astype(direction.dtype)
    gains = wide * direction
    found = found._replace(
        pull_sum=jnp.abs(wide).sum(),
        pull_square=(wide**2).sum(),
        gain=gains.sum(),
        gain_square=(gains**2).sum(),
    )
    return pull, found, None, None


_tap.defvjp(lambda value, _, found, direction: (value, (found, direction)), _tap_backward)


class _Run:
    """Runs programs with a tap at each site."""

    def __init__(self, dummies: dict[Site | Logits, Reading], dtype: Any):
        self.dummies, self.dtype = dummies, dtype

    def __call__(self, scope: Scope, arguments: Sequence[Any], changes: Sequence[Changes]) -> list:
        known: dict[Slot, Changes] = dict(zip(scope.program.arguments, changes, strict=True))

        def function_of(step: Step) -> Any:
            return functools.partial(self._step, scope, known, step) if step.outputs else step.apply

        values = scope.program.run(arguments, {}, function_of)
        return [values[slot] for slot in scope.program.outputs]

    def _step(self, scope: Scope, known: dict[Slot, Changes], step: Step, *inputs: Any) -> Any:
        name, changes = step.outputs[0], [known.get(slot, {}) for slot in step.inputs]
        if name in scope.inner:
            starts = list(inputs)
            for site in scope.sites[name]:
                start, change = starts[site.operand], changes[site.operand][site.number]
                starts[site.operand] = self._tapped(site, start, change, None, start)
            return self._inside(step, scope.inner[name], starts, changes)
        result = step.apply(*inputs)
        if name in scope.logits:
            sizes = [self._square(array) for array in jax.lax.stop_gradient(inputs)]
            return self._tapped(
                scope.logits[name], result, result, jnp.sqrt(sizes[0] * sizes[1]), result
            )
        if name in scope.sites:
            first, *others = jax.tree.leaves(result)
            for site in scope.sites[name] if is_inexact(name) else ():
                first = self._at_site(site, step, inputs, changes[site.operand][site.number], first)
            return [first, *others] if step.equation.primitive.multiple_results else first
        for number in (
            {number for each in changes for number in each}
            if not scope.origins[name].has_data
            else ()
        ):
            moved = _changed(
                step, inputs, {i: each[number] for i, each in enumerate(changes) if number in each}
            )
            for slot, change in zip(step.outputs, moved, strict=True):
                if is_inexact(slot):
                    known.setdefault(slot, {})[number] = change
        return result

    def _inside(
        self, step: Step, scopes: list[Scope], inputs: list, changes: list[Changes]
    ) -> list:
        primitive, params = step.equation.primitive, step.equation.params
        if primitive is primitives.cond_p:
            return jax.lax.switch(
                inputs[0],
                [functools.partial(self, scope, inputs[1:], changes[1:]) for scope in scopes],
            )
        if primitive is not primitives.scan_p:
            return self(scopes[0], inputs, changes)
        fixed, carried = scan_counts(step.equation)
        stacked = fixed + carried

        def body(carry: list, item: tuple[list, list[Changes]]) -> tuple[list, list]:
            own = [*changes[:fixed], *[{}] * carried, *item[1]]
            results = self(scopes[0], [*inputs[:fixed], *carry, *item[0]], own)
            return results[:carried], results[carried:]

        items = inputs[stacked:], changes[stacked:]
        carry, columns = jax.lax.scan(
            body, inputs[fixed:stacked], items, params["length"], params["reverse"]
        )
        return [*carry, *columns]

    def _at_site(
        self, site: Site, step: Step, inputs: Sequence[Any], change: Array, result: Array
    ) -> Array:
        inputs = jax.lax.stop_gradient(list(inputs))
        effect = _changed(step, inputs, {site.operand: change})[0]
        data = None if site.data is None or site.kind == "added" else inputs[site.data]
        output = inputs[site.operand] if site.kind == "added" else result
        if site.kind != "summed":
            return self._tapped(site, result, effect, data, output)
        sizes = [jnp.abs(array) for array in inputs]
        signless = step.apply(*(size * size for size in sizes))
        sizes[site.operand] = jnp.abs(change)
        return self._tapped(site, result, effect, data, output, (signless, step.apply(*sizes)))

    def _tapped(
        self,
        site: Site | Logits,
        value: Array,
        effect: Array,
        data: Array | None,
        output: Array,
        bounds: tuple[Array, Array] | None = None,
    ) -> Array:
        effect, output = (
            jnp.real(jax.lax.stop_gradient(a)).astype(self.dtype) for a in (effect, output)
        )
        axes = site.summed_axes if isinstance(site, Site) else ()
        size = self._square(effect.sum(axes))
        features = jnp.zeros(_SAMPLED, self.dtype)
        if data is not None and bounds is not None:
            chosen = np.random.default_rng(0).integers(data.size, size=_SAMPLED)
            features = jnp.real(data).ravel()[chosen].astype(self.dtype)
        found = Reading(
            effect=size,
            input=1.0 if data is None else self._square(data),
            output=self._square(output.sum(axes)),
            signless=0.0 if bounds is None else bounds[0].astype(self.dtype).sum(axes).mean(),
            aligned=0.0 if bounds is None else self._square(bounds[1].sum(axes)),
            features=features,
        )
        found = jax.tree.map(lambda number: jnp.asarray(number, self.dtype), found)
        return _tap(
            value, self.dummies[site], found, effect / jnp.sqrt(jnp.where(size > 0, size, 1))
        )

    def _square(self, array: Array) -> Array:
        return (jnp.abs(array).astype(self.dtype) ** 2).mean()


def _changed(step: Step, inputs: Sequence[Any], changes: dict[int, Array]) -> list[Array]:
    def results(moved: dict[int, Array]) -> list[Array]:
        return jax.tree.leaves(step.apply(*(moved.get(i, value) for i, value in enumerate(inputs))))

    return jax.jvp(results, ({i: jnp.asarray(inputs[i]) for i in changes},), (changes,))[1]


def read_taps(
    scope: Scope,
    parameters: list[Array],
    changes: list[Array],
    others: Sequence[Array],
    pull_of: Any,
) -> Reading:
    """The readings of all sites and then all logits, along a first axis.

    `pull_of(outputs)` is the loss's gradient in the outputs.
    """
    places = [*scope.all_sites(), *scope.all_logits()]
    dtype = blank(parameters).effect.dtype
    own = [{number: change} for number, change in enumerate(changes)] + [{}] * len(others)

    def outputs_of(dummies: list[Reading]) -> Array:
        return _Run(dict(zip(places, dummies, strict=True)), dtype)(
            scope, [*parameters, *others], own
        )[0]

    outputs, pull_back = jax.vjp(outputs_of, [blank(parameters)] * len(places))
    (readings,) = pull_back(pull_of(outputs).astype(outputs.dtype))
    return jax.tree.map(lambda *each: jnp.stack(each), *readings)
