import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, final

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray, PyTree

from .._errors import InputError
from .._input.validation import count, positive, random_key
from .._jaxpr.closures import Detached
from .._jaxpr.compiling import repeated
from .._stats.estimate import Estimate, errors_in_margin
from .._training.train import Progress
from ..report import AbstractDetails, Panel, Report, Table
from ._function import UntraceableError
from ._samples import Comparison, Draws, Sampler, Survey, Target, judge
from ._vectors import Layout, Point

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@final
@dataclasses.dataclass(frozen=True, eq=False)
class UnbiasedDetails(AbstractDetails):
    """`mean` and `standard_error` are flat vectors, in the order of the pytree's leaves.

    `bias` is ‖mean − exact‖/`scale`, and `noise` is what sampling alone adds to it, typically.
    `running_errors` has that error after `running_counts` samples. `where` names the coordinate
    that is most clearly off. `multiple` is the mean's component along `exact`, in units of `exact`:
    the factor that `up_to_scale` leaves free. Where `exact` is a second estimator, `reference` is
    its sample mean and `reference_error` the standard error of that.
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
    reference: Float[np.ndarray, " size"] | None = None
    reference_error: Float[np.ndarray, " size"] | None = None

    @staticmethod
    def of(survey: Survey) -> "UnbiasedDetails":
        error, noise, samples = survey.error, survey.noise, survey.whole.count
        margin = errors_in_margin(samples - 1) * survey.widest_error
        return UnbiasedDetails(
            samples=samples,
            mean=survey.whole.mean,
            standard_error=survey.whole.standard_error,
            scale=survey.scale,
            bias=Estimate(error, max(error - noise - margin, 0.0), error + margin),
            noise=noise,
            multiple=survey.multiple,
            p_value=min(survey.p_values),
            where=survey.target.layout.coordinate(survey.clearest),
            running_counts=np.array(list(survey.running)),
            running_errors=np.array(list(survey.running.values())) / survey.scale,
        )

    @staticmethod
    def of_comparison(comparison: Comparison) -> "UnbiasedDetails":
        own, reference = comparison.draws.whole, comparison.reference
        return dataclasses.replace(
            UnbiasedDetails.of(comparison.survey),
            mean=own.mean,
            standard_error=own.standard_error,
            multiple=comparison.multiple,
            reference=None if reference is None else reference.whole.mean,
            reference_error=None if reference is None else reference.whole.standard_error,
        )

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
            "relative error of their mean": self.bias,
            "what noise alone gives": self.noise,
            "factor along the reference": self.multiple,
            "p-value of no bias": self.p_value,
            "most clearly off": self.where,
        }
        return [Table.of_facts("The samples", facts)]


@repeated()
def unbiased(
    estimator: Callable[[PRNGKeyArray], PyTree],
    exact: PyTree,
    *,
    samples: int,
    key: PRNGKeyArray,
    up_to_scale: bool = False,
    tolerance: float = 0.05,
    level: float = 0.01,
    chunk: int | None = None,
    progress: Progress | None = None,
) -> Report:
    """Is the mean of `estimator(key)` equal to `exact`?

    The claim breaks when, at `level`, the whole vector or any one coordinate is off by more than
    `tolerance` of its own exact value. It holds when no coordinate is, and the samples bound the
    bias of the whole, of each leaf and of each coordinate. Otherwise it is undecided, as it is
    where a coordinate showed too few events.

    `error` is ‖sample mean − exact‖/‖exact‖; where `exact` is zero, the estimator's own spread
    divides instead. If that is within the tolerance and a coordinate breaks, `error` is that
    coordinate's.

    **Arguments:**

    - `estimator`: a traceable function of a random key, which returns an array or a pytree.
    - `exact`: the value that its mean should have, or a second estimator whose mean that is. The
      second is drawn with independent keys, and its sampling error enters the verdict.
    - `samples`: how many to draw, from each estimator.
    - `key`: the random key.
    - `up_to_scale`: ask only whether the mean is a positive multiple of `exact`. `error` is then
      the sine of the angle between them, or 1 if the factor is not positive.
    - `tolerance`, `level`: the relative bias allowed, and the false-alarm rate.
    - `chunk`: how many samples are drawn at once.
    - `progress`: called with the samples drawn and their total.

    **Returns:** a `Report`. `details.multiple` is the factor.

    ```python
    import jax
    from jaxcond import probes


    def noisy(key):
        return 3 + jax.random.normal(key, (2,))


    key = jax.random.key(0)
    report = probes.unbiased(noisy, [1.0, 1.0], samples=4000, key=key, up_to_scale=True)
    print(report.verdict)  # holds
    ```
    """
    if not callable(estimator):
        raise InputError("`estimator` must be a function of a random key.")
    samples, tolerance = count("samples", samples, least=2), positive("tolerance", tolerance)
    level, key = positive("level", level, below=0.5), random_key(key)
    chunk = None if chunk is None else count("chunk", chunk)
    reference = None
    if _is_estimator(exact, estimator, key):
        key, other_key = jax.random.split(key)
        layout = _layout_of(exact, key)
        sampler = Sampler.of(estimator, layout, key, samples, chunk)
        reference = Draws.of(Sampler.of(exact, layout, other_key, samples, chunk, "exact"))
        target = reference.as_target(tolerance)
    else:
        point = Point.of("exact", exact)
        sampler = Sampler.of(estimator, point.layout, key, samples, chunk)
        target = Target(point.layout, point.vector, point.dtype, np.abs(point.vector), tolerance)
    if reference is None and not up_to_scale:
        survey = Survey.of(sampler, target, progress)
        finding, details = judge(survey, level), UnbiasedDetails.of(survey)
    else:
        draws = Draws.of(sampler, progress)
        comparison = Comparison.of(draws, target, reference, up_to_scale=bool(up_to_scale))
        finding, details = comparison.judge(level), UnbiasedDetails.of_comparison(comparison)
    remedy = f"The mean is off, most clearly at {details.where}."
    if up_to_scale:
        remedy = f"The mean points another way. {finding.reason}"
    wanted = "the exact value" if reference is None else "the second estimator's mean"
    wanted = f"a positive multiple of {wanted}" if up_to_scale else wanted
    return Report.of(
        topic="probes.unbiased",
        claim=f"The estimator's mean is {wanted}, to within {100 * tolerance:.3g}%.",
        verdict=finding.verdict,
        reason=finding.reason,
        error=finding.error,
        tolerance=tolerance,
        conditions={"unbiased": finding.as_condition(tolerance, remedy)},
        details=details,
        dtype=sampler.dtype,
    )


def _is_estimator(exact: PyTree, estimator: Callable, key: PRNGKeyArray) -> bool:
    """A model's gradient is callable too. It is a value if the estimator returns its like."""
    if not callable(exact):
        return False
    if not jax.tree.leaves(eqx.filter(exact, eqx.is_array)):
        return True
    return type(_shapes_from("estimator", estimator, key)) is not type(exact)


def _shapes_from(name: str, estimator: Callable, key: PRNGKeyArray) -> PyTree:
    try:
        return eqx.filter_eval_shape(Detached(estimator), key)
    except jax.errors.JAXTypeError as error:
        raise UntraceableError.of(name, error) from error


def _layout_of(exact: Callable, key: PRNGKeyArray) -> Layout:
    def zeros(leaf: object) -> object:
        return np.zeros(leaf.shape, leaf.dtype) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf

    return Layout.of("exact", jax.tree.map(zeros, _shapes_from("exact", exact, key)))
