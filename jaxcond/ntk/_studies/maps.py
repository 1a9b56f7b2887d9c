"""Where the prediction ends: width against the learning rate, the depth or the output's scale."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, final

import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from ..._errors import InputError
from ..._input.validation import key_or_default, positive, sorted_counts, sorted_positives
from ..._jaxpr.compiling import repeated
from ..._network.task import TaskOptions
from ..._training.grid import USUAL_RUNS, checked_grid, part_of, places_of, run_places
from ..._training.networks import MakeModel, Networks
from ..._training.optimizers import Optimizer, PlainDescent
from ..._training.train import Progress
from ...report import Report, Verdict
from .._checks.length import run_length
from .._checks.verdict import remarks, report_on
from .._predictors.references import REFERENCES
from .map_results import MapDetails
from .seeds import judge_width
from .study import Problems, Runs, Study, Training, by_width

# Multiples of 2/λmax.
_RATES = (0.13, 0.23, 0.42, 0.75, 1.35, 2.4, 4.3, 7.7, 14)
_SCALES = (0.03, 0.1, 0.3, 1, 3, 10, 30)
_DEPTHS = (1, 2, 4, 8)


@repeated(USUAL_RUNS)
def map_learning_rate(
    make_model: MakeModel,
    x: Any,
    y: Any,
    *,
    widths: Iterable[int],
    rates: Iterable[float] | None = None,
    **options: Any,
) -> Report:
    """Width × learning rate: lazy below 2/λmax, then the catapult, then divergence.

    `rates` are for plain descent, and by default run from 0.13 to 14 times 2/λmax of
    the widest network (Lewkowycz et al. 2020). `options` are those of `map_scale`.
    """
    options.setdefault("against", "linearized")
    layout = _Map(x, y, widths, **options)
    if layout.optimizer is not None:
        raise InputError("This map sets the learning rate itself. Pass `rates` instead.")
    problems = layout.problems(make_model)
    if rates is None:
        rates = 2 / problems.first(problems.widest).plan(None, 1).stiffness * np.array(_RATES)
    values = sorted_positives("rates", rates)
    steps = problems.run_length(layout.steps or 100)
    trainings = [Training(steps, rate) for rate in values]
    return layout.report("learning rate", values, layout.rows(problems, trainings))


@repeated(USUAL_RUNS)
def map_depth(
    make_model: Callable[[int, int, PRNGKeyArray], PyTree],
    x: Any,
    y: Any,
    *,
    widths: Iterable[int],
    depths: Iterable[int] = _DEPTHS,
    **options: Any,
) -> Report:
    """Width × depth, for `make_model(width, depth, key)`. `options` are those of `map_scale`."""
    values, layout = sorted_counts("depths", depths), _Map(x, y, widths, **options)
    # All are refused, if one is too large, before any is trained.
    waiting = [layout.problems(lambda w, key, d=depth: make_model(w, d, key)) for depth in values]
    rows: list[Runs] = []
    while waiting:
        problems = waiting.pop(0)
        rows += layout.rows(
            problems, [Training(problems.run_length(layout.steps))], len(rows), len(values)
        )
    return layout.report("depth", values, rows)


@repeated(USUAL_RUNS)
def map_scale(
    make_model: MakeModel,
    x: Any,
    y: Any,
    *,
    widths: Iterable[int],
    scales: Iterable[float] = _SCALES,
    **options: Any,
) -> Report:
    """Width × α, training α·(f − f(0)) with the learning rate over α² (Chizat et al. 2019).

    A large α is lazy at any width, and a small one learns features. `options` are `seeds` (3),
    `learning_rate` in place of an `optimizer`, and those of `sweep` but `directory` and
    `distributed`. This map takes no `loss`. Except for depth, `against` is `"linearized"` by
    default.
    """
    values = sorted_positives("scales", scales)
    if options.get("loss") is not None:
        raise InputError("This map rescales the targets of ½·Σ(f − y)², so it takes no `loss`.")
    options.setdefault("against", "linearized")
    layout = _Map(x, y, widths, **options)
    problems = layout.problems(make_model)
    # One length for all, since the frozen kernel's dynamics do not depend on α.
    unit = problems.first(layout.widths[-1]).with_output_scale(1.0)
    steps = run_length(
        unit, problems.optimizer_at(problems.widest), layout.steps, for_any_start=False
    )
    trainings = [Training(steps, output_scale=scale) for scale in values]
    return layout.report("output scale", values, layout.rows(problems, trainings))


@final
class _Map:
    """The options that the maps share, and what each does with them."""

    def __init__(
        self,
        x: Any,
        y: Any,
        widths: Iterable[int],
        *,
        seeds: int = 3,
        learning_rate: float | None = None,
        optimizer: Optimizer | None = None,
        against: Any = "auto",
        steps: int | None = None,
        key: PRNGKeyArray | None = None,
        tolerance: float = 0.05,
        level: float = 0.01,
        progress: Progress | None = None,
        **of_task: Any,
    ):
        if unknown := [name for name in of_task if name not in TaskOptions._fields]:
            raise InputError(f"A map takes no `{unknown[0]}`.")
        if learning_rate is not None:
            if optimizer is not None:
                raise InputError("Give either `learning_rate` or `optimizer`.")
            optimizer = PlainDescent(positive("learning_rate", learning_rate))
        self._data = x, y, TaskOptions(**of_task), key_or_default(key)
        self.widths, self._seeds = checked_grid(widths, seeds)
        self.optimizer, self.steps = optimizer, steps
        self._against, self._progress = against, progress
        self._tolerance = positive("tolerance", tolerance)
        self._level = positive("level", level, below=0.5)

    def problems(self, make_model: MakeModel) -> Problems:
        return Problems(
            Networks(make_model, *self._data), self._against, self.optimizer, self.widths[-1]
        )

    def rows(
        self, problems: Problems, trainings: Sequence[Training], part: int = 0, parts: int = 1
    ) -> list[Runs]:
        """One row for each training, all on the same networks. They are a `part` of the map."""
        places, progress = places_of(self.widths, self._seeds), part_of(self._progress, part, parts)
        results = Study(problems, trainings).measured(
            lambda study: {place: found for place, _, found in run_places(study, places, progress)}
        )
        return [by_width(results, index) for index in range(len(trainings))]

    def _judge(self, row: Runs, width: int, cells: int) -> Verdict:
        """The map holds only if all cells do. One breaks it, so for that they share the level."""
        verdict = judge_width(row, width, self._tolerance, self._level)[0]
        if verdict != "breaks":
            return verdict
        return judge_width(row, width, self._tolerance, self._level / cells)[0]

    def report(self, axis: str, values: Sequence[float], rows: Sequence[Runs]) -> Report:
        widths, tolerance = self.widths, self._tolerance
        details = MapDetails.of(axis, values, rows, tolerance)
        cells = [cell for row in rows for cell in row.values()]
        verdicts: list[Verdict] = [
            self._judge(row, width, len(cells)) for row in rows for width in row
        ]
        errors = np.nan_to_num(details.errors.ravel(), nan=-1, posinf=np.inf)
        verdict: Verdict = min(verdicts, key=("breaks", "undecided", "holds").index)
        worst = max(range(len(cells)), key=lambda i: (verdicts[i] == verdict, errors[i]))
        row, column = divmod(worst, len(widths))
        claim = (
            f"At every width and {axis} of this map, a typical run follows "
            f"{REFERENCES[cells[worst][0].against].name}, to within {100 * tolerance:.3g}% of the "
            "predicted movement."
        )
        reason = (
            f"It holds in {verdicts.count('holds')} of {len(cells)} cells, and breaks in "
            f"{verdicts.count('breaks')}. The conditions are those of the worst cell: width "
            f"{widths[column]}, {axis} {values[row]:.3g}."
        )
        notes = remarks(rows[0][widths[-1]][0])
        return report_on(cells[worst], claim, verdict, reason, tolerance, details, notes)
