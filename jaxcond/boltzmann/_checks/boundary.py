"""Whether the likelihood has a maximum at finite weights."""

from collections.abc import Sequence

import numpy as np
from scipy import linalg, optimize

from ...report import Condition
from .._machines.machine import AbstractMachine
from .._machines.patterns import Patterns
from .._machines.sums import all_states
from .events import edge_cells

_MOST_UNITS = 13
_REMEDY = (
    "so weights grow without bound. Set an L2 `penalty`, such as 1, or drop a unit or an edge."
)


def finite_optimum(
    model: AbstractMachine, data: Patterns, names: Sequence[str], is_penalised: bool
) -> Condition:
    ones = data.rows.sum(axis=0)
    if len(constant := np.flatnonzero((ones == 0) | (ones == len(data.rows)))):
        message = (
            f"Unit {names[constant[0]]} is {int(ones[constant[0]] > 0)} in every row, so its bias "
            "grows without bound. Drop the unit, or add pseudo-counts with `weights`."
        )
        return Condition(False, None, None, "necessary", message)
    if is_penalised and model.hidden:
        message = "The penalty bounds the weights, but a hidden unit's bias may still run away."
        return Condition.undecided(message, "necessary")
    if is_penalised:
        message = "The penalty bounds the weights and no unit is constant, so an optimum exists."
        return Condition(True, None, None, "necessary", message)
    sign = _empty_cell(model, data.rows, names)
    if sign:
        return Condition(False, None, None, "necessary", f"{sign}, {_REMEDY}")
    if model.hidden or model.units > _MOST_UNITS:
        return Condition.undecided(
            "No unit is constant and no pair has an empty cell, which does not prove that the "
            f"optimum is finite. It is decided for up to {_MOST_UNITS} units, all visible.",
            "necessary",
        )
    is_inside = _is_interior(model, data.rows)
    message = {
        True: "The data's moments lie inside the attainable set, so a finite optimum exists.",
        False: "The data's moments lie on the boundary of what a machine can reach: it must give "
        f"some states a chance of 0, {_REMEDY}",
        None: "The linear program did not finish.",
    }[is_inside]
    return Condition(is_inside, None, None, "necessary", message)


def _empty_cell(model: AbstractMachine, rows: np.ndarray, names: Sequence[str]) -> str | None:
    ones, total = rows.sum(axis=0), len(rows)
    first, second = (ends[model.edges()[1] < model.visible] for ends in model.edges())
    if not len(first):
        return None
    both = (rows.T.astype(np.float64) @ rows)[first, second]
    cells = edge_cells(ones[first], ones[second], both, total)
    if len(empty := np.argwhere(np.transpose(cells) == 0)):
        edge, cell = empty[0]
        pair = " and ".join(names[int(ends[edge])] for ends in (first, second))
        return f"Units {pair} are never {cell // 2} and {cell % 2} together"
    return None


def _is_interior(model: AbstractMachine, rows: np.ndarray) -> bool | None:
    """On the boundary, some direction is level on the data's rows and lower at another state."""
    first, second = model.edges()

    def statistics(states: np.ndarray) -> np.ndarray:
        return np.column_stack([states[:, first] * states[:, second], states, np.ones(len(states))])

    seen = statistics(rows)
    level = linalg.null_space(seen.T @ seen, rcond=1e-11)
    if not level.shape[1]:
        return True
    heights = statistics(all_states(model.units)) @ level
    heights[np.abs(heights) < 1e-9] = 0
    # The optimum is 0 without such a direction, and at most −1 with one.
    found = optimize.milp(
        heights.sum(axis=0),
        constraints=optimize.LinearConstraint(heights, -1, 0),
        bounds=optimize.Bounds(),
    )
    return bool(found.fun > -0.5) if found.success else None
