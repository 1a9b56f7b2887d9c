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
    """Maps where the kernel's prediction breaks, over the width and the learning rate.

    Each cell of the map is trained by plain descent, with a few seeds. Steps are stable at the
    start while the rate is below 2/λmax, where λmax is the kernel's largest eigenvalue. Somewhat
    above that, the loss may first grow and then fall, which is the catapult. Far above it, the run
    diverges (Lewkowycz et al. 2020). This map sets the rate itself, so it takes no `optimizer` or
    `learning_rate`.

    **Arguments:**

    - `make_model`: a function `make_model(width, key)` that returns a new model.
    - `x`: the training inputs, with one example in each row. It may be a tuple or dict of such
      arrays.
    - `y`: their targets, with one row for each example.
    - `widths`: the widths to run, one for each column of the map.
    - `rates`: the learning rates, one for each row. The default is nine rates, from 0.13 to 14
      times 2/λmax of the widest network.
    - `**options`: any of the keywords below.

    The options:

    - `seeds`: the number of networks in each cell, by default 3.
    - `against`: any reference that `sweep` takes. The default is `"linearized"`, so that the map
      shows the kernel's drift alone.
    - `steps`: the number of updates, by default 100.
    - `loss`: a function `loss(f, y)` from a batch's outputs and targets to one number. The default
      is ½·Σ(f − y)².
    - `batch_size`: the number of examples in a minibatch. By default each step takes all of them.
    - `x_test`: held-out inputs, on which the prediction must hold too. By default there are none.
    - `key`: the random key from which the networks and the minibatches are drawn. The default is a
      fixed one.
    - `tolerance`: the largest error that still holds, by default 0.05.
    - `level`: the false-alarm rate of the whole map, by default 0.01.
    - `trainable`, `apply`, `batched`: how the model is called, and which arrays are trained, as in
      `check`.
    - `progress`: a function `progress(done, total)`, which is told how much of the work is done.
    - `y_test`: the targets of `x_test`. A map accepts them, but keeps no scores.

    **Returns:** a `Report` with `MapDetails`. Its verdict, error and conditions are those of the
    worst cell.

    **Example:**

    ```python
    from jaxcond import nn, ntk


    def make_model(width, key):
        return nn.MLP(6, 1, width, depth=1, activation="erf", key=key)


    x, y = ntk.examples.smooth_regression(16)
    report = ntk.map_learning_rate(make_model, x, y, widths=[16], rates=[0.01, 100], seeds=2)
    print(report.verdict, report.details.phases[-1])  # breaks ['diverged']
    ```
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
    """Maps where the kernel's prediction breaks, over the width and the depth.

    Each row of the map is a small `sweep` at one depth.

    **Arguments:**

    - `make_model`: a function `make_model(width, depth, key)` that returns a new model.
    - `x`: the training inputs, with one example in each row. It may be a tuple or dict of such
      arrays.
    - `y`: their targets, with one row for each example.
    - `widths`: the widths to run, one for each column of the map.
    - `depths`: the depths, one for each row. The default is 1, 2, 4 and 8.
    - `**options`: any of the keywords below.

    The options:

    - `seeds`: the number of networks in each cell, by default 3.
    - `against`: any reference that `sweep` takes. The default is `"auto"`.
    - `optimizer`: any of optax's, or a function from the width to one. The default is plain descent
      with learning rate × λmax = 0.1.
    - `learning_rate`: a rate for plain descent, in place of `optimizer`.
    - `steps`: the number of updates. By default each depth gets enough to learn most of the
      targets.
    - `loss`: a function `loss(f, y)` from a batch's outputs and targets to one number. The default
      is ½·Σ(f − y)².
    - `batch_size`: the number of examples in a minibatch. By default each step takes all of them.
    - `x_test`: held-out inputs, on which the prediction must hold too. By default there are none.
    - `key`: the random key from which the networks and the minibatches are drawn. The default is a
      fixed one.
    - `tolerance`: the largest error that still holds, by default 0.05.
    - `level`: the false-alarm rate of the whole map, by default 0.01.
    - `trainable`, `apply`, `batched`: how the model is called, and which arrays are trained, as in
      `check`.
    - `progress`: a function `progress(done, total)`, which is told how much of the work is done.
    - `y_test`: the targets of `x_test`. A map accepts them, but keeps no scores.

    **Returns:** a `Report` with `MapDetails`. Its verdict, error and conditions are those of the
    worst cell.

    **Example:**

    ```python
    from jaxcond import nn, ntk


    def make_model(width, depth, key):
        return nn.MLP(6, 1, width, depth, activation="erf", key=key)


    x, y = ntk.examples.smooth_regression(16)
    report = ntk.map_depth(make_model, x, y, widths=[16], depths=[1, 2], seeds=2, steps=100)
    print(report.details.axis, report.details.errors.shape)  # depth (2, 1)
    ```
    """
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
    """Maps where the kernel's prediction breaks, over the width and the scale of the outputs.

    For a scale α, it fits α·(f − f(0)) to the targets. For a linear optimizer the learning rate is
    in effect divided by α² (Chizat et al. 2019). A large α makes training lazy at any width, and a
    small one makes the network learn features. The map does this by fitting f to f(0) + y/α under
    ½·Σ(f − y)², so it takes no `loss`.

    **Arguments:**

    - `make_model`: a function `make_model(width, key)` that returns a new model.
    - `x`: the training inputs, with one example in each row. It may be a tuple or dict of such
      arrays.
    - `y`: their targets, with one row for each example.
    - `widths`: the widths to run, one for each column of the map.
    - `scales`: the values of α, one for each row. The default is 0.03, 0.1, 0.3, 1, 3, 10 and 30.
    - `**options`: any of the keywords below.

    The options:

    - `seeds`: the number of networks in each cell, by default 3.
    - `against`: any reference that `sweep` takes. The default is `"linearized"`, so that the map
      shows the kernel's drift alone.
    - `optimizer`: any of optax's, or a function from the width to one. The default is plain descent
      with learning rate × λmax = 0.1.
    - `learning_rate`: a rate for plain descent, in place of `optimizer`.
    - `steps`: the number of updates in every cell. The default is enough to learn most of the
      targets.
    - `batch_size`: the number of examples in a minibatch. By default each step takes all of them.
    - `x_test`: held-out inputs, on which the prediction must hold too. By default there are none.
    - `key`: the random key from which the networks and the minibatches are drawn. The default is a
      fixed one.
    - `tolerance`: the largest error that still holds, by default 0.05.
    - `level`: the false-alarm rate of the whole map, by default 0.01.
    - `trainable`, `apply`, `batched`: how the model is called, and which arrays are trained, as in
      `check`.
    - `progress`: a function `progress(done, total)`, which is told how much of the work is done.
    - `y_test`: the targets of `x_test`. A map accepts them, but keeps no scores.

    **Returns:** a `Report` with `MapDetails`. Its verdict, error and conditions are those of the
    worst cell.

    **Example:**

    ```python
    from jaxcond import nn, ntk


    def make_model(width, key):
        return nn.MLP(6, 1, width, depth=1, activation="erf", key=key)


    x, y = ntk.examples.smooth_regression(16)
    report = ntk.map_scale(make_model, x, y, widths=[16], scales=[0.1, 30], seeds=2, steps=100)
    print(report.details.phases)  # [['drifting'], ['lazy']]
    ```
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
