"""Building signals from signals. An operation on joined signals acts on each of them."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .plain import NoRule, Plain
from .signals import (
    Atom,
    Joined,
    Level,
    Mask,
    Mix,
    Node,
    Product,
    Registered,
    Scale,
    Sum,
    Take,
    Weighted,
    Weights,
)

_MOST_PARTS = 256


def parts_of(node: Node, width: int) -> list[tuple[Node, int]]:
    return (
        list(zip(node.inputs, node.widths, strict=True))
        if isinstance(node, Joined)
        else [(node, width)]
    )


def join(pieces: Sequence[tuple[Node, int]]) -> Node:
    """Signals and their widths, as one signal."""
    nodes, widths = zip(*(part for piece in pieces for part in parts_of(*piece)), strict=True)
    if len(nodes) > _MOST_PARTS:
        raise NoRule(f"joins more than {_MOST_PARTS} kinds of units")
    return nodes[0] if len(nodes) == 1 else Joined(nodes, nodes[0].size, widths)


def aligned(*nodes: Node) -> Iterator[tuple[list[Node], int | None]]:
    """Each run of units on which every signal is of one kind, and its width if it is not all."""
    joined = [node for node in nodes if isinstance(node, Joined)]
    if not joined:
        yield list(nodes), None
        return
    ends = sorted({end for node in joined for end in itertools.accumulate(node.widths)})
    for start, end in itertools.pairwise([0, *ends]):
        yield [select(node, np.arange(start, end)) for node in nodes], end - start


def per_part(function: Callable[..., Node], *nodes: Node) -> Node:
    return join([(function(*parts), width or 0) for parts, width in aligned(*nodes)])


def select(node: Node, units: np.ndarray) -> Node:
    """The signal of these units alone, in this order."""
    if len(np.unique(units)) < len(units):
        raise NoRule("repeats units")
    if not isinstance(node, Joined):
        return _with_units(node, units)
    starts = np.cumsum([0, *node.widths])
    owners = np.searchsorted(starts, units, side="right") - 1
    runs = np.split(np.arange(len(units)), np.flatnonzero(np.diff(owners)) + 1)[: _MOST_PARTS + 1]
    pieces = []
    for run in runs:
        owner = owners[run[0]]
        own, part = units[run] - starts[owner], node.inputs[owner]
        is_whole = np.array_equal(own, np.arange(node.widths[owner]))
        pieces.append((part if is_whole else _with_units(part, own), len(run)))
    return join(pieces)


def _with_units(root: Node, units: np.ndarray) -> Node:
    require_units(root)
    copies: dict[Node, Node] = {}
    for node in sorted(unit_level(root), key=lambda node: node.serial):
        changes: dict[str, Any] = (
            {} if _is_fresh(node) else {"inputs": tuple(copies[part] for part in node.inputs)}
        )
        if isinstance(node, Weights | Mask | Registered) and node.atom:
            changes["atom"] = Atom(node.atom.draw, node.atom.indices[units].tobytes())
        if sampled := getattr(node, "sampled", ()):
            changes["sampled"] = tuple(copies[weights] for weights in sampled)
        if isinstance(node, Weights) and node.is_unitwise:
            raise NoRule("picks units of a convolution whose units each read only a few others")
        copies[node] = dataclasses.replace(node, **changes)
    return copies[root]


def _is_fresh(node: Node) -> bool:
    return isinstance(node, Weights) or isinstance(node, Registered) and node.atom is not None


def unit_level(root: Node) -> list[Node]:
    """The signals from which one unit of `root` is computed, back to the last weights."""
    found, waiting = {root: None}, [root]
    while waiting:
        node = waiting.pop()
        for part in () if _is_fresh(node) else node.inputs:
            if part not in found:
                found[part] = None
                waiting.append(part)
    return list(found)


def require_units(node: Node) -> None:
    if not node.has_units:
        raise NoRule(
            "acts on units that are not alike: inputs or flattened positions that were joined "
            "with other units can only be given to weights"
        )


def level(number: float) -> Node:
    return Level((), 1, Plain.constant(np.array([number], float)))


def is_zero(node: Node) -> bool:
    return isinstance(node, Level) and node.values.number == 0


def scale(node: Node, factor: float) -> Node:
    return node if factor == 1 else per_part(lambda part: Scale((part,), part.size, factor), node)


def weigh(node: Node, coefficients: Plain) -> Node:
    return per_part(lambda part: Weighted((part,), part.size, coefficients), node)


def take(node: Node, index: np.ndarray) -> Node:
    def taken(part: Node) -> Node:
        own = index
        if isinstance(part, Take):
            part, own = part.input, np.where(index < 0, -1, part.index[index])
        if is_zero(part):
            return Level((), len(own), Plain.constant(np.zeros(len(own))))
        return part if np.array_equal(own, np.arange(part.size)) else Take((part,), len(own), own)

    return per_part(taken, node)


def spread(node: Node, size: int) -> Node:
    """A signal of one position, at each of several."""
    return take(node, np.zeros(size, int))


def mix(node: Node, matrix: Plain) -> Node:
    known = matrix.known
    if known is not None and np.isin(known, (0, 1)).all() and known.sum(axis=1).max() <= 1:
        return take(node, np.where(known.any(axis=1), known.argmax(axis=1), -1))
    return per_part(lambda part: Mix((part,), matrix.shape[0], matrix), node)


def add(*nodes: Node) -> Node:
    def both(first: Node, second: Node) -> Node:
        if is_zero(first) or is_zero(second):
            return second if is_zero(first) else first
        if (merged := _interleaved(first, second)) is not None:
            return merged
        require_units(first)
        require_units(second)
        return Sum((first, second), first.size)

    return functools.reduce(functools.partial(per_part, both), nodes)


def _interleaved(first: Node, second: Node) -> Node | None:
    """The sum, if the two fill different positions from one signal, as circular padding does."""
    if not (isinstance(first, Take) and isinstance(second, Take) and first.input is second.input):
        return None
    overlaps = ((first.index >= 0) & (second.index >= 0)).any()
    return None if overlaps else take(first.input, np.maximum(first.index, second.index))


def multiply(first: Node, second: Node) -> Node:
    require_units(first)
    require_units(second)
    return per_part(lambda *factors: Product(factors, first.size), first, second)
