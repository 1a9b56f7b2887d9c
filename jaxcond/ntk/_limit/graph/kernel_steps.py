"""Recipes for both kernels between two signals, from those between their inputs."""

import numpy as np

from ..rules import base, blocks, few_inputs, inputs, positions
from ..rules.base import DenseRule
from ..rules.quadrature import NumericalRule
from .linear_steps import FIRST, SECOND, as_dense, linear_recipe, take_recipe
from .plain import NoRule
from .requests import Between, Index, Loadings, Mean, Prepared, Recipe, Request, Std, Value, recipe
from .signals import (
    FINITE,
    Activation,
    Apart,
    Arrangement,
    Features,
    Flattened,
    Linear,
    Mask,
    Node,
    Patches,
    Product,
    Scale,
    Sum,
    Take,
    Tokens,
    Weighted,
    Weights,
    are_dependent,
    are_uncorrelated,
)
from .value_steps import unary_rule, units_of


def kernel_recipe(request: Between) -> Recipe:
    one, two = request.one, request.two
    if one is two and one.keeps_gap and request.own and not request.full:
        return recipe(blocks.variance_block, ones=[Std(one)], as_gap=request.as_gap)
    if not _is_precise(one, two):
        if not request.as_gap:
            return _plain_recipe(request)
        is_own = one is two and not request.full
        return recipe(
            base.to_gap,
            request.on(one, two),
            ones=[Std(one), Index()],
            twos=[Std(two), Index()],
            is_own=is_own,
        )
    if request.as_gap:
        return _precise_recipe(request)
    return recipe(
        base.from_gap, request.on(one, two, as_gap=True), ones=[Std(one)], twos=[Std(two)]
    )


def _is_precise(one: Node, two: Node) -> bool:
    if one is two:
        return one.keeps_gap
    if not (isinstance(one, Activation) and isinstance(two, Activation)):
        return False
    return (
        one.keeps_gap
        and two.keeps_gap
        and one.kind.function == two.kind.function
        and are_dependent(one, two)
    )


def _precise_recipe(request: Between) -> Recipe:
    one, two = request.one, request.two
    if isinstance(one, Features):
        own = [Value(one.values), Std(one), Index()]
        return recipe(inputs.feature_pairs, ones=own, twos=own)
    if isinstance(one, Weighted):
        own = [Std(one.input), Value(one.coefficients)]
        return recipe(
            base.scale_pairs, request.on(one.input, one.input, as_gap=True), ones=own, twos=own
        )
    sides = {"ones": [Prepared(one)], "twos": [Prepared(two)]}
    if (first := unary_rule(one)) and (second := unary_rule(two)):
        before = request.on(first[0], second[0], as_gap=True)
        return recipe(base.apply_rule, before, numbers=[first[1]], **sides)
    return recipe(
        base.add_pairs, *(request.on(part, part, as_gap=True) for part in one.inputs), **sides
    )


def _plain_recipe(request: Between) -> Recipe:
    one, two = request.one, request.two
    if one is two and (dense := as_dense(one)):
        return recipe(blocks.dense_block, request.on(dense[0], dense[0]), numbers=[dense[1]])
    if isinstance(one, Arrangement) and type(one) is type(two):
        return _arranged(request)
    if are_uncorrelated(one, two):
        return recipe(blocks.zero_block)
    if not are_dependent(one, two):
        return recipe(blocks.outer_block, ones=[Mean(one)], twos=[Mean(two)])
    if not request.full and isinstance(one, Take) and _takes_alike(one, two):
        return take_recipe(one, request.on(one.input, two.input), (FIRST,))
    # Undoing the later signal first leads back to a signal paired with itself.
    sides = sorted([(one, FIRST), (two, SECOND)], key=lambda side: -side[0].serial)
    for node, axis in sides:
        if isinstance(node, Linear):
            return _undo_linear(request, node, axis)
    if type(one) is type(two) and (alike := _alike(request)):
        return alike
    for node, axis in sides:
        if scaled := _as_multiple(request, node, axis):
            return scaled
    raise NoRule(
        "combines branches that depend on the same random weights in a way that no rule covers",
        request.serial,
    )


def _takes_alike(one: Take, two: Node) -> bool:
    return (
        isinstance(two, Take)
        and one.input.size == two.input.size
        and np.array_equal(one.index, two.index)
    )


def _replaced(request: Between, axis: int, node: Node, full: bool | None = None) -> Between:
    pair = (node, request.two) if axis == FIRST else (request.one, node)
    return request.on(*pair, full=full)


