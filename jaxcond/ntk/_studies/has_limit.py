"""Whether networks' kernels settle on one deterministic kernel as they widen."""

import dataclasses
from collections.abc import Sequence
from typing import final

from ..._stats.estimate import Estimate
from ...report import Condition
from .._dynamics.sampled import Sampler, exponent_between, relative_distances
from .attention import FixedHeads

# A kernel with a limit scatters as width^−½, and one without it levels off. This lies between.
_THRESHOLD = -0.25
# The exponent is measured over at least this ratio of widths, where the sweep has one.
_LEVER = 8
# A scatter that only rounding makes.
_NO_SCATTER = 1e-5
# The scatter is at most about 2. Above this it may be near that cap, as in a very deep network.
_SATURATED = 1.0


def _falls(exponent: Estimate) -> bool | None:
    if exponent.high < _THRESHOLD:
        return True
    return False if exponent.low > _THRESHOLD else None


@final
@dataclasses.dataclass(frozen=True)
class KernelScatter:
    """The mean of ‖Θ − Θ̄‖/‖Θ̄‖ over fresh networks, at two `widths`.

    `exponent` is p in scatter ∝ width^p, or `None` for kernels that do not scatter. `attention`
    is `None` unless the model has attention with a fixed number of heads.
    """

    widths: tuple[int, int]
    scatters: tuple[float, float]
    exponent: Estimate | None
    attention: FixedHeads | None

    @staticmethod
    def measure(sampler: Sampler, widths: Sequence[int]) -> "KernelScatter":
        """Up to the widest networks that were sampled, where a floor shows best."""
        narrower, wide = sampler.widths_for(widths[-1])
        far_enough = [width for width in widths if _LEVER * width <= wide]
        narrow = max(far_enough, default=min(narrower, widths[0]))
        before, after = (relative_distances(sampler.sketches(w)) for w in (narrow, wide))
        does_scatter = min(before.mean(), after.mean()) > _NO_SCATTER
        return KernelScatter(
            (narrow, wide),
            (float(before.mean()), float(after.mean())),
            exponent_between(before, after, wide / narrow) if does_scatter else None,
            FixedHeads.measure(sampler.fresh, narrow, wide),
        )

    @property
    def _scatter_falls(self) -> bool | None:
        if self.exponent is None:
            return True if self.scatters[1] <= _NO_SCATTER else None
        falls = _falls(self.exponent)
        return None if falls is False and self.scatters[1] > _SATURATED else falls

    @property
    def _attention_settles(self) -> bool | None:
        """Either its logits stop scattering, or they stop mattering."""
        if self.attention is None:
            return True
        found = {_falls(self.attention.logits_exponent), _falls(self.attention.effect_exponent)}
        return True if True in found else None if None in found else False

    @property
    def has_limit(self) -> bool | None:
        found = {self._scatter_falls, self._attention_settles}
        return False if False in found else None if None in found else True

    def condition(self) -> Condition:
        (narrow, wide), (before, after) = self.widths, self.scatters
        exponent = self.exponent
        trend = f", as width^p with p = {exponent:.2f}" if exponent else ""
        measured = (
            f"The kernel's scatter over seeds goes from {before:.2g} at width {narrow:,} to "
            f"{after:.2g} at width {wide:,}{trend}."
        )
        if self.has_limit:
            message = f"{measured} So it tends to a deterministic limit."
        elif self.attention and self._attention_settles is False:
            hidden = " Other layers' scatter still hides the floor." if self._scatter_falls else ""
            exponent = self.attention.logits_exponent
            message = (
                "The kernel has no deterministic limit, since the model's attention has a fixed "
                "number of heads whose logits stay random, as logits over √d do. Their scatter has "
                f"p = {exponent:.2f} in width^p, and another seed's logits change the gradients by "
                f"{self.attention.effect:.0%} at width {wide:,}. Logits over d, or heads of a "
                "fixed size whose number grows with the width, would give it a limit. "
                f"{measured}{hidden}"
            )
        elif self.has_limit is False:
            message = (
                f"The kernel has no deterministic limit. {measured} A limit has p = −½. Use "
                '`against="linearized"`, which takes each network\'s own kernel.'
            )
        elif self._scatter_falls:
            message = f"{measured} Its attention may yet stay random: add a wider width."
        else:
            message = f"{measured} That does not tell a fall from a floor: add a wider width."
        value = exponent and exponent.value
        return Condition(self.has_limit, value, _THRESHOLD, "assumption", message)


def limit_condition(against: str, scatter: KernelScatter | None) -> Condition:
    if scatter is not None:
        return scatter.condition()
    if against == "infinite_width":
        message = "The rules derive a deterministic limit from the model's code."
        return Condition(True, None, None, "assumption", message)
    return Condition.undecided('It is not needed here. `against="sampled"` measures it.')
