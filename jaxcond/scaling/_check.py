"""Which limit a network has, from a few real steps at several widths."""

import collections
from collections.abc import Callable, Iterable

import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray, PyTree, Shaped

from .._input.validation import count, key_or_default, positive
from .._jaxpr.compiling import repeated
from .._network.network import Apply
from .._network.objective import Loss
from .._network.task import TaskOptions
from .._training.grid import checked_grid, places_of, run_places
from .._training.networks import MakeModel, Networks
from .._training.optimizers import Optimizer, at_width, checked_optimizer
from .._training.train import Progress
from ..report import Condition, Report, Verdict
from ._conditions import conditions_of, finiteness, listed, mend_of, power
from ._convergence import Convergence
from ._demands import Demands, Fault, Regime, regime_of
from ._family import Limit, checked_limit, checked_widths, require_family
from ._layers import Trends, trends_of
from ._results import ScalingDetails
from ._runs import Measurement, Run
from ._trend import Trend

_MOST_STEPS = 200
_CLAIMS = {
    "feature_learning": "As the network widens, every layer keeps learning features at the same "
    "pace.",
    "kernel": "As the network widens, its features freeze as width^−½ while its outputs keep "
    "their pace.",
}
_REGIMES = {
    "feature_learning": "The regime is feature learning: the layers' updates keep their size.",
    "kernel": "The regime is the kernel limit: the outputs learn, and the features freeze.",
    "unstable": "The regime is unstable: something grows with the width.",
    "frozen": "The regime is frozen: wider networks learn ever less.",
    "mixed": "The regime is mixed: the layers do not share one limit.",
}


