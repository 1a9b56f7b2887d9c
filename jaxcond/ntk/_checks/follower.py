"""One real run's predictors, advanced beside it, and the gaps between them at every step."""

import dataclasses
import itertools
from typing import Any, final

import numpy as np
from jaxtyping import Float, Int

from ..._device.precision import epsilon
from ..._network.task import Task
from ..._training.loop import Stretch
from ..._training.train import Recorder, log_spaced
from .._dynamics.plan import Plan
from .._predictors.references import REFERENCES
from .outcome import directions
from .output_groups import OutputGroups
from .problem import Problem
from .reference_error import ReferenceFollower
from .results import Comparison
from .rounding import other_gaps
from .scores import scores_of

Rows = Float[np.ndarray, "steps all_rows"]


def as_shown(task: Task, rows: Rows) -> tuple[np.ndarray, np.ndarray | None]:
    """The training outputs and the test outputs, each with an axis of examples."""
    train, test = np.split(rows.reshape(len(rows), -1, *task.shown_shape), [len(task.x)], axis=1)
    return train, None if task.x_test is None else test


@final
class Follower:
    def __init__(self, problem: Problem, plan: Plan):
        self._problem, self._plan, self._groups = problem, plan, OutputGroups.of(problem)
        self._reference = REFERENCES[problem.against]
        self._predictors = self._reference.predictors(
            problem.task, problem.kernels, problem.start, plan
        )
        self._states = {term: each.start() for term, each in self._predictors.items()}
        self._sampled = problem.kernels.sampled and ReferenceFollower(problem, plan, self._groups)
        self._recorder = Recorder(log_spaced(plan.steps))
        self.diverged_at: int | None = None

    def add(self, stretch: Stretch, outputs: Rows) -> None:
        if self.diverged_at is not None:
            return
        movements = []
        for term, predictor in self._predictors.items():
            self._states[term], movement = predictor.step(self._states[term], stretch)
            movements.append(movement)
        real = outputs.astype(np.float64) - self._problem.start.rows[None]
        sizes = self._sizes([*movements, real])
        if self._sampled:
            sizes |= self._sampled.sizes(stretch, movements[0])
        records = {"outputs": outputs, "predicted": movements[0], "sizes": sizes}
        self._recorder.add(stretch.steps, records)
        if not (is_finite := np.isfinite(real).all(axis=1)).all():
            self.diverged_at = int(stretch.steps[np.argmin(is_finite)])

    def _sizes(self, movements: list[Rows]) -> dict[str, np.ndarray]:
        """The budget is the differences along the list, from the prediction to the real run."""
        gaps = dict.fromkeys(self._reference.terms, np.zeros_like(movements[0]))
        with np.errstate(over="ignore", invalid="ignore"):
            for term, pair in zip(self._predictors, itertools.pairwise(movements), strict=True):
                gaps[term] = pair[1] - pair[0]
            gaps["finite_width"] = np.sum([gaps[term] for term in gaps if term != "step_size"], 0)
            gaps |= {"error": movements[-1] - movements[0], "movement": movements[0]}
        sizes = {name: self._groups.norms(gap) for name, gap in gaps.items()}
        return sizes | {"whole": np.hypot.reduce(sizes["movement"][:, 0], axis=1)}

    def stored_outputs(self) -> tuple[Int[np.ndarray, " stored"], Rows]:
        steps, stored = self._recorder.stored()
        return steps, stored["outputs"]

    def comparison(self, *, is_valid: bool) -> Comparison:
        """Unless the predictors `is_valid` for the optimizer, it holds no prediction."""
        problem, start = self._problem, self._problem.start
        found = Comparison(problem.against, output_groups=self._groups.members.shape[1])
        if not is_valid:
            return found
        stored = self._recorder.stored()[1]
        outputs, predicted = stored["outputs"], stored["predicted"] + start.rows[None]
        term, first = next(iter(self._predictors.items()))
        destination = first.destination(self._states[term])
        rounding, derivative_error = other_gaps(
            problem, self._groups, outputs[0], destination, self._plan.steps
        )
        is_squared = self._plan.loss_scale is not None
        train, test = as_shown(problem.task, predicted)
        return dataclasses.replace(
            found,
            predicted=train,
            test_predicted=test,
            predicted_losses=start.losses_at(predicted),
            scores={
                "network": scores_of(problem, outputs[-1].astype(np.float64), is_squared),
                "prediction": scores_of(problem, predicted[-1], is_squared),
            },
            derivative_error=derivative_error,
            directions=directions(start, first.modes, outputs, predicted) if is_squared else None,
            **self._shares(stored["sizes"], self._groups.norms(rounding[None])[0]),
        )

    def _shares(self, sizes: dict[str, np.ndarray], rounding: np.ndarray) -> dict[str, Any]:
        """Gaps over the predicted movement: the worse of the training and the test outputs."""
        start, maxima = self._problem.start, dict(self._recorder.maxima["sizes"])
        movement, whole = maxima.pop("movement"), float(maxima.pop("whole"))
        still = 64 * epsilon(np.float64) * (np.linalg.norm(start.f0) + np.linalg.norm(start.y))
        if whole <= still:
            return {"movement": 0.0}
        # Outputs that do not move take the scale of their training outputs, or else of all those.
        trained = np.where(movement[0] <= still, whole, movement[0])
        scale = np.where(movement <= still, trained, movement)

        def shares(norms: np.ndarray) -> np.ndarray:
            """The worst group's, on the training and on the test outputs."""
            with np.errstate(invalid="ignore"):
                return np.nan_to_num(norms / scale, nan=np.inf, posinf=np.inf).max(axis=-1)

        worst = {name: float(shares(norms).max()) for name, norms in maxima.items()}
        terms, has_tests = self._reference.terms, self._problem.task.x_test is not None
        return {
            "movement": whole,
            "error": worst["error"],
            "test_error": float(shares(maxima["error"])[1]) if has_tests else None,
            "finite_width": worst["finite_width"],
            "sampling_error": worst.get("sampling_error"),
            "width_bias": worst.get("width_bias"),
            "budget": {term: worst[term] for term in terms},
            "gaps": {name: shares(sizes[name]).max(axis=1) for name in ("error", *terms)},
            "rounding": float(shares(rounding).max()),
        }
