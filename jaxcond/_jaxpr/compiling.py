"""Compiling a program only as well as its running time repays.

On a CPU, XLA takes a quarter of a second to optimise a program that a small check then runs for a
millisecond. Inside `repeated`, the programs of `jit` and `filter_jit` are weighed first, and light
ones are compiled in a fifth of that time. The choice depends on shapes alone, never on timing or on
earlier calls, so the same call always rounds the same way.
"""

import contextlib
import contextvars
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import equinox as eqx
import jax
import jax.core
from jax.extend import core
from jax.extend.core import primitives

from .._device.tiles import by_device
from .walks import bodies_of

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# What a loop is taken to run, if its length is data.
LOOP_STEPS = 256
# The limits below leave room for a user to call again. A command does not, and says so with this.
ONLY_CALL = 1 / 8

_IN_ONE_PIECE: dict[str, Any] = {"xla_cpu_parallel_codegen_split_count": 1}
if jax.__version_info__ < (0, 11):
    # The older code generator is twice as quick. Later versions of XLA do not have it.
    _IN_ONE_PIECE["xla_cpu_use_fusion_emitters"] = False
# By default XLA uses only half of a processor's 512-bit registers, if it has them.
_WIDEST_VECTORS = {"xla_cpu_prefer_vector_width": 512}
# XLA's options for a program that handles up to so many numbers in all its calls. At each limit
# the slower code costs about a tenth of the time that its compilation saves.
_EFFORTS = {
    2**26: _IN_ONE_PIECE | {"xla_backend_optimization_level": 0},
    2**31: _IN_ONE_PIECE | _WIDEST_VECTORS | {"xla_backend_optimization_level": 1},
    math.inf: _WIDEST_VECTORS,
}
# Forms of arguments for each function. They keep its static arguments alive.
_REMEMBERED = 32

_calls: contextvars.ContextVar[float | None] = contextvars.ContextVar("calls", default=None)
with jax.core.eval_context():
    _NOT_TRACING = core.get_opaque_trace_state()


@contextlib.contextmanager
def repeated(times: float = 1) -> Iterator[None]:
    """Says that each program in here runs about so many times. Nested scopes multiply.

    Outside every scope a program is fully optimised, since a user may call it without end.
    """
    token = _calls.set((_calls.get() or 1) * times)
    try:
        yield
    finally:
        _calls.reset(token)


def jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.jit`, with the effort that `repeated` calls for."""
    choose = chooser(function, **options)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return choose(*args, **kwargs)(*args, **kwargs)

    return call


def chooser(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """From some arguments to the `jax.jit` that suits them, for callers who weigh only once."""
    # All share one trace.
    compiled = {
        most: jax.jit(function, compiler_options=effort, **options)
        for most, effort in _EFFORTS.items()
    }
    optimized = jax.jit(function, **options)
    weighed: dict[Any, int] = {}

    def choose(*args: Any, **kwargs: Any) -> Any:
        calls = _calls.get()
        if calls is None or not _may_choose():
            return optimized
        leaves, structure = jax.tree.flatten((args, kwargs))
        form = structure, *((x.shape, x.dtype) if eqx.is_array(x) else x for x in leaves)
        if (work := weighed.get(form)) is None:
            if len(weighed) > _REMEMBERED:
                weighed.clear()
            work = weighed[form] = _work(optimized.trace(*args, **kwargs).jaxpr.jaxpr)
        return compiled[min(most for most in compiled if calls * work <= most)]

    return choose


def filter_jit(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """The same for `equinox.filter_jit`: arrays are traced, and everything else is static."""

    def on_arrays(rest: _Rest, arrays: list[Any]) -> tuple[_Rest, list[Any]]:
        args, kwargs = rest.around(arrays)
        return _split(function(*args, **kwargs))  # pyright: ignore[reportCallIssue]

    on_arrays.__name__ = on_arrays.__qualname__ = function.__name__
    compiled = jit(on_arrays)

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        rest, arrays = compiled(*_split((args, kwargs)))
        return rest.around(arrays)

    return call


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Rest:
    """A tree without its arrays, whose places hold `None`."""

    structure: Any
    leaves: tuple[Any, ...]

    def around(self, arrays: list[Any]) -> Any:
        remaining = iter(arrays)
        return self.structure.unflatten(
            next(remaining) if leaf is None else leaf for leaf in self.leaves
        )


def _split(tree: Any) -> tuple[_Rest, list[Any]]:
    leaves, structure = jax.tree.flatten(tree)
    others = tuple(None if eqx.is_array(leaf) else leaf for leaf in leaves)
    arrays = [leaf for leaf, other in zip(leaves, others, strict=True) if other is None]
    return _Rest(structure, others), arrays


def _may_choose() -> bool:
    """Only the outermost program takes options, and these are a CPU's."""
    return core.get_opaque_trace_state() == _NOT_TRACING and by_device(cpu=True, accelerator=False)


def _work(program: core.Jaxpr) -> int:
    """How many numbers the generated code handles. Large products go to a library instead."""
    return sum(map(_work_of_step, program.eqns))


def _work_of_step(step: core.JaxprEqn) -> int:
    if bodies := bodies_of(step):
        unknown = LOOP_STEPS if step.primitive is primitives.while_p else 1
        return step.params.get("length", unknown) * sum(map(_work, bodies))
    # These touch only a part of their first operand.
    if step.primitive in (primitives.dynamic_slice_p, primitives.gather_p):
        touched = step.outvars
    elif step.primitive in (primitives.dynamic_update_slice_p, primitives.scatter_p):
        touched = step.invars[1:]
    else:
        touched = [*step.invars, *step.outvars]
    size = max((math.prod(getattr(item.aval, "shape", ())) for item in touched), default=0)
    # One step of the program, but about a hundred operations on each number.
    return size * (100 if step.primitive is primitives.random_bits_p else 1)
