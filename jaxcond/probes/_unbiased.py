import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, final

import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray, PyTree
from scipy import special

from .._estimate import CONFIDENCE, Estimate, student_quantile
from .._moments import FEWEST_EVENTS, Moments
from .._precision import epsilon
from .._training import Progress, log_spaced
from .._validation import count, positive, random_key
from ..report import AbstractDetails, Condition, Panel, Report, Table, Verdict
from ._sampling import Sampler
from ._vectors import Point, traced_dtype

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CURVE_POINTS = 30


@final
@dataclasses.dataclass(frozen=True, eq=False)
class UnbiasedDetails(AbstractDetails):
    """`mean` and `standard_error` are flat vectors, in the order of the pytree's leaves.

    `bias` is ‖mean − exact‖/`scale`, and `noise` is what sampling alone adds to it, typically.
    `running_errors` has that error after `running_counts` samples. `where` names the coordinate
    that is furthest off. `multiple` is the mean's component along `exact`, in units of `exact`.
    """

    samples: int
    mean: Float[np.ndarray, " size"]
    standard_error: Float[np.ndarray, " size"]
    scale: float
    bias: Estimate
    noise: float
    multiple: Estimate | None
    p_value: float
    where: str
    running_counts: Int[np.ndarray, " points"]
    running_errors: Float[np.ndarray, " points"]

    def panels(self) -> list[Panel]:
        return [self._draw] if np.any(self.running_errors > 0) else []

    def convergence(self) -> tuple[np.ndarray, np.ndarray]:
        """The running counts and errors that a logarithmic axis can show."""
        shown = (self.running_errors > 0) & np.isfinite(self.running_errors)
        return self.running_counts[shown], self.running_errors[shown]

    def _draw(self, axes: "Axes") -> None:
        counts = self.running_counts
        axes.loglog(*self.convergence(), "o-", markersize=3, label="sample mean")
        if self.noise > 0:
            noise = self.noise * np.sqrt(self.samples / counts)
            axes.loglog(counts, noise, ":", color="black", label="noise alone")
        axes.set(title="Distance from the exact value", xlabel="samples", ylabel="relative error")
        axes.legend(frameon=False)

    def tables(self) -> list[Table]:
        facts = {
            "samples": self.samples,
            "relative bias": self.bias,
            "sampling noise": self.noise,
            "p-value of no bias": self.p_value,
            "furthest off": self.where,
        }
        return [Table.of_facts("The samples", facts)]


def unbiased(
    estimator: Callable[[PRNGKeyArray], PyTree],
    exact: PyTree,
    *,
    samples: int,
    key: PRNGKeyArray,
    tolerance: float = 0.05,
    level: float = 0.01,
    chunk: int | None = None,
    progress: Progress | None = None,
) -> Report:
    """Is the mean of `estimator(key)` equal to `exact`?

    `error` is ‖sample mean − exact‖/‖exact‖; where `exact` is zero, the estimator's own spread
    divides instead. The claim holds when a bias above `tolerance` is ruled out at `level`, and
    breaks when the error is above it and significant at `level`. Otherwise it is undecided.

    Half of the samples choose a few suspicious directions and the other half test them, so that the
    false-alarm rate does not grow with the number of coordinates. Coordinates with fewer than ten
    effective events are not tested: a rare event that was never seen looks like zero variance.
    `chunk` samples are drawn at once.
    """
    samples, tolerance = count("samples", samples, least=2), positive("tolerance", tolerance)
    level, target = positive("level", level, below=0.5), Point.of("exact", exact)
    chunk = None if chunk is None else count("chunk", chunk)
    sampler = Sampler.of(estimator, target.layout, random_key(key), samples, chunk)
    dtype = traced_dtype("estimator", sampler.draw, sampler.key)
    with np.errstate(all="ignore"):
        whole, along, running = _accumulate(sampler, target.vector, samples, progress)
        variance, offset = whole.variance, whole.mean - target.vector
        spread, scale = math.sqrt(variance.sum()), float(np.linalg.norm(target.vector))
        if scale <= math.sqrt(epsilon(np.float64)) * spread:
            scale = spread
        scale = scale or 1.0
        error, noise = float(np.linalg.norm(offset)) / scale, spread / math.sqrt(samples) / scale
        scores = along.scores(0.0)
        # Four tails: the first two suspects have a known sign, and the third has either.
        p_value = min(1.0, 4 * float(special.ndtr(-max(*scores[:2], abs(scores[2])))))
        # The bias is at most the error plus the noise along the bias. Coordinates with few events
        # may vary more than they showed.
        doubtful = variance[~whole.is_informative].sum()
        widest = math.sqrt((max(along.variance.max(), variance.max()) + 3 * doubtful) / samples)
    upper = error + student_quantile(level, samples - 1) * widest / scale
    margin = student_quantile((1 - CONFIDENCE) / 2, samples - 1) * widest / scale
    details = UnbiasedDetails(
        samples=samples,
        mean=whole.mean,
        standard_error=np.sqrt(variance / samples),
        scale=scale,
        bias=Estimate(error, max(error - noise - margin, 0.0), error + margin),
        noise=noise,
        multiple=_multiple(along, target.vector),
        p_value=p_value,
        where=target.layout.coordinate(int(np.argmax(np.abs(offset)))),
        running_counts=np.array(list(running)),
        running_errors=np.array(list(running.values())) / scale,
    )
    if not math.isfinite(error + noise):
        verdict, reason = "breaks", "Some samples are not finite, so the estimator has no mean."
        error = math.inf
    elif spread == 0 and sampler.ignores_key():
        verdict = "holds" if error <= tolerance else "breaks"
        reason = f"The estimator does not use its key, and is off by {error:.3g} of the scale."
    else:
        verdict, reason = _judge(details, whole, upper, tolerance, level)
    remedy = f"The mean is off, most at {details.where}."
    return Report.of(
        topic="probes.unbiased",
        claim=f"The estimator's mean is the exact value, to within {100 * tolerance:.3g}%.",
        verdict=verdict,
        reason=reason,
        error=error,
        tolerance=tolerance,
        conditions={
            "unbiased": Condition.of_verdict(verdict, error, tolerance, reason, fails=remedy)
        },
        details=details,
        dtype=dtype,
    )


