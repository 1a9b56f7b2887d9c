"""Operations on plain numbers alone. They are run as they are, for each example."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.core import primitives

from ..graph.plain import Coin, Function, Plain, Unscaled, derive
from .values import Value, as_plain, primitive_function, usable

_ELEMENTWISE_NAMES = """
    abs acos acosh add add_jaxvals and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt
    ceil clamp convert_element_type cos cosh div eq erf erf_inv erfc exp exp2 expm1 floor ge gt
    integer_pow is_finite le log log1p logistic lt max min mul ne neg not or pow rem round rsqrt
    select_n sign sin sinh sqrt square stop_gradient sub tan tanh xor
"""
_NOT_IN_OLDER_JAX = ("log2_p", "one_minus_square_p")
ELEMENTWISE = frozenset(
    [getattr(primitives, f"{name}_p") for name in _ELEMENTWISE_NAMES.split()]
    + [getattr(primitives, name) for name in _NOT_IN_OLDER_JAX if hasattr(primitives, name)]
)
_REDUCTIONS = (
    primitives.reduce_sum_p,
    primitives.reduce_max_p,
    primitives.reduce_min_p,
    primitives.reduce_and_p,
    primitives.reduce_or_p,
)
_VIEWS = (
    primitives.broadcast_in_dim_p,
    primitives.reshape_p,
    primitives.squeeze_p,
    primitives.transpose_p,
    primitives.convert_element_type_p,
)
_POWERS = {primitives.sqrt_p: 0.5, primitives.rsqrt_p: -0.5, primitives.square_p: 2.0}


def compute(equation: core.JaxprEqn, inputs: Sequence[Value]) -> list[Plain]:
    plains = [as_plain(value) for value in inputs]
    if equation.primitive.multiple_results:
        plains = [usable(plain) for plain in plains]
        return [_derived(equation, plains, index) for index in range(len(equation.outvars))]
    result = _derived(equation, plains, None)
    result.flat, result.unscaled = (
        _flat(equation, plains, result.shape),
        _unscaled(equation, plains),
    )
    result.coin = _coin(equation, plains)
    return [result]


def _derived(equation: core.JaxprEqn, plains: list[Plain], index: int | None) -> Plain:
    aval: Any = equation.outvars[index or 0].aval
    if (
        plains
        and (known := plains[0].known) is not None
        and (view := viewed(equation, known)) is not None
    ):
        # In NumPy, which compiles nothing and keeps a broadcast small.
        result = Plain.constant(view if view.dtype == aval.dtype else view.astype(aval.dtype))
        return dataclasses.replace(result, history=plains[0].history)
    dtypes = tuple(variable.aval.dtype for variable in equation.invars)  # pyright: ignore[reportAttributeAccessIssue]
    function = Function.of(_in_dtypes, function=primitive_function(equation, index), dtypes=dtypes)
    return derive(function, *plains, shape=aval.shape, dtype=aval.dtype)


def _in_dtypes(*inputs: Any, function: Function, dtypes: tuple[Any, ...]) -> Any:
    pairs = zip(inputs, dtypes, strict=True)
    return function(
        *(value if value.dtype == dtype else value.astype(dtype) for value, dtype in pairs)
    )


def viewed(equation: core.JaxprEqn, array: np.ndarray) -> np.ndarray | None:
    """The result of an operation that only rearranges one array, or `None` for any other."""
    params = equation.params
    match equation.primitive:
        case primitives.broadcast_in_dim_p:
            new = [
                a for a in range(len(params["shape"])) if a not in params["broadcast_dimensions"]
            ]
            return np.broadcast_to(np.expand_dims(array, new), params["shape"])
        case primitives.reshape_p:
            return array.transpose(params["dimensions"] or range(array.ndim)).reshape(
                params["new_sizes"]
            )
        case primitives.squeeze_p:
            return array.squeeze(params["dimensions"])
        case primitives.transpose_p:
            return array.transpose(params["permutation"])
        case primitives.rev_p:
            return np.flip(array, params["dimensions"])
        case primitives.slice_p:
            steps = params["strides"] or [1] * array.ndim
            return array[
                (*map(slice, params["start_indices"], params["limit_indices"], steps), ...)
            ]
        case primitives.stop_gradient_p:
            return array
        case primitives.convert_element_type_p if jnp.issubdtype(params["new_dtype"], jnp.floating):
            return array
    return None


def _flat(
    equation: core.JaxprEqn, plains: list[Plain], shape: tuple[int, ...]
) -> tuple[bool, ...] | None:
    primitive, params = equation.primitive, equation.params
    if primitive in ELEMENTWISE:
        each = [plain.flat_axes for plain in plains if plain.shape]
        return tuple(map(all, zip(*each, strict=True)))
    if primitive in _REDUCTIONS:
        return tuple(
            flat for axis, flat in enumerate(plains[0].flat_axes) if axis not in params["axes"]
        )
    if primitive not in (*_VIEWS, primitives.slice_p, primitives.rev_p) or not plains[0].size:
        return None
    # A stand-in with the same broadcast axes shows in its strides what a view does to them.
    first = plains[0]
    small = np.empty(
        [1 if flat else n for flat, n in zip(first.flat_axes, first.shape, strict=True)], np.uint8
    )
    view = viewed(equation, np.broadcast_to(small, first.shape))
    return (
        None
        if view is None
        else tuple(not step or n == 1 for step, n in zip(view.strides, shape, strict=True))
    )


def _unscaled(equation: core.JaxprEqn, plains: list[Plain]) -> Unscaled | None:
    """Follows a sum over the units until it has been divided by their number."""
    sums = [plain.unscaled for plain in plains if plain.unscaled]
    if not sums:
        return None
    primitive, found = equation.primitive, sums[0]
    numbers = [plain.number for plain in plains if plain.number is not None]
    is_numerator = primitive is primitives.mul_p or (
        primitive is primitives.div_p and not plains[1].unscaled
    )
    if len(sums) == 1 and is_numerator:
        factor = (
            abs(numbers[0]) ** (1 if primitive is primitives.mul_p else -1)
            if numbers and numbers[0]
            else 1.0
        )
        return after_factor(found, factor)
    if primitive in _POWERS:
        return found._replace(
            power=found.power * _POWERS[primitive], factor=found.factor ** _POWERS[primitive]
        )
    is_alike = all(other[:3] == found[:3] for other in sums)
    if is_alike and primitive in (
        *_VIEWS,
        primitives.slice_p,
        primitives.neg_p,
        primitives.add_p,
        primitives.sub_p,
        primitives.select_n_p,
        primitives.reduce_sum_p,
    ):
        return found
    return usable(next(plain for plain in plains if plain.unscaled)).unscaled


def after_factor(found: Unscaled, factor: float) -> Unscaled | None:
    """`None` if the sum is now a mean, or smaller. An unbiased variance divides by one less."""
    exact = [float(n) ** -found.power for n in (found.units, found.units - 1) if n]
    total = found.factor * factor
    if any(math.isclose(factor, each, rel_tol=1e-5) for each in exact):
        return None
    return (
        None if found.power > 0 and total <= exact[0] * (1 + 1e-5) else found._replace(factor=total)
    )


def _coin(equation: core.JaxprEqn, plains: list[Plain]) -> Coin | None:
    """Follows a dropout mask through views and through arithmetic with constants."""
    coins = [plain.coin for plain in plains if plain.coin]
    if len(coins) != 1:
        return None
    primitive, coin = equation.primitive, coins[0]
    if primitive in (primitives.broadcast_in_dim_p, primitives.reshape_p, primitives.squeeze_p):
        return coin
    if primitive not in ELEMENTWISE or any(
        plain.number is None and not plain.coin for plain in plains
    ):
        return None
    pairs = [np.array(coin.outcomes if p.coin else [p.number] * 2, p.dtype) for p in plains]
    with jax.ensure_compile_time_eval():
        return coin._replace(
            outcomes=tuple(np.asarray(primitive_function(equation)(*pairs)).tolist())
        )
