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
    """Runs `check` on `make_model(width, key)` for each width, `seeds` times, and fits the trend.

    The report is on the widest width, and `error` is the geometric mean over its seeds. It is
    "undecided" if the scatter of the seeds does not tell that mean from the tolerance, at the
    false-alarm rate `level`. `details` has the exponents, `error_at` and `width_for`.

    `against="sampled"` compares with the mean kernel of fresh, wider networks, or of networks of
    the run's own width if the kernel grows with it. That kernel's error counts in the verdict, and
    the condition `has_limit` says whether the kernels' scatter falls with width. `"auto"` takes the
    infinite-width kernel if the model has one, and otherwise samples. For an optimizer without a
    kernel formula it takes the linearised network.

    All runs take the same number of steps. `optimizer` may be a function of the width. The default
    learning rate is chosen once per width, and is the same for all widths that share a reference.

    Seeds train in batches over all devices. With a `directory`, each finished run is stored there,
    and a later call goes on from it. With `distributed`, every process of `jax.distributed` makes
    this same call, takes a share of the runs, and gets the whole report.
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
