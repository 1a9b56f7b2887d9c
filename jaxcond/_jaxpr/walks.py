"""Walking a traced program: listing its steps, and running them one by one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.core import primitives

from .._device.precision import coarsest_dtype

Apply = Callable[[core.JaxprEqn, list[Any]], Sequence[Any]]

# Their bodies can be swapped for others with the same arguments.
CONTROL_FLOW = (primitives.jit_p, primitives.scan_p, primitives.while_p, primitives.cond_p)
_BODIES = ("jaxpr", "cond_jaxpr", "body_jaxpr", "branches")
CUSTOM_RULES = (primitives.custom_jvp_call_p, primitives.custom_vjp_call_p)


def is_inexact(variable: Any) -> bool:
    return jnp.issubdtype(getattr(variable.aval, "dtype", int), jnp.inexact)


def opened(body: Any) -> tuple[core.Jaxpr, Sequence[Any]]:
    return (body.jaxpr, body.consts) if isinstance(body, core.ClosedJaxpr) else (body, [])


def parameters_of(equation: core.JaxprEqn) -> dict[str, Any]:
    """Under `jax_remat3`, a checkpoint is a `hijax` primitive: an object that holds its own."""
    return getattr(equation.params.get("_prim"), "params", equation.params)


def bodies_of(equation: core.JaxprEqn) -> list[core.Jaxpr]:
    return list(core.jaxprs_in_params(parameters_of(equation)))


def is_checkpoint(equation: core.JaxprEqn) -> bool:
    """Whether it is a `jax.checkpoint`. The `hijax` form has no public class to match."""
    return {"jaxpr", "policy"} <= parameters_of(equation).keys()


def _is_checkpoint_name(equation: core.JaxprEqn) -> bool:
    """Whether it is a `checkpoint_name`, which only labels its operand for a policy."""
    is_hijax = "_prim" in equation.params
    return equation.primitive is primitives.name_p or (
        is_hijax and type(equation.params["_prim"]).__name__ == "CheckpointName"
    )


def equations(steps: Iterable[core.JaxprEqn]) -> Iterator[core.JaxprEqn]:
    """These steps, each followed by those inside its loops, branches and calls."""
    for step in steps:
        yield step
        for body in bodies_of(step):
            yield from equations(body.eqns)


def reached_from(program: core.Jaxpr, sources: Iterable[core.Var]) -> set[core.Var]:
    """These variables, and all that depend on them. A loop or a call counts as one step."""
    reached = set(sources)
    for step in program.eqns:
        if any(isinstance(atom, core.Var) and atom in reached for atom in step.invars):
            reached.update(step.outvars)
    return reached


def scan_counts(equation: core.JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried.

    Versions of JAX record these differently, but only stacked arrays lose an axis inside the loop.
    """

    def unstacked(outside: Sequence[Any], inside: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outside, inside, strict=True))

    body = opened(equation.params["jaxpr"])[0]
    carried = unstacked(equation.outvars, body.outvars)
    return unstacked(equation.invars, body.invars) - carried, carried


def coarsest_in(steps: Iterable[core.JaxprEqn], results: Sequence[Any] = ()) -> np.dtype:
    """The least precise dtype in `results` or read by a step, such as a closed-over constant's."""
    variables = [*results, *(item for step in steps for item in step.invars)]
    dtypes = {variable.aval.dtype for variable in variables if is_inexact(variable)}
    return coarsest_dtype([np.zeros((), dtype) for dtype in dtypes])


def bind(equation: core.JaxprEqn, inputs: Sequence[Any], **changes: Any) -> list[Any]:
    primitive = equation.primitive
    with equation.ctx.manager:
        result = primitive.bind(*inputs, **primitive.get_bind_params(equation.params | changes))
    return list(result) if primitive.multiple_results else [result]


def interpret(
    body: Any, arguments: Sequence[Any], apply: Apply, admit: Callable[[Any, Any], Any]
) -> list[Any]:
    """Runs each step by `apply`. Constants enter through `admit(variable, value)`."""
    jaxpr, constants = opened(body)
    values = dict(zip(jaxpr.invars, arguments, strict=True))
    for variable, constant in zip(jaxpr.constvars, constants, strict=True):
        values[variable] = admit(variable, constant)

    def read(atom: Any) -> Any:
        return admit(atom, atom.val) if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        inputs = [read(atom) for atom in equation.invars]
        outputs = inputs if _is_checkpoint_name(equation) else apply(equation, inputs)
        values.update(zip(equation.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def rebind(
    equation: core.JaxprEqn,
    inputs: Sequence[Any],
    run: Callable[[Any, Sequence[Any]], Any],
    retype: Callable[[Any], Any],
) -> list[Any]:
    """Runs a step with its bodies traced through `run`, on the types that `retype` gives."""

    def retrace(body: Any) -> Any:
        if not isinstance(body, core.ClosedJaxpr):
            return body
        types = [retype(item) if is_inexact(item) else item.aval for item in body.jaxpr.invars]
        return jax.make_jaxpr(lambda *arguments: run(body, arguments))(*types)

    names = [name for name in _BODIES if name in equation.params]
    bodies = {name: jax.tree.map(retrace, equation.params[name]) for name in names}
    return bind(equation, inputs, **bodies)
