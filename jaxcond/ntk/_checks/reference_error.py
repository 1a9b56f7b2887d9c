"""How far a sampled kernel's prediction may be from that of the kernel which it estimates."""

from collections.abc import Sequence
from typing import final

import numpy as np

from ..._stats.estimate import student_quantile
from ..._training.loop import Stretch
from .._dynamics.plan import Plan
from .._dynamics.sampled import GROUPS
from .._predictors.base import Movement
from .._predictors.references import prediction_under
from .output_groups import OutputGroups
from .problem import Problem
from .results import CheckDetails


@final
class ReferenceFollower:
    """Predicts the run again under each group's mean kernel, and under the narrower networks'."""

    def __init__(self, problem: Problem, plan: Plan, groups: OutputGroups):
        sampled = problem.kernels.sampled
        assert sampled is not None
        kernels = [*sampled.group_means, *([sampled.narrower] if sampled.narrower else [])]
        self._predictors = [prediction_under(each, problem.start, plan) for each in kernels]
        self._states = [each.start() for each in self._predictors]
        self._groups, self._bias_share = groups, sampled.bias_share

    def sizes(self, stretch: Stretch, predicted: Movement) -> dict[str, np.ndarray]:
        """Advances by a stretch, and gives the standard error and the bias of `predicted`."""
        gaps = []
        with np.errstate(over="ignore", invalid="ignore"):
            for index, predictor in enumerate(self._predictors):
                self._states[index], movement = predictor.step(self._states[index], stretch)
                gaps.append(self._groups.norms(movement - predicted))
        of_groups, of_narrower = np.array(gaps[:GROUPS]), gaps[GROUPS:]
        return {
            "sampling_error": np.hypot.reduce(of_groups) / np.sqrt(GROUPS * (GROUPS - 1)),
            "width_bias": self._bias_share * sum(of_narrower, np.zeros_like(gaps[0])),
        }


def reference_error(run: CheckDetails) -> float | None:
    """The standard error and the bias together, or `None` unless the reference was sampled."""
    return None if run.sampling_error is None else run.sampling_error + run.width_bias


def reference_margins(runs: Sequence[CheckDetails], level: float) -> tuple[float, float]:
    """How far the reference may shift these runs' errors: by sampling, at `level`, and by bias.

    The runs share their reference, so more seeds lessen neither. Both are 0 for an exact one.
    """
    sampling, bias = np.mean([[run.sampling_error or 0, run.width_bias or 0] for run in runs], 0)
    return student_quantile(level, GROUPS - 1) * float(sampling), float(bias)
