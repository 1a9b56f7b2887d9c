"""Whether the order of a two-way table is additive."""

import dataclasses
import functools
from typing import Any, Literal

import numpy as np
from jaxtyping import Float

from .._device.precision import is_floating
from .._errors import InputError
from .._input.validation import entry, one_of, positive, real_array
from ..report import Condition, Report, Verdict
from ._cancellation import double_cancellation, independence
from ._order import Certificate, Order, fit_sums
from ._program import Program
from ._proportions import cell_bounds, closest_additive, established_order, sampling_radius
from ._results import CheckDetails
from ._rounding import order_beyond_rounding
from ._unrefuted import judge_unrefuted

MOST_CELLS, MOST_LEVELS = 4096, 256

_EXACT_CELLS = (
    "The cells are taken as exact. If they are means of noisy ratings, noise alone may be the "
    "cause: give the single ratings to `conjoint.check_ratings`, or to the command, one a line."
)
_UNSOLVED = "The linear program gave neither scales nor a certificate that could be verified."
_AXIOMS = (
    "The verdict covers only these rows and columns. No finite table can prove the axioms that "
    "make scales unique, such as solvability and the Archimedean property."
)
_CAUSES = ("independence", "double_cancellation", "additive")
report_of = functools.partial(
    Report.of, topic="conjoint", dtype=np.float64, on_host=True, causes=_CAUSES, notes=[_AXIOMS]
)


def check(
    table: Any,
    *,
    ties: Literal["equal", "ignore"] | str = "equal",
    counts: Any = None,
    tolerance: float = 0.05,
    level: float = 0.01,
) -> Report:
    """Says whether the cells of a table are in the order of a row value plus a column value.

    Only the order of the cells counts, so any rising function of such a sum holds (Krantz et al.
    1971). The report has either the values, which are called *scales*, or a *certificate*: a few
    comparisons between cells that no scales can satisfy together.

    Without `counts` the cells are taken as exact, so noise in them can break the claim. For noisy
    ratings, use `check_ratings`.

    With `counts` the cells are proportions, and only their significant differences can break the
    claim. It holds if they do not, and the true probabilities are near an additive order: within
    `tolerance` in root mean square, and within twice that in every cell.

    **Arguments:**

    - `table`: an array or a pandas frame of (rows, columns), with NaN for a missing cell.
    - `ties`: with `"equal"`, the default, tied cells must have equal sums. With `"ignore"` they may
      have any, as tied proportions always may.
    - `counts`: the number of trials behind each proportion. Give one number, one for each row, or
      one for each cell. By default the table is exact.
    - `tolerance`: with `counts`, the largest misfit that still holds, 0.05 by default.
    - `level`: with `counts`, how often the check may say "breaks" wrongly, 0.01 by default.

    **Returns:** a `Report` with `CheckDetails`.

    **Example:**

    ```python
    from jaxcond import conjoint

    print(conjoint.check([[1, 10], [20, 200]]).verdict)  # holds
    print(conjoint.check([[1, 4], [3, 2]]).failed[0])  # independence
    print(conjoint.check([[0.1, 0.4], [0.3, 0.2]], counts=10).verdict)  # undecided
    ```
    """
    ties = one_of("ties", ties, ("equal", "ignore"))
    tolerance, level = positive("tolerance", tolerance), positive("level", level, below=1)
    values = as_numbers("table", table)
    _require_size(values)
    names = [
        tuple(map(str, getattr(table, axis) if hasattr(table, "columns") else range(size)))
        for axis, size in zip(("index", "columns"), values.shape, strict=True)
    ]
    details = CheckDetails(values.astype(float), names[0], names[1])
    if counts is None:
        return _check_exact(values, details, ties == "equal")
    return _check_proportions(details, _counts(counts, table, values), tolerance, level)


def as_numbers(name: str, value: Any) -> np.ndarray:
    if np.ma.isMaskedArray(value):
        value = np.ma.filled(value if is_floating(value.data) else value.astype(float), np.nan)
    elif hasattr(value, "isna") and np.asarray(value).dtype == object:
        value = value.astype(object).where(value.notna(), np.nan)
    return np.asarray(real_array(name, value, finite=False))


