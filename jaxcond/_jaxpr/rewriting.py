"""A traced function, run again in float64 and without its own derivative rules."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.core import primitives

from . import walks
from .walks import CUSTOM_RULES, bind, equations, is_inexact

# The rules of relu, softplus, softmax and their like are more accurate than their bodies.
_JAX_RULES = tuple(
    str(Path(jax.__file__).parent / "_src" / name)
    for name in ("nn/functions.py", "lax/other.py", "ops/special.py", "scipy/special.py")
)


def wide(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return np.dtype(np.complex128)
    return np.dtype(np.float64) if jnp.issubdtype(dtype, jnp.floating) else dtype


def cast(value: Any, dtype: Any) -> Any:
    return value if value.dtype == dtype else jax.lax.convert_element_type(value, dtype)


def without_derivative(value: Any) -> Any:
    """Our own `stop_gradient`, where no derivative is lost. It does not count as a rule."""
    return jax.lax.stop_gradient(value)


def rules_in(jaxpr: core.Jaxpr) -> tuple[str, ...]:
    """The names of the derivative rules that the user's code sets, each once."""
    return tuple(dict.fromkeys(filter(None, map(_rule_of, equations(jaxpr.eqns)))))


def _rule_of(equation: core.JaxprEqn) -> str | None:
    if equation.primitive in CUSTOM_RULES:
        source = walks.opened(equation.params["call_jaxpr"])[0].debug_info
        kind = equation.primitive.name.removesuffix("_call")
        is_from_jax = source.func_filename in _JAX_RULES
        return None if is_from_jax else f"the `{kind}` of `{source.func_name}`"
    if equation.primitive is primitives.stop_gradient_p:
        frames = getattr(equation.source_info.traceback, "frames", ())
        return None if any(map(_is_trusted, frames)) else "`stop_gradient`"
    return None


def _is_trusted(frame: Any) -> bool:
    is_ours = (frame.file_name, frame.function_name) == (__file__, without_derivative.__name__)
    return is_ours or frame.file_name in _JAX_RULES


def _is_opaque(equation: core.JaxprEqn) -> bool:
    """Whether the step calls code that is tied to its dtypes, as a callback is."""
    return bool(walks.bodies_of(equation)) or any(map(callable, equation.params.values()))


def plainly(body: Any, arguments: Sequence[Any]) -> list[Any]:
    """The function's values in float64. Autodiff of this sees none of the user's rules."""
    widened = [cast(argument, wide(argument.dtype)) for argument in arguments]
    return walks.interpret(body, widened, _apply_plainly, _admit_widely)


def _admit_widely(variable: Any, value: Any) -> Any:
    dtype = variable.aval.dtype
    if isinstance(variable, core.Literal):
        return np.asarray(value, dtype).astype(wide(dtype))
    return cast(jnp.asarray(value), wide(dtype))


def _is_narrow(variable: Any) -> bool:
    return is_inexact(variable) and variable.aval.dtype != wide(variable.aval.dtype)


def _needs_rewriting(step: core.JaxprEqn) -> bool:
    is_narrow = any(map(_is_narrow, [*step.invars, *step.outvars]))
    return is_narrow or _rule_of(step) is not None or step.primitive is primitives.nextafter_p


def _apply_plainly(equation: core.JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
    primitive, parameters = equation.primitive, equation.params
    if not any(map(_needs_rewriting, equations([equation]))):
        return bind(equation, inputs)
    if primitive is primitives.nextafter_p:
        # ODE solvers nudge their times with it, and it has no derivative of its own.
        fixed = jax.lax.stop_gradient(inputs)
        return [jax.lax.nextafter(*fixed) + jnp.nan_to_num(inputs[0] - fixed[0])]
    if _rule_of(equation):
        return plainly(parameters["call_jaxpr"], inputs) if primitive in CUSTOM_RULES else inputs
    if walks.is_checkpoint(equation):
        return plainly(walks.parameters_of(equation)["jaxpr"], inputs)
    if primitive in walks.CONTROL_FLOW:
        return walks.rebind(equation, inputs, plainly, _wide_type)
    if primitive is primitives.scatter_add_p:
        add = functools.partial(jax.lax.scatter_add, mode=parameters["mode"])
        return [add(*inputs, dimension_numbers=parameters["dimension_numbers"])]
    if _is_opaque(equation) or primitive is primitives.bitcast_convert_type_p:
        narrow = [
            cast(value, variable.aval.dtype) if is_inexact(variable) else value  # pyright: ignore[reportAttributeAccessIssue]
            for value, variable in zip(inputs, equation.invars, strict=True)
        ]
        return [cast(output, wide(output.dtype)) for output in bind(equation, narrow)]
    dtypes = {name: wide(item) for name, item in parameters.items() if isinstance(item, np.dtype)}
    return bind(equation, inputs, **dtypes)


def _wide_type(variable: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(variable.aval.shape, wide(variable.aval.dtype))
