"""A second, highly active mode, as pairwise models of neurons can have (Rostami et al. 2017)."""

import numpy as np

from ...report import Condition
from .._sampling.modes import MeanField
from .chains import Chains
from .events import REFERENCE_ROWS

_RARE_ROWS = 1e-3
# This many chains must find their own way in, before their visits can weigh the mode.
_ENOUGH_VISITORS = 10
_REMEDY = "Fit fewer units, use shorter time bins, or raise `penalty`."


def no_active_mode(chains: Chains, rows: float, have_mixed: bool) -> Condition:
    """Fails if there is such a mode, unless its mass is negligible or like the data's bursts."""
    model, data = chains.model, chains.data
    counts = data.rows.sum(axis=1)
    usual = float(data.shares @ counts)
    high = np.quantile(counts, 1 - _RARE_ROWS, weights=data.shares, method="inverted_cdf")
    is_active = chains.activities > max(high, usual + max(2, model.visible / 10))
    level = float(np.median(chains.activities[is_active])) if is_active.any() else usual
    middle = (usual + level) / 2
    # Without a quiet mode beside it, the model is just too active.
    if not is_active.any() or min(chains.activities.min(), _quiet_activity(chains)) > middle:
        return _condition(True, "Chains that start with all units on found no highly active mode.")

    found = (
        f"The model has a second, highly active mode, with about {level:.0f} of {model.visible} "
        f"units on, where the data have {usual:.2g} on average."
    )
    mass = float(np.median(chains.mass_bounds[is_active]))
    if mass <= 1 / max(rows, REFERENCE_ROWS):
        return _condition(True, f"{found} It has too little mass to matter, but traps a sampler.")
    path = chains.activities_from_data()
    visitors = np.count_nonzero(path.max(axis=0) > 0.9 * level)
    if visitors < _ENOUGH_VISITORS:
        bound = f"it may hold {mass:.2g}" if mass < 0.5 else "it may hold most"
        return _condition(
            False,
            f"{found} Only {visitors} of {path.shape[1]} chains from the data reached it, and "
            f"{bound} of the mass. {_REMEDY}",
        )
    share, seen = float(np.mean(path > middle)), float(data.shares @ (counts > middle))
    found += (
        f" Chains from the data have over {middle:.0f} units on {share:.2g} of the time, and the "
        f"data {seen:.2g}."
    )
    if have_mixed and share <= 2 * seen + _RARE_ROWS:
        return _condition(True, f"{found} They enter and leave it, so it is counted.")
    return _condition(False, f"{found} {_REMEDY}")


def _condition(holds: bool, message: str) -> Condition:
    return Condition(holds, None, None, "assumption", message)


def _quiet_activity(chains: Chains) -> float:
    """The visible units on, in the mean-field mode that the data's rates lead to."""
    model, data, field = chains.model, chains.data, MeanField(chains.model)
    rates = np.pad(data.shares @ data.rows, (0, model.hidden), constant_values=0.5)
    return float(field.climb(rates[:, None], field.biases)[: model.visible].sum())