def _require_size(values: np.ndarray) -> None:
    if values.ndim != 2 or min(values.shape) < 2:
        raise InputError(
            f"`table` needs at least two rows and two columns, but its shape is {values.shape}."
        )
    if values.size > MOST_CELLS or sum(values.shape) > MOST_LEVELS:
        raise InputError(
            f"`table` is {values.shape[0]}×{values.shape[1]}, and the limit is {MOST_CELLS} cells "
            f"and {MOST_LEVELS} rows and columns together. Pool levels, or check a part."
        )
    if np.isnan(values).all():
        raise InputError("Every cell of `table` is missing. Fill in the observed ones.")


def _counts(counts: Any, table: Any, shares: np.ndarray) -> Float[np.ndarray, "rows columns"]:
    if hasattr(counts, "axes") and hasattr(table, "columns"):
        for axis, (own, wanted) in enumerate(zip(counts.axes, table.axes, strict=False)):
            if own.is_unique and set(own) == set(wanted):
                counts = counts.reindex(wanted, axis=axis)
    trials = as_numbers("counts", counts).astype(float)
    trials = trials[:, None] if trials.ndim == 1 else trials
    if trials.ndim and (
        trials.ndim != 2
        or any(size not in (1, n) for size, n in zip(trials.shape, shares.shape, strict=True))
    ):
        raise InputError(
            f"`counts` has shape {np.shape(counts)} and `table` {shares.shape}. Give one count, "
            "one for each row, or one for each cell. For one a column, use shape (1, columns)."
        )
    trials = np.where(np.isnan(shares), 0, trials)
    whole = np.isfinite(trials) & (trials >= 0) & (trials == np.round(trials))
    for name, array, bad, remedy in (
        ("counts", trials, ~whole, "Give whole numbers of trials."),
        ("table", shares, (shares < 0) | (shares > 1), "With `counts`, give proportions."),
    ):
        if bad.any():
            index = np.argwhere(bad)[0]
            raise InputError(f"`{entry(name, index)}` is {array[*index]:g}. {remedy}")
    if not trials.any():
        raise InputError("`counts` is 0 for every cell. Give the trials behind each proportion.")
    return trials


def _ranked(values: np.ndarray, ties_are_equal: bool) -> Order:
    present, ranks = ~np.isnan(values), np.full(values.shape, np.nan)
    ranks[present] = np.unique(values[present], return_inverse=True)[1]
    return Order(ranks, ranks, ties_are_equal)


def decide(
    program: Program, details: CheckDetails, caveat: str = ""
) -> tuple[dict[str, Condition], np.ndarray | None, CheckDetails]:
    conditions: dict[str, Condition] = {}
    witnesses: dict[str, Certificate] = {}
    for name, test, passed, failed in (
        (
            "independence",
            independence,
            "No two rows or columns change order.",
            "Two rows or two columns change order",
        ),
        (
            "double_cancellation",
            double_cancellation,
            "No 3×3 subtable violates it.",
            "Three comparisons in a 3×3 subtable contradict each other",
        ),
    ):
        violations, witness = test(program.order)
        if witness is not None and program.order.is_refuted_by(witness):
            witnesses[name] = witness
        shown = "; ".join(details.comparison(*item[:2]) for item in witness or [])
        conditions[name] = Condition.at_most(
            violations,
            0,
            "necessary",
            holds=f"{passed} That alone does not prove additivity.",
            fails=f"{failed}, as in {shown}. No rescaling repairs that. Check these cells, or use "
            "a model in which the factors interact.",
        )
    scales = None if witnesses else program.scales()
    certificate = next(iter(witnesses.values()), None)
    if scales is None and certificate is None:
        certificate = program.certificate()
    if certificate is not None:
        message = (
            "No row and column values give this order. Look at the cells in the certificate, "
            f"which lists comparisons that cannot all be kept. {caveat}"
        )
        conditions["additive"] = Condition(False, len(certificate), 0, "exact", message.strip())
        details = dataclasses.replace(details, certificate=certificate, witnesses=witnesses)
    elif scales is not None:
        conditions["additive"] = Condition(True, 0, 0, "exact", "The scales reproduce the order.")
    else:
        conditions["additive"] = Condition.undecided(_UNSOLVED, "exact")
    return conditions, scales, details


