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
    """What `unbiased` measured on an estimator's samples.

    Vectors are flat, in the order of the pytree's leaves.

    **Attributes:**

    - `samples`: how many were drawn.
    - `mean`: their mean, shape (size,).
    - `standard_error`: the standard error of that mean, shape (size,).
    - `scale`: ‖exact‖, or the estimator's own spread if `exact` is zero.
    - `bias`: an `Estimate` of ‖mean − exact‖/`scale`. With `up_to_scale`, the factor is divided out
      first.
    - `noise`: the typical value of `bias` for an estimator that has none, from sampling alone.
    - `multiple`: an `Estimate` of the mean's component along `exact`, in units of `exact`. It is
      the factor that `up_to_scale` leaves free, or `None` if it cannot be estimated. Against a
      fixed value and without `up_to_scale`, it uses only the second half of the samples.
    - `p_value`: the p-value of the hypothesis that there is no bias. A bias within the tolerance
      can make it small too.
    - `where`: the name of the coordinate that is most clearly off.
    - `running_counts`: growing numbers of samples, shape (points,).
    - `running_errors`: the value of `bias` after each of those, shape (points,).
    - `reference`: the sample mean of `exact`, if that is a second estimator. Otherwise `None`.
    - `reference_error`: the standard error of `reference`, or `None`.

    **Example:**

    ```python
    import jax
    from jaxcond import probes


    def noisy(key):
        return 3 + jax.random.normal(key, (2,))


    details = probes.unbiased(noisy, [1.0, 1.0], samples=4000, key=jax.random.key(0)).details
    print(details.mean.round(), round(details.multiple.value))  # [3. 3.] 3
    ```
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
        """Internal: the details of a check against a second estimator, or up to a factor."""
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
        """Gives the running errors that a logarithmic axis can show.

        **Returns:**

        `running_counts` and `running_errors`, at the points where the error is positive and finite.
        """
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
    """Checks that the mean of a random estimator equals an exact value.

    The claim breaks if the whole vector, or any one coordinate, is significantly further off than
    `tolerance` of its own exact value. It holds if the samples bound the bias of the whole, of each
    leaf and of each coordinate. Otherwise it is undecided, and the reason says what is missing.

    The report's `error` is ‖sample mean − exact‖/‖exact‖. If `exact` is zero, the estimator's own
    spread divides instead. If only one coordinate breaks, `error` is that coordinate's.

    **Arguments:**

    - `estimator`: a function of a random key that returns one sample, an array or a pytree. JAX
      must be able to trace it.
    - `exact`: the value that the mean should have. It may also be a second estimator that you
      trust. That one is drawn with independent keys, and its noise enters the verdict.
    - `samples`: how many to draw, from each estimator.
    - `key`: the random key.
    - `up_to_scale`: if `True`, any positive multiple of `exact` holds. `error` is then the sine of
      the angle between the two, or 1 if the factor is not positive. The default is `False`.
    - `tolerance`: the largest error that still holds. The default is 0.05.
    - `level`: how often the verdict may be "breaks" wrongly. The default is 0.01.
    - `chunk`: how many samples are drawn at once. By default it follows from the size of a sample.
      Lower it if the estimator needs much memory.
    - `progress`: a function that is called with the samples drawn and their total.

    **Returns:**

    A `Report` whose `details` are `UnbiasedDetails`.

    **Example:**

    ```python
    import jax
    from jaxcond import probes


    def noisy(key):
        return 3 + jax.random.normal(key, (2,))


    print(probes.unbiased(noisy, [3.0, 3.0], samples=4000, key=jax.random.key(0)).verdict)  # holds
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
    remedy = f"The mean is off, most clearly at {details.where}. Look for a lost term or factor."
    if up_to_scale:
        remedy = "The mean points another way. Look for a lost term or sign."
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
