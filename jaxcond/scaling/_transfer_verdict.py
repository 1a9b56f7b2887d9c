"""Whether the best rate stays put, and what keeps the runs from telling."""

import math
from typing import NamedTuple

import numpy as np

from .._stats.estimate import Estimate
from ..report import Condition, Verdict
from ._transfer_valleys import LEAST_LEARNED, Valleys

# Factors between rates: the widest step that can locate a minimum, with room for rounded rates,
# and the longest stretch of equally good rates that still is one.
_WIDEST_STEP, _LONGEST_FLAT = 4.5, 20
# Shares of a valley's depth: what the narrowest's best rate may give up, and the margin beyond
# which noise is what hides a minimum.
_MOST_GIVEN_UP, _MOST_NOISE = 0.25, 0.25
# Shares of the tolerance that a fitted exponent may use. A grid makes a shift read too small,
# which no interval shows, and most of all on the curved way down to a sharp minimum.
_CENTRE_SHARE, _DESCENT_SHARE = 0.6, 0.5
# Shares of a valley whose centre is followed. The first is steady, and the second is the minimum.
_BOTTOM, _TIP = 0.5, 0.1
_MEND = (
    "A rate that you tune at one width is wrong at another. `scaling.check` names the layers at "
    "fault, and `scaling.parameterize` mends them."
)


class Finding(NamedTuple):
    """`exponent` is `None` unless every width has a minimum inside the grid."""

    verdict: Verdict
    reason: str
    exponent: Estimate | None
    error: float | None
    conditions: dict[str, Condition]


def judge(valleys: Valleys, tolerance: float) -> Finding:
    obstacles, exponent = {}, None
    # Each test needs those before it to pass.
    for name, (test, _) in _NEEDS.items():
        obstacles[name] = test(valleys, tolerance)
        if obstacles[name]:
            break
        if name == "clear_minimum":
            exponent = valleys.exponent_of(valleys.centres(_BOTTOM))
    obstacle = next(filter(None, obstacles.values()), None)
    verdict, reason = _verdict(valleys, exponent, obstacle, tolerance)
    drift = max(abs(exponent.value) if exponent else 0, abs(valleys.least_drift))
    error = drift if exponent or verdict == "breaks" else None
    message = _MEND if verdict == "breaks" else reason
    conditions = {"rate_stays": Condition.of_verdict(verdict, error, tolerance, message)}
    if verdict == "breaks":
        # The grid was fine enough to show this drift.
        obstacles.pop("fine_grid", None)
    for name, found in obstacles.items():
        conditions[name] = Condition(not found, None, None, "assumption", found or _NEEDS[name][1])
    return Finding(verdict, reason, exponent, error, conditions)


def _verdict(
    valleys: Valleys, exponent: Estimate | None, obstacle: str | None, tolerance: float
) -> tuple[Verdict, str]:
    trend = f"as width^p with p = {exponent:+.2f}" if exponent else ""
    if exponent and _has_drifted(valleys, exponent, tolerance):
        return "breaks", f"The best rate {_direction(exponent.value)} {trend}."
    if abs(valleys.least_drift) > tolerance:
        factor = math.exp(abs(valleys.least_drift) * valleys.log_range)
        return "breaks", (
            f"From width {valleys.widths[0]} on, the best rate {_direction(valleys.least_drift)} "
            f"by a factor of at least {factor:.3g}."
        )
    if obstacle or exponent is None:
        return "undecided", obstacle or ""
    if not exponent.is_within(tolerance, 0) or abs(exponent.value) > _CENTRE_SHARE * tolerance:
        return "undecided", (
            f"The best rate goes {trend}, which is neither well within nor clearly beyond "
            f"±{tolerance:.3g}. Add seeds, rates near the best, or a wider range of widths."
        )
    if doubt := _doubt(valleys, tolerance):
        return "undecided", f"The valleys of the loss stay put, {trend}, but {doubt}"
    return "holds", f"The best rate stays put: it goes {trend}."


def _direction(exponent: float) -> str:
    return "rises" if exponent > 0 else "falls"


def _has_drifted(valleys: Valleys, exponent: Estimate, tolerance: float) -> bool:
    """A valley that only widens on one side moves its centre, so the best rate must move too."""
    moved = valleys.best[-1] - valleys.best[0]
    if abs(moved) == 1 and valleys.is_sharp and _descends_alike(valleys, tolerance):
        # The least shift can tip a sharp minimum over to the next rate.
        return False
    return (exponent.low > tolerance and moved > 0) or (exponent.high < -tolerance and moved < 0)


