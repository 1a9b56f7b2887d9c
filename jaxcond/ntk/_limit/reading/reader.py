"""Walking a traced model, and handing each operation to its reader."""

import bisect
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.core import primitives

from ...._jaxpr.walks import (
    CUSTOM_RULES,
    bind,
    interpret,
    is_checkpoint,
    parameters_of,
    scan_counts,
)
from ..graph.plain import Coin, NoRule, Plain, next_serial
from . import contractions, convolutions, indexing, movement, reductions
from .context import AbstractReader, result_shape
from .elementwise import expression_of, read_elementwise, times_plain
from .formulas import OWN_SLOPE
from .layout import broadcast_together
from .marks import RegisteredLayer, mark_in
from .places import describe
from .plain_operations import ELEMENTWISE, compute, viewed
from .registered import read_registered
from .values import Parameter, Result, Signal, Value, as_plain, number_of
from .weights import is_random

_HANDLERS = (
    contractions.HANDLERS
    | convolutions.HANDLERS
    | indexing.HANDLERS
    | movement.HANDLERS
    | reductions.HANDLERS
)
_CALLS = (primitives.jit_p, primitives.closed_call_p, primitives.call_p)
_COPIES = (
    primitives.copy_p,
    primitives.device_put_p,
    jax.lax.optimization_barrier_p,
    primitives.reduce_precision_p,
    primitives.sharding_constraint_p,
)
_TAKE_WEIGHTS = (
    primitives.dot_general_p,
    primitives.conv_general_dilated_p,
    primitives.gather_p,
    primitives.dynamic_slice_p,
)
_MOST_ROUNDS = 2000


