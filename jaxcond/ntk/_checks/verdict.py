"""A report's verdict and its sentences, from what the runs showed."""

import math
from collections.abc import Iterable, Mapping, Sequence

from ...report import AbstractDetails, Condition, Report, Verdict
from .._predictors.references import REFERENCES
from .conditions import CAUSES, ROUNDING_MARGIN, conditions_of, precision, typical_error
from .results import CheckDetails


def report_on(
    runs: Sequence[CheckDetails],
    claim: str,
    verdict: Verdict,
    reason: str,
    tolerance: float,
    details: AbstractDetails,
    notes: Iterable[str],
    other_limit: str | None = None,
    of_study: Mapping[str, Condition] | None = None,
) -> Report:
    """`runs` differ only in their seeds. `other_limit` is as in `conditions_of`.

    `of_study` has the conditions that no single width shows.
    """
    return Report.of(
        topic="ntk",
        compared=f"the real run against {REFERENCES[runs[0].against].name}",
        claim=claim,
        verdict=verdict,
        reason=reason,
        error=typical_error(runs),
        tolerance=tolerance,
        conditions={**conditions_of(runs, tolerance, other_limit), **(of_study or {})},
        details=details,
        dtype=runs[0].dtype,
        causes=CAUSES,
        notes=notes,
    )


def claimed(run: CheckDetails, tolerance: float) -> str:
    reference = REFERENCES[run.against]
    prediction = (run.has_flow and reference.as_flow) or reference.as_steps
    if run.against == "sampled":
        prediction += " at its own width" if run.kernel_grows else " at infinite width"
    points = f"{run.outputs.shape[1]} training"
    if run.test_outputs is not None:
        points += f" and {run.test_outputs.shape[1]} test"
    return (
        f"follows {prediction}, on {points} examples and at every step, to within "
        f"{100 * tolerance:.3g}% of the predicted movement"
    )


def judge(run: CheckDetails, tolerance: float) -> tuple[Verdict, str]:
    if run.diverged_at is not None:
        return "breaks", f"The run diverged at step {run.diverged_at}."
    if run.error is None:
        reason = "The prediction does not move, so there is nothing to compare."
        if (run.unlearnable or 0) > 0.5:
            reason += " The residual cannot be learned with this kernel."
        return "undecided", reason
    if math.isinf(run.error):
        return "breaks", "The prediction diverges, and the real run does not."
    gap = f"The largest gap is {100 * run.error:.3g}% of the predicted movement"
    rounding = run.rounding or 0.0
    if (
        precision(run, tolerance).holds is not True
        and run.error <= tolerance + ROUNDING_MARGIN * rounding
    ):
        return "undecided", f"{gap}, but rounding alone could make {100 * rounding:.3g}%."
    return ("holds" if run.error <= tolerance else "breaks"), f"{gap}."


def _on_sampling(run: CheckDetails) -> str:
    sampled = (
        f"The reference is the mean kernel of {run.sampled_networks} fresh networks of width "
        f"{run.sampled_width:,}."
    )
    growth = "The kernel's size changes with the width, so each width is sampled for itself."
    return " ".join(filter(None, [sampled, run.kernel_grows and growth, run.no_rule]))


def remarks(run: CheckDetails) -> list[str]:
    notes = []
    if run.against == "sampled":
        notes.append(_on_sampling(run))
    elif run.no_rule:
        notes.append(f"The model is compared with its own linearisation. {run.no_rule}")
    if run.off_law:
        notes.append(
            f"{run.off_law} The infinite-width kernel describes freshly drawn weights: for trained "
            'ones, use `against="linearized"`.'
        )
    if run.unlearnable is not None and run.unlearnable > 1e-6:
        notes.append(
            f"{100 * run.unlearnable:.3g}% of the squared residual lies in the kernel's null "
            "space: that part of y cannot be learned while the kernel stays frozen."
        )
    if run.output_groups > 1:
        notes.append(
            f"The outputs fall into {run.output_groups} groups of very different size. Each is "
            "judged on its own movement, and the worst counts."
        )
    if run.learned is not None and run.learned < 0.5 and run.losses[-1] <= run.losses[0]:
        notes.append(
            f"Training learned only {100 * max(run.learned, 0):.2g}% of the targets, counted in "
            "the loss. The verdict covers this stretch and says nothing of a longer run."
        )
    return notes
