"""The conditions of a scaling check, with what to change."""

import collections
from collections.abc import Sequence

from ..report import Condition
from ._demands import Demands, Fault, all_hold
from ._trend import Demand

_MOST_NAMED, _MOST_MENDS = 3, 4
_HOLDS = {
    "initial_sizes": "At the start, no layer's gain changes with the width more than it may.",
    "attention_logits": "The attention logits keep their size as the network widens.",
    "own_updates": "Each parameter's own update changes with the width as the limit needs.",
    "total_change": "The outputs and the last features move as the limit needs.",
}
_UNDECIDED = (
    "An exponent is not known well enough, or changes along the widths. Use more seeds, or more "
    "and wider widths."
)


def power(exponent: float) -> str:
    return f"width^{exponent:z.2f}".replace("-", "−")


def _factor(excess: float) -> str:
    size = abs(excess)
    return {0.5: "the square root of the width", 1.0: "the width"}.get(size, f"width^{size:g}")


def mend_of(fault: Fault) -> str:
    """What to change, in words that fit any parameter with this fault."""
    verb = "divide" if fault.excess > 0 else "multiply"
    subject = {
        "initial_sizes": "initial values",
        "attention_logits": "attention logits",
        "own_updates": "learning rate",
    }[fault.cause]
    return f"{verb} the {subject} by {_factor(fault.excess)}"


def listed(paths: Sequence[str]) -> str:
    names = [f"`{path}`" for path in paths[:_MOST_NAMED]]
    names += [f"{len(paths) - _MOST_NAMED} more"] * (len(paths) > _MOST_NAMED)
    return " and ".join([", ".join(names[:-1]), names[-1]]) if len(names) > 1 else names[0]


def _on_faults(faults: Sequence[Fault]) -> str:
    worst = faults[0]
    subject = {
        "initial_sizes": f"At the start, the gain of `{worst.path}`, output over input, goes",
        "attention_logits": f"The attention logits from `{worst.path}` go",
        "own_updates": f"The own update of `{worst.path}` goes",
    }[worst.cause]
    found = f"{subject} as {power(worst.measured)}, where the limit needs {power(worst.target)}."
    if worst.is_late:
        return (
            f"{found} The first update was not shown to be wrong, so this may come from another "
            "layer, or from what acts later: weight decay, a schedule, or a rate too large for the "
            "narrow networks."
        )
    mends = collections.defaultdict(list)
    for fault in faults:
        mends[mend_of(fault)].append(fault.path)
    sentences = [f"For {listed(paths)}, {mend}." for mend, paths in mends.items()][:_MOST_MENDS]
    if worst.cause == "attention_logits" and worst.excess > 0:
        sentences.append("Logits over the size of a head, or heads of a fixed size, do that.")
    return " ".join([found, *sentences])


def _without_fault(name: str, demands: Demands) -> str:
    """For a condition that fails although no parameter is to blame for it."""
    if name == "total_change":
        moved = [
            ("outputs", demands.output),
            *(("last features", each) for each in demands.features),
        ]
        what, demand = next(item for item in moved if item[1].holds is False)
        return (
            f"The change of the {what} goes as {_measured(demand)}. Mend the other failed "
            "conditions, or else look for a factor of the width in the model's code."
        )
    named = demands.inputs if name == "initial_sizes" else demands.updates
    path, demand = max(named, key=lambda item: (item[1].holds is False, abs(item[1].excess)))
    if name == "initial_sizes":
        return (
            f"At the start, the input of `{path}` goes as {_measured(demand)}. No layer's gain "
            "accounts for that: look for a factor or a sum over the units in the model's code."
        )
    return (
        f"The own update of `{path}` goes as {_measured(demand)}. Its own rate was not shown to be "
        "wrong: mend the other faults first, and check again."
    )


def _measured(demand: Demand) -> str:
    return f"{power(demand.target + demand.excess)}, where the limit needs {power(demand.target)}"


def conditions_of(
    demands: Demands, faults: Sequence[Fault], tolerance: float
) -> dict[str, Condition]:
    conditions = {}
    for name, own in demands.by_condition().items():
        holds, blamed = all_hold(own), [fault for fault in faults if fault.cause == name]
        message = _HOLDS[name] if holds else _UNDECIDED
        if holds is False:
            message = _on_faults(blamed) if blamed else _without_fault(name, demands)
        counted = [demand for demand in own if demand.is_needed or demand.holds is False]
        value = max((abs(demand.excess) for demand in counted), default=0.0)
        conditions[name] = Condition(holds, value, tolerance, "necessary", message)
    return conditions


def finiteness(diverged: Sequence[int], narrowest: int) -> Condition:
    if not diverged:
        return Condition(True, 0, 0, "necessary", "No run diverged.")
    where = ", ".join(map(str, diverged))
    remedy = (
        "Even the narrowest does, so lower the learning rate."
        if narrowest in diverged
        else "The narrowest does not, so mend the other failed conditions, or try a lower rate."
    )
    return Condition(
        False, len(diverged), 0, "necessary", f"Runs diverged at width {where}. {remedy}"
    )
