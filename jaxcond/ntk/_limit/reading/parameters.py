"""Which random numbers a use of a parameter reads, and whether another use reads them too."""

import dataclasses
import itertools
from collections.abc import Hashable
from typing import Any, NamedTuple, final

import numpy as np

from ...._device.precision import WORTH_A_COMPILATION, is_concrete
from ...._errors import InputError
from ..graph.plain import NoRule
from ..laws import Law, Role, law_of
from .values import Parameter, Source

_COMPARED = 256


class Use(NamedTuple):
    """Its parts have the draws from `draw` on. Two parameters with equal entries share those.

    `sign` is −1 where one is the negative of the other.
    """

    source: Source
    cells: np.ndarray
    pattern: Hashable
    law: Law
    draw: int
    parameter: int
    sign: float

    @property
    def deviation(self) -> Any:
        return self.sign * self.law.variance**0.5


def _geometry(cells: np.ndarray) -> tuple[tuple[int, int], ...]:
    return tuple((n, step) for n, step in zip(cells.shape, cells.strides, strict=True) if n > 1)


def _offset(source: Source, cells: np.ndarray) -> int:
    return cells.ctypes.data - source.cells.ctypes.data


def entries_of(source: Source, cells: np.ndarray) -> Any:
    """The array itself where all of it is read, or its values are not known."""
    if cells.size == source.cells.size or not is_concrete(source.values):
        return source.values
    flat = np.ascontiguousarray(source.values).reshape(-1)
    steps = [step * flat.itemsize for step in cells.strides]
    return np.lib.stride_tricks.as_strided(
        flat[_offset(source, cells) :], cells.shape, steps
    ).copy()


def _on_host(values: Any) -> np.ndarray | None:
    """`None` where the entries are not known, or would take long to copy."""
    return (
        np.asarray(values) if is_concrete(values) and values.size <= WORTH_A_COMPILATION else None
    )


@final
@dataclasses.dataclass(eq=False)
class Uses:
    """All uses of parameters so far. Draw 0 stands for the finite inputs."""

    by_source: dict[Source, list[Use]] = dataclasses.field(default_factory=dict)
    twins: dict[Hashable, list[Use]] = dataclasses.field(default_factory=dict)
    by_corners: dict[Hashable, list[Source]] = dataclasses.field(default_factory=dict)
    named: dict[Hashable, int] = dataclasses.field(default_factory=dict)
    draws: int = 1

    def __iter__(self):
        return itertools.chain.from_iterable(self.by_source.values())

    def new_draws(self, count: int = 1) -> int:
        self.draws += count
        return self.draws - count

    def draw_named(self, name: Hashable) -> int:
        if name not in self.named:
            self.named[name] = self.new_draws()
        return self.named[name]

    def of(
        self,
        parameter: Parameter,
        cells: np.ndarray,
        role: Role,
        history: int,
        *,
        fans: tuple[int, int],
        parts: tuple[int, ...] = (1,),
    ) -> Use:
        """`cells` are in the order in which they are read, and `parts` divide what they sum."""
        source, pattern = parameter.source, (role == "weights" and (fans, parts), _geometry(cells))
        for use in self.by_source.setdefault(source, []):
            if use.pattern == pattern and _offset(source, use.cells) == _offset(source, cells):
                if role == "weights" and history >> use.draw & 1:
                    raise NoRule(
                        f"applies `{source.name}` again to what came from it, so it shares its "
                        "weights across depth or time"
                    )
                return use
            if np.shares_memory(use.cells, cells):
                raise NoRule(
                    f"uses `{source.name}` in a second role, such as its transpose, so it shares "
                    "its weights in a way that no rule covers"
                )
        entries = entries_of(source, cells)
        try:
            law = law_of(entries, source.declared, role=role, fan_in=fans[0], fan_out=fans[1])
        except InputError as error:
            raise NoRule(
                f"uses `{source.name}`, whose entries are not independent draws from one law: it "
                f"{error}"
            ) from None
        if role == "weights":
            self._require_no_transpose(source)
        own = self.new_draws(len(parts))
        use = self._beside_twins(
            Use(source, cells, pattern, law, own, own, 1.0), entries, role, history
        )
        self.by_source[source].append(use)
        return use

    def _require_no_transpose(self, source: Source) -> None:
        matrix = _on_host(source.values)
        if matrix is None or matrix.ndim != 2 or min(matrix.shape) < 2 or not matrix.any():
            return
        # A transpose has the same first and last entries, so few arrays need to be compared.
        others = self.by_corners.setdefault((matrix[0, 0], matrix[-1, -1]), [])
        for other in others:
            if other is not source and np.array_equal(np.asarray(other.values).T, matrix):
                raise NoRule(
                    f"uses `{source.name}`, the transpose of `{other.name}`, so it shares its "
                    "weights"
                )
        others.append(source)

    def _beside_twins(self, use: Use, entries: Any, role: Role, history: int) -> Use:
        """Equal arrays are one draw side by side. In series, each stands for a fresh draw."""
        if use.law.fingerprint is None:
            return use
        twins = self.twins.setdefault((use.law.fingerprint, use.cells.size), [])
        for twin in twins:
            is_before = history >> twin.draw & 1
            is_same_array = (
                twin.source is not use.source and twin.source.values is use.source.values
            )
            if role == "weights" and (is_same_array if is_before else twin.pattern != use.pattern):
                raise NoRule(
                    f"uses `{use.source.name}`, which shares its weights with `{twin.source.name}`"
                )
            if not is_before and twin.pattern == use.pattern:
                first, second = (
                    np.ravel(each)[:_COMPARED]
                    for each in (entries, entries_of(twin.source, twin.cells))
                )
                is_opposed = (
                    np.corrcoef(np.asarray(first, float), np.asarray(second, float))[0, 1] < 0
                )
                return use._replace(draw=twin.draw, sign=-twin.sign if is_opposed else twin.sign)
        twins.append(use)
        return use