def _undo_linear(request: Between, node: Linear, axis: int) -> Recipe:
    if isinstance(node, Sum):
        terms = [_replaced(request, axis, part) for part in node.inputs]
        terms = [term for term in terms if not are_uncorrelated(term.one, term.two)]
        return recipe(blocks.total, *terms) if terms else recipe(blocks.zero_block)
    if isinstance(node, Scale | Weighted):
        return linear_recipe(node, _replaced(request, axis, node.input), axis)
    if not request.full and node.size > 1:
        return recipe(positions.diagonal, request.on(request.one, request.two, full=True))
    return linear_recipe(node, _replaced(request, axis, node.input, full=True), axis)


def _arranged(request: Between) -> Recipe:
    one, two = request.one, request.two
    before = request.on(one.input, two.input)
    match one, two:
        case Patches(), Patches() if one.windows == two.windows:
            has_ntk = not one.atoms | two.atoms <= {FINITE}
            return recipe(
                positions.window_mean,
                before,
                windows=one.windows,
                full=request.full,
                has_ntk=has_ntk,
            )
        case Flattened(), Flattened() if one.merged == two.merged:
            return recipe(positions.flatten, before, merged=one.merged, full=before.full)
        case Apart(), Apart() if one.groups == two.groups:
            if not request.full:
                return recipe(blocks.total, before)
            return recipe(positions.keep_apart, before, numbers=[np.array(one.groups)])
    raise NoRule("applies the same weights to two inputs of different layouts", request.serial)


def _alike(request: Between) -> Recipe | None:
    """For two dependent signals of one type."""
    one, two = request.one, request.two
    match one, two:
        case Features(), Features():
            return recipe(inputs.feature_block, ones=[Value(one.values)], twos=[Value(two.values)])
        case Tokens(), Tokens():
            return recipe(inputs.token_block, ones=[Value(one.rows)], twos=[Value(two.rows)])
        case Mask(), Mask() if (one.coin.chance, one.size) == (two.coin.chance, two.size):
            spread = one.jump * two.jump * one.coin.chance * (1 - one.coin.chance)
            return recipe(
                inputs.mask_block,
                numbers=[one.mean * two.mean, spread],
                ones=[Value(one.coin.key)],
                twos=[Value(two.coin.key)],
                positions=one.size,
                full=request.full,
            )
        case Weights(), Weights() if one.atom == two.atom:
            rate = one.gain * two.gain if one.parameter == two.parameter else 0.0
            rule = DenseRule(one.deviation * two.deviation, 0.0, rate, 0.0)
            return recipe(blocks.dense_block, request.on(one.input, two.input), numbers=[rule])
        case Product(), Product():
            for (a, b), (c, d) in ((one.inputs, two.inputs), (one.inputs, two.inputs[::-1])):
                if not any(are_dependent(*pair) for pair in ((a, b), (a, d), (c, b), (c, d))):
                    return recipe(blocks.product_block, request.on(a, c), request.on(b, d))
        case Activation(), Activation() if _share_samples(one, two):
            return recipe(
                few_inputs.sampled_block,
                request.on(one.input, two.input),
                numbers=[units_of(one)],
                ones=[Loadings(one)],
                twos=[Loadings(two)],
                function=one.kind.function,
            )
        case Activation(), Activation() if not (one.kind.is_exp or two.kind.is_exp):
            first, second = (
                NumericalRule(node.kind.function, node.kind.kinks) for node in (one, two)
            )
            return recipe(
                NumericalRule.with_other,
                request.on(one.input, two.input, as_gap=True),
                numbers=[first, second],
                ones=[Prepared(one, first)],
                twos=[Prepared(two, second)],
            )
    return None


def _share_samples(one: Activation, two: Activation) -> bool:
    first, second = ([weights.atom for weights in node.sampled] for node in (one, two))
    return bool(first) and first == second and one.kind.function == two.kind.function


def _as_multiple(request: Between, node: Node, axis: int) -> Recipe | None:
    """Where, as far as the other signal can tell, `node` is a plain multiple of an input."""
    other = request.two if axis == FIRST else request.one
    side = "ones" if axis == FIRST else "twos"
    if isinstance(node, Product) and (found := node.factor_apart_from(other)):
        return recipe(blocks.times, _replaced(request, axis, found[1]), **{side: [Mean(found[0])]})
    if isinstance(node, Activation) and other.is_gaussian:
        values: list[Request] = [Std(node.input), Mean(node, "product"), Mean(node, "slope")]
        return recipe(blocks.with_gaussian, _replaced(request, axis, node.input), **{side: values})
    return None
