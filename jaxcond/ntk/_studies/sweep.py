import math
import os
from collections.abc import Callable, Iterable
from typing import Any

from jaxtyping import ArrayLike, PRNGKeyArray, PyTree, Shaped

from ..._input.validation import key_or_default, positive
from ..._jaxpr.compiling import repeated
from ..._network.network import Apply
from ..._network.objective import Loss
from ..._network.task import TaskOptions
from ..._training.directory import Directory
from ..._training.grid import USUAL_RUNS, checked_grid, places_of
from ..._training.hosts import Hosts
from ..._training.networks import MakeModel, Networks
from ..._training.optimizers import Optimizer
from ..._training.resume import run_shared
from ..._training.train import Progress
from ...report import Report
from .._checks.results import CheckDetails
from .._checks.run import is_nonlinear
from .._checks.verdict import claimed, remarks, report_on
from .archive import SweepArchive, why_begun_linearized
from .has_limit import KernelScatter, limit_condition
from .seeds import judge_width
from .study import Problems, Study, Training, by_width
from .sweep_results import SweepDetails

_BEGUN_LINEARIZED = (
    "The directory was begun against the linearisation, and goes on in that way. A new directory "
    "would get the whole budget."
)


@repeated(USUAL_RUNS)
def sweep(
    make_model: MakeModel,
    x: PyTree,
    y: Shaped[ArrayLike, "examples ..."],
    *,
    widths: Iterable[int],
    seeds: int,
    directory: str | os.PathLike[str] | None = None,
    distributed: bool = False,
    against: Any = "auto",
    optimizer: Optimizer | Callable[[int], Optimizer] | None = None,
    steps: int | None = None,
    loss: Loss | None = None,
    batch_size: int | None = None,
    x_test: PyTree | None = None,
    y_test: Shaped[ArrayLike, "tests ..."] | None = None,
    key: PRNGKeyArray | None = None,
    tolerance: float = 0.05,
    level: float = 0.01,
    trainable: PyTree | None = None,
    apply: Apply | None = None,
    batched: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Runs `check` at several widths and seeds, and says how wide the network must be.

    The verdict is on the widest width, and the report's `error` is the geometric mean over its
    seeds. The verdict is "undecided" if the seeds scatter too much to tell that mean from the
    tolerance. The report also fits how the error falls with the width, and forecasts the width that
    is needed.

    **Arguments:**

    - `make_model`: a function `make_model(width, key)` that returns a new model.
    - `x`: the training inputs, with one example in each row. It may be a tuple or dict of such
      arrays.
    - `y`: their targets, with one row for each example.
    - `widths`: the widths to run. A forecast needs at least two.
    - `seeds`: the number of networks at each width, such as 8. One seed does not show what is
      typical.
    - `directory`: a folder in which each finished run is stored. A later call goes on from those
      runs. By default nothing is stored.
    - `distributed`: whether the processes of `jax.distributed` share the runs. Each process must
      then make this same call, and each gets the whole report. The default is `False`.
    - `against`: any reference that `check` takes, or `"sampled"`, which is explained below.
      `"auto"`, the default, takes the infinite-width kernel if the model has a rule, and otherwise
      samples one. It takes the linearisation if the optimizer has no kernel formula, or if no
      kernel can be sampled.
    - `optimizer`: any of optax's, or a function from the width to one. The default is plain descent
      with learning rate × λmax = 0.1. That rate is chosen once for each width, so widths that share
      a reference share it too.
    - `steps`: the number of updates, which is the same for all runs. The default is enough for the
      widest network to learn most of the targets, between 100 and 5000.
    - `loss`: a function `loss(f, y)` from a batch's outputs and targets to one number. The default
      is ½·Σ(f − y)².
    - `batch_size`: the number of examples in a minibatch. By default each step takes all of them.
    - `x_test`: held-out inputs, on which the prediction must hold too. By default there are none.
    - `y_test`: their targets, which are used only for `details.scores`.
    - `key`: the random key from which the networks and the minibatches are drawn. The default is a
      fixed one.
    - `tolerance`: the largest error that still holds, by default 0.05.
    - `level`: the false-alarm rate of the test over the seeds, by default 0.01.
    - `trainable`: an equinox filter spec that selects the parameters. By default they are all the
      floating-point arrays.
    - `apply`: a function `apply(model, example)`, for a model that needs state or other arguments.
      By default the model itself is called.
    - `batched`: whether the model, or `apply`, maps a whole batch at once, as under batch norm. The
      default is `False`.
    - `progress`: a function `progress(done, total)`, which is told how much of the work is done.

    A sampled kernel is the mean kernel of fresh, wider networks. If the kernel's size changes with
    the width, the networks have the run's own width. The sampled kernel's own error counts in the
    verdict, and the condition `has_limit` says whether the kernels' scatter falls with the width.

    **Returns:** a `Report` with `SweepDetails`.

    **Example:**

    ```python
    from jaxcond import nn, ntk


    def make_model(width, key):
        return nn.MLP(6, 1, width, depth=1, activation="erf", key=key)


    x, y = ntk.examples.smooth_regression(16)
    report = ntk.sweep(make_model, x, y, widths=[16, 256], seeds=8, steps=100)
    print(report.details.errors.shape)  # (2, 8)
    print(report.verdict, report.details.width_needed.value < 256)  # holds True
    ```
    """
    (widths, seeds), hosts = checked_grid(widths, seeds), Hosts(distributed)
    tolerance, level = positive("tolerance", tolerance), positive("level", level, below=0.5)
    options = TaskOptions(loss, batch_size, x_test, y_test, trainable, apply, batched)
    networks = Networks(make_model, x, y, options, key_or_default(key))
    stored = None if directory is None else Directory(directory)
    is_auto = isinstance(against, str) and against == "auto"
    no_rule = why_begun_linearized(stored) if stored and is_auto else None
    against = "linearized" if no_rule else against
    problems = Problems(networks, against, optimizer, widths[-1], no_rule)
    places = places_of(widths, seeds)
    if steps is None and stored and stored.settings:
        steps = stored.settings.get("steps")
    # The widest network is nearest to the limit, so the length is chosen from it.
    study = Study(problems, [Training(hosts.gather(problems.run_length(steps))[0])])
    runs = by_width(
        study.measured(lambda each: run_shared(SweepArchive(each), places, hosts, stored, progress))
    )

    widest = runs[widths[-1]]
    is_sampled = widest[0].against == "sampled"
    scatter = KernelScatter.measure(problems.sampler, widths) if is_sampled else None
    details = SweepDetails.of(widths, list(runs.values()), tolerance, scatter)
    verdict, reason = judge_width(runs, widths[-1], tolerance, level)
    claim = f"At width {widths[-1]}, a typical training run {claimed(details.example, tolerance)}."
    reason, notes = f"{reason} {_outlook(details)}".strip(), remarks(details.example)
    if no_rule and _has_better_reference(problems, widest[0]):
        notes.append(_BEGUN_LINEARIZED)
    of_study = {"has_limit": limit_condition(widest[0].against, scatter)}
    return report_on(
        widest, claim, verdict, reason, tolerance, details, notes, details.other_limit, of_study
    )


def _has_better_reference(problems: Problems, run: CheckDetails) -> bool:
    return not is_nonlinear(run) and problems.chosen(problems.widest, "auto") != "linearized"


def _outlook(details: SweepDetails) -> str:
    if not details.has_forecast:
        return ""
    if details.width_needed is None:
        return details.why_no_width()
    typical, most = details.width_needed, details.width_for_nine_in_ten
    high = f"{typical.high:,.0f}" if math.isfinite(typical.high) else "no upper bound"
    for_most = (
        f"At width {most:,}, at least nine runs in ten pass."
        if most
        else "The runs do not bound the width at which nine in ten pass."
    )
    return (
        f"On the trend across widths, a typical run needs a width of about {typical.value:,.0f} "
        f"(95% interval: {typical.low:,.0f} to {high}). {for_most}"
    )
