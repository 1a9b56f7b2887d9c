import dataclasses

import jax
import numpy as np
from jaxtyping import ArrayLike, Float, PRNGKeyArray, Shaped

from .._training import Progress
from .._validation import key_or_default, one_of, positive
from ..report import Report
from ._check import check
from ._exact import effort, kl
from ._fit import DEFAULT_STEPS, fit
from ._machine import AbstractMachine, checked_machine
from ._restricted import RBM

# Sums that are quick enough to repeat thousands of times.
_REPEATABLE_EFFORT = 24


def check_fit(
    model: AbstractMachine,
    data: Shaped[ArrayLike, "rows visible"],
    *,
    method: str | None = None,
    weights: Float[ArrayLike, " rows"] | None = None,
    steps: int | None = None,
    key: PRNGKeyArray | None = None,
    tolerance: float = 0.01,
    progress: Progress | None = None,
) -> Report:
    """`fit` from `model`, and then `check`. The fitted machine is `details.model`.

    Up to 24 units, or an RBM of like cost, `method` is `"exact"` by default, and `details.history`
    has the KL along the way. Beyond, it is `"pcd"`.
    """
    is_quick = effort(checked_machine(model)) <= _REPEATABLE_EFFORT
    method = one_of("method", method or ("exact" if is_quick else "pcd"), DEFAULT_STEPS)
    tolerance, keys = positive("tolerance", tolerance), jax.random.split(key_or_default(key))
    history: dict[int, float] = {}

    def watch(step: int, current: AbstractMachine) -> None:
        if progress is not None:
            progress(step, steps or DEFAULT_STEPS[method])
        if is_quick and step >= 1.1 * max(history, default=-1):
            history[step] = kl(current, data, weights=weights)

    fitted = fit(
        model, data, method=method, key=keys[0], weights=weights, steps=steps, callback=watch
    )
    report = check(fitted, data, key=keys[1], weights=weights, tolerance=tolerance)
    if history:
        details = dataclasses.replace(report.details, history=np.array(list(history.items())).T)
        report = report.with_details(details)
    note = (
        f"Fitted {'an RBM' if isinstance(model, RBM) else 'a full machine'} of {model.visible} "
        f"visible and {model.hidden} hidden units to {np.shape(data)[0]} rows ({method})."
    )
    return report.with_notes([note])
