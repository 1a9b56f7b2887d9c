"""Recipes for what depends on one example alone."""

from typing import Any

import jax
from jaxtyping import Array

from ..rules import activations, base, blocks, few_inputs, inputs, positions, quadrature
from ..rules.base import AbstractRule
from ..rules.kinks import Moment
from .linear_steps import VALUE, as_dense, linear_recipe
from .plain import Average, Computed, Constant, Function, NoRule, Plain
from .requests import Between, Index, Loadings, Mean, Prepared, Recipe, Request, Std, Value, recipe
from .signals import (
    Activation,
    Features,
    Level,
    Linear,
    Mask,
    Node,
    Patches,
    Product,
    Registered,
    Sum,
    Weighted,
    Weights,
)


def unary_rule(node: Node) -> tuple[Node, AbstractRule] | None:
    """The input and the rule of a signal whose precise kernel follows from one other's."""
    if isinstance(node, Activation):
        assert node.kind.rule is not None
        return node.input, node.kind.rule
    return (node.input, node.rule) if isinstance(node, Registered) else as_dense(node)


def units_of(node: Activation) -> Any:
    laws = tuple(weights.quantiles for weights in node.sampled for _ in range(weights.terms))
    return few_inputs.even_units(laws)


def _own(one: Node, two: Node, *, full: bool = False) -> Between:
    return Between(one, two, full and one.size * two.size > 1, own=True)


def _each_example(*values: Array, function: Function, dtypes: tuple[Any, ...]) -> Array:
    """Numbers are held in the kernels' dtype, and the model's own code gets them in its own."""
    arguments = [
        value if value.dtype == dtype else value.astype(dtype)
        for value, dtype in zip(values, dtypes, strict=True)
    ]
    return jax.vmap(function, -1, -1)(*arguments)


def _shaped(array: Any, *, shape: tuple[int, ...]) -> Array:
    array = array.covariance if isinstance(array, base.Block) else array
    return array.reshape(*shape, -1)


def _value(plain: Plain) -> Recipe:
    match plain.source:
        case Constant(value):
            return recipe(blocks.filled, Index(), numbers=[value], shape=plain.shape)
        case Computed(function, arguments):
            dtypes = tuple(argument.dtype for argument in arguments)
            return recipe(_each_example, *map(Value, arguments), function=function, dtypes=dtypes)
    assert isinstance(plain.source, Average)
    signal, other = plain.source
    source = Mean(signal) if other is None else _own(signal, other, full=True)
    return recipe(_shaped, source, shape=plain.shape)


def _std(node: Node) -> Recipe:
    if not node.keeps_gap:
        return recipe(blocks.own_std, _own(node, node))
    if isinstance(node, Features):
        return recipe(inputs.feature_std, Value(node.values))
    if isinstance(node, Weighted):
        return recipe(base.scaled_std, Std(node.input), Value(node.coefficients))
    return recipe(base.std_after, Prepared(node))


def _prepared(node: Node) -> Recipe:
    if unary := unary_rule(node):
        return recipe(base.prepare, Std(unary[0]), numbers=[unary[1]])
    return recipe(base.prepare_sum, *map(Std, node.inputs))


def _mean(node: Node, moment: Moment) -> Recipe:
    match node:
        case Level():
            return recipe(blocks.total, Value(node.values))
        case Mask():
            return recipe(blocks.filled, Index(), numbers=[node.mean], shape=(node.size,))
        case Activation(sampled=()) if node.kind.is_exp:
            return recipe(activations.exp_mean, Std(node.input), moment=moment)
        case Activation(sampled=()):
            function, kinks = node.kind.function, node.kind.kinks
            return recipe(
                quadrature.normal_mean,
                Std(node.input),
                function=function,
                kinks=kinks,
                moment=moment,
            )
        case Activation():
            return recipe(
                few_inputs.sampled_mean,
                Loadings(node),
                numbers=[units_of(node)],
                function=node.kind.function,
                moment=moment,
            )
        case Product():
            return recipe(blocks.own_products, _own(*node.inputs))
        case Sum():
            return recipe(blocks.total, *(Mean(part) for part in node.inputs if part.has_mean))
        case Linear():
            return linear_recipe(node, Mean(node.input), VALUE)
    raise NoRule(
        "gives a signal whose mean over the units is needed later, and is not known", node.serial
    )


def _first_loadings(factor: Array, x: Array, *, windows: Any) -> Array:
    x = x[None] if x.ndim == 2 else x
    return factor * (positions.patches(x, windows=windows) if windows else x)


def _loadings(request: Loadings) -> Recipe:
    node, atom = request.node, request.atom
    match node:
        case Activation():
            each = [Loadings(node.input, weights.atom) for weights in node.sampled]
            return recipe(few_inputs.stacked, *each)
        case Sum():
            return recipe(
                blocks.total, *(Loadings(part, atom) for part in node.inputs if atom in part.atoms)
            )
        case Linear():
            return linear_recipe(node, Loadings(node.input, atom), VALUE)
    assert isinstance(node, Weights)
    windows = node.input.windows if isinstance(node.input, Patches) else None
    source = node.input.input if windows else node.input
    assert isinstance(source, Features | Level)
    factor = node.deviation / node.terms**0.5
    return recipe(_first_loadings, Value(source.values), numbers=[factor], windows=windows)


def value_recipe(request: Request) -> Recipe:
    match request:
        case Value(plain):
            return _value(plain)
        case Std(node):
            return _std(node)
        case Prepared(node, rule) if rule:
            return recipe(base.prepare, Std(node.input), numbers=[rule])
        case Prepared(node):
            return _prepared(node)
        case Mean(node, moment):
            return _mean(node, moment)
    assert isinstance(request, Loadings)
    return _loadings(request)
