"""A whole run of elementwise steps on one signal, as one function."""

import dataclasses
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import primitives
from jaxtyping import Array

from ...._errors import InputError
from ..graph.algebra import add, level, multiply, scale, spread
from ..graph.bending import bend, can_bend
from ..graph.plain import NoRule, next_serial
from ..graph.signals import Node

# The operation of a value with a derivative rule of its own. Its arguments are the value, and then
# each input with the slope in it.
OWN_SLOPE = "own slope"


class Number(NamedTuple):
    """`kind` is `float`, or the dtype of an integer or a boolean."""

    value: Any
    kind: Any


@final
@dataclasses.dataclass(eq=False)
class Expression:
    """An elementwise operation on numbers and on other expressions of the same `base`."""

    operation: Any
    params: tuple
    arguments: tuple["Expression | Node | Number", ...]
    base: Node

    def __post_init__(self):
        self.serial = next_serial()
        self.node: Node | None = None
        found = self.as_multiple()
        self.is_linear: bool = found is not None and _is_linear(found[0])

    def as_multiple(self) -> tuple[Any, float] | None:
        match self.operation, self.arguments:
            case primitives.neg_p, (inner,):
                return inner, -1.0
            case primitives.mul_p, (Number(value), inner) | (inner, Number(value)):
                return inner, float(value)
            case primitives.div_p, (inner, Number(value)) if value:
                return inner, 1 / value
        return None

    def as_product(self) -> tuple[Any, Any] | None:
        is_square = self.operation is primitives.square_p or (
            self.operation is primitives.integer_pow_p and ("y", 2) in self.params
        )
        if is_square:
            return self.arguments[0], self.arguments[0]
        return (
            (self.arguments[0], self.arguments[1]) if self.operation is primitives.mul_p else None
        )


def base_of(content: Node | Expression) -> Node:
    return content.base if isinstance(content, Expression) else content


def _is_linear(content: Any) -> bool:
    return not isinstance(content, Expression) or content.is_linear


def peeled(content: Node | Expression) -> tuple[Node | Expression, float]:
    """Without the constant factors that were applied last, and their product."""
    factor = 1.0
    while isinstance(content, Expression) and (found := content.as_multiple()):
        content, factor = found[0], factor * found[1]
    return content, factor


class Formula(NamedTuple):
    """Steps of (operation, params, arguments). An integer argument is an earlier result, from 1
    on, and 0 is the function's own argument. Equal formulas compile only once."""

    steps: tuple[tuple[Any, tuple, tuple[int | Number, ...]], ...]

    def __call__(self, t: Array) -> Array:
        def read(argument: int | Number) -> Array:
            if not isinstance(argument, Number):
                return results[argument]
            return jnp.full(
                t.shape, argument.value, t.dtype if argument.kind is float else argument.kind
            )

        results = [t]
        for operation, params, arguments in self.steps:
            inputs = [read(argument) for argument in arguments]
            if operation == OWN_SLOPE:
                results.append(_with_own_slopes(*inputs))
            elif operation is primitives.convert_element_type_p:
                dtype = dict(params)["new_dtype"]
                results.append(
                    inputs[0].astype(t.dtype if jnp.issubdtype(dtype, jnp.floating) else dtype)
                )
            else:
                results.append(operation.bind(*inputs, **dict(params)))
        return results[-1]


@jax.custom_jvp
def _with_own_slopes(value: Array, *_: Array) -> Array:
    return value


@_with_own_slopes.defjvp
def _own_slopes(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    changes = [
        slope * tangent for slope, tangent in zip(primals[2::2], tangents[1::2], strict=True)
    ]
    return _with_own_slopes(*primals), sum(changes[1:], changes[0])


def _parts(top: Expression, stop: Any) -> list[Expression]:
    """The expressions that `top` is made of, back to those that `stop` selects, earliest first."""
    found, waiting = {top}, [top]
    while waiting:
        for argument in waiting.pop().arguments:
            if isinstance(argument, Expression) and argument not in found and not stop(argument):
                found.add(argument)
                waiting.append(argument)
    return sorted(found, key=lambda part: part.serial)


def _argument_of(top: Expression) -> Node | Expression:
    """The last multiple of the base through which all paths go. It takes a layer's gain, so that
    the formula itself is the same at every width."""
    chains = []
    for part in _parts(top, _is_linear):
        for argument in part.arguments:
            if not isinstance(argument, Number) and _is_linear(argument):
                chains.append([argument])
                while isinstance(last := chains[-1][-1], Expression) and (
                    found := last.as_multiple()
                ):
                    chains[-1].append(found[0])
    return next(link for link in chains[0] if all(link in chain for chain in chains))


def _formula(top: Expression, argument: Node | Expression) -> Formula:
    parts = _parts(top, lambda part: part is argument)
    places = {part: place for place, part in enumerate([argument, *parts])}
    return Formula(
        tuple(
            (
                part.operation,
                part.params,
                tuple(a if isinstance(a, Number) else places[a] for a in part.arguments),
            )
            for part in parts
        )
    )


def settled_node(content: Node | Expression | Number, size: int = 1) -> Node:
    if isinstance(content, Number):
        return spread(level(float(content.value)), size)
    if not isinstance(content, Expression):
        return content
    if content.node is None:
        content.node = _settle(content)
    return content.node


def _settle(top: Expression) -> Node:
    if found := top.as_multiple():
        return scale(settled_node(found[0]), found[1])
    argument = _argument_of(top)
    root = settled_node(argument)
    is_gaussian = can_bend(root)
    if top.operation in (primitives.add_p, primitives.add_jaxvals_p, primitives.sub_p):
        is_shift = any(isinstance(part, Number) for part in top.arguments)
        if is_shift or not is_gaussian or all(map(_is_linear, top.arguments)):
            first, second = (settled_node(part, root.size) for part in top.arguments)
            return add(first, scale(second, -1.0 if top.operation is primitives.sub_p else 1.0))
    if not is_gaussian and (factors := top.as_product()):
        return multiply(*(settled_node(factor) for factor in factors))
    try:
        return bend(root, _formula(top, argument))
    except InputError as error:
        bends = (
            part
            for part in _parts(top, _is_linear)
            if part.operation not in (primitives.add_p, primitives.sub_p)
        )
        raise NoRule(str(error), next(bends, top).serial) from None


def number_like(value: Any, dtype: Any) -> Number:
    return Number(value, float if jnp.issubdtype(dtype, jnp.floating) else np.dtype(dtype))