def judge_significant_order(additive: Condition, level: float) -> tuple[Verdict, str] | None:
    """The verdict, unless `decide` found the significant differences to be additive."""
    if additive.holds is None:
        return "undecided", _UNSOLVED
    if additive.holds:
        return None
    return "breaks", (
        f"Differences between cells that are significant together, at level {level:g}, contradict "
        "each other: they add up to 0 < 0."
    )


def with_scales(details: CheckDetails, scales: list[np.ndarray]) -> CheckDetails:
    row_scale, column_scale = (
        np.where(np.isnan(details.table).all(1 - axis), np.nan, scale)
        for axis, scale in enumerate(scales)
    )
    return dataclasses.replace(details, row_scale=row_scale, column_scale=column_scale)


def _check_exact(values: np.ndarray, blank: CheckDetails, ties_are_equal: bool) -> Report:
    order, split = _ranked(values, ties_are_equal), [len(values)]
    program = Program(order)
    conditions, scales, details = decide(program, blank, _EXACT_CELLS)
    verdict: Verdict = "undecided"
    reason, error = _UNSOLVED, None
    if scales is not None:
        verdict, reason, error = "holds", "The scales reproduce every comparison exactly.", 0.0
        row_range, column_range = np.split(program.ranges(scales), split)
        details = dataclasses.replace(details, row_range=row_range, column_range=column_range)
        details = with_scales(details, np.split(scales, split))
    elif details.certificate is not None:
        error = order.misordered(*(np.round(scale * 2**20) for scale in fit_sums(order.low)))
        if (robust := order_beyond_rounding(values)) is not None:
            conditions, _, details = decide(Program(robust), blank, _EXACT_CELLS)
        if details.certificate is not None:
            verdict = "breaks"
            reason = (
                f"With the cells taken as exact, {len(details.certificate)} comparisons between "
                "them contradict each other: they add up to 0 < 0."
            )
        else:
            reason = (
                "The order is not additive, but only through ties or differences that rounding "
                "could have made. Round the table to the digits that you trust."
            )
            conditions["additive"] = Condition.undecided(reason, "exact")
    tied = "tied cells having equal sums" if ties_are_equal else "ties carrying no information"
    return report_of(
        claim="The cells, taken as exact, are in the order of a row value plus a column value, "
        f"{tied}.",
        verdict=verdict,
        reason=reason,
        error=error,
        tolerance=0,
        conditions=conditions,
        details=details,
    )


def _check_proportions(
    details: CheckDetails, counts: np.ndarray, tolerance: float, level: float
) -> Report:
    shares = np.where(counts > 0, details.table, np.nan)
    order = established_order(shares, counts, level)
    conditions, _, details = decide(Program(order), dataclasses.replace(details, table=shares))
    exact = None if details.certificate else Program(_ranked(shares, False)).scales()
    starts = [] if exact is None else [np.split(exact / max(abs(exact).max(), 1), [len(shares)])]
    error, scales, fitted = closest_additive(shares, counts, starts)
    cells = cell_bounds(order, fitted)
    row, column = np.unravel_index(np.nanargmax(cells), cells.shape)
    worst = float(cells[row, column])
    bound = error + sampling_radius(counts[counts > 0], level)
    details = dataclasses.replace(details, misfit_bound=bound, cell_bound=worst, level=level)
    if settled := judge_significant_order(conditions["additive"], level):
        verdict, reason = settled
    else:
        details = with_scales(details, scales)
        part = f"the cell ({details.rows[row]}, {details.columns[column]})"
        finding = f"Not refuted at level {level:g}"
        verdict, additive = judge_unrefuted(finding, bound, part, worst, tolerance)
        reason = additive.message
        if verdict != "holds":
            unrefuted = Condition.undecided("No significant violation, in few trials.", "necessary")
            conditions = dict.fromkeys(conditions, unrefuted)
        conditions["additive"] = additive
    return report_of(
        claim="The probabilities are a rising function, of any shape, of a row value plus a column "
        "value, to within the tolerance in root mean square, and twice that in every cell.",
        verdict=verdict,
        reason=reason,
        error=error,
        tolerance=tolerance,
        conditions=conditions,
        details=details,
    )
