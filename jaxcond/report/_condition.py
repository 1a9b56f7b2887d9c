import dataclasses
import math
from typing import Literal, NoReturn, final

Verdict = Literal["holds", "breaks", "undecided"]
Role = Literal["assumption", "necessary", "sufficient", "exact"]


@final
@dataclasses.dataclass(frozen=True)
class Condition:
    """Something that a formula needs, as measured on your run. `report.conditions` has them.

    `bool(condition)` raises, because a condition may be undecided. Test `condition.holds is True`.

    **Attributes:**

    - `holds`: `True`, `False`, or `None` if it is undecided.
    - `status`: the same as a word: `"holds"`, `"fails"` or `"undecided"`.
    - `value`: the number that was measured, or `None` if there is none.
    - `threshold`: the number that the value is compared with, or `None`. Most conditions fail above
      it. Some, such as those on a p-value, fail below it.
    - `role`: how the condition bears on the claim. It is an `"assumption"` of the proof,
      `"necessary"`, `"sufficient"`, or `"exact"` for necessary and sufficient.
    - `message`: what follows from the outcome, and what to change.
    - `excess`: internal. It is the factor between the value and the threshold, which orders the
      failed conditions.

    **Example:**

    ```python
    from jaxcond import mds

    condition = mds.check([1, 1, 1, 2, 2, 2], kind="distance").conditions["euclidean"]
    print(condition.status, round(condition.value, 2), condition.role)  # fails -0.25 assumption
    ```
    """

    holds: bool | None
    value: float | None
    threshold: float | None
    role: Role
    message: str

    def __post_init__(self):
        # NumPy's scalars would fail `condition.holds is False`.
        for name, kind in (("holds", bool), ("value", float), ("threshold", float)):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, kind(getattr(self, name)))

    @staticmethod
    def at_most(
        value: float, threshold: float, role: Role = "assumption", *, holds: str, fails: str
    ) -> "Condition":
        """Internal: holds when `value` is at most `threshold`. A NaN decides nothing."""
        if math.isnan(value):
            return Condition(None, value, threshold, role, "The measurement is not a number.")
        within = value <= threshold
        return Condition(within, value, threshold, role, holds if within else fails)

    @staticmethod
    def of_verdict(
        verdict: Verdict,
        value: float | None,
        threshold: float,
        reason: str,
        *,
        holds: str | None = None,
        fails: str | None = None,
    ) -> "Condition":
        """Internal: the condition that is the claim itself. `reason` is the default message."""
        outcomes = {"holds": (True, holds), "breaks": (False, fails), "undecided": (None, None)}
        outcome, message = outcomes[verdict]
        return Condition(outcome, value, threshold, "exact", message or reason)

    @staticmethod
    def undecided(message: str, role: Role = "assumption") -> "Condition":
        """Internal: a condition that could not be measured."""
        return Condition(None, None, None, role, message)

    @property
    def status(self) -> str:
        return {True: "holds", False: "fails", None: "undecided"}[self.holds]

    @property
    def excess(self) -> float:
        """The factor between the value and the threshold, on whichever side the value lies."""
        if self.value is None or self.threshold is None:
            return 1.0
        small, large = sorted((abs(self.value), abs(self.threshold)))
        if math.isnan(self.value) or small == 0:
            return math.inf
        return large / small

    def __bool__(self) -> NoReturn:
        raise TypeError("A Condition is not true or false. Test `condition.holds is True`.")
