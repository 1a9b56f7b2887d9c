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
    """Runs by width and seed. An error is ∞ where a run diverged, and NaN where it has none.

    `scores` has the means over the widest width's seeds, as in `CheckDetails`.
    `slopes` has the exponents p in size ∝ width^p, for `"error"` and each term of `budget`.
    `width_needed` is `width_for(tolerance)`. At `width_for_nine_in_ten`, at least that share of
    runs passes, with enough to spare for a sweep to confirm it; it is `None` if the runs give no
    bound. `example` is the first run at the widest width.

    Against a sampled kernel, `reference_errors` has that kernel's own part of the budget, its
    standard error plus its bias, and `scatter` is what `has_limit` measured. Otherwise both are
    `None`.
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
        if self._obstacle:
            return f"{self._obstacle.reason} So the trend names no width."
        if not self._fitted().rules_out(self.tolerance):
            return "The runs are too few to show how the error falls: add seeds or widths."
        floors = self._fitted().floors()
        term = max(floors, key=floors.__getitem__)
        return f"On this trend no width is enough: `{term}` levels off at {floors[term]:.2g}."

    def error_at(self, width: float) -> Estimate:
        """The typical (geometric mean) error at any width, run or not."""
        return self._fitted().error_at(positive("width", width))

    def width_for(self, tolerance: float, share: float = 0.5) -> Estimate | None:
        """The width at which this `share` of runs has an error within `tolerance`.

        It is `None` if no width is enough, if the kernel has no limit, or if the measured widths
        support no forecast. For example, `details.width_for(0.05, share=0.9).value` is where nine
        runs in ten pass.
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
