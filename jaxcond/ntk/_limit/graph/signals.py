"""Wide signals: arrays of many units, which are independent and alike at infinite width.

This follows Yang's Tensor Programs I and II. A signal has `size` positions, and at each of them
one random variable for a unit. `algebra.py` builds signals, and `kernel_steps.py` finds
their kernels.
"""

import dataclasses
from typing import Any, NamedTuple, final

import numpy as np

from ..rules.base import AbstractRule
from ..rules.few_inputs import Quantiles
from ..rules.positions import Window
from ..rules.recognition import Recognised
from .plain import Coin, NoRule, Plain, next_serial


class Atom(NamedTuple):
    """One array of random numbers, and which of its `units` a signal's own units read."""

    draw: int
    units: bytes

    @staticmethod
    def of(draw: int, width: int) -> "Atom":
        return Atom(draw, np.arange(width, dtype=np.int32).tobytes())

    @property
    def indices(self) -> np.ndarray:
        return np.frombuffer(self.units, np.int32)


# What all finite inputs have in common, so that none is taken as independent of another.
FINITE = Atom(0, b"")


@dataclasses.dataclass(eq=False)
class Node:
    """What is known of a signal follows from its `inputs`, unless a subclass says otherwise.

    - `atoms`: the random numbers that one of its units depends on.
    - `history`: a bit for each draw anywhere before it.
    - `is_gaussian`: it is a normal variable of mean 0, and so is its derivative in the parameters.
    - `has_mean`: its mean may differ from 0.
    - `is_null`: it starts at exactly 0.
    - `has_units`: its units are alike. Otherwise it is only something for weights to sum over.
    - `keeps_gap`: its kernel with itself is computed in the precise form of `Pairs`.
    """

    inputs: tuple["Node", ...]
    size: int

    def __post_init__(self):
        self.serial = next_serial()
        self.atoms: frozenset[Atom] = frozenset().union(*(node.atoms for node in self.inputs))
        self.history = 0
        for part in (*self.inputs, *(v for v in vars(self).values() if isinstance(v, Plain))):
            self.history |= part.history
        self.is_gaussian = all(node.is_gaussian for node in self.inputs)
        self.has_mean = any(node.has_mean for node in self.inputs)
        self.is_null = all(node.is_null for node in self.inputs)
        self.has_units = all(node.has_units for node in self.inputs)
        self.keeps_gap = False
        self._describe()

    def _describe(self) -> None:
        """Corrects what was taken from the inputs."""

    def _bend(self) -> None:
        self.is_gaussian, self.has_mean, self.is_null = False, True, False

    def _start_afresh(self, atom: Atom) -> None:
        self.atoms, self.history = frozenset([atom]), self.history | 1 << atom.draw
        self.is_gaussian, self.has_mean, self.has_units = True, False, True

    @property
    def input(self) -> "Node":
        return self.inputs[0]


def are_dependent(first: Node, second: Node) -> bool:
    draws: dict[int, list[Atom]] = {}
    for atom in first.atoms:
        draws.setdefault(atom.draw, []).append(atom)
    for atom in second.atoms:
        for other in draws.get(atom.draw, ()):
            if other != atom and (
                len(other.units) != len(atom.units) or (other.indices == atom.indices).any()
            ):
                clause = (
                    "pairs some units with themselves and others not, so it treats them unequally"
                )
                raise NoRule(clause, max(first.serial, second.serial))
    return not first.atoms.isdisjoint(second.atoms)


def are_uncorrelated(first: Node, second: Node) -> bool:
    """Whether their form alone shows that both kernels between them are 0."""
    if not are_dependent(first, second):
        return not (first.has_mean and second.has_mean)
    return _has_own_sign(first, second) or _has_own_sign(second, first)


def _has_own_sign(node: Node, other: Node) -> bool:
    """Whether `node` is linear in something of mean 0 that `other` does not depend on."""
    if isinstance(node, Product):
        found = node.factor_apart_from(other)
        return found is not None and not found[0].has_mean
    return isinstance(node, Weights) and node.atom not in other.atoms


@final
@dataclasses.dataclass(eq=False)
class Features(Node):
    """Plain numbers of shape (features, positions), which weights sum over."""

    values: Plain

    def _describe(self) -> None:
        self._bend()
        self.atoms, self.has_units, self.keeps_gap = frozenset([FINITE]), False, self.size == 1


@final
@dataclasses.dataclass(eq=False)
class Tokens(Node):
    """One-hot vectors, given by the row of a table that each position reads."""

    rows: Plain

    def _describe(self) -> None:
        self._bend()
        self.atoms, self.has_units = frozenset([FINITE]), False


@final
@dataclasses.dataclass(eq=False)
class Level(Node):
    """The same plain number in every unit."""

    values: Plain

    def _describe(self) -> None:
        if self.values.number != 0:
            self._bend()


