"""A traced function as a flat list of steps, which can be inspected and run with changes."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, final

import jax
from jax.extend import core
from jax.extend.core import primitives
from jaxtyping import Array

from .walks import bind, bodies_of, interpret, is_checkpoint, parameters_of


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Slot:
    """One value. A jaxpr's own variables will not do: two calls of one function share them."""

    aval: Any

    @property
    def size(self) -> int:
        return _size(self.aval)


class Step(NamedTuple):
    equation: core.JaxprEqn
    inputs: list[Slot]
    outputs: list[Slot]

    @property
    def primitive(self) -> core.Primitive:
        return self.equation.primitive

    @property
    def footprint(self) -> int:
        """How many numbers the step produces, counting those inside its loops."""
        return _footprint(self.equation)

    def apply(self, *inputs: Any) -> Any:
        results = bind(self.equation, inputs)
        return results if self.equation.primitive.multiple_results else results[0]


@final
class Program:
    """A traced function. `output` is its first, for those that have one."""

    def __init__(self, traced: core.ClosedJaxpr):
        self.steps: list[Step] = []
        self.constants: dict[Slot, Any] = {}
        self.arguments = [Slot(aval) for aval in traced.in_avals]
        self.outputs = self._inline(traced, self.arguments)
        self.output = self.outputs[0]

    def run(
        self,
        arguments: Sequence[Array],
        nudges: Mapping[Slot, Array],
        function_of: Callable[[Step], Callable[..., Any]] = lambda step: step.apply,
    ) -> dict[Slot, Any]:
        """Every slot's value, with each nudge added to its slot before anything reads it."""
        values = dict(self.constants)

        def store(slots: Sequence[Slot], results: Sequence[Array]) -> None:
            for slot, result in zip(slots, results, strict=True):
                values[slot] = result + nudges[slot] if slot in nudges else result

        store(self.arguments, arguments)
        for step in self.steps:
            result = function_of(step)(*(values[slot] for slot in step.inputs))
            store(step.outputs, result if step.equation.primitive.multiple_results else [result])
        return values

    def _inline(self, traced: Any, arguments: Sequence[Slot]) -> list[Slot]:
        return interpret(traced, arguments, self._record, self._constant)

    def _record(self, equation: core.JaxprEqn, inputs: list[Slot]) -> list[Slot]:
        # These leave derivatives alone. Loops, branches and custom derivatives stay single steps.
        if equation.primitive is primitives.jit_p or is_checkpoint(equation):
            return self._inline(parameters_of(equation)["jaxpr"], inputs)
        outputs = [Slot(variable.aval) for variable in equation.outvars]
        self.steps.append(Step(equation, inputs, outputs))
        return outputs

    def _constant(self, variable: Any, value: Any) -> Slot:
        slot = Slot(variable.aval)
        self.constants[slot] = value
        return slot


def plain_softmax() -> contextlib.AbstractContextManager:
    """For tracing. Newer versions of JAX hide a softmax's steps behind a derivative rule."""
    return jax.softmax_custom_jvp(False)


def _size(aval: Any) -> int:
    return math.prod(getattr(aval, "shape", ()))


def _footprint(equation: core.JaxprEqn) -> int:
    inside = sum(_footprint(inner) for body in bodies_of(equation) for inner in body.eqns)
    produced = sum(_size(variable.aval) for variable in equation.outvars)
    return max(produced, inside * equation.params.get("length", 1))
