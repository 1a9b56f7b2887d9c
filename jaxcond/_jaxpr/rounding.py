"""How far rounding could move each entry of a result, measured by rounding at random.

Each number is carried with a few shaken copies, on a last axis. Comparisons read the unshaken one,
so that all copies take the same branches and a kink is not mistaken for rounding.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.core import primitives

from .._device.precision import epsilon
from .compiling import jit
from .walks import (
    CONTROL_FLOW,
    CUSTOM_RULES,
    bind,
    interpret,
    is_checkpoint,
    is_inexact,
    parameters_of,
    rebind,
)

# Rounding is taken to reach this many times the largest move of a shaken copy.
MARGIN = 16
# Long sums in float64 lose more than one rounding, and these digits are to spare.
FINEST = 16 * epsilon(np.float64)
_COPIES = 6
_STEPPED = (primitives.sign_p, primitives.floor_p, primitives.ceil_p, primitives.round_p)
# Their results can be far smaller than the rounding of their arguments.
_CANCELLING = (
    primitives.add_p,
    primitives.add_jaxvals_p,
    primitives.sub_p,
    primitives.reduce_sum_p,
    primitives.cumsum_p,
    primitives.dot_general_p,
    primitives.conv_general_dilated_p,
    primitives.scatter_add_p,
    primitives.linear_solve_p,
    primitives.fft_p,
    primitives.log_p,
    primitives.sin_p,
    primitives.cos_p,
    # JAX 0.10 has no such primitive. Later versions use it in the derivative of tanh.
    getattr(primitives, "one_minus_square_p", None),
)
# On a CPU, batches of these wait for threads of the pool that runs them, and two at once can hang.
_FACTORISING = (
    primitives.cholesky_p,
    primitives.linear_solve_p,
    primitives.eig_p,
    primitives.eigh_p,
    primitives.lu_p,
    primitives.qr_p,
    primitives.svd_p,
    primitives.triangular_solve_p,
)


def rounding_of(
    function: Callable[..., Any],
    data: Sequence[Any],
    arguments: Sequence[Any],
    spreads: Sequence[Any],
    *,
    of_data: float,
    of_steps: float,
) -> Any:
    """The reach of rounding in each entry of `function(data, *arguments)`.

    Each argument is uncertain by its spread. `of_data` is the relative rounding of the constants,
    and `of_steps` that of the arithmetic.
    """
    traced, shaker = jax.make_jaxpr(function)(data, *arguments), _Shaker(of_data, of_steps)
    inputs = [
        shaker.admit(variable, value)
        for variable, value in zip(traced.jaxpr.invars, data, strict=False)
    ]
    for argument, spread in zip(arguments, spreads, strict=True):
        inputs.append(argument[:, None] + spread[:, None] * shaker.noise(argument.shape))
    (result,) = shaker.run(traced, inputs)
    moves = jnp.abs(result - result[..., :1])
    return MARGIN * jnp.where(jnp.isfinite(moves), moves, 0).max(axis=-1)


@functools.partial(jit, static_argnums=0)
def _noise(shape: tuple[int, ...], number: Any) -> Any:
    """Sizes from ½ to 1 with random signs, by a hash that compiles faster than a random key."""
    bits = jnp.arange(np.prod(shape, dtype=int) * _COPIES, dtype=jnp.uint32) + number
    for multiplier in (0x9E3779B1, 0x85EBCA6B):
        bits = (bits ^ (bits >> 15)) * np.uint32(multiplier)
    uniform = bits.astype(jnp.float64).reshape(*shape, _COPIES) / 2**32 - 0.5
    return jnp.where(jax.lax.broadcasted_iota(int, uniform.shape, len(shape)) > 0, 1, 0) * (
        uniform + jnp.sign(uniform) / 2
    )


def _one_by_one(equation: core.JaxprEqn, inputs: list[Any], axes: list[int | None]) -> list[Any]:
    def on_copy(copy: Any) -> list[Any]:
        pairs = zip(inputs, axes, strict=True)
        return bind(equation, [item[..., copy] if axis else item for item, axis in pairs])

    return [jnp.moveaxis(item, 0, -1) for item in jax.lax.map(on_copy, jnp.arange(_COPIES))]


def _only_decides(equation: core.JaxprEqn) -> bool:
    """Such a loop or call reads the unshaken numbers anyway, and needs no copies inside."""
    return bool(equation.outvars) and not any(map(is_inexact, equation.outvars))


def _copied(value: Any) -> Any:
    return jnp.broadcast_to(jnp.expand_dims(value, -1), (*jnp.shape(value), _COPIES))


def _copied_type(variable: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*variable.aval.shape, _COPIES), variable.aval.dtype)


@final
class _Shaker:
    def __init__(self, of_data: float, of_steps: float):
        self._of_data, self._of_steps = max(of_data, FINEST), max(of_steps, FINEST)
        self._numbers = itertools.count(1)

    def run(self, body: Any, arguments: Sequence[Any]) -> list[Any]:
        return interpret(body, arguments, self._apply, self.admit)

    def noise(self, shape: tuple[int, ...]) -> Any:
        return _noise(shape, np.uint32(next(self._numbers) * 0x61C88647 % 2**32))

    def admit(self, variable: Any, value: Any) -> Any:
        if not is_inexact(variable):
            return value
        copies = _copied(jnp.asarray(value, variable.aval.dtype))
        if isinstance(variable, core.Literal) or jnp.iscomplexobj(copies):
            return copies
        # Numbers such as 1 and ½ were not rounded.
        is_round = copies == jax.lax.reduce_precision(copies, 11, 4)
        shaken = jnp.where(is_round, copies, self._shaken(copies, self._of_data))
        if copies.ndim != 3 or copies.shape[0] != copies.shape[1]:
            return shaken
        # In a computed matrix, such as an inverse, what should be zero is rounding throughout.
        sizes = jnp.sqrt(jnp.abs(jnp.diagonal(value)))
        is_residue = jnp.abs(value) < MARGIN * self._of_data * jnp.outer(sizes, sizes)
        is_residue &= value != jnp.round(value)
        return jnp.where(is_residue[..., None], self._shaken(copies, 1.0), shaken)

    def _shaken(self, copies: Any, size: float) -> Any:
        size = max(size, epsilon(copies.dtype))
        return (copies * (1 + size * self.noise(copies.shape[:-1]))).astype(copies.dtype)

    def _apply(self, equation: core.JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
        primitive, parameters = equation.primitive, equation.params
        if primitive in CUSTOM_RULES:
            return self.run(parameters["call_jaxpr"], inputs)
        if is_checkpoint(equation):
            return self.run(parameters_of(equation)["jaxpr"], inputs)
        if primitive in CONTROL_FLOW and not _only_decides(equation):
            return rebind(equation, inputs, self.run, _copied_type)
        axes = [-1 if is_inexact(variable) else None for variable in equation.invars]
        is_discrete = primitive in _STEPPED or not all(map(is_inexact, equation.outvars))
        is_black_box = equation.effects or any(map(callable, parameters.values()))
        if is_discrete or is_black_box or -1 not in axes:
            exact = [
                item[..., 0] if axis else item for item, axis in zip(inputs, axes, strict=True)
            ]
            is_rounded = primitive.multiple_results
            return [
                (self._shaken(_copied(item), self._of_steps) if is_rounded else _copied(item))
                if is_inexact(variable)
                else item
                for item, variable in zip(bind(equation, exact), equation.outvars, strict=True)
            ]
        is_widening = primitive is primitives.convert_element_type_p and (
            inputs[0].dtype != parameters["new_dtype"]
        )
        if primitive in _CANCELLING or is_widening:
            inputs = [
                self._shaken(item, self._of_steps)
                if axis and not isinstance(variable, core.Literal)
                else item
                for item, axis, variable in zip(inputs, axes, equation.invars, strict=True)
            ]
        if primitive in _FACTORISING:
            return _one_by_one(equation, inputs, axes)
        return jax.vmap(lambda *items: bind(equation, items), axes, -1)(*inputs)
