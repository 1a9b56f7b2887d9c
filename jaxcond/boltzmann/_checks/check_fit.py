import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, Float, PRNGKeyArray, Shaped

from ..._device.tiles import by_device
from ..._input.validation import count, key_or_default, one_of, positive
from ..._jaxpr.compiling import jit, repeated
from ..._training.train import Progress
from ...report import Report
from .._fitting.fit import DEFAULT_STEPS, default_batch_size, fit
from .._fitting.matching import rounds_for
from .._machines.limits import sweep_work
from .._machines.machine import AbstractMachine, checked_machine
from .._machines.patterns import Patterns
from .._machines.restricted import RBM
from .._summed.exact import effort, kl
from .check import check, require_checkable

# Sums that are quick enough to repeat thousands of times.
_REPEATABLE_EFFORT = 24
_SECOND_STEPS, _SECOND_SWEEPS = 12_000, 2
_LEVEL = 0.01


@repeated()
def check_fit(
    model: AbstractMachine,
    data: Shaped[ArrayLike, "rows visible"],
    *,
    method: str | None = None,
    weights: Float[ArrayLike, " rows"] | None = None,
    penalty: float = 0,
    steps: int | None = None,
    key: PRNGKeyArray | None = None,
    tolerance: float = 0.01,
    progress: Progress | None = None,
) -> Report:
    """Fits a machine and checks the result, as `jaxcond boltzmann` does.

    A `"pcd"` fit with hidden units that does not hold gets a second round, of 12,000 steps with two
    sweeps each. That is left out if `steps` is given, or if the model is very large.

    **Arguments:**

    - `model`: the `BoltzmannMachine` or `RBM` to start from.
    - `data`: rows of 0 and 1, of shape (rows, visible units).
    - `method`: as in `fit`. By default `"exact"` up to 24 units, or for an RBM of like cost, and
      `"pcd"` beyond.
    - `weights`: the count or the probability of each row, of shape (rows,). By default each row
      counts once.
    - `penalty`: the L2 penalty of both the fit and the check, 0 by default.
    - `steps`: as in `fit`.
    - `key`: the random key of both. By default a fixed one.
    - `tolerance`: the largest scaled gap that still holds, 0.01 by default.
    - `progress`: called with the steps done, and the most that there may be.

    **Returns:** a `Report` with `CheckDetails`. The fitted machine is `details.model`.

    **Example:**

    ```python
    import jax
    from jaxcond import boltzmann

    rows, counts = [[0, 0], [0, 1], [1, 0], [1, 1]], [40, 10, 10, 40]
    start = boltzmann.BoltzmannMachine.random(2, key=jax.random.key(0))
    report = boltzmann.check_fit(start, rows, weights=counts)
    print(report.verdict, f"{report.details.model.weights[0, 1]:.2f}")  # holds 2.77
    ```
    """
    is_quick = effort(checked_machine(model)) <= _REPEATABLE_EFFORT
    method = one_of("method", method or ("exact" if is_quick else "pcd"), DEFAULT_STEPS)
    tolerance, key = positive("tolerance", tolerance), key_or_default(key)
    require_checkable(model, Patterns.of(data, weights, model.visible))
    first = DEFAULT_STEPS[method] if steps is None else count("steps", steps)
    work = _SECOND_STEPS * _SECOND_SWEEPS * sweep_work(model, default_batch_size(model))
    is_open_ended = method == "pcd" and steps is None
    stops_itself = is_open_ended and not model.hidden
    may_go_on = is_open_ended and not stops_itself and work <= by_device(cpu=1e12, accelerator=1e14)
    if stops_itself:
        first = sum(rounds_for(model, default_batch_size(model)))
    shared: dict[str, Any] = {"weights": weights, "penalty": penalty}
    history: dict[int, float] = {}

    def watch(step: int, current: AbstractMachine, *, done: int, total: int) -> None:
        if progress is not None:
            progress(done + step, total)
        if is_quick and done + step >= 1.1 * max(history, default=-1):
            history[done + step] = kl(current, data, weights=weights)

    def attempt(start: AbstractMachine, done: int, steps: int, sweeps: int) -> Report:
        keys, level = _keys_from(key, done), _LEVEL / (1 + may_go_on)
        callback = functools.partial(watch, done=done, total=done + steps)
        options: dict[str, Any] = {"sweeps": sweeps, "callback": callback, **shared}
        fitted = fit(
            start,
            data,
            method=method,
            key=keys[0],
            steps=None if stops_itself else steps,
            **options,
        )
        return check(fitted, data, key=keys[1], tolerance=tolerance, level=level, **shared)

    report = attempt(model, 0, first, 1)
    if report.verdict != "holds" and may_go_on:
        report = attempt(report.details.model, first, _SECOND_STEPS, _SECOND_SWEEPS)
    if history:
        details = dataclasses.replace(report.details, history=np.array(list(history.items())).T)
        report = report.with_details(details)
    note = (
        f"Fitted {'an RBM' if isinstance(model, RBM) else 'a full machine'} of {model.visible} "
        f"visible and {model.hidden} hidden units to {np.shape(data)[0]} rows ({method})."
    )
    return report.with_notes([note])


@jit
def _keys_from(key: PRNGKeyArray, step: int) -> tuple[PRNGKeyArray, ...]:
    """The fit's and the check's."""
    return tuple(jax.random.split(jax.random.fold_in(key, step)))
