"""What a sweep found."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import final

import numpy as np
from jaxtyping import Float, Int

from ..._errors import InputError
from ..._input.validation import positive
from ..._stats.estimate import Estimate, typical
from ..._stats.power_law import PowerLaw
from ...report import AbstractDetails, Panel, Table
from .._checks.conditions import TERMS
from .._checks.reference_error import reference_error
from .._checks.results import CheckDetails
from .._checks.scores import Scores, scores_table
from . import plots
from .forecast import Forecast
from .has_limit import KernelScatter
from .obstacles import Obstacle, find_obstacle

Grid = Float[np.ndarray, "widths seeds"]

# Where just nine runs in ten pass, a sweep of eight seeds is undecided three times in ten. With
# this share it holds 19 times in 20.
_SAFE_SHARE = 0.97


@final
@dataclasses.dataclass(frozen=True, eq=False)
class SweepDetails(AbstractDetails):
    """What a sweep found. It is the `details` of a report from `sweep`.

    A *grid* is an array of shape `(widths, seeds)`, with one entry for each run. An `Estimate` has
    a `value`, and the ends `low` and `high` of its 95% interval.

    **Attributes:**

    - `widths`: the widths that were run, in increasing order.
    - `errors`: the grid of errors. An entry is ∞ where the run diverged, and NaN where nothing was
      compared.
    - `budget`: a dict with a grid for each term of the gap: `"initial_kernel"`, `"step_size"` and
      `"kernel_drift"`. Against the linearisation it has only the last.
    - `kernel_changes`: the grid of ‖Θ_end − Θ₀‖/‖Θ₀‖, for the tangent kernel Θ.
    - `layer_changes`: a dict from each layer's name to the same grid for its own part of the
      kernel.
    - `learned`: the grid of the share of the loss that training removed.
    - `scores`: the losses and accuracies of `CheckDetails.scores`, averaged over the seeds of the
      widest width.
    - `slopes`: a dict with the exponent p in size ∝ width^p, as an `Estimate`, for `"error"` and
      for each term of the budget. One that cannot be fitted is left out.
    - `tolerance`: the tolerance of the report.
    - `has_forecast`: whether the errors are finite at two or more widths, the widest among them.
      `error_at` and `width_for` need that.
    - `width_needed`: the width at which a typical run is within the tolerance, as an `Estimate`. It
      is `None` if the runs name no such width.
    - `width_for_nine_in_ten`: a width at which at least nine runs in ten pass, with enough to spare
      for a sweep to confirm it. It is `None` if the runs give no bound.
    - `other_limit`: a sentence on why the networks' kernels do not tend to the reference's, or
      `None` if the runs show no such thing.
    - `example`: the `CheckDetails` of the first run at the widest width.
    - `reference_errors`: the grid of a sampled kernel's own error, which is its standard error plus
      its bias. It is `None` for other references.
    - `scatter`: what the condition `has_limit` measured for a sampled kernel. It is `None` for
      other references.

    The fields of `scatter`:

    - `widths`, `scatters`: two widths, and at each the mean of ‖Θ − Θ̄‖/‖Θ̄‖ over fresh networks,
      where Θ̄ is their mean kernel.
    - `exponent`: p in scatter ∝ width^p, as an `Estimate`. It is `None` if the kernels do not
      scatter.
    - `has_limit`: `True`, `False`, or `None` if that is undecided.
    - `attention`: `None`, unless the model has attention with a fixed number of heads. Then its
      `effect` is the share by which the gradients change when a network is given another seed's
      logits. Its `effect_exponent` is the power of the width with which that falls, and
      `logits_exponent` is the same for the distance between two seeds' logits.

    **Example:**

    ```python
    from jaxcond import nn, ntk


    def make_model(width, key):
        return nn.MLP(6, 1, width, depth=1, activation="erf", key=key)


    x, y = ntk.examples.smooth_regression(16)
    report = ntk.sweep(make_model, x, y, widths=[16, 256], seeds=8, steps=100)
    details = report.details
    print(details.widths, details.slopes["error"].value < 0)  # [ 16 256] True
    print(details.error_at(1024).value < details.error_at(16).value)  # True
    ```
    """

    widths: Int[np.ndarray, " widths"]
    errors: Grid
    budget: dict[str, Grid]
    reference_errors: Grid | None
    scatter: KernelScatter | None
    kernel_changes: Grid
    layer_changes: dict[str, Grid]
    learned: Grid
    scores: dict[str, Scores]
    slopes: dict[str, Estimate]
    tolerance: float
    width_needed: Estimate | None
    width_for_nine_in_ten: int | None
    example: CheckDetails
    _forecast: Forecast | None
    _obstacle: Obstacle | None

    @staticmethod
    def of(
        widths: Sequence[int],
        runs: Sequence[Sequence[CheckDetails]],
        tolerance: float,
        scatter: KernelScatter | None = None,
    ) -> "SweepDetails":
        def grid(read) -> Grid:
            return np.array([[read(run) for run in row] for row in runs], np.float64)

        errors = grid(lambda run: run.error)
        names = [name for name in TERMS if any(name in run.budget for row in runs for run in row)]
        budget = {name: grid(lambda run, name=name: run.budget.get(name)) for name in names}
        sizes = np.repeat(np.asarray(widths, np.float64), errors.shape[1])
        flat = {name: values.ravel() for name, values in budget.items()}
        laws = {"error": errors.ravel(), **flat}
        laws = {name: PowerLaw.fit(sizes, values) for name, values in laws.items()}
        if "step_size" in flat and not flat["step_size"].any():
            # Without a flow this term is 0 at every width.
            laws["step_size"] = PowerLaw.fit(sizes, np.ones_like(sizes))
        finite_width = grid(lambda run: run.finite_width).ravel()
        # If the widest networks diverge, the narrow ones say nothing of wider ones.
        obstacle, forecast = find_obstacle(widths, runs, scatter), None
        if np.isfinite(errors[-1]).all():
            forecast = Forecast.fit(sizes, errors.ravel(), finite_width, flat, obstacle)
        needed = most = None
        if forecast and not _lacks_limit(scatter):
            needed, most = (forecast.width_for(tolerance, share) for share in (0.5, _SAFE_SHARE))
        is_sampled = any(run.against == "sampled" for row in runs for run in row)
        return SweepDetails(
            widths=np.asarray(widths),
            errors=errors,
            budget=budget,
            reference_errors=grid(reference_error) if is_sampled else None,
            scatter=scatter,
            kernel_changes=grid(lambda run: run.kernel_change),
            layer_changes={
                name: grid(lambda run, name=name: run.layer_changes.get(name))
                for name in runs[-1][0].layer_changes
            },
            learned=grid(lambda run: run.learned),
            scores=_mean_scores(runs[-1]),
            slopes={name: law.exponent for name, law in laws.items() if law is not None},
            tolerance=tolerance,
            width_needed=needed,
            width_for_nine_in_ten=math.ceil(most.high)
            if most and math.isfinite(most.high)
            else None,
            example=runs[-1][0],
            _forecast=forecast,
            _obstacle=obstacle,
        )

    @property
    def has_forecast(self) -> bool:
        return self._forecast is not None

    @property
    def other_limit(self) -> str | None:
        """Why the networks' kernels do not tend to the infinite-width one, if they do not."""
        obstacle = self._obstacle
        return obstacle.reason if obstacle and obstacle.term == "initial_kernel" else None

    def why_no_width(self) -> str:
        """Says why the runs name no width. Call it if `has_forecast` and `width_needed` is `None`.

        **Returns:** the explanation that the report's reason gives, as a string.
        """
        if self._obstacle:
            return f"{self._obstacle.reason} So the trend names no width."
        if not self._fitted().rules_out(self.tolerance):
            return "The runs are too few to show how the error falls: add seeds or widths."
        floors = self._fitted().floors()
        term = max(floors, key=floors.__getitem__)
        return f"On this trend no width is enough: `{term}` levels off at {floors[term]:.2g}."

    def error_at(self, width: float) -> Estimate:
        """Forecasts the typical error at a width, which need not have been run.

        **Arguments:**

        - `width`: any positive width.

        **Returns:** the geometric mean of the error over seeds, as an `Estimate`. Unless
        `has_forecast`, it raises an `InputError`.
        """
        return self._fitted().error_at(positive("width", width))

    def width_for(self, tolerance: float, share: float = 0.5) -> Estimate | None:
        """Forecasts the width at which runs are within a tolerance.

        **Arguments:**

        - `tolerance`: the largest error that you accept.
        - `share`: the share of runs that must be within it. The default, 0.5, asks for a typical
          run, and 0.9 asks for nine runs in ten.

        **Returns:** the width, as an `Estimate`. It is `None` if the trend names no width, if the
        kernel has no limit, or if a run diverged at the widest width. Otherwise, unless
        `has_forecast`, it raises an `InputError`.
        """
        tolerance, share = positive("tolerance", tolerance), positive("share", share, below=1)
        if np.isinf(self.errors[-1]).any() or _lacks_limit(self.scatter):
            return None
        return self._fitted().width_for(tolerance, share)

    def _fitted(self) -> Forecast:
        if self._forecast is None:
            raise InputError(
                "A forecast needs finite errors at two or more `widths`, the widest among them."
            )
        return self._forecast

    def panels(self) -> list[Panel]:
        if not np.isfinite(self.errors).any():
            return self.example.panels()
        own = [functools.partial(plot, self) for plot in (plots.errors, plots.budget)]
        return own + [functools.partial(plots.layers, self)] + self.example.panels()

    def tables(self) -> list[Table]:
        columns = {"error": self.errors, **self.budget}
        if self.reference_errors is not None:
            columns["reference's own error"] = self.reference_errors
        rows: list[list[object]] = []
        for index, width in enumerate(self.widths):
            errors = self.errors[index]
            sizes = [typical(values[index]) for values in columns.values()]
            within = f"{np.sum(errors <= self.tolerance)} of {len(errors)}"
            if np.isinf(errors).any():
                within += f", {np.isinf(errors).sum()} diverged"
            sizes = [None if math.isnan(size) else size for size in sizes]
            rows.append([width, *sizes, typical(self.kernel_changes[index]), within])
        header = ["width", *columns, "kernel change", "seeds within tolerance"]
        tables = [Table.of("Typical sizes by width (geometric means over seeds)", header, rows)]
        if self.scores:
            title = f"At the last step and width {self.widths[-1]} (means over seeds)"
            tables.append(scores_table(title, self.scores))
        if self.slopes:
            slopes = {name: f"{slope:.2f}" for name, slope in self.slopes.items()}
            tables.append(
                Table.of_facts("Exponents p in size ∝ width^p, with 95% intervals", slopes)
            )
        return [*tables, Table.of_facts("The first run at the widest width", self.example.facts())]


def _lacks_limit(scatter: KernelScatter | None) -> bool:
    return scatter is not None and scatter.has_limit is False


def _mean_scores(runs: Sequence[CheckDetails]) -> dict[str, Scores]:
    found = [run.scores for run in runs if run.scores]
    return {
        who: Scores(
            {
                name: float(np.mean([each[who].get(name, math.nan) for each in found]))
                for name in own
            }
        )
        for who, own in next(iter(found), {}).items()
    }
