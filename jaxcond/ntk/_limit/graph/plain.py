"""Plain numbers: arrays that are not random at infinite width, such as inputs and means."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, final

import jax
import numpy as np

from ...._device.precision import is_concrete
from ...._errors import InputError
from ...._network.parameters import is_key

# Everything in a graph is numbered as it is made, so that it comes after what it is made of.
next_serial = itertools.count().__next__


class NoRule(InputError):
    """Its text completes "it …". `serial` is that of the part of the graph at fault, if known."""

    def __init__(self, clause: str, serial: int | None = None):
        super().__init__(clause)
        self.serial = serial


class Function(NamedTuple):
    """A function with its keyword arguments. Equal ones compile only once, unlike partials."""

    body: Callable[..., Any]
    options: tuple[tuple[str, Any], ...]

    @staticmethod
    def of(body: Callable[..., Any], **options: Any) -> "Function":
        return Function(body, tuple(options.items()))

    def __call__(self, *arguments: Any) -> Any:
        return self.body(*arguments, **dict(self.options))


class Constant(NamedTuple):
    value: Any


class Input(NamedTuple):
    """The example's array of this number."""

    number: int


class Computed(NamedTuple):
    function: Function
    arguments: tuple["Plain", ...]


class Average(NamedTuple):
    """The mean over the units of one signal, or of its product with `other` at all positions."""

    signal: Any
    other: Any = None


class Unscaled(NamedTuple):
    """A sum over `units` units, to some `power`, which so far has been multiplied by `factor`."""

    units: int
    power: float
    factor: float
    serial: int


class Coin(NamedTuple):
    """Each entry is drawn from `key`: it is `outcomes[1]` with this `chance`, else the other."""

    key: "Plain"
    chance: float
    outcomes: tuple[Any, Any]


@final
@dataclasses.dataclass(eq=False)
class Plain:
    """`flat` says for each axis whether the entries are known to be equal along it."""

    shape: tuple[int, ...]
    dtype: Any
    source: Constant | Input | Computed | Average
    flat: tuple[bool, ...] | None = None
    history: int = 0
    unscaled: Unscaled | None = None
    coin: Coin | None = None

    def __post_init__(self):
        self.serial = next_serial()

    @staticmethod
    def constant(value: Any) -> "Plain":
        if is_concrete(value) and not is_key(value):
            value = np.asarray(value)
        return Plain(value.shape, value.dtype, Constant(value))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def known(self) -> np.ndarray | None:
        """Its entries, if they are the same for every example and are not being traced."""
        value = self.source.value if isinstance(self.source, Constant) else None
        return value if isinstance(value, np.ndarray) else None

    @functools.cached_property
    def flat_axes(self) -> tuple[bool, ...]:
        if (value := self.known) is not None and self.coin is None and value.size:
            return tuple(
                not value.strides[axis] or bool((value == value.take([0], axis)).all())
                for axis in range(value.ndim)
            )
        flat = self.flat or (False,) * len(self.shape)
        return tuple(is_flat or size == 1 for is_flat, size in zip(flat, self.shape, strict=True))

    @property
    def number(self) -> Any:
        """The one known number that fills it, or `None`."""
        value = self.known
        if value is None or self.unscaled or self.coin or not value.size or not all(self.flat_axes):
            return None
        return value.flat[0].item()


def derive(function: Function, *arguments: Plain, shape: tuple[int, ...], dtype: Any) -> Plain:
    """`function` of the arguments, evaluated now if none depends on the example."""
    sources = [argument.source for argument in arguments]
    constants = [source.value for source in sources if isinstance(source, Constant)]
    history = functools.reduce(operator.or_, (argument.history for argument in arguments), 0)
    if len(constants) < len(arguments):
        return Plain(shape, dtype, Computed(function, arguments), history=history)
    with jax.ensure_compile_time_eval():
        return dataclasses.replace(Plain.constant(function(*constants)), history=history)