@repeated()
def check(
    make_model: MakeModel,
    x: PyTree,
    y: Shaped[ArrayLike, "examples ..."],
    *,
    widths: Iterable[int],
    optimizer: Optimizer | Callable[[int], Optimizer],
    expect: str = "feature_learning",
    loss: Loss | None = None,
    seeds: int = 6,
    steps: int = 4,
    batch_size: int | None = None,
    key: PRNGKeyArray | None = None,
    tolerance: float = 0.25,
    gap_tolerance: float = 0.05,
    level: float = 0.01,
    trainable: PyTree | None = None,
    apply: Apply | None = None,
    batched: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Says whether a wide network trains as a narrow one does, and which layer is scaled wrongly.

    It takes a few steps at each width. For each parameter W with input x, it measures the *own
    update*, which is the size of (W − W₀)·x over that of x. It also measures the *gain* at the
    start, W₀·x over x. To each it fits size ∝ width^p.

    Under feature learning (muP; Yang and Hu 2021), the own update of every layer has p = 0. In the
    kernel limit, those of the hidden layers have p = −½.

    **Arguments:**

    - `make_model`: `make_model(width, key)` returns a model that maps one example to its outputs.
      The width may change the shapes of its parameters, but not which parameters it has.
    - `x`, `y`: the examples and their targets, along the leading axis. `x` may be a tuple or dict
      of arrays. A few dozen examples are enough.
    - `widths`: at least three. A range of eightfold or more gives sharp exponents.
    - `optimizer`: an optax optimizer, or a function of the width that returns one.
    - `expect`: the limit that you want: `"feature_learning"`, the default, or `"kernel"`.
    - `loss`: `loss(f, y)`, a scalar function of a batch of outputs. By default ½·Σ(f − y)².
    - `seeds`: how many networks are drawn at each width. By default 6.
    - `steps`: how many updates each network takes, from 2 to 200. By default 4.
    - `batch_size`: the examples in a step. By default all.
    - `key`: the key for the networks and the batches. By default a fixed one.
    - `tolerance`: how far an exponent may be from the limit's. By default ¼. It must be below ½,
      which is how far the two limits are apart.
    - `gap_tolerance`: the largest gap at which a narrow run counts as like the widest runs. By
      default 5%. It sets `details.converged_from`, and does not enter the verdict.
    - `level`: how often a correct exponent may be called wrong. By default 1%, for each exponent.
    - `trainable`: an equinox filter spec that selects the parameters. By default they are the
      model's inexact arrays.
    - `apply`: `apply(model, example)`, for a model that needs state or other arguments.
    - `batched`: whether the model, or `apply`, maps a whole batch. By default it maps one example.
    - `progress`: called as `progress(done, total)`.

    **Returns:**

    A `Report` with `ScalingDetails`. It holds if the network has the limit in `expect`. Its `error`
    is the largest distance of an exponent from the limit's.

    **Example:**

    ```python
    import optax
    from jaxcond import scaling

    x, y = scaling.examples.regression()
    report = scaling.check(
        scaling.examples.mlp, x, y, widths=[32, 64, 256], optimizer=optax.adam(1e-3)
    )
    print(report.verdict, report.details.regime)  # breaks unstable
    print(report.details.mends["layers[1].weight"])  # divide the learning rate by the width
    ```
    """
    widths, seeds = checked_grid(checked_widths(widths), seeds)
    limit, steps = checked_limit("expect", expect), count("steps", steps, least=2, most=_MOST_STEPS)
    tolerance, level = (
        positive("tolerance", tolerance, below=0.5),
        positive("level", level, below=0.5),
    )
    gap_tolerance = positive("gap_tolerance", gap_tolerance)
    checked_optimizer(at_width(optimizer, widths[0]))
    options = TaskOptions(loss, batch_size, None, None, trainable, apply, batched)
    networks = Networks(make_model, x, y, options, key_or_default(key))
    require_family(networks, widths)
    by_width = collections.defaultdict(list)
    measurement = Measurement(networks, optimizer, steps, widths[0])
    for (width, _), _, run in run_places(measurement, places_of(widths, seeds), progress):
        by_width[width].append(run)
    return _report(
        widths, [by_width[width] for width in widths], limit, tolerance, gap_tolerance, level
    )


def _report(
    widths: list[int],
    runs: list[list[Run]],
    limit: Limit,
    tolerance: float,
    gap_tolerance: float,
    level: float,
) -> Report:
    trends = trends_of(widths, runs, level)
    shares = np.array([[run.has_diverged for run in row] for row in runs]).mean(axis=1)
    diverged = [width for width, share in zip(widths, shares, strict=True) if share]
    demands = Demands(trends, limit, tolerance)
    faults = demands.faults()
    regime = regime_of(
        trends, limit, tolerance, diverges_when_wide=shares[0] == 0 and shares[-1] > 0.5
    )
    # Runs that diverged are left out of the later sizes, which then cannot vouch for them.
    regime = None if diverged and regime in ("feature_learning", "kernel") else regime
    conditions = conditions_of(demands, faults, tolerance) | {
        "stays_finite": finiteness(diverged, widths[0])
    }
    if limit == "feature_learning" and not demands.hidden_layers_move and trends.output_change:
        message = "No hidden layer is trained, so the features cannot move. Train one as well."
        conditions["own_updates"] = Condition(False, None, None, "necessary", message)
    details = _details(widths, runs, trends, faults, regime, limit, diverged, gap_tolerance)
    verdict, reason = _judge(regime, limit, demands, faults, diverged)
    values = [condition.value for name, condition in conditions.items() if name != "stays_finite"]
    return Report.of(
        topic="scaling",
        claim=_CLAIMS[limit],
        verdict=verdict,
        reason=reason,
        error=max(value or 0.0 for value in values) if details.exponents else None,
        tolerance=tolerance,
        conditions=conditions,
        details=details,
        dtype=runs[0][0].dtype,
        causes=[*dict.fromkeys([*(fault.cause for fault in faults), *conditions])],
        notes=_notes(trends, details, gap_tolerance),
    )


def _judge(
    regime: Regime | None, limit: Limit, demands: Demands, faults: list[Fault], diverged: list[int]
) -> tuple[Verdict, str]:
    if regime == limit:
        return "holds", _REGIMES[limit]
    if regime is None and demands.holds is not False:
        if diverged:
            return "undecided", "Some runs diverged, and the others show no fault."
        if demands.output.trend is None:
            return (
                "undecided",
                "The outputs did not move. Raise the learning rate, or take more steps.",
            )
        return "undecided", (
            "The exponents' intervals are too wide to tell the regimes apart. Use more seeds, or "
            "more and wider widths."
        )
    found = _REGIMES[regime] if regime else "The regime is not the expected one."
    if not faults or faults[0].is_late:
        return "breaks", found
    return "breaks", f"{found} First, for `{faults[0].path}`, {mend_of(faults[0])}."


def _details(
    widths: list[int],
    runs: list[list[Run]],
    trends: Trends,
    faults: list[Fault],
    regime: Regime | None,
    limit: Limit,
    diverged: list[int],
    gap_tolerance: float,
) -> ScalingDetails:
    def by_path(name: str) -> dict[str, Trend]:
        """Of a parameter with two roles, the steeper."""
        found = [
            (layer.use.path, trend) for layer in trends.layers if (trend := getattr(layer, name))
        ]
        steepest = dict(sorted(found, key=lambda item: abs(item[1].exponent.value)))
        return {path: steepest[path] for path, _ in found}

    first, final, gains = map(by_path, ("first", "final", "gain"))
    mends = collections.defaultdict(list)
    for fault in faults:
        mends[fault.path] += [] if fault.is_late else [mend_of(fault)]
    convergence = Convergence.of(widths, [[run.plain for run in row] for row in runs])
    return ScalingDetails(
        regime=regime,
        expect=limit,
        widths=tuple(widths),
        exponents={path: trend.exponent for path, trend in first.items()},
        final_exponents={path: trend.exponent for path, trend in final.items()},
        gain_exponents={path: trend.exponent for path, trend in gains.items()},
        output_exponent=trends.output_change and trends.output_change.exponent,
        faulty=tuple(mends),
        mends={path: "; ".join(dict.fromkeys(each)) for path, each in mends.items() if each},
        updates={path: trend.sizes for path, trend in first.items()},
        gains={path: trend.sizes for path, trend in gains.items()},
        losses=np.array([[run.plain.losses for run in row] for row in runs]),
        diverged=tuple(diverged),
        convergence=convergence,
        converged_from=convergence.converged_from(gap_tolerance),
    )


def _notes(trends: Trends, details: ScalingDetails, gap_tolerance: float) -> list[str]:
    notes = []
    if details.regime == "feature_learning":
        notes.append(_on_convergence(details, gap_tolerance))
    if trends.still:
        notes.append(f"Never updated, and so judged only at the start: {listed(trends.still)}.")
    if trends.idle:
        notes.append(f"Left out, since the outputs do not depend on them: {listed(trends.idle)}.")
    return notes


def _on_convergence(details: ScalingDetails, tolerance: float) -> str:
    convergence, steps = details.convergence, details.losses.shape[-1] - 1
    trend = f" The gap goes as {power(convergence.exponent.value)}." if convergence.exponent else ""
    within = f"within {100 * tolerance:.3g}% of the widest runs, over {steps} steps"
    if details.converged_from:
        return f"From width {details.converged_from} on, a single run stays {within}.{trend}"
    width = convergence.width_for(tolerance)
    outlook = f" On that trend it takes a width of about {width:,.0f}." if width else ""
    aside = "This is no part of the verdict."
    return f"At no width does a single run stay {within}.{trend}{outlook} {aside}"