@final
class Reader(AbstractReader):
    def __init__(self, registered: dict[str, RegisteredLayer]):
        super().__init__()
        self._registered = registered
        self._calls: list[core.JaxprEqn] = []
        # The serial at which each operation began, and the calls that led to it.
        self._log: list[tuple[int, tuple[core.JaxprEqn, ...]]] = []
        self._known: dict[Any, list[Value]] = {}
        self._is_rewriting = self._ignores_rules = False

    def explain(self, error: NoRule) -> str:
        serial = next_serial() if error.serial is None else error.serial
        _, calls = self._log[bisect.bisect(self._log, serial, key=lambda entry: entry[0]) - 1]
        return f"There is no infinite-width rule for {describe(calls)}: it {error}."

    def run(self, body: Any, arguments: Sequence[Value]) -> list[Value]:
        return interpret(body, arguments, self._read, self._constant)

    def call(self, function: Any, *arguments: Value) -> Any:
        # What goes wrong in there is the fault of the user's operation.
        before, self._is_rewriting = self._is_rewriting, True
        try:
            return super().call(function, *arguments)
        finally:
            self._is_rewriting = before

    def _constant(self, variable: Any, value: Any) -> Value:
        aval = variable.aval
        if aval.shape or not isinstance(variable, core.Literal):
            return self._known.setdefault(id(value), [Plain.constant(value)])[0]
        number = np.asarray(value, aval.dtype)
        return self._known.setdefault((number.dtype, number.tobytes()), [Plain.constant(number)])[0]

    def _read(self, equation: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        # The same operation on the same values is one signal, however often it is written.
        key = equation.primitive, tuple(equation.params.items()), tuple(inputs), self._ignores_rules
        if key in self._known:
            return self._known[key]
        is_logged = not self._is_rewriting
        if is_logged:
            self._calls.append(equation)
            self._log.append((next_serial(), tuple(self._calls)))
        found = self._operation(equation, inputs)
        if is_logged:
            self._calls.pop()
        pairs = zip(found if isinstance(found, list) else [found], equation.outvars, strict=True)
        self._known[key] = [_typed(value, variable.aval) for value, variable in pairs]
        return self._known[key]

    def _operation(self, equation: core.JaxprEqn, inputs: list[Value]) -> Result:
        primitive, params = equation.primitive, equation.params
        has_signal = any(isinstance(value, Signal) for value in inputs)
        parameters = [value for value in inputs if isinstance(value, Parameter)]
        if primitive in _CALLS or is_checkpoint(equation):
            return self._call(equation, inputs)
        if primitive in CUSTOM_RULES:
            return self._with_own_derivative(equation, inputs)
        if primitive in _COPIES:
            return list(inputs)
        if not has_signal and not parameters:
            return [*compute(equation, inputs)]
        if primitive is primitives.scan_p:
            return self._unrolled(equation, inputs)
        if primitive is primitives.cond_p and (choice := number_of(inputs[0])) is not None:
            return self.run(params["branches"][int(choice)], inputs[1:])
        if primitive in movement.COMPOSITES:
            return self.call(functools.partial(movement.COMPOSITES[primitive], **params), *inputs)
        if not has_signal:
            if (result := self._of_parameter(equation, inputs, parameters[0])) is not None:
                return result
            if (
                primitive not in _TAKE_WEIGHTS
                or primitive in (primitives.gather_p, primitives.dynamic_slice_p)
                and not _is_table(inputs[0])
            ):
                return [*compute(equation, inputs)]
        if primitive in ELEMENTWISE:
            return read_elementwise(self, equation, inputs)
        if primitive not in _HANDLERS:
            raise NoRule(
                "is not linear in the positions, elementwise, or a mean over the units. "
                "`ntk.register_rule` adds a rule for a layer, and `ntk.empirical` takes any model"
            )
        return _HANDLERS[primitive](self, equation, inputs)

    def _call(self, equation: core.JaxprEqn, inputs: list[Value]) -> Result:
        name, mark = equation.params.get("name"), mark_in(equation.params)
        if mark and (layer := self._registered.get(mark.name)):
            return read_registered(self, layer, mark, inputs[-1], result_shape(equation))
        params = parameters_of(equation)
        (body,) = (params[key] for key in ("jaxpr", "call_jaxpr") if key in params)
        results = self.run(body, inputs)
        # JAX's own name for it. Under another, dropout is refused as treating units unequally.
        if name == "_bernoulli" and (chance := number_of(inputs[1])) is not None:
            coin = Coin(as_plain(inputs[0]), chance, (False, True))
            return dataclasses.replace(as_plain(results[0]), coin=coin, flat=None)
        return results

    def _of_parameter(
        self, equation: core.JaxprEqn, inputs: list[Value], parameter: Parameter
    ) -> Value | None:
        """A view of a parameter, or a multiple, or `None` for any other operation."""
        primitive, shape = equation.primitive, result_shape(equation)
        changed = functools.partial(
            dataclasses.replace,
            parameter,
            as_plain=functools.cache(
                lambda: compute(equation, [_frozen(value) for value in inputs])[0]
            ),
        )
        cells = viewed(equation, parameter.cells) if inputs[0] is parameter else None
        if cells is not None and np.may_share_memory(cells, parameter.source.cells):
            return changed(
                cells=cells,
                is_trained=parameter.is_trained and primitive is not primitives.stop_gradient_p,
            )
        if primitive is primitives.neg_p:
            return changed(factor=-parameter.factor, offset=-parameter.offset)
        if primitive not in (
            primitives.mul_p,
            primitives.div_p,
            primitives.add_p,
            primitives.sub_p,
        ) or (primitive is primitives.div_p and inputs[0] is not parameter):
            return None
        is_first = inputs[0] is parameter
        other = inputs[is_first]
        if (
            isinstance(other, Parameter)
            and other.is_trained
            and not parameter.is_trained
            and primitive is not primitives.div_p
        ):
            return self._of_parameter(equation, inputs, other)
        number, cells = number_of(other), np.broadcast_to(parameter.cells, shape)
        if number is None:
            is_first_layer = (
                primitive is primitives.mul_p
                and parameter.is_trained
                and not (isinstance(other, Parameter) and other.is_trained)
            )
            return times_plain(self, parameter, as_plain(other), shape) if is_first_layer else None
        factor, offset = {
            primitives.mul_p: (number, 0.0),
            primitives.div_p: (1 / number if number else np.nan, 0.0),
            primitives.add_p: (1.0, number),
            primitives.sub_p: (1.0, -number) if is_first else (-1.0, number),
        }[primitive]
        return changed(
            cells=cells, factor=factor * parameter.factor, offset=factor * parameter.offset + offset
        )

    def _unrolled(self, equation: core.JaxprEqn, inputs: list[Value]) -> Result:
        """A loop over stacked layers is an ordinary network. A recurrent one is refused in it."""
        params = equation.params
        body, length = params["jaxpr"], params["length"]
        if length > _MOST_ROUNDS:
            raise NoRule(f"is a loop of more than {_MOST_ROUNDS} rounds")
        fixed, carried = scan_counts(equation)
        constants, carry = inputs[:fixed], inputs[fixed : fixed + carried]
        stacks = inputs[fixed + carried :]
        rounds = {}
        for index in range(length)[:: -1 if params["reverse"] else 1]:
            items = self.call(
                lambda *each, at=index: [jax.lax.index_in_dim(a, at, keepdims=False) for a in each],
                *stacks,
            )
            results = self.run(body, [*constants, *carry, *items])
            carry, rounds[index] = results[:carried], results[carried:]
        columns = zip(*(rounds[index] for index in range(length)), strict=True)
        return [*carry, *(self.call(lambda *each: jnp.stack(each), *column) for column in columns)]

    def _with_own_derivative(self, equation: core.JaxprEqn, inputs: list[Value]) -> Result:
        """The tangent kernel follows the rule, and so must its limit."""
        results = self.run(equation.params["call_jaxpr"], inputs)
        varying = tuple(
            index
            for index, value in enumerate(inputs)
            if isinstance(value, Signal) or isinstance(value, Parameter) and value.is_trained
        )
        if self._ignores_rules or not varying:
            return results
        signals = [value for value in (*inputs, *results) if isinstance(value, Signal)]
        layout = (
            broadcast_together([signal.layout for signal in signals[:1]], result_shape(equation))
            if len(results) == 1
            else None
        )
        operands = [*results, *(inputs[index] for index in varying)]
        if (
            layout is not None
            and isinstance(results[0], Signal)
            and expression_of(OWN_SLOPE, {}, operands, layout)
        ):
            self._ignores_rules, before, self._is_rewriting = True, self._is_rewriting, True
            try:
                slopes = self.run(_slopes(equation, varying), inputs)
            finally:
                self._ignores_rules, self._is_rewriting = False, before
            pairs = (
                part
                for index, slope in zip(varying, slopes, strict=True)
                for part in (inputs[index], slope)
            )
            if found := expression_of(OWN_SLOPE, {}, [results[0], *pairs], layout):
                return found
        raise NoRule(
            "has a derivative rule of its own, and is not an elementwise function of one signal"
        )


@functools.lru_cache(maxsize=256)
def _slopes(equation: core.JaxprEqn, varying: tuple[int, ...]) -> core.ClosedJaxpr:
    """The program for an elementwise operation's derivatives in the `varying` inputs."""

    def slopes(*inputs: Any) -> Any:
        def value(*chosen: Any) -> Any:
            replaced = dict(enumerate(inputs)) | dict(zip(varying, chosen, strict=True))
            return bind(equation, list(replaced.values()))[0]

        result, pull_back = jax.vjp(value, *(inputs[index] for index in varying))
        return pull_back(jnp.ones_like(result))

    return jax.make_jaxpr(slopes)(*(variable.aval for variable in equation.invars))


def _typed(value: Value, aval: Any) -> Value:
    is_same = isinstance(value, Plain) or value.dtype == aval.dtype
    return value if is_same else dataclasses.replace(value, dtype=aval.dtype)


def _frozen(value: Value) -> Value:
    return value.as_plain() if isinstance(value, Parameter) else value


def _is_table(value: Value) -> bool:
    return bool(value.shape) and is_random(value, value.shape[0], value.shape[-1])
