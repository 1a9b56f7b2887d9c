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

    The report's `error` is the largest gap between the real outputs f and the prediction P, as a
    share of how far the prediction moves: max ‖f(t) − P(t)‖ / max ‖P(t) − f(0)‖, over every step t.
    With `x_test`, it is taken on the training and on the test inputs apart, and the worse one
    counts. Outputs whose sizes differ over tenfold are judged apart in the same way.

    **Arguments:**

    - `model`: maps one example to its outputs. It is not changed.
    - `x`: the training inputs, with one example in each row. It may be a tuple or dict of such
      arrays.
    - `y`: their targets, with one row for each example.
    - `against`: the reference. `"infinite_width"` is the infinite-width kernel, and `"linearized"`
      is the network's own first-order expansion. `"auto"`, the default, takes the first if the
      model has a rule and the optimizer has a kernel formula, and otherwise the second. You may
      also give a kernel of your own: a function of two sets of examples, or a matrix on the
      training and then the test examples.
    - `optimizer`: any of optax's. The default is plain descent with learning rate × λmax = 0.1,
      where λmax is the kernel's largest eigenvalue.
    - `steps`: the number of updates. The default is enough to learn most of the targets, between
      100 and 5000.
    - `loss`: a function `loss(f, y)` from a batch's outputs and targets to one number. The default
      is ½·Σ(f − y)², which is a sum and not a mean.
    - `batch_size`: the number of examples in a minibatch. By default each step takes all of them.
    - `x_test`: held-out inputs, on which the prediction must hold too. By default there are none.
    - `y_test`: their targets, which are used only for `details.scores`.
    - `key`: the random key that shuffles the minibatches. The default is a fixed one.
    - `tolerance`: the largest error that still holds, by default 0.05.
    - `trainable`: an equinox filter spec that selects the parameters. By default they are all the
      floating-point arrays.
    - `apply`: a function `apply(model, example)`, for a model that needs state or other arguments.
      By default the model itself is called.
    - `batched`: whether the model, or `apply`, maps a whole batch at once, as under batch norm. The
      default is `False`.
    - `progress`: a function `progress(done, total)`, which is told how many steps are done.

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
