import dataclasses
import math
from typing import Literal, NoReturn, final

Verdict = Literal["holds", "breaks", "undecided"]
Role = Literal["assumption", "necessary", "sufficient", "exact"]


@final
@dataclasses.dataclass(frozen=True)
class Condition:
    """One condition of a formula, as measured.

    `holds` is `None` where it was not decided. `role` says how the condition relates to the
    claim; `"exact"` means necessary and sufficient. `message` says what follows and what to change.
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
        """Holds when `value` is at most `threshold`. A NaN decides nothing."""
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
        """The condition that is the claim itself. `reason` stands in for a missing message."""
        outcomes = {"holds": (True, holds), "breaks": (False, fails), "undecided": (None, None)}
        outcome, message = outcomes[verdict]
        return Condition(outcome, value, threshold, "exact", message or reason)

    @staticmethod
    def undecided(message: str, role: Role = "assumption") -> "Condition":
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
