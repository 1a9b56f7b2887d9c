"""Training networks beside their predictions."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend import core
from jaxtyping import Float, PyTree

from ..._device.precision import coarsest_dtype, epsilon
from ..._training.loop import begin, one_of_runs, side_by_side, take_stretch, traced_step
from ..._training.optimizers import Optimizer
from ..._training.supervised import SupervisedRule, stretches_for
from ..._training.train import Progress
from .._dynamics.linear_part import LinearPart, Watched
from .._dynamics.plan import Plan
from .._dynamics.response import Response
from .._dynamics.sharpness import SharpnessTracker, curvature, watched_steps
from .follower import Follower, as_shown
from .outcome import kernel_facts
from .problem import Problem
from .results import CheckDetails, DescentFacts, RealRun


def linearity_threshold(dtype: Any) -> float:
    return math.sqrt(epsilon(dtype)) / 4


def is_nonlinear(run: CheckDetails) -> bool:
    return run.nonlinearity > linearity_threshold(run.dtype)


def _watched(plan: Plan) -> Optimizer:
    if plan.response is not None and isinstance(plan.linear, LinearPart):
        return Watched(plan.optimizer, plan.linear)
    return plan.optimizer


def step_of(problem: Problem, plan: Plan) -> core.Jaxpr:
    """One step of the real run, as a program."""
    optimizer, task = _watched(plan), problem.task
    carry = begin(optimizer, task.network.parameters)
    return traced_step(SupervisedRule(task), optimizer, carry)[0].jaxpr


def run_together(
    problems: Sequence[Problem], plan: Plan, progress: Progress | None = None, size: int = 1
) -> Iterator[CheckDetails]:
    """Trains several networks of the same shape at once, and yields what each run showed.

    The batch is padded to `size`, so that it compiles only once.
    """
    optimizer = _watched(plan)
    followers = [Follower(problem, plan) for problem in problems]
    tasks = [each.task for each in (*problems, *[problems[-1]] * (size - len(problems)))]
    rule, carry = side_by_side(
        ((SupervisedRule(task), begin(optimizer, task.network.parameters)) for task in tasks), size
    )
    is_fixed = plan.loss_scale is not None or plan.response is None
    trackers = [SharpnessTracker(each.task, each.start, is_fixed) for each in problems]
    watched = watched_steps(plan.steps)
    for stretch in stretches_for(problems[0].start, plan.steps):
        outputs: list[list[np.ndarray]] = [[] for _ in problems]
        for piece in stretch.cut_at(watched):
            parameters = carry.parameters
            carry, records = take_stretch(rule, optimizer, carry, piece, runs=size)
            for index, (own, tracker) in enumerate(zip(outputs, trackers, strict=True)):
                own.append(one_of_runs(records, index, size))
                if piece.first in watched:
                    tracker.add(piece.first, one_of_runs(parameters, index, size), own[-1][0])
        for follower, own in zip(followers, outputs, strict=True):
            follower.add(stretch, np.concatenate(own))
        if progress is not None:
            progress(int(stretch.steps[-1]), plan.steps)
        if all(follower.diverged_at is not None for follower in followers):
            break
    for index, (problem, follower) in enumerate(zip(problems, followers, strict=True)):
        departure = 1.0 if plan.response is None else 0.0
        if isinstance(optimizer, Watched):
            departure = float(one_of_runs(carry.optimizer_state.departure, index, size))
        trained = one_of_runs(carry.parameters, index, size)
        yield _details(problem, plan, follower, trackers[index], trained, departure)


def _details(
    problem: Problem,
    plan: Plan,
    follower: Follower,
    tracker: SharpnessTracker,
    parameters: PyTree,
    departure: float,
) -> CheckDetails:
    steps, outputs = follower.stored_outputs()
    dtype = coarsest_dtype(parameters, outputs)
    response = plan.response if departure <= linearity_threshold(dtype) else None
    has_ended = follower.diverged_at is None
    losses = problem.start.losses_at(outputs)
    run = RealRun(
        np.dtype(dtype).name,
        steps,
        *as_shown(problem.task, outputs.astype(np.float64)),
        losses,
        learned=problem.start.share_learned(losses[-1]) if has_ended else None,
        diverged_at=follower.diverged_at,
    )
    at_start = curvature(problem.start, problem.kernels.own, plan.loss_scale)
    descent = DescentFacts(
        has_flow=plan.has_flow,
        loss_scale=plan.loss_scale,
        curvature=at_start,
        nonlinearity=departure,
        learning_rate=response and response.learning_rate,
        stability_limit=response and response.stability_limit,
        sharpness_steps=np.array(tracker.steps, int),
        sharpness=np.array(tracker.sharpness),
        step_sizes=response and _step_sizes(plan, response, tracker, at_start),
    )
    kernel = kernel_facts(problem, parameters if has_ended else None)
    return CheckDetails(
        run, descent, kernel, follower.comparison(is_valid=response is plan.response)
    )


def _step_sizes(
    plan: Plan, response: Response, tracker: SharpnessTracker, at_start: float
) -> Float[np.ndarray, " watched"]:
    """The rate times the curvature, which grows from `at_start` as the tracker saw."""
    watched = watched_steps(plan.steps)
    schedule = np.broadcast_to(response.schedule, watched.shape)[
        np.searchsorted(watched, tracker.steps)
    ]
    growth = np.array(tracker.curvatures) / (next(iter(tracker.curvatures), 0) or math.inf)
    return response.learning_rate * schedule * at_start * growth
