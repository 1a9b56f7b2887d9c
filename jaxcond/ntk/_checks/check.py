from typing import Any

from jaxtyping import ArrayLike, PRNGKeyArray, PyTree, Shaped

from ..._device.threads import fewer_blas_threads
from ..._input.validation import key_or_default, positive
from ..._jaxpr.compiling import repeated
from ..._network.network import Apply
from ..._network.objective import Loss
from ..._network.task import Task, TaskOptions
from ..._training.optimizers import Optimizer
from ..._training.train import Progress
from ...report import Report
from .._predictors.references import lacks_formula
from .length import run_length
from .problem import Problem
from .run import is_nonlinear, run_together
from .verdict import claimed, judge, remarks, report_on


@repeated()
def check(
    model: PyTree,
    x: PyTree,
    y: Shaped[ArrayLike, "examples ..."],
    *,
    against: Any = "auto",
    optimizer: Optimizer | None = None,
    steps: int | None = None,
    loss: Loss | None = None,
    batch_size: int | None = None,
    x_test: PyTree | None = None,
    y_test: Shaped[ArrayLike, "tests ..."] | None = None,
    key: PRNGKeyArray | None = None,
    tolerance: float = 0.05,
    trainable: PyTree | None = None,
    apply: Apply | None = None,
    batched: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Trains `model`, and says whether a frozen tangent kernel predicts its outputs.

    `error` is max_t ‖f(t) − P(t)‖ / max_t ‖P(t) − f(0)‖ over every step, for the prediction P.
    With `x_test` it is the worse of that on the training and on the test inputs. Outputs whose
    sizes differ over tenfold are judged apart in the same way.

    **Arguments:**

    - `model`: maps one example to its outputs. Its inexact arrays are the parameters.
    - `x`, `y`: examples along the leading axis. `x` may be a tuple or dict of arrays.
    - `against`: `"infinite_width"`; `"linearized"`, the network's own first-order expansion; or
      `"auto"` for the first, where the model has a rule and the optimizer a kernel formula. It may
      also be a kernel of your own: a matrix, or a function of two sets of examples.
    - `optimizer`: any of optax's. By default plain descent with η·λmax = 0.1.
    - `steps`: by default enough to learn most of the targets, between 100 and 5000.
    - `loss`: `loss(f, y)`, a scalar function of one batch. By default ½·Σ(f − y)².
    - `batch_size`, `key`: the size of minibatches, and the key that shuffles them.
    - `x_test`, `y_test`: held-out inputs, and their targets for `details.scores`.
    - `tolerance`: the largest error that still holds.
    - `trainable`: an equinox filter spec that selects the parameters.
    - `apply`: `apply(model, example)`, for a model that needs state or other arguments.
    - `batched`: whether the model, or `apply`, maps a whole batch, as under batch norm.
    - `progress`: called with the steps done and their total.

    **Returns:** a `Report` with `CheckDetails`.

    **Example:**

    ```python
    import jax
    import optax
    from jaxcond import nn, ntk

    x, y = ntk.examples.smooth_regression(16)
    model = nn.MLP(6, 1, width=1024, depth=1, activation="tanh", key=jax.random.key(0))
    report = ntk.check(model, x, y, optimizer=optax.adam(0.001))
    print(report.verdict, report.details.against)  # holds linearized
    ```
    """
    tolerance = positive("tolerance", tolerance)
    options = TaskOptions(loss, batch_size, x_test, y_test, trainable, apply, batched)
    task = Task.of(model, x, y, options, key_or_default(key))
    problem = Problem.of(task, against, lacks_formula(task, optimizer))
    steps = run_length(problem, optimizer, steps, for_any_start=False)
    with fewer_blas_threads():
        (run,) = run_together([problem], problem.plan(optimizer, steps), progress)
        if is_nonlinear(run) and not problem.no_formula:
            problem = problem.without_formula()
            (run,) = run_together([problem], problem.plan(optimizer, steps), progress)
    claim = f"Training this network {claimed(run, tolerance)}."
    return report_on([run], claim, *judge(run, tolerance), tolerance, run, remarks(run))