def _descends_alike(valleys: Valleys, tolerance: float) -> bool:
    descent = valleys.descent_exponent()
    return descent is not None and abs(descent) <= _DESCENT_SHARE * tolerance


def _doubt(valleys: Valleys, tolerance: float) -> str | None:
    """The minimum may move inside a valley that stays, or move and come back."""
    tip = valleys.exponent_of(valleys.centres(_TIP))
    if tip.is_beyond(_CENTRE_SHARE * tolerance, 0):
        return f"their lowest points move, with p = {tip:+.2f}. Add seeds, or wider widths."
    firsts, lasts = valleys.near_best.T
    gap = valleys.log_rates[firsts.max()] - valleys.log_rates[lasts.min()]
    if firsts.max() - lasts.min() > 1 and gap > tolerance * valleys.log_range:
        return "the widths' best rates are more than a step of the grid apart. Add widths."
    is_costly = valleys.given_up > np.maximum(_MOST_GIVEN_UP * valleys.depths, valleys.margins)
    if is_costly.any():
        return (
            f"the narrowest's best rate is clearly worse than the best {_at(valleys, is_costly)}. "
            "Add rates near it, or tune at a larger width."
        )
    return None


def _at(valleys: Valleys, where: np.ndarray) -> str:
    widths = valleys.widths[where]
    return f"at width{'s' * (len(widths) > 1)} {', '.join(map(str, widths))}"


def _why_not_learned(valleys: Valleys, tolerance: float) -> str | None:
    if not valleys.has_finite_rate.all():
        return (
            f"Runs diverged at every rate {_at(valleys, ~valleys.has_finite_rate)}. "
            f"Extend `rates` below {valleys.rates[0]:.3g}."
        )
    if not valleys.has_learned.all():
        has_risen = (valleys.curves[:, 0] > valleys.starts)[~valleys.has_learned].all()
        return (
            f"No rate lowered the loss by {LEAST_LEARNED:.0%} {_at(valleys, ~valleys.has_learned)}."
            f" Try {'smaller rates' if has_risen else 'larger rates, or more steps'}."
        )
    return None


def _why_at_edge(valleys: Valleys, tolerance: float) -> str | None:
    edges = [(0, "smallest", "below"), (len(valleys.rates) - 1, "largest", "above")]
    return " ".join(
        f"The best rate {_at(valleys, valleys.best == edge)} is the grid's {name}. "
        f"Extend `rates` {side} {valleys.rates[edge]:.3g}."
        for edge, name, side in edges
        if (valleys.best == edge).any()
    )


def _why_unclear(valleys: Valleys, tolerance: float) -> str | None:
    firsts, lasts = valleys.near_best.T
    is_long = valleys.rates[lasts] / valleys.rates[firsts] > _LONGEST_FLAT
    is_open = (firsts == 0) | (lasts == len(valleys.rates) - 1)
    is_unclear = is_open | is_long
    if not is_unclear.any():
        return None
    where = _at(valleys, is_unclear)
    if (valleys.margins > _MOST_NOISE * valleys.depths)[is_unclear].any():
        return f"The seeds differ too much to locate the minimum {where}. Add seeds."
    ends = ("below", firsts.min(), 0), ("above", lasts.max(), len(valleys.rates) - 1)
    sides = [f"{side} {valleys.rates[edge]:.3g}" for side, end, edge in ends if end == edge]
    remedy = f"extend `rates` {' and '.join(sides)}" if sides else "change `steps`"
    return f"The loss is too flat to locate its minimum {where}. Add seeds, or {remedy}."


def _why_coarse(valleys: Valleys, tolerance: float) -> str | None:
    if valleys.step <= _CENTRE_SHARE * tolerance * valleys.log_range:
        return None
    factor = math.exp(valleys.step)
    coarse = f"Rates a factor of {factor:.3g} apart could hide a drift"
    if factor > _WIDEST_STEP:
        return f"{coarse}. Add rates near the best, a factor of 2 apart."
    # A sharp minimum can move unseen between two rates, but the slope towards it then moves too.
    if valleys.is_sharp and not _descends_alike(valleys, tolerance):
        return (
            f"{coarse}: the minimum is sharp, and the curves differ on the way down to it. "
            "Add rates near the best."
        )
    return None


# For each condition, what says why it fails, and its message if it holds.
_NEEDS = {
    "learns": (_why_not_learned, "Training lowers the loss at every width."),
    "inside_grid": (_why_at_edge, "No best rate is at an edge of the grid."),
    "clear_minimum": (_why_unclear, "At every width the loss rises on both sides of the best."),
    "fine_grid": (_why_coarse, "The rates are close enough to show a drift."),
}
