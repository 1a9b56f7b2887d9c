"""How a topic hands its results to a report."""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, final

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Panel = Callable[["Axes"], None]


def cell(value: Any) -> str:
    """One value as a report shows it."""
    if value is None:
        return "–"
    return f"{value:.3g}" if isinstance(value, float | np.floating) else str(value)


@final
@dataclasses.dataclass(frozen=True)
class Table:
    """Rows of text under a title. With an empty `header`, rows are names and values."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    @staticmethod
    def of(title: str, header: Iterable[str], rows: Iterable[Iterable[Any]]) -> "Table":
        return Table(title, tuple(header), tuple(tuple(map(cell, row)) for row in rows))

    @staticmethod
    def of_facts(title: str, facts: dict[str, Any]) -> "Table":
        """Leaves out the facts that are `None`."""
        return Table.of(title, (), [fact for fact in facts.items() if fact[1] is not None])


class AbstractDetails(abc.ABC):
    """A dataclass of a topic's results. Fields whose names start with `_` are not saved."""

    @abc.abstractmethod
    def panels(self) -> list[Panel]:
        """Functions that each draw one plot."""

    @abc.abstractmethod
    def tables(self) -> list[Table]: ...
