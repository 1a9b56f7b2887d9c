"""What can be asked of a graph, and the form of an answer."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, final

from ..rules.kinks import Moment
from ..rules.quadrature import NumericalRule
from .plain import Function, Plain
from .signals import Atom, Node


@dataclasses.dataclass(frozen=True)
class Request:
    @property
    def serial(self) -> int:
        """That of the latest part of the graph that it is about."""
        parts = [part for part in vars(self).values() if isinstance(part, Node | Plain)]
        return max((part.serial for part in parts), default=-1)


@final
@dataclasses.dataclass(frozen=True)
class Index(Request):
    """Each example's own number."""


@final
@dataclasses.dataclass(frozen=True)
class Value(Request):
    plain: Plain


@final
@dataclasses.dataclass(frozen=True)
class Std(Request):
    """The root mean square over the units."""

    node: Node


@final
@dataclasses.dataclass(frozen=True)
class Prepared(Request):
    """All that the signal's rule needs of one example, or that this other `rule` needs."""

    node: Node
    rule: NumericalRule | None = None


@final
@dataclasses.dataclass(frozen=True)
class Mean(Request):
    """The mean over the units. An activation also has other moments."""

    node: Node
    moment: Moment = "value"


@final
@dataclasses.dataclass(frozen=True)
class Loadings(Request):
    """The factors of the weights of `atom` in a first layer, or of all that are sampled."""

    node: Node
    atom: Atom | None = None


@final
@dataclasses.dataclass(frozen=True)
class Between(Request):
    """Both kernels between two signals, as `Pairs` if `as_gap` and else as a `Block`.

    If `full`, each position meets every other. If `own`, each example meets only itself.
    """

    one: Node
    two: Node
    full: bool
    own: bool
    as_gap: bool = False

    def on(
        self, one: Node, two: Node, *, full: bool | None = None, as_gap: bool = False
    ) -> "Between":
        is_full = (self.full if full is None else full) and one.size * two.size > 1
        return Between(one, two, is_full, self.own, as_gap)


class Recipe(NamedTuple):
    """The answer is `function(*numbers, *ones, *twos, *inputs)`.

    `ones` and `twos` are values of the first and the second example of a pair.
    """

    function: Function
    numbers: tuple[Any, ...]
    ones: tuple[Request, ...]
    twos: tuple[Request, ...]
    inputs: tuple[Request, ...]


def recipe(
    body: Callable[..., Any],
    *inputs: Request,
    numbers: Sequence[Any] = (),
    ones: Sequence[Request] = (),
    twos: Sequence[Request] = (),
    **options: Any,
) -> Recipe:
    return Recipe(Function.of(body, **options), tuple(numbers), tuple(ones), tuple(twos), inputs)
