"""Sampling an estimator's updates, and the verdict on a user's."""

import dataclasses
from typing import final

import numpy as np
from jaxtyping import PRNGKeyArray

from .._training.train import Progress
from ..probes._samples import (
    Comparison,
    Draws,
    Finding,
    Layout,
    Sampler,
    Survey,
    Target,
    default_chunk,
    judge,
)
from ._estimators import Estimator, SampledUpdate
from ._parts import Update

_CHUNK_STEPS = 2**18
# This many standard errors from a constant, REINFORCE has seen what moves a coordinate.
SEEN = 6


def chunk_size(steps_per_sample: int, parameters: int) -> int:
    return max(1, min(_CHUNK_STEPS // steps_per_sample, default_chunk(parameters)))


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Batches:
    """Seeded batches of episodes, which are the same for every estimator.

    `own` draws one and applies REINFORCE, whose exact mean is `own_mean`.
    """

    own: SampledUpdate
    own_mean: Update
    samples: int
    key: PRNGKeyArray
    tolerance: float
    progress: Progress | None
    up_to_scale: bool = False
    chunk: int | None = None

    def _prepared(self, estimator: Estimator, expected: Update) -> tuple[Sampler, Target]:
        draw = dataclasses.replace(self.own, estimator=estimator)
        layout = Layout.of("∇J", draw.parameters)
        chunk = self.chunk or chunk_size(draw.batch_size * draw.steps, layout.size)
        exact = np.zeros(layout.size) if expected.is_zero else expected.vector
        target = Target(
            layout,
            exact,
            np.dtype(np.float64),
            expected.sizes,
            self.tolerance,
            expected.rounding,
            draw.batch_size,
        )
        return Sampler.of(draw, layout, self.key, self.samples, chunk), target

    def survey(self, estimator: Estimator, expected: Update) -> Survey:
        return Survey.of(*self._prepared(estimator, expected), self.progress)

    def own_survey(self) -> Survey:
        return self.survey(self.own.estimator, self.own_mean)

    def judge(
        self, estimator: Estimator, gradient: Update, level: float
    ) -> tuple[Survey | Comparison, Finding]:
        """A rare event that never came looks like a bias. REINFORCE tells the two apart."""
        if self.up_to_scale:
            return self._judge_direction(estimator, gradient, level)
        survey = self.survey(estimator, gradient)
        finding = judge(survey, level)
        is_open = finding.verdict == "breaks" or survey.is_stuck.any()
        if not (is_open and np.isfinite(finding.error)):
            return survey, finding
        control = self.own_survey()
        if finding.verdict != "breaks":
            is_seen = np.abs(control.whole.scores(survey.whole.mean)) > SEEN
            return survey, judge(survey, level, settled=is_seen)
        return survey, self._unless_atypical(finding, survey, control, level)

    def _judge_direction(
        self, estimator: Estimator, gradient: Update, level: float
    ) -> tuple[Comparison, Finding]:
        sampler, target = self._prepared(estimator, gradient)
        draws = Draws.of(sampler, self.progress)
        comparison = Comparison.of(draws, target, None, up_to_scale=True)
        finding = comparison.judge(level)
        if finding.verdict == "holds" or not draws.is_finite:
            return comparison, finding
        control = self.own_survey()
        is_seen = np.abs(control.whole.scores(draws.whole.mean)) > SEEN
        finding = comparison.judge(level, settled=is_seen & (draws.whole.spread == 0))
        if finding.verdict == "breaks":
            finding = self._unless_atypical(finding, comparison.survey, control, level)
        return comparison, finding

    def _unless_atypical(
        self, finding: Finding, survey: Survey, control: Survey, level: float
    ) -> Finding:
        along = offset = survey.gaps.offset
        if finding.coordinate is not None:
            along = offset * (np.arange(offset.size) == finding.coordinate)
        if min(control.p_values) <= level and along @ control.gaps.offset >= along @ offset / 2:
            reason = (
                f"{finding.reason} But REINFORCE, which is unbiased, is off in the same way on "
                "these episodes, so they are not typical. Raise `episodes`."
            )
            finding = Finding("undecided", reason, finding.error, needed=4 * self.samples)
        return finding
