"""An elementwise function of a signal, which must be a Gaussian up to trained gains."""

import dataclasses
from typing import NamedTuple

from jaxtyping import Array

from ..rules.kinks import Elementwise, value_and_slope
from ..rules.recognition import recognise
from .algebra import add, multiply, parts_of, per_part, scale, take, unit_level
from .plain import NoRule
from .signals import (
    FINITE,
    Activation,
    Features,
    Level,
    Node,
    Patches,
    Product,
    Registered,
    Scale,
    Sum,
    Take,
    Weighted,
    Weights,
)

# Up to this many weights of a unit are given their real law: without positions, and with them.
_MOST_SAMPLED, _MOST_SAMPLED_AT_POSITIONS = 16, 5
# From this many on, uniform weights move the prediction by under 1%.
_NEARLY_GAUSSIAN = 16
# A bias this large is no small part of a unit. Stock ones are smaller at such a width.
_LARGE_BIAS, _STOCK_WIDTH = 0.3, 16


class _Stretched(NamedTuple):
    """t·φ′(t), the derivative of φ(gain·t) in a gain of 1."""

    function: Elementwise

    def __call__(self, t: Array) -> Array:
        return t * value_and_slope(self.function, t)[1]


def can_bend(node: Node) -> bool:
    return all(_without_gains(part) for part, _ in parts_of(node, 0))


def bend(node: Node, function: Elementwise) -> Node:
    def bent(part: Node) -> Node:
        if not (found := _without_gains(part)):
            raise NoRule(
                "is a nonlinear function of a signal that is not Gaussian. Only the output of "
                "weights is, and stays so through sums, linear maps and normalisation"
            )
        gaussian, gains = found
        changes = [multiply(gain, _activation(gaussian, _Stretched(function))) for gain in gains]
        return add(_activation(gaussian, function), *changes)

    return per_part(bent, node)


def _activation(node: Node, function: Elementwise) -> Node:
    kind = recognise(function)
    if kind.rule is not None:
        node = scale(node, kind.sign)
        node = Activation((node,), node.size, kind, _sampled_weights(node))
    return scale(node, kind.scale)


def _without_gains(node: Node) -> tuple[Node, list[Node]] | None:
    """A Gaussian, and the relative changes of the trained gains that multiply all of it."""
    if node.is_gaussian:
        return node, []
    if isinstance(node, Sum):
        first, second = node.inputs
        factor, inner = (first.factor, first.input) if isinstance(first, Scale) else (1, first)
        if isinstance(second, Product) and second.inputs[1] is inner and second.input.is_null:
            found = _without_gains(first) if factor else None
            return found and (found[0], [*found[1], scale(second.input, 1 / factor)])
        if first.is_null and first.is_gaussian:
            first, second = second, first
        found = _without_gains(first) if second.is_null and second.is_gaussian else None
        return found and (add(found[0], second), found[1])
    if isinstance(node, Scale | Weighted | Take) and (found := _without_gains(node.input)):
        gains = [take(gain, node.index) if isinstance(node, Take) else gain for gain in found[1]]
        return dataclasses.replace(node, inputs=(found[0],)), gains
    return None


def _first_weights(node: Node) -> tuple[list[Weights], bool]:
    """The random weights on finite inputs in one unit of `node`, and whether it has no others."""
    parts = unit_level(node)
    weights = {part.atom: part for part in parts if isinstance(part, Weights) and not part.is_null}
    first = [part for part in weights.values() if part.input.atoms <= {FINITE}]
    return first, len(first) == len(weights) and not any(isinstance(p, Registered) for p in parts)


def _reads_features(weights: Weights) -> bool:
    source = weights.input
    return isinstance(source.input if isinstance(source, Patches) else source, Features | Level)


def _sampled_weights(node: Node) -> tuple[Weights, ...]:
    first, is_alone = _first_weights(node)
    if not any(weights.quantiles for weights in first):
        return ()
    most = _MOST_SAMPLED if node.size == 1 else _MOST_SAMPLED_AT_POSITIONS
    terms = sum(weights.terms for weights in first)
    is_readable = all(
        _reads_features(part)
        for part in unit_level(node)
        if isinstance(part, Weights) and not part.is_null
    )
    if is_alone and is_readable and terms <= most:
        return tuple(first)
    on_inputs = [weights for weights in first if not weights.is_bias]
    if on_inputs:
        is_far = all(weights.quantiles and weights.terms == 1 for weights in on_inputs)
    else:
        is_far = any(weights.quantiles and _is_large(weights) for weights in first)
    if is_far:
        raise NoRule(
            "is a nonlinear function of single weights that are not normal, together with "
            "other terms, so its input is far from Gaussian. Draw those weights from a normal law"
        )
    return ()


def _is_large(bias: Weights) -> bool:
    is_wide = len(bias.atom.indices) > _STOCK_WIDTH
    return is_wide and isinstance(bias.deviation, float) and abs(bias.deviation) > _LARGE_BIAS


def few_inputs_taken_as_gaussian(node: Activation) -> int | None:
    """Their number, if this activation's input is a Gaussian only roughly."""
    first = [weights for weights in _first_weights(node.input)[0] if not weights.is_bias]
    terms = sum(weights.terms for weights in first)
    is_rough = not node.sampled and any(weights.quantiles for weights in first)
    return terms if is_rough and terms < _NEARLY_GAUSSIAN else None
