"""A user's function as compiled programs on float64 vectors: values, derivatives and rounding."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, final

import equinox as eqx
import jax
import numpy as np
from jax.extend import core
from jax.extend.core import primitives
from jaxtyping import PyTree

from .._device.precision import epsilon, is_floating
from .._errors import InputError
from .._jaxpr.closures import copied_constants
from .._jaxpr.compiling import chooser, repeated
from .._jaxpr.rewriting import cast, plainly, rules_in, wide
from .._jaxpr.rounding import FINEST, MARGIN, rounding_of
from .._jaxpr.walks import coarsest_in, equations
from ._vectors import Layout, Point

# The value; Jv, by forward mode; Jᵀv; and Jv where there is only a reverse mode.
Kind = Literal["value", "forward", "reverse", "transposed"]
Mode = tuple[Kind, bool]

_SOLVER_STEPS = 600
# A probe evaluates a function about this many times for each estimate of its rounding.
_CALLS_PER_ROUNDING = 16
# A loop whose carry starts in float32 can only be traced on float32 arguments.
_PRECISIONS = ((True, np.float64), (False, np.float32), (True, np.float32))


class UntraceableError(InputError):
    """The function needs concrete arguments."""

    @staticmethod
    def of(source: str, error: Exception) -> "UntraceableError":
        return UntraceableError(
            f"`{source}` must be traceable by JAX: write it with `jax.numpy`, and branch with "
            f"`jnp.where`. {str(error).splitlines()[0]}"
        )


@final
class _Programs:
    """What can be compiled from one trace. A mode is a kind, and whether the user's rules apply."""

    def __init__(self, traced: core.ClosedJaxpr, layout: Layout, is_narrow: bool):
        jaxpr, self.layout, self.is_narrow = traced.jaxpr, layout, is_narrow
        self.dtype, self.rules = coarsest_in(equations(jaxpr.eqns), jaxpr.outvars), rules_in(jaxpr)
        steps = [step.primitive for step in equations(jaxpr.eqns)]
        self.draws = primitives.random_bits_p in steps
        # Shaking every step of an ODE solver would take a minute to compile.
        self.is_solver = primitives.while_p in steps and len(steps) > _SOLVER_STEPS
        # XLA spreads a large program over threads, and on those a callback gets no float64.
        self.calls_back = any(step.name.endswith("_callback") for step in steps)
        # Copies, since JAX remembers the dtype of a NumPy array while a program holds it.
        self.constants = copied_constants(traced)
        self.types: list[Any] = [item.aval for item in (*jaxpr.constvars, *jaxpr.invars)]
        self._jaxpr, self._compiled = jaxpr, {}

    def _run(self, by_rules: bool, data: Sequence[Any], *arguments: Any) -> Any:
        values, first = [*data, *arguments], len(self.constants)
        if by_rules:
            values = [cast(item, aval.dtype) for item, aval in zip(values, self.types, strict=True)]
        body = core.ClosedJaxpr(self._jaxpr, values[:first])
        (result,) = (
            core.jaxpr_as_fun(body)(*values[first:]) if by_rules else plainly(body, values[first:])
        )
        return cast(result, wide(result.dtype))

    def _evaluate(self, mode: Mode, data: Sequence[Any], *arguments: Any) -> Any:
        kind, by_rules = mode
        if kind == "value":
            return self._run(by_rules, data, *arguments)
        *others, at, direction = arguments
        function = functools.partial(self._run, by_rules, data, *others)
        if kind == "forward":
            return jax.jvp(function, (at,), (direction,))[1]
        value, pull_back = jax.vjp(function, at)
        if kind == "reverse":
            return pull_back(direction)[0]
        return jax.vjp(pull_back, value)[1]((direction,))[0]

    def compiled(
        self, mode: Mode, example: tuple, calls: float, **rounding: float
    ) -> Callable[..., Any] | None:
        """`None` where JAX has no such derivative, as for a `while_loop` in reverse."""
        name = (mode, calls, *rounding.values())
        if name not in self._compiled:
            function = functools.partial(self._evaluate, mode)
            if rounding:
                function = functools.partial(rounding_of, function, **rounding)
            try:
                with repeated(calls):
                    self._compiled[name] = chooser(function)(*example)
                self._compiled[name].lower(*example)
            except Exception:  # Each primitive refuses with an error of its own.
                self._compiled[name] = None
        return self._compiled[name]


def _trace(
    source: str,
    static: tuple,
    types: tuple,
    layouts: tuple[Layout, ...],
    like: Layout | None,
    narrow: bool,
) -> _Programs:
    (array_structure, others, structure), outputs, errors = static, [], []

    def flat(leaves: list[Any], *vectors: Any) -> Any:
        function, rests = eqx.combine(
            jax.tree.unflatten(array_structure, leaves), jax.tree.unflatten(structure, others)
        )
        parts = zip(layouts, vectors, rests, strict=True)
        result = function(*(layout.unflatten(vector, rest) for layout, vector, rest in parts))
        outputs.append(like or Layout.of(source, result))
        return outputs[-1].flatten(result, f"`{source}`")

    for has_x64, dtype in _PRECISIONS[narrow:] + _PRECISIONS[:narrow]:
        vectors = [jax.ShapeDtypeStruct((layout.size,), dtype) for layout in layouts]
        try:
            with jax.enable_x64(has_x64):
                leaves = [
                    jax.ShapeDtypeStruct(
                        shape, jax.dtypes.canonicalize_dtype(kind, allow_extended_dtype=True)
                    )
                    for shape, kind in types
                ]
                traced = jax.make_jaxpr(lambda *arguments: flat(*arguments))(leaves, *vectors)
            return _Programs(traced, outputs[-1], not has_x64)
        except InputError:
            raise
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise UntraceableError.of(source, error) from error
        except Exception as error:
            errors.append(error)
    # In float32, as the user would have met it.
    error = errors[not narrow]
    raise UntraceableError(f"`{source}` raised {type(error).__name__}: {error}") from error


