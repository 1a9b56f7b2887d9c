import math

import jax
import numpy as np
from jaxtyping import ArrayLike, Float, PRNGKeyArray, Shaped

from .._estimate import student_quantile
from .._precision import coarsest_dtype, float64_scope, to_float64, to_numpy
from .._validation import count, key_or_default, positive, real_array
from ..report import Condition, Report, Verdict
from ._boundary import finite_optimum
from ._chains import GROUPS, Phase, clamped_chains, free_chains
from ._exact import clamped_effort, clamped_phase, effort, free_phase, require_exact
from ._machine import AbstractMachine, checked_machine
from ._patterns import Patterns, unit_names
from ._projections import require_clamped
from ._restricted import RBM
from ._results import CheckDetails

# Sums that take up to a few seconds on a CPU.
QUICK_EFFORT = 32
# An R-hat of about 1.1.
_MOST_STUCK = 0.2


def check(
    model: AbstractMachine,
    data: Shaped[ArrayLike, "rows visible"],
    *,
    key: PRNGKeyArray | None = None,
    weights: Float[ArrayLike, " rows"] | None = None,
    tolerance: float = 0.01,
    level: float = 0.01,
    exact: bool | None = None,
    chains: int = 512,
    sweeps: int = 500,
) -> Report:
    """Is `model` the projection of the data: do its clamped and free moments match?

    `error` is the largest gap over the model's edges and units. Moments are exact where that is
    quick, or as `exact` says. Otherwise they come from `chains` Gibbs chains, each with `sweeps` of
    burn-in and as many measured, and the verdict allows for their error at `level`.
    """
    tolerance, level = positive("tolerance", tolerance), positive("level", level, below=0.5)
    chains, sweeps = count("chains", chains, least=GROUPS), count("sweeps", sweeps, least=20)
    patterns = Patterns.of(data, weights, checked_machine(model).visible)
    names = unit_names(data, model.units)
    keys = jax.random.split(key_or_default(key))
    precise = to_float64(model)
    vector = np.asarray(real_array("model.to_vector()", precise.to_vector()))

    log_sum = score = None
    if exact or (exact is None and effort(model) <= QUICK_EFFORT):
        with float64_scope():
            log_sum, statistics = to_numpy(free_phase(require_exact(precise)))
        free = Phase(statistics)
    else:
        free = free_chains(model, patterns, chains, sweeps, keys[0])
    if exact or not model.hidden or clamped_effort(model, patterns) <= QUICK_EFFORT - 4:
        require_clamped(model, patterns)
        with float64_scope():
            score, statistics = to_numpy(clamped_phase(precise, patterns))
        clamped = Phase(statistics)
    else:
        clamped = clamped_chains(model, patterns, sweeps, keys[1])

    is_exact = log_sum is not None and score is not None
    gaps, errors = np.abs(clamped.mean - free.mean), np.hypot(clamped.error, free.error)
    likelihood = None if log_sum is None or score is None else float(score - log_sum)
    details = CheckDetails(
        clamped=clamped.mean,
        free=free.mean,
        standard_errors=None if is_exact else errors,
        where=_statistic(model, names, int(gaps.argmax())),
        names=names,
        kl=None if likelihood is None else max(-likelihood - patterns.entropy, 0.0),
        log_likelihood=likelihood,
        # The entropies and log Z cancel, which leaves the parameters times the gap in moments.
        pythagorean_residual=float(vector @ (clamped.mean - free.mean))
        if is_exact and not model.hidden
        else None,
        weights=np.asarray(precise.weights if isinstance(precise, RBM) else precise.couplings()[0]),
        biases=vector[-model.units :],
        _model=model,
    )
    mixing = _mixing(None if is_exact else max(free.stuck, clamped.stuck))
    verdict, reason = _judge(gaps, errors, mixing, tolerance, level)
    matching = Condition.of_verdict(
        verdict,
        gaps.max(),
        tolerance,
        "The samples do not settle it.",
        holds="The likelihood's gradient is close to zero.",
        fails=f"The moments differ most at {details.where}. Train further, or fit exactly.",
    )
    meaning = (
        "a stationary point of the likelihood" if model.hidden else "the projection of the data"
    )
    return Report.of(
        topic="boltzmann",
        claim=f"The model is {meaning}: clamped and free moments match to within {tolerance:g}.",
        verdict=verdict,
        reason=reason,
        error=gaps.max(),
        tolerance=tolerance,
        conditions={
            "moments_match": matching,
            "finite_optimum": finite_optimum(model, patterns, names),
            "mixing": mixing,
        },
        details=details,
        dtype=np.float64 if is_exact else jax.dtypes.canonicalize_dtype(coarsest_dtype(model)),
        causes=("mixing", "finite_optimum"),
        notes=["With hidden units, a stationary point need not be the best fit."]
        * bool(model.hidden),
    )


def _statistic(model: AbstractMachine, names: tuple[str, ...], index: int) -> str:
    first, second = model.edges()
    if index < len(first):
        return f"the edge between units {names[first[index]]} and {names[second[index]]}"
    return f"unit {names[index - len(first)]}"


def _mixing(stuck: float | None) -> Condition:
    if stuck is None:
        return Condition(True, None, None, "assumption", "The moments are exact, so no chain ran.")
    return Condition.at_most(
        stuck,
        _MOST_STUCK,
        holds="Chains from different starts agree. A mode that none found would not show.",
        fails="Chains stay near where they started, so their averages are not the model's moments. "
        "Raise `sweeps`, use `exact=True`, or sample with `betas`.",
    )


def _judge(
    gaps: np.ndarray, errors: np.ndarray, mixing: Condition, tolerance: float, level: float
) -> tuple[Verdict, str]:
    reason = f"The largest gap between clamped and free moments is {gaps.max():.3g}"
    if not mixing.holds or math.isnan(gaps.max()):
        return "undecided", f"{reason}, but the chains did not mix."
    # Any one moment can break the claim, while all must hold: only the first is many tests.
    if np.max(gaps - student_quantile(level / 2 / len(gaps), GROUPS - 1) * errors) > tolerance:
        return "breaks", f"{reason}."
    if np.max(gaps + student_quantile(level, GROUPS - 1) * errors) <= tolerance:
        return "holds", f"{reason}."
    remedy = "Raise `chains` or `sweeps`."
    return "undecided", f"{reason}, too near the tolerance for its error. {remedy}"
