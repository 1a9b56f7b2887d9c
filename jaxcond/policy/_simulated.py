"""The verdict on a simulator, where ∇J is itself sampled."""

import dataclasses
import math
from collections.abc import Callable
from typing import final

import jax
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from .._device.precision import on_device
from .._network.parameters import join_parameters
from .._stats.norms import cosine
from .._training.train import Progress
from ..probes import UnbiasedDetails
from ..probes._samples import Comparison, Draws, Finding, Layout, Sampler
from ..report import Condition
from ._conditions import Judgement, ascends_by_samples, conservative
from ._diagnosis import CUT, NO_GAMMA_T
from ._estimators import SampledUpdate
from ._reference import Reference, mean_returns
from ._results import CheckDetails
from ._sampled import SEEN, chunk_size
from ._simulator import Simulator


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Simulation:
    """`samples` updates from `draw`, and as many of the reference on other episodes."""

    simulator: Simulator
    draw: SampledUpdate
    samples: int
    key: PRNGKeyArray
    tolerance: float
    up_to_scale: bool
    progress: Progress | None
    chunk: int | None = None

    def _draws(self, function: Callable[[PRNGKeyArray], PyTree], stream: int) -> Draws:
        layout = Layout.of("∇J", self.draw.parameters)
        steps = self.draw.batch_size * max(self.simulator.horizon, self.draw.steps)
        chunk = self.chunk or chunk_size(steps, layout.size)
        key = jax.random.fold_in(self.key, stream)
        return Draws.of(Sampler.of(function, layout, key, self.samples, chunk), self.progress)

    def baseline(self, steps: int) -> jax.Array:
        policy = join_parameters(self.draw.parameters, self.draw.rest)
        return mean_returns(self.simulator, policy, steps, jax.random.fold_in(self.key, 2))

    def reference(self, gamma_t: bool, steps: int) -> Draws:
        draw, baseline = self.draw, self.baseline(steps)
        parts = on_device(self.simulator), draw.parameters, draw.rest
        return self._draws(Reference(*parts, baseline, np.bool_(gamma_t), draw.batch_size), 1)

    def compare(self, draws: Draws, reference: Draws, up_to_scale: bool) -> Comparison:
        target = reference.as_target(self.tolerance, self.draw.batch_size)
        return Comparison.of(draws, target, reference, up_to_scale=up_to_scale)

    def judge(self, level: float) -> tuple[Comparison, Finding]:
        draws, reference = self._draws(self.draw, 0), self.reference(True, self.simulator.horizon)
        comparison = self.compare(draws, reference, self.up_to_scale)
        # Where the reference saw plenty happen, an estimator that never moved was not unlucky.
        with np.errstate(all="ignore"):
            is_seen = np.abs(reference.whole.scores(draws.whole.mean)) > SEEN
        return comparison, comparison.judge(level, settled=is_seen & (draws.whole.spread == 0))

    def cause(self, broken: Comparison) -> tuple[str | None, str]:
        """A name and a sentence. Each candidate is sampled, and named only if it fits."""
        assert broken.reference is not None
        horizon = self.simulator.horizon
        steps, candidates = min(self.draw.steps, horizon), []
        if steps < horizon:
            candidates.append(("cut", CUT, True))
        if self.simulator.discount < 1:
            candidates.append(("no_gamma_t", NO_GAMMA_T, False))
        for name, sentence, gamma_t in candidates:
            reference = self.reference(gamma_t, steps)
            if self.compare(broken.draws, reference, self.up_to_scale).explains(broken):
                return name, sentence
        if not self.up_to_scale:
            scaled = self.compare(broken.draws, broken.reference, True)
            if scaled.multiple is not None and scaled.explains(broken):
                return "multiple", f"It is about {scaled.multiple.value:.3g} times ∇J."
        return None, "The cause is not known."

    def conclude(self, comparison: Comparison, finding: Finding, level: float) -> Judgement:
        cause, sentence = None, ""
        if finding.verdict == "breaks" and math.isfinite(finding.error):
            cause, sentence = self.cause(comparison)
        samples, gradient = (
            UnbiasedDetails.of_comparison(comparison),
            comparison.survey.target.exact,
        )
        angle = cosine(samples.mean, gradient)
        details = CheckDetails(
            float(self.baseline(self.simulator.horizon)[0]),
            gradient,
            samples.mean,
            relative_bias=finding.error,
            cosine=angle,
            steps=self.draw.steps,
            cause=cause,
            samples=samples,
            multiple=samples.multiple,
        )
        remedy = f"The update is biased. {sentence or finding.reason}"
        conditions = {
            "unbiased": finding.as_condition(self.tolerance, remedy),
            "conservative": conservative(None, False),
            "ascends": ascends_by_samples(samples, angle, level),
            "horizon": self._horizon(cause),
        }
        return finding.verdict, f"{finding.reason} {sentence}".strip(), details, conditions

    def _horizon(self, cause: str | None) -> Condition:
        steps, horizon = self.draw.steps, self.simulator.horizon
        if steps >= horizon:
            return Condition(True, 0.0, self.tolerance, "assumption", "No episode is cut.")
        message = f"Episodes are cut at {steps} of their {horizon} steps."
        if cause == "cut":
            return Condition(False, None, None, "assumption", f"{message} {CUT}")
        return Condition.undecided(f"{message} What that changes is not known on its own.")