_remembered_trace = functools.lru_cache(32)(_trace)


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Function:
    """Use it inside `float64_scope`. Derivatives are with respect to the last argument."""

    source: str
    programs: _Programs
    data: list[Any]
    points: tuple[Point, ...]
    calls: int

    @staticmethod
    def of(
        source: str,
        function: Callable[..., PyTree],
        *points: Point,
        like: Layout | None = None,
        narrow: bool = False,
        calls: int = 64,
    ) -> "Function":
        """`source` is the call, for messages. With `narrow`, float32 is tried first.

        Each program is compiled for about so many `calls`.
        """
        if not callable(function):
            raise InputError(f"`{source}` needs a function, not {type(function).__name__}.")
        arrays, others = eqx.partition((function, [point.rest for point in points]), eqx.is_array)
        leaves, array_structure = jax.tree.flatten(arrays)
        fixed, structure = jax.tree.flatten(others)
        static = array_structure, tuple(fixed), structure
        # What a plain function closes over may have changed since the last call.
        is_data = isinstance(function, eqx.Module | jax.tree_util.Partial)
        trace = _remembered_trace if is_data and _is_hashable(static) else _trace
        types = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        layouts = tuple(point.layout for point in points)
        programs = trace(source, static, types, layouts, like, narrow)
        data = [
            item
            if isinstance(item, jax.Array) and item.dtype == aval.dtype
            else jax.device_put(np.array(item, aval.dtype))
            for item, aval in zip([*programs.constants, *leaves], programs.types, strict=False)
        ]
        return Function(source, programs, data, points, calls)

    def mode(self, *kinds: Kind, by_rules: bool = False) -> Mode | None:
        """The first of these kinds of derivative that JAX can take."""
        modes: list[Mode] = [(kind, by_rules) for kind in kinds]
        return next((mode for mode in modes if self._program(mode)), None)

    def _program(self, mode: Mode) -> Callable[..., Any] | None:
        sizes = [point.vector.size for point in self.points]
        if mode[0] != "value":
            sizes.append(self.programs.layout.size if mode[0] == "reverse" else sizes[-1])
        example = [jax.ShapeDtypeStruct((size,), np.float64) for size in sizes]
        return self.programs.compiled(mode, (self.data, *example), self.calls)

    @functools.cached_property
    def _value_mode(self) -> Mode:
        mode = self.mode("value") or self.mode("value", by_rules=True)
        if mode is None:
            raise InputError(f"JAX cannot compile `{self.source}`. Try it under `jax.jit`.")
        return mode

    @functools.cached_property
    def _calls(self) -> Callable[[Mode], Any]:
        return functools.cache(self._program)

    def __call__(
        self, *arguments: np.ndarray, mode: Mode | None = None, data: list[Any] | None = None
    ) -> np.ndarray:
        """A derivative takes a direction too. Outside the function's domain, the result is NaN."""
        mode = mode or self._value_mode
        try:
            return np.asarray(self._calls(mode)(data or self.data, *arguments))
        except (jax.errors.JaxRuntimeError, ValueError):
            is_reverse = mode[0] == "reverse"
            return np.full((self.points[-1] if is_reverse else self.programs).layout.size, np.nan)

    def rounding(
        self,
        arguments: Sequence[np.ndarray],
        dtype: Any,
        *,
        mode: Mode | None = None,
        steps: Any = np.float64,
        inherited: np.ndarray | float = 0.0,
    ) -> np.ndarray:
        """How far each entry could move if the inputs were rounded to `dtype`.

        The arithmetic rounds to `steps`. `inherited` is the last argument's own rounding.
        """
        mode = mode or self._value_mode
        spreads = [max(epsilon(dtype), FINEST) * np.abs(argument) for argument in arguments]
        spreads[-1] = spreads[-1] + inherited / MARGIN
        inputs = self.data, list(arguments), spreads
        sizes = {"of_data": epsilon(dtype), "of_steps": epsilon(steps)}
        is_shaken = not (self.programs.is_solver or self.programs.calls_back)
        calls = self.calls / _CALLS_PER_ROUNDING
        program = self.programs.compiled(mode, inputs, calls, **sizes) if is_shaken else None
        if program is not None:
            return np.asarray(program(*inputs))
        floats = [index for index, item in enumerate(self.data) if is_floating(item)]

        def with_data(*values: np.ndarray) -> np.ndarray:
            data = list(self.data)
            for index, value in zip(floats, values, strict=False):
                data[index] = value.astype(data[index].dtype)
            return self(*values[len(floats) :], mode=mode, data=data)

        values = [*(np.asarray(self.data[index]) for index in floats), *arguments]
        return sensitivity(with_data, values, dtype, inherited)


def sensitivity(
    function: Callable[..., np.ndarray],
    arguments: Sequence[np.ndarray],
    dtype: Any,
    inherited: np.ndarray | float = 0.0,
) -> np.ndarray:
    """The part of the rounding that comes from the arguments, which needs no compilation."""
    generator, size = np.random.default_rng(0), MARGIN * max(epsilon(dtype), FINEST)
    exact, largest = function(*arguments), 0.0
    for _ in range(3):
        moved = [item * (1 + size * generator.uniform(-2, 2, item.shape)) for item in arguments]
        moved[-1] = moved[-1] + inherited * generator.uniform(-2, 2, moved[-1].shape)
        largest = np.fmax(largest, np.abs(function(*moved) - exact))
    return np.asarray(largest)


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True