def _accumulate(
    sampler: Sampler, exact: np.ndarray, samples: int, progress: Progress | None
) -> tuple[Moments, Moments, dict[int, float]]:
    """Moments of all samples, those of the second half along the suspects, and running errors."""
    whole = along = suspects = None
    running: dict[int, float] = {}
    marks = log_spaced(samples, _CURVE_POINTS)
    for start, stop in ((0, samples // 2), (samples // 2, samples)):
        suspects = None if whole is None else _suspects(whole, exact)
        for drawn in sampler.between(start, stop):
            seen, total = (0, 0.0) if whole is None else (whole.count, whole.count * whole.mean)
            for mark in marks[(seen < marks) & (marks <= seen + len(drawn))].tolist():
                mean = (total + drawn[: mark - seen].sum(axis=0, dtype=np.float64)) / mark
                running[mark] = float(np.linalg.norm(mean - exact))
            whole = _including(whole, drawn)
            if suspects is not None:
                # Not a BLAS product, which may round equal samples differently.
                along = _including(along, np.einsum("sn,dn->sd", drawn - exact[None], suspects))
            if progress is not None:
                progress(whole.count, samples)
    assert whole is not None and along is not None
    return whole, along, running


def _including(moments: Moments | None, drawn: np.ndarray) -> Moments:
    if moments is None:
        return Moments.of(drawn, drawn[0].astype(np.float64))
    return moments.merged(Moments.of(drawn, moments.origin))


def _suspects(first_half: Moments, exact: np.ndarray) -> Float[np.ndarray, "4 size"]:
    """Unit vectors: along the apparent bias, its clearest coordinate, and `exact`.

    The first three keep to informative coordinates, and are tested. The last is all of `exact`.
    """
    usable = first_half.is_informative
    offset = np.where(usable, first_half.mean - exact, 0)
    clearest = np.arange(exact.size) == np.argmax(np.abs(first_half.scores(exact)))
    directions = np.stack([offset, offset * clearest, exact * usable, exact])
    lengths = np.linalg.norm(directions, axis=1, keepdims=True)
    return directions / np.where(lengths > 0, lengths, 1)


def _multiple(along: Moments, exact: np.ndarray) -> Estimate | None:
    with np.errstate(all="ignore"):
        if not along.is_informative[-1]:
            return None
    length = float(np.linalg.norm(exact))
    error = math.sqrt(along.variance[-1] / along.count) / length
    return Estimate.around(1 + along.mean[-1] / length, error, along.count - 1)


def _judge(
    details: UnbiasedDetails, whole: Moments, upper: float, tolerance: float, level: float
) -> tuple[Verdict, str]:
    error, samples = details.bias.value, details.samples
    if not whole.is_informative.any():
        return "undecided", (
            f"No coordinate showed {FEWEST_EVENTS} effective events in {samples} samples, so a "
            "rare event may have been missed. Draw more."
        )
    if upper <= tolerance:
        return "holds", f"The bias is below {100 * upper:.3g}%, at level {level:g}."
    if details.p_value <= level and error > tolerance:
        return "breaks", (
            f"The mean is off by {100 * error:.3g}%, where noise explains about "
            f"{100 * details.noise:.2g}% (p = {details.p_value:.2g})."
        )
    shrinking = upper - error + details.noise
    needed = max(2 * samples, samples * (1.5 * shrinking / tolerance) ** 2)
    return "undecided", (
        f"{samples} samples bound the bias only by {100 * upper:.3g}%. "
        f"About {needed:.2g} may settle it."
    )
