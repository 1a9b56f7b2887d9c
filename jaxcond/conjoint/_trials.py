"""Paired comparisons: additive against saturated probit scales."""

import math
from typing import Any

import numpy as np
from scipy import sparse, special

from .._errors import InputError
from .._input.validation import entry, positive, real_array
from .._stats.estimate import Estimate
from ..report import Condition, Report, Verdict
from ._order import level_matrix
from ._probit import Choices, Fit, scoring_step
from ._results import TrialDetails
from ._unrefuted import judge_unrefuted

MOST_STIMULI = 1024

_TRIALS_PER_STIMULUS = 5


def check_trials(
    first: Any, second: Any, chose_first: Any, *, tolerance: float = 0.05, level: float = 0.01
) -> Report:
    """Says whether choices between pairs of stimuli follow a row value plus a column value.

    Each stimulus is one cell of a table, and has a value v. The first of two stimuli is taken to be
    chosen with probability Φ(v(first) − v(second)), where Φ is the normal distribution function. In
    the *additive* model, v is a row value plus a column value. In the *saturated* model, each
    stimulus has a v of its own (Ho, Landy and Maloney 2008).

    The claim breaks if the likelihood-ratio test and the score test both reject the additive model.
    It holds if they do not, and the two models' choice probabilities are close: within `tolerance`
    in root mean square, and within twice that for each stimulus.

    **Arguments:**

    - `first`, `second`: arrays or frames of (trials, 2), with the row and the column of each
      stimulus. Any labels will do.
    - `chose_first`: for each trial, 1 or `True` if the first was chosen, and otherwise 0 or
      `False`.
    - `tolerance`: the largest misfit in probability that still holds, 0.05 by default.
    - `level`: how often the check may say "breaks" wrongly, 0.01 by default.

    **Returns:** a `Report` with `TrialDetails`.

    **Example:**

    ```python
    import jax
    from jaxcond import conjoint

    values = [[0, 0.5], [1, 1.5]]
    trials = conjoint.examples.paired_comparisons(values, trials=4000, key=jax.random.key(0))
    first, second, chose_first = trials
    print(conjoint.check_trials(first, second, chose_first).verdict)  # holds
    ```
    """
    tolerance, level = positive("tolerance", tolerance), positive("level", level, below=1)
    chosen = _responses(chose_first)
    shown = np.vstack([_pairs("first", first, len(chosen)), _pairs("second", second, len(chosen))])
    (rows, row_codes), (columns, column_codes) = _levels(shown[:, 0]), _levels(shown[:, 1])
    codes, stimulus = np.unique(row_codes * len(columns) + column_codes, return_inverse=True)
    cells, size = np.stack(np.divmod(codes, len(columns)), axis=1), len(codes)
    if min(len(rows), len(columns)) < 2 or size > MOST_STIMULI:
        raise InputError(
            f"`first` and `second` hold {len(rows)} row levels, {len(columns)} column levels and "
            f"{size} stimuli. Give at least 2 levels of each, and at most {MOST_STIMULI} stimuli."
        )
    one, other = stimulus.reshape(2, -1)
    pairs, pair = np.unique(one * size + other, return_inverse=True)
    choices = Choices(np.bincount(pair, chosen), np.bincount(pair, 1 - chosen))
    identity: Any = sparse.csr_array(sparse.eye_array(size))
    free: Any = identity[pairs // size] - identity[pairs % size]
    # The first row and the first column are the origins.
    levels = np.delete(level_matrix(cells, (len(rows), len(columns))), [0, len(rows)], axis=1)
    summed = free @ sparse.csr_array(levels)
    additive, saturated = choices.fit(summed), choices.fit(free)
    gaps = summed @ additive.coefficients
    freedom = _rank(free) - _rank(summed)
    ratio = max(additive.deviance - saturated.deviance, 0)
    gradient, information = choices.score(free, gaps)
    # In small samples the ratio alone rejects too often, and so does the score alone in the tails.
    statistic = min(ratio, float(gradient @ scoring_step(gradient, information)))
    p_value = float(special.chdtrc(freedom, max(statistic, 0))) if freedom else math.nan
    misfits = special.ndtr(free @ saturated.coefficients) - special.ndtr(gaps)
    error = math.sqrt(np.mean(misfits[pair] ** 2))
    showings = np.bincount(stimulus[np.tile(one != other, 2)], minlength=size)
    bound = max(error, _misfit_bound(ratio, freedom, size * int(showings.min()) / 2, level))
    # Each stimulus's wins beyond those expected. A choice has a deviation of at most ½.
    surplus = free.T @ (choices.wins - (choices.wins + choices.losses) * special.ndtr(gaps))
    with np.errstate(divide="ignore"):
        radii = -special.ndtri(min(level, 0.25)) / (2 * np.sqrt(showings))
    own_bounds = np.abs(surplus) / np.maximum(showings, 1) + radii
    worst, (row, column) = float(own_bounds.max()), cells[own_bounds.argmax()]

    obstacle = _obstacle(additive, saturated, freedom, np.count_nonzero(one != other) / size)
    verdict: Verdict = "undecided"
    test = f"χ² = {statistic:.4g} on {freedom} degrees of freedom, p = {p_value:.3g}"
    if obstacle:
        condition = Condition(None, bound, tolerance, "exact", obstacle)
    elif p_value < level:
        message = (
            "The stimuli need values of their own, which are in `details.saturated_scale`. Their "
            "order may still be additive, on another scale than the probit."
        )
        verdict, condition = "breaks", Condition(False, p_value, level, "exact", message)
    else:
        part = f"the chance of choosing ({rows[row]}, {columns[column]})"
        finding = f"No interaction was found ({test})"
        verdict, condition = judge_unrefuted(finding, bound, part, worst, tolerance)
    interaction = f"The factors interact on the probit scale ({test})."
    estimates, origin = _estimates(choices, summed, additive), Estimate(0.0, 0.0, 0.0)
    values = np.full((len(rows), len(columns)), np.nan)
    values[*cells.T] = saturated.coefficients - saturated.coefficients[0]
    details = TrialDetails(
        rows=rows,
        columns=columns,
        row_scale=(origin, *estimates[: len(rows) - 1]),
        column_scale=(origin, *estimates[len(rows) - 1 :]),
        saturated_scale=values if saturated.finite and _rank(free) == size - 1 else None,
        trials=len(chosen),
        additive_deviance=additive.deviance,
        saturated_deviance=saturated.deviance,
        degrees_of_freedom=freedom,
        likelihood_ratio_p=float(special.chdtrc(freedom, ratio)) if freedom else math.nan,
        p_value=p_value,
        misfit_bound=bound,
        stimulus_bound=worst,
    )
    return Report.of(
        topic="conjoint",
        claim="Given that choices follow a probit of the difference between two stimuli's values, "
        "each value is a row value plus a column value, in the pairs that were shown.",
        verdict=verdict,
        reason=interaction if verdict == "breaks" else condition.message,
        error=error,
        tolerance=tolerance,
        conditions={"additive": condition},
        details=details,
        dtype=np.float64,
        on_host=True,
    )


def _responses(chose_first: Any) -> np.ndarray:
    chosen = np.asarray(real_array("chose_first", chose_first), float)
    if chosen.ndim != 1 or not chosen.size:
        raise InputError(f"`chose_first` needs one entry a trial, but has shape {chosen.shape}.")
    if (bad := np.flatnonzero((chosen != 0) & (chosen != 1))).size:
        raise InputError(
            f"`{entry('chose_first', bad[0])}` is {chosen[bad[0]]:g}. "
            "Give 1 or True where the first was chosen, and 0 or False elsewhere."
        )
    return chosen


def _pairs(name: str, value: Any, trials: int) -> np.ndarray:
    import pandas

    labels = np.asarray(value, dtype=object)
    if labels.shape != (trials, 2):
        raise InputError(
            f"`{name}` must have shape ({trials}, 2), a row level and a column level for each "
            f"entry of `chose_first`, but has shape {labels.shape}."
        )
    if (missing := np.argwhere(pandas.isna(labels))).size:
        raise InputError(f"`{entry(name, missing[0])}` is missing. Fill it in, or drop the trial.")
    return labels


def _levels(labels: np.ndarray) -> tuple[tuple[str, ...], np.ndarray]:
    """The distinct labels, numbers by size and then text by alphabet, and each one's index."""

    def place(label: Any) -> tuple[float, str]:
        try:
            return float(np.nan_to_num(float(label), nan=math.inf)), str(label)
        except (TypeError, ValueError):
            return math.inf, str(label)

    index = {label: i for i, label in enumerate(sorted(dict.fromkeys(labels), key=place))}
    return tuple(map(str, index)), np.array([index[label] for label in labels])


def _rank(design: Any) -> int:
    return int(np.linalg.matrix_rank((design.T @ design).toarray(), hermitian=True))


def _obstacle(additive: Fit, saturated: Fit, freedom: int, per_stimulus: float) -> str | None:
    if not freedom:
        return "These pairs cannot show an interaction. Compare more combinations of levels."
    if per_stimulus < _TRIALS_PER_STIMULUS:
        return f"The test needs {_TRIALS_PER_STIMULUS} trials for each stimulus. Collect more."
    if not (additive.converged and saturated.converged):
        return "A fit did not converge."
    if not additive.finite:
        return "Some levels are never confused, so their distance is infinite. Use closer levels."
    return None


def _misfit_bound(ratio: float, freedom: int, trials: float, level: float) -> float:
    """From the upper limit on the noncentrality, which is about Σ Δp²/(p(1 − p)) ≥ 4 Σ Δp²."""
    if not freedom or not trials:
        return math.inf
    # A luckily small ratio earns no tighter a bound than the expected one.
    return math.sqrt(special.chndtrinc(max(ratio, freedom), freedom, level) / (4 * trials))


def _estimates(choices: Choices, design: Any, fit: Fit) -> list[Estimate]:
    """Wald's intervals, unbounded for a value that the trials do not fix."""
    information = choices.score(design, design @ fit.coefficients)[1]
    covariance = np.linalg.pinv(information, rcond=1e-12, hermitian=True)
    fixed = np.isclose((covariance @ information).diagonal(), 1, atol=1e-6) & fit.finite
    spreads = np.where(fixed, np.sqrt(abs(covariance.diagonal())), np.inf)
    return list(map(Estimate.around, fit.coefficients, spreads))
