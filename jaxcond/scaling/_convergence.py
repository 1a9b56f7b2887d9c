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
    """How far the runs at each width are from the widest runs. It is `details.convergence`.

    Each run is compared with the mean of the widest runs, and a widest run with the mean of the
    other ones. Every curve is counted from its own start. A *gap* is the largest difference over
    the steps, as a share of how far that mean moves.

    **Attributes:**

    - `widths`: the widths that were run, in rising order.
    - `loss_gaps`, `output_gaps`: the gaps of the loss and of the outputs, of shape (widths, seeds).
      A gap is infinite if its run diverged, or if one of the widest did.
    - `gaps`: for each width, the root mean square over the seeds of the larger of those two.
    - `exponent`: p in gap ∝ width^p for the larger gap, as an `Estimate`. It is `None` if too few
      gaps are finite.

    **Example:**

    ```python
    import optax
    from jaxcond import scaling

    x, y = scaling.examples.regression()
    report = scaling.check(
        scaling.examples.mlp, x, y, widths=[32, 64, 256], optimizer=optax.adam(1e-3)
    )
    convergence = report.details.convergence
    print(convergence.gaps.shape, convergence.converged_from(0.05))  # (3,) None
    ```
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
        """Finds the narrowest width that was run from which on all `gaps` are small enough.

        **Arguments:**

        - `tolerance`: the largest gap that is small enough, such as 0.05.

        **Returns:**

        That width, or `None`. The widest alone does not count, since it is compared with itself.
        """
        is_within = np.logical_and.accumulate(self.gaps[::-1] <= positive("tolerance", tolerance))
        return self.widths[-int(is_within.sum())] if is_within.sum() > 1 else None

    def width_for(self, tolerance: float) -> float | None:
        """Estimates how wide a network must be for a small gap, also beyond the widths run.

        **Arguments:**

        - `tolerance`: the largest gap that is small enough, such as 0.05.

        **Returns:**

        `converged_from(tolerance)`, if there is such a width. Otherwise the width at which the
        fitted trend reaches the tolerance, and at least the widest that was run. It is `None` if
        the gap is not clearly falling.
        """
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
