"""How far runs at each width are from those at the widest."""

import dataclasses
import math
from collections.abc import Sequence
from typing import final

import numpy as np
from jaxtyping import Float

from .._input.validation import positive
from .._stats.estimate import Estimate
from .._stats.power_law import PowerLaw
from ._runs import Curves


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Convergence:
    """The gaps of single runs from the mean of the widest runs, other than themselves.

    A gap compares changes since the start. It is the largest over the steps, as a share of how
    far that mean moves.

    - `loss_gaps`, `output_gaps`: by width and seed; infinite for a run that diverged.
    - `exponent`: that of the larger gap in the width, or `None` if there are too few.
    """

    widths: tuple[int, ...]
    loss_gaps: Float[np.ndarray, "widths seeds"]
    output_gaps: Float[np.ndarray, "widths seeds"]
    exponent: Estimate | None

    @staticmethod
    def of(widths: list[int], curves: Sequence[Sequence[Curves]]) -> "Convergence":
        has_diverged = np.array([[run.has_diverged for run in row] for row in curves])
        losses = np.array([[run.losses[:, None] for run in row] for row in curves])
        outputs = np.array([[run.outputs for run in row] for row in curves])
        with np.errstate(all="ignore"):
            gaps = [
                np.where(has_diverged | has_diverged[-1].any(), np.inf, _gaps(each))
                for each in (losses, outputs)
            ]
        law = _law(widths, np.maximum(*gaps))
        return Convergence(tuple(widths), gaps[0], gaps[1], law and law.exponent)

    @property
    def gaps(self) -> Float[np.ndarray, " widths"]:
        """At each width, the root mean square over the seeds of the larger gap."""
        return np.sqrt(np.mean(np.maximum(self.loss_gaps, self.output_gaps) ** 2, axis=1))

    def converged_from(self, tolerance: float) -> int | None:
        """The narrowest width that was run from which on every gap is within `tolerance`.

        The widest alone does not count, since it is compared only with itself.
        """
        is_within = np.logical_and.accumulate(self.gaps[::-1] <= positive("tolerance", tolerance))
        return self.widths[-int(is_within.sum())] if is_within.sum() > 1 else None

    def width_for(self, tolerance: float) -> float | None:
        """That width, or else the one that the trend gives, or `None` if the gap is not falling."""
        if width := self.converged_from(tolerance):
            return width
        law = _law(self.widths, np.maximum(self.loss_gaps, self.output_gaps))
        if law is None or not law.exponent.high < 0:
            return None
        reach = (math.log(tolerance) - law.log_value) / law.exponent.value
        return max(self.widths[-1], math.exp(min(law.log_size + reach, 100)))


def _law(widths: Sequence[int], gaps: np.ndarray) -> PowerLaw | None:
    return PowerLaw.fit(np.repeat(widths, gaps.shape[1]), gaps.ravel())


def _gaps(curves: Float[np.ndarray, "widths seeds steps entries"]) -> np.ndarray:
    # Each run keeps its own start. An output's bias, say, is random at every width.
    curves = curves - curves[:, :, :1]
    seeds, mean = curves.shape[1], curves[-1].mean(axis=0)
    differences = curves - mean[None, None]
    # A widest run against the mean of the others. One alone has nothing to be compared with.
    differences[-1] *= seeds / (seeds - 1) if seeds > 1 else np.nan
    movement = np.linalg.norm(mean, axis=-1).max()
    return np.linalg.norm(differences, axis=-1).max(axis=-1) / movement
