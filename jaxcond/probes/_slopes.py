"""The derivative that a probe takes for the truth: autodiff proposes it, and the values decide."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, final

import numpy as np

from .._device.precision import epsilon
from .._input.validation import positive
from .._jaxpr.rounding import MARGIN
from ..report import Condition
from ._differences import Entries, quick_slope, slope
from ._function import Function, Kind, Mode
from ._vectors import unit

# Values that cannot pin a slope down to this share of it do not vouch for a rule.
_VOUCHED = 1e-3


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Slope:
    """`slack` is how far the truth may be from `value`, because of a kink or of differencing.

    `doubt` is how closely the values confirm an entry that only a rule of the user's gave.
    """

    value: Entries
    slack: Entries
    doubt: Entries

    def is_blind(self, scale: Any, rounding: Any, tolerance: float) -> np.ndarray:
        return (scale > rounding) & (self.doubt > max(tolerance, _VOUCHED) * scale + rounding)


@final
class Derivative:
    """Derivatives of `function`, by the first of `kinds` that JAX can take."""

    def __init__(
        self, function: Function, kinds: Sequence[Kind], tolerance: float | None, *others: Any
    ):
        """`others` are the dtypes of the probe's other inputs. The coarsest sets the default."""
        self.function, self.dtype = function, max(*others, function.programs.dtype, key=epsilon)
        default = math.sqrt(epsilon(self.dtype))
        self.tolerance = default if tolerance is None else positive("tolerance", tolerance)
        plain = function.mode(*kinds)
        needs_rules = function.programs.rules or plain is None
        self.ruled = function.mode(*kinds, by_rules=True) if needs_rules else None
        self.mode = plain or self.ruled
        self.is_plain = plain is not None
        self._wrong: Condition | None = None

    def along(self, point: np.ndarray, direction: np.ndarray, mode: Mode | None) -> Entries:
        """Autodiff's Jv, or NaN where there is no autodiff."""
        size = self.function.programs.layout.size
        if mode is None:
            return np.full(size, np.nan)
        if mode[0] == "reverse":
            units = (unit(size, row) for row in range(size))
            return np.array([self.function(point, row, mode=mode) @ direction for row in units])
        return self.function(point, direction, mode=mode)

    def rounding(
        self,
        point: np.ndarray,
        direction: np.ndarray,
        inherited: np.ndarray | float = 0.0,
        steps: Any = np.float64,
    ) -> Entries:
        """Of Jv, where v has the rounding `inherited`."""
        function, mode, size = self.function, self.mode, self.function.programs.layout.size
        if mode is None:
            return np.zeros(size)
        if mode[0] != "reverse":
            return function.rounding(
                (point, direction), self.dtype, mode=mode, steps=steps, inherited=inherited
            )
        moved = MARGIN * epsilon(self.dtype) * np.abs(direction) + inherited
        return np.array(
            [
                function.rounding((point, row), self.dtype, mode=mode, steps=steps)
                @ np.abs(direction)
                + np.abs(function(point, row, mode=mode)) @ moved
                for row in (unit(size, index) for index in range(size))
            ]
        )

    def settle(
        self,
        point: np.ndarray,
        direction: np.ndarray,
        *,
        reach: np.ndarray,
        where: Any,
        claimed: Entries | float | None = None,
        scale: Entries | None = None,
        known: tuple[Entries, Entries] | None = None,
        side: int = 0,
        entries: Any = ...,
    ) -> Slope:
        """Jv, as the values have it. They are read closely only where something disagrees.

        Steps are small next to `reach`, and only to one `side` if that is ±1. `where` names an
        entry. `known` is autodiff's answer without and with the rules, if it is at hand. Only
        these `entries` of Jv are wanted.
        """
        found, ruled = known or self.both(point, direction, entries)
        size = np.abs(found) if scale is None else scale
        others = [ruled] if claimed is None else [ruled, claimed]
        is_disputed = not all(np.all(abs(item - found) <= self.tolerance * size) for item in others)
        result = self.interval(point, direction, reach, found, size, side, is_disputed, entries)
        allowed = self.tolerance * (np.abs(result.value) if scale is None else scale)
        gaps = np.where(np.isfinite(ruled), np.abs(ruled - result.value), 0)
        # At the edge of a domain, autodiff may rightly see the function as constant.
        if not side and np.any(gaps > allowed + result.slack):
            # The rules run in the function's own precision.
            rounding = self.rounding(point, direction, steps=self.function.programs.dtype)
            rounding = rounding[entries]
            for index in np.flatnonzero(gaps > allowed + result.slack + rounding)[:1].tolist():
                self._record(where(index), *(float(a[index]) for a in (ruled, result.value, found)))
        return result

    def both(
        self, point: np.ndarray, direction: np.ndarray, entries: Any
    ) -> tuple[Entries, Entries]:
        """Autodiff's Jv without the user's rules, if that can be had, and with them."""
        found = self.along(point, direction, self.mode)[entries]
        is_same = self.ruled in (None, self.mode)
        return found, found if is_same else self.along(point, direction, self.ruled)[entries]

    def interval(
        self,
        point: np.ndarray,
        direction: np.ndarray,
        reach: np.ndarray,
        found: Entries,
        scale: Entries,
        side: int = 0,
        is_disputed: bool = False,
        entries: Any = ...,
    ) -> Slope:
        """`found` where the values bear it out, and their own slope elsewhere."""
        nothing, allowed = np.zeros_like(found), self.tolerance * scale
        pace = np.max(np.abs(direction) / reach)
        if not 0 < pace < np.inf:
            return Slope(nothing if pace == 0 else nothing + np.nan, nothing, nothing)

        @functools.cache
        def line(step: float) -> Entries:
            if step * side < 0:
                return nothing + np.nan
            return self.function(point + step / pace * direction)[entries] * pace

        if self.is_plain and not is_disputed:
            quick, blur = quick_slope(line)
            if np.all(np.abs(quick - found) <= allowed + blur):
                return Slope(found, nothing, nothing)
        is_unproven = ~np.isfinite(found) | (not self.is_plain)
        middle, radius, is_kink = slope(line, 0.0, is_smooth=False)
        if np.any(is_unproven | is_kink | (np.abs(found - middle) > radius + allowed)):
            # Cancellation inside the function can pass for a kink, or for a flat stretch.
            noise = self.function.rounding((point,), np.float64)[entries] * pace / MARGIN
            middle, radius, is_kink = slope(line, noise, is_smooth=not self.is_plain)
        is_overruled = is_kink | ~np.isfinite(found) | (np.abs(found - middle) > radius + allowed)
        return Slope(
            np.where(is_overruled, middle, found) + 0 * line(0.0),
            np.where(is_overruled, radius, 0.0),
            np.where((is_unproven | is_overruled) & ~is_kink, np.nan_to_num(radius, nan=np.inf), 0),
        )

    def _record(self, where: str, ruled: float, true: float, found: float) -> None:
        error = abs(ruled - true) / max(abs(true), abs(ruled))
        if self._wrong is not None and error <= (self._wrong.value or 0):
            return
        message = (
            f"Autodiff of `{self.function.source}` gives {ruled:.6g} at {where}, where its values "
            f"give {true:.6g}. The values were used."
        )
        rules = ", ".join(self.function.programs.rules)
        if rules and found == true:
            message += f" Autodiff agrees with them without {rules}."
        elif rules and not self.is_plain:
            message += f" Its derivative is set by {rules}."
        message += " Unless that is intended, mend it before you train with it."
        self._wrong = Condition(False, error, self.tolerance, "assumption", message)

    def conditions(self) -> dict[str, Condition]:
        """Says so if `jax.grad` and `jax.jvp` of the function contradict its values."""
        return {} if self._wrong is None else {"derivative_rule": self._wrong}
