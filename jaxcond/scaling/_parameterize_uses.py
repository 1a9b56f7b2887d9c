"""For each use of a parameter: how many terms it sums, and every constant factor on it."""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax.extend.core import primitives

from .._jaxpr.program import Slot, Step
from ._sites import Kind, Scope, Site

# For each parameter in a value, the factor on it. `None` once its entries have been mixed.
_Factors = dict[int, float | None]

_MIXING = (
    primitives.dot_general_p,
    primitives.conv_general_dilated_p,
    primitives.reduce_sum_p,
    primitives.reduce_max_p,
    primitives.reduce_min_p,
)


class WeightUse(NamedTuple):
    """It gives `outputs` entries. Each is a sum of `terms` products, times `factor`."""

    kind: Kind
    terms: int
    outputs: int
    factor: float


def uses_by_number(scope: Scope, parameters: int) -> dict[int, list[WeightUse]]:
    """A parameter that meets the data only after its entries were mixed has an empty list."""
    arguments: list[_Factors] = [{number: 1.0} for number in range(parameters)]
    arguments += [{}] * (len(scope.program.arguments) - parameters)
    found = collections.defaultdict(list)
    for number, use in _uses(scope, arguments):
        found[number] += [use] if use else []
    return dict(found)


def _uses(scope: Scope, arguments: Sequence[_Factors]) -> Iterator[tuple[int, WeightUse | None]]:
    factors: dict[Slot, _Factors] = collections.defaultdict(dict)
    factors.update(zip(scope.program.arguments, arguments, strict=True))
    for step in filter(lambda step: step.outputs, scope.program.steps):
        name, given = step.outputs[0], [factors[slot] for slot in step.inputs]
        if not scope.origins[name].has_data:
            factors.update(dict.fromkeys(step.outputs, _carried(scope, step, given)))
        for site in scope.sites.get(name, ()):
            own = given[site.operand].get(site.number)
            use = None
            if own is not None:
                use = WeightUse(site.kind, _terms(step, site), site.size, own * site.factor)
            yield site.number, use
        for inner in scope.inner.get(name, ()):
            # A branch does not take the index that chose it.
            yield from _uses(inner, given[-len(inner.program.arguments) :])


def _carried(scope: Scope, step: Step, given: list[_Factors]) -> _Factors:
    """Through a step that has not met the data yet, as in `(W / sqrt(n)) @ x`."""
    merged = {number: factor for each in given for number, factor in each.items()}
    if step.primitive in _MIXING:
        return dict.fromkeys(merged)
    scalars = [scope.origins[slot].scalar for slot in step.inputs]
    scale = 1.0
    if step.equation.primitive is primitives.mul_p:
        scale = abs(scalars[0] or scalars[1] or 1.0)
    elif step.equation.primitive is primitives.div_p:
        scale = 1 / abs(scalars[1] or 1.0)
    mixed = {number for each in given for number, factor in each.items() if factor is None}
    return {
        number: None if factor is None or number in mixed else factor * scale
        for number, factor in merged.items()
    }


def _terms(step: Step, site: Site) -> int:
    primitive, params = step.equation.primitive, step.equation.params
    if primitive is primitives.dot_general_p:
        summed_axes = params["dimension_numbers"][0][0]
        return math.prod(step.inputs[0].aval.shape[axis] for axis in summed_axes)
    if primitive is primitives.conv_general_dilated_p:
        filters = step.inputs[1]
        return filters.size // filters.aval.shape[params["dimension_numbers"].rhs_spec[0]]
    return site.terms
