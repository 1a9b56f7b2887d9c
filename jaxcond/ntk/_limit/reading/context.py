"""What the readers of single operations share."""

import abc
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from ..graph.signals import Atom
from .parameters import Uses
from .values import Result, Value, type_of


class AbstractReader(abc.ABC):
    """`averaged` has the atoms of each signal whose mean over the units was taken, and `summed`
    the width and serial of each signal that weights have summed over."""

    def __init__(self):
        self.uses = Uses()
        self.averaged: set[Atom] = set()
        self.summed: list[tuple[int, int]] = []

    @abc.abstractmethod
    def run(self, body: Any, arguments: Sequence[Value]) -> list[Value]:
        """The results of a traced program."""

    def call(self, function: Callable[..., Any], *arguments: Value) -> Any:
        """Reads `function` in place of an operation, which it writes in terms of simpler ones."""
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*map(type_of, arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), self.run(traced, arguments))


Handler = Callable[[AbstractReader, core.JaxprEqn, list[Value]], Result]


def result_shape(equation: core.JaxprEqn) -> tuple[int, ...]:
    return equation.outvars[0].aval.shape  # pyright: ignore[reportAttributeAccessIssue]
