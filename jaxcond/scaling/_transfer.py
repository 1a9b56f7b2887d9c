"""Whether the best learning rate stays put as a network widens."""

import inspect
import os
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray, PyTree, Shaped

from .._device.precision import epsilon
from .._errors import InputError
from .._input.validation import count, key_or_default, positive, sorted_positives
from .._network.network import Apply
from .._network.objective import Loss
from .._network.task import TaskOptions
from .._training.directory import Directory
from .._training.grid import checked_grid, places_of
from .._training.hosts import Hosts
from .._training.networks import MakeModel, Networks
from .._training.optimizers import is_from_optax
from .._training.resume import run_shared
from .._training.train import MOST_STEPS, Progress
from ..report import Report
from ._family import checked_widths, require_family
from ._transfer_results import TransferDetails
from ._transfer_runs import MakeOptimizer, RateArchive, RateCurve, RateGrid
from ._transfer_valleys import Valleys
from ._transfer_verdict import judge

_COMPILED_EACH = (
    "`optimizer(rate, width)` needs its rate as a plain number, so each rate was compiled "
    "separately. If it takes a JAX scalar, a width compiles once."
)


def transfer(
    make_model: MakeModel,
    x: PyTree,
    y: Shaped[ArrayLike, "examples ..."],
    *,
    widths: Iterable[int],
    rates: Iterable[float],
    optimizer: MakeOptimizer,
    steps: int,
    loss: Loss | None = None,
    seeds: int = 3,
    batch_size: int | None = None,
    x_test: PyTree | None = None,
    y_test: Shaped[ArrayLike, "tests ..."] | None = None,
    key: PRNGKeyArray | None = None,
    tolerance: float = 1 / 3,
    level: float = 0.05,
    trainable: PyTree | None = None,
    apply: Apply | None = None,
    batched: bool = False,
    directory: str | os.PathLike[str] | None = None,
    distributed: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Says whether the learning rate that is best for a narrow network is best for a wide one too.

    It trains at every width, seed and rate. Plotted against the rate, each width's final loss forms
    a valley. It fits best rate ∝ width^p to the centres of those valleys. Under feature learning
    (muP; Yang and Hu 2021), p is near 0.

    **Arguments:**

    - `make_model`: `make_model(width, key)` returns a model that maps one example to its outputs.
      The width may change the shapes of its parameters, but not which parameters it has.
    - `x`, `y`: the examples and their targets, along the leading axis. `x` may be a tuple or dict
      of arrays.
    - `widths`: at least three, over a range of eightfold or more if you can.
    - `rates`: at least three learning rates, a factor of 2 to 4 apart. They should reach from
      clearly too small to clearly too large.
    - `optimizer`: `optimizer(rate, width)` returns an optax optimizer. The rate is a traced
      scalar, so that a width compiles once. If the function fails on that, it gets a float.
    - `steps`: how many updates each run takes.
    - `loss`: `loss(f, y)`, a scalar function of a batch of outputs. By default ½·Σ(f − y)².
    - `seeds`: how many networks are drawn at each width. By default 3. Each trains at every rate.
    - `batch_size`: the examples in a step. By default all.
    - `x_test`, `y_test`: held-out data. If you give them, rates are judged by the loss on them.
    - `key`: the key for the networks and the batches. By default a fixed one.
    - `tolerance`: how far p may be from 0. The default, ⅓, lets the best rate move by a factor of 2
      over eightfold widths.
    - `level`: how often the interval of p may miss the true exponent. By default 5%.
    - `trainable`: an equinox filter spec that selects the parameters. By default they are the
      model's inexact arrays.
    - `apply`: `apply(model, example)`, for a model that needs state or other arguments.
    - `batched`: whether the model, or `apply`, maps a whole batch. By default it maps one example.
    - `directory`: a folder in which to store each network's losses. A later call goes on from them,
      also with more widths, seeds or rates. By default nothing is stored.
    - `distributed`: whether every process of `jax.distributed` makes this call, and takes a share
      of the runs. By default one process runs all.
    - `progress`: called as `progress(done, total)`.

    **Returns:**

    A `Report` with `TransferDetails`. Its `error` is the size of p. To hold, the whole interval of
    p must be within the tolerance, and p itself within 0.6 times the tolerance. A best rate at an
    edge of `rates` leaves it undecided, unless the drift is beyond doubt even so.

    **Example:**

    ```python
    import equinox as eqx
    import optax
    from jaxcond import scaling

    report = scaling.transfer(
        lambda width, key: eqx.nn.MLP(8, 1, width, 1, key=key),
        *scaling.examples.regression(),
        widths=[16, 64, 256],
        rates=[2.0**-power for power in range(4, 13)],
        optimizer=lambda rate, width: optax.sgd(rate),
        steps=10,
    )
    print(report.verdict)  # breaks
    ```
    """
    widths, seeds = checked_grid(checked_widths(widths), seeds)
    rates, steps = _checked_rates(rates), count("steps", steps, most=MOST_STEPS)
    tolerance, level = positive("tolerance", tolerance), positive("level", level, below=0.5)
    _require_function_of_rate(optimizer)
    if x_test is not None and y_test is None:
        raise InputError("`x_test` needs `y_test`, since rates are judged by the loss on them.")
    options = TaskOptions(loss, batch_size, x_test, y_test, trainable, apply, batched)
    networks = Networks(make_model, x, y, options, key_or_default(key))
    require_family(networks, widths)
    grid = RateGrid(networks, optimizer, rates, steps)
    stored = None if directory is None else Directory(directory)
    places = places_of(widths, seeds)
    curves = run_shared(RateArchive(grid), places, Hosts(distributed), stored, progress)
    by_width = [[curves[width, seed] for seed in range(seeds)] for width in widths]
    report = report_on(widths, rates, by_width, tolerance, level)
    return report.with_notes([_COMPILED_EACH] if grid.compiles_each_rate else [])


def _checked_rates(rates: Iterable[float]) -> list[float]:
    rates = sorted_positives("rates", rates)
    if len(rates) < 3:
        raise InputError(
            f"`rates` needs at least three different rates to show a minimum, not {rates}. "
            "Try `[2.0**-power for power in range(2, 13)]`."
        )
    return rates


def _require_function_of_rate(optimizer: Any) -> None:
    try:
        inspect.signature(optimizer).bind(0.1, 64)
        # `optax.adam` itself would take the width for its momentum.
        function = getattr(optimizer, "func", optimizer)
        is_suitable = not is_from_optax(function)
    except (TypeError, ValueError):
        is_suitable = False
    if not is_suitable:
        raise InputError(
            "`optimizer` must be a function of the rate and the width, such as "
            "`lambda rate, width: optax.adam(rate)`."
        )


def report_on(
    widths: list[int],
    rates: list[float],
    curves: list[list[RateCurve]],
    tolerance: float,
    level: float,
) -> Report:
    """`curves` are by width and seed."""
    dtype = jnp.dtype(curves[0][0].dtype)
    initial = np.array([[curve.initial for curve in row] for row in curves])
    losses = np.array([[[curve.losses[rate] for rate in rates] for curve in row] for row in curves])
    # A squared error reaches the square of the rounding. Coarse types may still get as far.
    rounding = min(epsilon(dtype), epsilon(np.dtype(np.float32))) ** 2 * 1e3
    valleys = Valleys(widths, rates, initial, losses, rounding, level)
    finding, typical = judge(valleys, tolerance), valleys.as_losses(valleys.curves)
    given_up, notes = None, []
    if valleys.has_finite_rate[[0, -1]].all():
        transferred, own = typical[-1, valleys.best[[0, -1]]]
        given_up = float(transferred - own)
        outcome = f"gives a loss of {transferred:.3g}" if np.isfinite(given_up) else "diverges"
        notes.append(
            f"At width {widths[-1]}, the best rate of width {widths[0]} {outcome}, and the best "
            f"loss is {own:.3g}."
        )
    details = TransferDetails(
        widths=tuple(widths),
        rates=tuple(rates),
        best_rates=np.where(valleys.has_finite_rate, valleys.rates[valleys.best], np.nan),
        exponent=finding.exponent,
        loss_given_up=given_up,
        losses=losses,
        typical_losses=typical,
        initial_losses=initial,
    )
    return Report.of(
        topic="scaling",
        claim=f"From width {widths[0]} to {widths[-1]}, the best learning rate stays put.",
        verdict=finding.verdict,
        reason=finding.reason,
        error=finding.error,
        tolerance=tolerance,
        conditions=finding.conditions,
        details=details,
        dtype=dtype,
        causes=list(finding.conditions),
        notes=notes,
    )
