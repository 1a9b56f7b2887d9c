"""The linear programs that decide an order (Scott 1964). Answers are verified in whole numbers."""

import math
from collections import Counter
from typing import Any, final

import numpy as np
from jaxtyping import Float, Int
from scipy import optimize, sparse

from ._order import Certificate, Order, PairwiseOrder, level_matrix

# Sums of two whole numbers below this are exact in float64.
_LARGEST_SCALE = 2**52
_SOLVED, _INFEASIBLE = 0, 2
# Small programs are solved several at once, since a call costs more than their solution.
_UNKNOWNS_AT_ONCE = 600
_FIRST_LINKS, _ADDED_LINKS = 1000, 300


@final
class Program:
    """An order as links between nodes: its cells, then cuts that lie between groups of cells.

    Cuts keep the number of links linear where ties or intervals leave many cells unordered.
    """

    def __init__(self, order: Order | PairwiseOrder):
        self.order, self.levels = order, sum(order.shape)
        self.strict, self.equal, self.cuts = _links(order)
        blocks = [level_matrix(order.cells, order.shape), sparse.eye_array(self.cuts, dtype=int)]
        self.values: Any = sparse.block_diag(list(map(sparse.coo_array, blocks)), format="csr")

    def _gaps(self, links: Int[np.ndarray, "links 2"]) -> Any:
        return self.values[links[:, 1]] - self.values[links[:, 0]]

    def _origins(self) -> list[int]:
        row, column = self.order.cells[0].tolist()
        return [row, self.order.shape[0] + column]

    def _free_directions(self) -> tuple[np.ndarray, Any]:
        """A whole-number basis of the scales that keep origins and ties, alone and with cuts."""
        ties = self._gaps(self.equal)[:, : self.levels].toarray()
        basis = _null_space(np.vstack([np.eye(self.levels, dtype=int)[self._origins()], ties]))
        blocks = [sparse.coo_array(basis.astype(float)), sparse.eye_array(self.cuts)]
        return basis, sparse.block_diag(blocks, format="csr")

    def scales(self) -> Float[np.ndarray, " levels"] | None:
        """Whole numbers, for the rows and then the columns, whose sums reproduce the order."""
        if not self.order.below.any():
            return np.zeros(self.levels)
        basis, directions = self._free_directions()
        if not basis.size:
            return None
        point = _separating(self._gaps(self.strict) @ directions)
        if point is None:
            return None
        # Rounding moves a gap by a bounded amount, which a large enough multiple absorbs.
        for power in range(40):
            whole = [round(value * 2**power) for value in point[: basis.shape[1]].tolist()]
            scales = basis @ np.array(whole, object)
            if max(map(abs, scales)) >= _LARGEST_SCALE:
                break
            scales = scales.astype(float)
            if self.order.misordered(*np.split(scales, [self.order.shape[0]])) == 0:
                return scales
        return None

    def ranges(self, scales: Float[np.ndarray, " levels"]) -> Float[np.ndarray, "levels 2"]:
        """The bounds on each value, with the origins and the highest cell's sum as in `scales`."""
        ends = np.tile([-np.inf, np.inf], (self.levels, 1))
        basis, directions = self._free_directions()
        fixed = ~basis.astype(bool).any(1)
        ends[fixed] = 0
        top = self.values[[len(self.order.cells) - 1]]
        unit = (top[:, : self.levels] @ scales).item()
        if unit == 0:
            return ends
        wanted = directions.toarray()[np.flatnonzero(~fixed)]
        rows = sparse.vstack([self._gaps(self.strict), top]) @ directions
        lowest = _minima(sparse.csc_array(rows.T), np.vstack([wanted, -wanted]))
        ends[~fixed] = lowest.reshape(2, -1).T * [[unit, -unit]] + 0.0
        return np.c_[np.minimum(ends[:, 0], scales), np.maximum(ends[:, 1], scales)]

    def certificate(self) -> Certificate | None:
        """Weighted comparisons in which every level cancels, by Farkas' lemma."""
        links = np.vstack([self.strict, self.equal, self.equal[:, ::-1]])
        gaps, is_strict = self._gaps(links), np.arange(len(links)) < len(self.strict)
        result = optimize.linprog(
            np.ones(len(links)),
            A_eq=sparse.vstack([gaps.T, sparse.coo_array(is_strict[None].astype(float))]),
            b_eq=np.r_[np.zeros(gaps.shape[1]), 1],
            method="highs-ds",
        )
        if result.status != _SOLVED:
            return None
        # At a vertex the links in use fix their weights up to a factor, so these can be exact.
        used = np.flatnonzero(result.x > 1e-11)
        weights = _null_space(gaps[used].toarray().T)
        if weights.shape[1] != 1:
            return None
        flows = dict(zip(map(tuple, links[used].tolist()), map(abs, weights[:, 0]), strict=True))
        joined = _joined(Counter(flows))
        divisor, cells = math.gcd(*joined.values()), [(r, c) for r, c in self.order.cells.tolist()]
        found = [(cells[a], cells[b], w // divisor) for (a, b), w in sorted(joined.items())]
        return found if self.order.is_refuted_by(found) else None


def _separating(gaps: Any) -> Float[np.ndarray, " size"] | None:
    """A point at which every gap is at least 1, if one is found.

    Few of very many gaps bind. So it starts with a sample, and adds those that are most violated.
    """
    # With unknowns for cuts as well, a sample would leave most of them free.
    stride = 1 + gaps.shape[0] // max(_FIRST_LINKS, 8 * gaps.shape[1])
    used = np.arange(0, gaps.shape[0], stride)
    while True:
        part = gaps[used]
        result = optimize.linprog(
            np.ravel(part.sum(0)), A_ub=-part, b_ub=-np.ones(len(used)), bounds=(None, None)
        )
        if result.status != _SOLVED:
            return None
        sizes = gaps @ result.x
        violated = np.setdiff1d(np.flatnonzero(sizes < 1 - 1e-6), used)
        if not len(violated):
            return result.x
        used = np.union1d(used, violated[np.argsort(sizes[violated])[:_ADDED_LINKS]])


def _minima(rows: Any, costs: Float[np.ndarray, "costs size"]) -> Float[np.ndarray, " costs"]:
    """Each cost's least value where all `rows`, given as columns, are at least 0 and the last is 1.

    It solves the duals, which have far fewer constraints. NaN is a program that did not finish.
    """
    copies, unknowns = len(costs), rows.shape[1]
    if copies == 1 or copies * unknowns <= _UNKNOWNS_AT_ONCE:
        is_last = np.tile(np.arange(unknowns) == unknowns - 1, copies)
        matrix = rows if copies == 1 else sparse.kron(sparse.eye_array(copies), rows, format="csc")
        # In this unit a typical gap is about 1, far above the solver's tolerance.
        result = optimize.milp(
            -1.0 * unknowns * is_last,
            constraints=optimize.LinearConstraint(matrix, costs.ravel(), costs.ravel()),  # pyright: ignore[reportArgumentType]
            bounds=optimize.Bounds(np.where(is_last, -np.inf, 0)),  # pyright: ignore[reportArgumentType]
            # Presolving cannot tell an unbounded program from an infeasible one.
            options={"presolve": False},
        )
        if result.status == _SOLVED:
            return result.x[is_last]
        if copies == 1:
            # SciPy 1.14 gives no status for a cost on a value that nothing constrains.
            is_free = costs[0, np.ravel(abs(rows).sum(axis=1)) == 0].any()
            return np.array([-np.inf if result.status == _INFEASIBLE or is_free else np.nan])
    return np.concatenate([_minima(rows, half) for half in np.array_split(costs, 2)])


def _links(order: Order | PairwiseOrder) -> tuple[np.ndarray, np.ndarray, int]:
    """The strict links, the links between equals, and the number of cuts."""
    no_links = np.empty((0, 2), int)
    if isinstance(order, PairwiseOrder):
        return order.links(), no_links, 0
    low, high = order.low[*order.cells.T], order.high[*order.cells.T]
    size, rises = len(low), high[:-1] < low[1:]
    nodes = np.arange(size)
    if order.ties_are_equal or rises.all():
        chain = np.c_[nodes[:-1], nodes[1:]]
        return chain[rises], chain[~rises], 0
    cuts, above = np.unique(high, return_inverse=True)
    under, ladder = np.searchsorted(cuts, low) - 1, size + np.arange(len(cuts))
    links = np.c_[nodes, size + above], np.c_[size + under, nodes][under >= 0]
    return np.vstack([*links, np.c_[ladder[:-1], ladder[1:]]]), no_links, len(cuts)


def _joined(flows: Counter) -> Counter:
    """Replaces a < b and b < c by a < c, which shortens a certificate and removes its cuts."""
    while True:
        leaving = {link[0]: link for link in flows}
        first = next((link for link in flows if link[1] in leaving), None)
        if first is None:
            return flows
        second = leaving[first[1]]
        weight = min(flows[first], flows[second])
        if first[0] != second[1]:
            flows[first[0], second[1]] += weight
        flows -= Counter({first: weight, second: weight})


def _null_space(matrix: Int[np.ndarray, "equations unknowns"]) -> np.ndarray:
    """A basis as columns of Python integers, by elimination without fractions."""
    basis = np.eye(matrix.shape[1], dtype=int).astype(object)
    for equation in matrix:
        terms = np.flatnonzero(equation)
        residues = equation[terms].astype(object) @ basis[terms]
        moved = np.flatnonzero(residues)
        if moved.size:
            pivot = min(moved, key=lambda index: abs(residues[index]))
            for index in moved[moved != pivot]:
                column = basis[:, index] * residues[pivot] - basis[:, pivot] * residues[index]
                basis[:, index] = column // math.gcd(*column)
            basis = np.delete(basis, pivot, axis=1)
    return basis