@final
@dataclasses.dataclass(eq=False)
class Mask(Node):
    """A dropout mask, drawn anew for each unit and position."""

    atom: Atom
    coin: Coin

    def _describe(self) -> None:
        self._start_afresh(self.atom)
        self._bend()

    @property
    def jump(self) -> float:
        return float(self.coin.outcomes[1]) - float(self.coin.outcomes[0])

    @property
    def mean(self) -> float:
        return float(self.coin.outcomes[0]) + self.coin.chance * self.jump


@final
@dataclasses.dataclass(eq=False)
class Weights(Node):
    """A sum of `terms` entries of the input, each times a weight of mean 0.

    K′ = deviation²·K and Θ′ = gain²·K + deviation²·Θ, where a frozen `parameter` has no gain. A
    bias is this on a constant 1. If it `is_unitwise`, each unit reads only a few units.
    """

    atom: Atom
    parameter: int
    deviation: Any
    gain: float
    terms: int
    quantiles: Quantiles
    is_unitwise: bool = False

    def _describe(self) -> None:
        earlier = self.atoms
        self._start_afresh(self.atom)
        self.is_null = isinstance(self.deviation, float) and self.deviation == 0
        self.keeps_gap = self.input.keeps_gap
        if self.is_unitwise:
            self.atoms, self.is_gaussian = self.atoms | earlier, False

    @property
    def is_bias(self) -> bool:
        return isinstance(self.input, Level) and self.input.values.number == 1 and self.size == 1


@dataclasses.dataclass(eq=False)
class Arrangement(Node):
    """How weights read their input. It is no signal of its own."""

    def _describe(self) -> None:
        self.is_gaussian = self.has_units = False


@final
@dataclasses.dataclass(eq=False)
class Patches(Arrangement):
    """All that a convolution's window sees."""

    windows: tuple[Window, ...]


@final
@dataclasses.dataclass(eq=False)
class Flattened(Arrangement):
    """Each run of `merged` positions as more units of one position."""

    merged: int


@final
@dataclasses.dataclass(eq=False)
class Apart(Arrangement):
    """Positions in different `groups` meet different weights."""

    groups: tuple[int, ...]


@dataclasses.dataclass(eq=False)
class Linear(Node):
    """A linear map that treats all units alike."""


@final
@dataclasses.dataclass(eq=False)
class Scale(Linear):
    factor: float

    def _describe(self) -> None:
        self.keeps_gap = self.input.keeps_gap


@final
@dataclasses.dataclass(eq=False)
class Weighted(Linear):
    """Each position of each example times its own plain number."""

    coefficients: Plain

    def _describe(self) -> None:
        self.keeps_gap = self.input.keeps_gap


@final
@dataclasses.dataclass(eq=False)
class Take(Linear):
    """The positions at `index`, and 0 where that is −1."""

    index: np.ndarray


@final
@dataclasses.dataclass(eq=False)
class Pool(Linear):
    """Sums over windows."""

    windows: tuple[Window, ...]


@final
@dataclasses.dataclass(eq=False)
class Mix(Linear):
    """A plain matrix times the positions."""

    matrix: Plain


@final
@dataclasses.dataclass(eq=False)
class Sum(Linear):
    def _describe(self) -> None:
        self.is_uncorrelated = are_uncorrelated(*self.inputs)
        self.keeps_gap = self.is_uncorrelated and any(node.keeps_gap for node in self.inputs)


@final
@dataclasses.dataclass(eq=False)
class Product(Node):
    def _describe(self) -> None:
        self.is_gaussian, self.is_null = False, any(node.is_null for node in self.inputs)
        self.has_mean = not are_uncorrelated(*self.inputs)

    def factor_apart_from(self, other: Node) -> tuple[Node, Node] | None:
        """A factor that is independent of `other` and of the second factor, and that second one."""
        if are_dependent(*self.inputs):
            return None
        orders = sorted([self.inputs, self.inputs[::-1]], key=lambda pair: pair[0].has_mean)
        return next(((a, b) for a, b in orders if not are_dependent(a, other)), None)


@final
@dataclasses.dataclass(eq=False)
class Activation(Node):
    """An elementwise function. With `sampled` weights, their real law replaces the Gaussian."""

    kind: Recognised
    sampled: tuple[Weights, ...] = ()

    def _describe(self) -> None:
        self._bend()
        self.keeps_gap = not self.sampled


@final
@dataclasses.dataclass(eq=False)
class Registered(Node):
    """A user's own rule. One with weights has an `atom`."""

    rule: AbstractRule
    is_linear: bool
    atom: Atom | None

    def _describe(self) -> None:
        self.keeps_gap, self.is_null = True, False
        if self.atom:
            self._start_afresh(self.atom)
        elif not self.is_linear:
            self._bend()


@final
@dataclasses.dataclass(eq=False)
class Joined(Node):
    """The units of several signals, one after another. No other signal has it as an input."""

    widths: tuple[int, ...]
