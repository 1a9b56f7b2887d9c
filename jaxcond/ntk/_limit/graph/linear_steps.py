"""Recipes for linear maps, which are the same for a mean and for either side of a kernel."""

from ..rules import blocks, positions
from ..rules.base import DenseRule
from .plain import Constant, Plain
from .requests import Recipe, Request, Value, recipe
from .signals import Linear, Mix, Node, Pool, Scale, Sum, Take, Weighted, Weights

# The axis that holds the positions: of a tile's first example, of its second, and of a value.
FIRST, SECOND, VALUE = 0, 1, -2


def linear_recipe(node: Linear, source: Request, axis: int) -> Recipe:
    """`node`'s map, applied to `source`."""

    def with_value(body, plain: Plain, **options) -> Recipe:
        if axis == VALUE:
            return recipe(body, Value(plain), source, **options)
        side = {"ones" if axis == FIRST else "twos": [Value(plain)]}
        return recipe(body, source, **side, **options)

    match node:
        case Scale():
            return recipe(blocks.times, source, numbers=[node.factor])
        case Weighted():
            return with_value(blocks.times, node.coefficients)
        case Take():
            return take_recipe(node, source, (axis,))
        case Pool():
            return recipe(positions.pool, source, axis=axis, windows=node.windows)
        case Mix(matrix=Plain(source=Constant(value=matrix))):
            return recipe(positions.mix_alike, source, numbers=[matrix], axis=axis)
    assert isinstance(node, Mix)
    return with_value(positions.mix, node.matrix, axis=axis)


def take_recipe(node: Take, source: Request, axes: tuple[int, ...]) -> Recipe:
    has_zeros = bool((node.index < 0).any())
    return recipe(positions.take, source, numbers=[node.index], axes=axes, has_zeros=has_zeros)


def as_dense(node: Node) -> tuple[Node, DenseRule] | None:
    """The input and the rule, if `node` is made by weights, scales and a bias, or some of those."""
    bias_variance = bias_rate = 0.0
    is_dense = isinstance(node, Scale | Weights)
    if isinstance(node, Sum) and node.is_uncorrelated:
        for rest, term in (node.inputs, node.inputs[::-1]):
            is_spread = isinstance(term, Take) and not term.index.any()
            bias, square = _unscaled(term.input if is_spread else term)
            if isinstance(bias, Weights) and bias.is_bias:
                bias_variance, bias_rate = square * bias.deviation**2, square * bias.gain**2
                node, is_dense = rest, True
                break
    if not is_dense:
        return None
    node, square = _unscaled(node)
    if not isinstance(node, Weights):
        return node, DenseRule(square, bias_variance, 0.0, bias_rate)
    variance, rate = square * node.deviation**2, square * node.gain**2
    return node.input, DenseRule(variance, bias_variance, rate, bias_rate)


def _unscaled(node: Node) -> tuple[Node, float]:
    square = 1.0
    while isinstance(node, Scale):
        node, square = node.input, square * node.factor**2
    return node, square
