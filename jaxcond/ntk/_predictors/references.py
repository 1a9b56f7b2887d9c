"""What a run can be compared with, and the predictors that each choice takes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._errors import InputError
from ..._input.validation import one_of
from ..._network.start import Start
from ..._network.task import Task
from ..._training.optimizers import Optimizer, with_rate
from .._dynamics.frozen import FrozenKernel
from .._dynamics.kernels import NetworkKernels
from .._dynamics.linear_part import is_plainly_nonlinear
from .._dynamics.plan import Plan
from .._dynamics.sampled import Sampling
from .._limit.analytic import missing_rule
from .base import AbstractPredictor
from .closed_form import ClosedForm
from .linearized import LinearizedNetwork
from .recursion import Recursion

# The prediction comes first. Each is named after its difference from the next, which for the
# last one is the real run.
Predictors = dict[str, AbstractPredictor]

NOT_LINEAR = (
    "The optimizer's updates are not one linear function of past gradients, as with Adam, weight "
    "decay, clipping or rates by layer, so no kernel formula applies at any width."
)
_CHOICES = ("auto", "infinite_width", "sampled", "linearized")
_MOST_LIMIT_EXAMPLES = 100_000


def _against_own_kernel(
    task: Task, kernels: NetworkKernels, start: Start, plan: Plan
) -> Predictors:
    if plan.response is None:
        return {"kernel_drift": LinearizedNetwork(task, plan)}
    if plan.has_flow:
        return {"kernel_drift": ClosedForm(kernels.own, start, plan, is_flow=False)}
    return {"kernel_drift": Recursion(kernels.own, start, plan)}


def prediction_under(kernel: FrozenKernel, start: Start, plan: Plan) -> AbstractPredictor:
    """The flow where the run has one, and otherwise the run's own steps."""
    if plan.has_flow:
        return ClosedForm(kernel, start, plan, is_flow=True)
    return Recursion(kernel, start, plan)


def _against_limit(task: Task, kernels: NetworkKernels, start: Start, plan: Plan) -> Predictors:
    predictors = {"initial_kernel": prediction_under(kernels.reference, start, plan)}
    if plan.has_flow:
        predictors["step_size"] = prediction_under(kernels.own, start, plan)
    return predictors | _against_own_kernel(task, kernels, start, plan)


class Reference(NamedTuple):
    """`terms` are those of its budget; one without a predictor is 0.

    A claim calls it by its `name`, or in full by `as_flow` or `as_steps`. `needs_limit` means a
    kernel that is not the network's own, and so an optimizer that has a kernel formula.
    """

    predictors: Callable[[Task, NetworkKernels, Start, Plan], Predictors]
    terms: tuple[str, ...]
    needs_limit: bool
    name: str
    as_steps: str
    as_flow: str | None = None


REFERENCES = {
    "infinite_width": Reference(
        _against_limit,
        terms=("initial_kernel", "step_size", "kernel_drift"),
        needs_limit=True,
        name="the infinite-width prediction",
        as_steps="the same steps under the infinite-width kernel",
        as_flow="gradient flow under the infinite-width kernel",
    ),
    "sampled": Reference(
        _against_limit,
        terms=("initial_kernel", "step_size", "kernel_drift"),
        needs_limit=True,
        name="the sampled kernel's prediction",
        as_steps="the same steps under the kernel that sampled networks estimate",
        as_flow="gradient flow under the kernel that sampled networks estimate",
    ),
    "given_kernel": Reference(
        _against_limit,
        terms=("initial_kernel", "step_size", "kernel_drift"),
        needs_limit=True,
        name="the given kernel's prediction",
        as_steps="the same steps under the given kernel",
        as_flow="gradient flow under the given kernel",
    ),
    "linearized": Reference(
        _against_own_kernel,
        terms=("kernel_drift",),
        needs_limit=False,
        name="its own linearisation",
        as_steps="its own linearisation (the same steps of its first-order expansion)",
    ),
}


def lacks_formula(task: Task, optimizer: Optimizer | None) -> str | None:
    """Why no kernel formula applies to this training, where that is known before the run."""
    if task.network.is_batched and task.objective.batch_size is not None:
        return "Examples may interact within a minibatch, so no one kernel describes the steps."
    is_nonlinear = is_plainly_nonlinear(with_rate(optimizer, 1.0), task.network.parameters)
    return NOT_LINEAR if is_nonlinear else None


def choose_reference(
    against: Any, task: Task, no_formula: str | None = None, sampling: Sampling | None = None
) -> tuple[str, str | None]:
    """A key of `REFERENCES`, and why `"auto"` did not take the infinite-width kernel.

    Only a study has `sampling`, since that takes more networks than the one in `task`.
    """
    is_given = not isinstance(against, str) and (callable(against) or np.iterable(against))
    name = "given_kernel" if is_given else one_of("against", against, _CHOICES)
    if name == "sampled" and sampling is None and not no_formula:
        raise InputError(
            '`against="sampled"` averages the kernels of fresh networks, and `check` has only one. '
            'Use `ntk.sweep(make_model, x, y, widths=[…], seeds=…, against="sampled")`.'
        )
    if name != "auto" and not REFERENCES[name].needs_limit:
        return name, None
    if no_formula and name != "auto":
        raise InputError(
            f"`against` asks for {REFERENCES[name].name}, and there is none. {no_formula} "
            'Use `against="linearized"`, which trains the linearised network in the same way.'
        )
    if no_formula or is_given or name == "sampled":
        return ("linearized", no_formula) if no_formula else (name, None)
    if no_rule := missing_rule(task.network, task.x):
        if name == "auto" and sampling is None:
            return "linearized", no_rule
        if name == "auto" and sampling is not None:
            hindrance = sampling.hindrance(task)
            return ("linearized", f"{no_rule} {hindrance}") if hindrance else ("sampled", no_rule)
        raise InputError(
            f"The model has no infinite-width kernel: {no_rule} "
            'Use `against="linearized"` to compare it with its own linearisation, or '
            '`against="sampled"` in a sweep.'
        )
    if (size := len(task.all_inputs())) > _MOST_LIMIT_EXAMPLES:
        raise InputError(
            f"The infinite-width kernel of {size:,} examples is {8e-9 * size**2:,.0f} GB to "
            f"compute for every product. Use fewer examples (at most {_MOST_LIMIT_EXAMPLES:,}), "
            'or `against="linearized"`.'
        )
    return "infinite_width", None
