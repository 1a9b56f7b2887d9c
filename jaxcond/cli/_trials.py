"""Each result, once inside its conditions and once with one broken on purpose."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
import optax
from jaxtyping import PRNGKeyArray
from scipy.spatial.distance import pdist

from .. import boltzmann, conjoint, deep_linear, mds, nn, ntk, policy, readout, scaling
from .._jaxpr.compiling import ONLY_CALL, repeated
from .._training.overlap import may_use_threads
from .._training.train import Progress
from ..report import Report


class Outcome(NamedTuple):
    """A report, and one number of it as the formula has it and as it was measured."""

    report: Report
    quantity: str
    predicted: float
    measured: float


class Trial(NamedTuple):
    """`broken` is the condition that must be named first, or `None` if the claim must hold."""

    result: str
    setting: str
    broken: str | None
    run: Callable[[bool, int], Outcome]

    def is_expected(self, report: Report) -> bool:
        wanted = ("holds", ()) if self.broken is None else ("breaks", (self.broken,))
        return (report.verdict, report.failed[:1]) == wanted


def _worst(quantity: str, report: Report, predicted: np.ndarray, measured: np.ndarray) -> Outcome:
    """The entry on which the two differ most, or the largest if they all agree."""
    predicted, measured = np.ravel(predicted), np.ravel(measured)
    index = np.argmax(np.abs(predicted - measured) + 1e-6 * np.abs(predicted))
    return Outcome(report, quantity, float(predicted[index]), float(measured[index]))


def _tangent_kernel(inside: bool, seed: int) -> Outcome:
    x, y = ntk.examples.smooth_regression(16)
    parameterization = "ntk" if inside else "mup"
    model = nn.MLP(
        6,
        1,
        16384,
        1,
        activation="erf",
        parameterization=parameterization,
        key=jax.random.key(seed),
    )
    report = ntk.check(model, x, 5 * y, steps=200)
    return _worst("output", report, report.details.predicted, report.details.outputs)


def _standard_mlp(width: int, key: PRNGKeyArray) -> nn.MLP:
    return nn.MLP(scaling.examples.FEATURES, 1, width, 2, parameterization="standard", key=key)


@functools.cache
def _scaled_mlp() -> scaling.Parameterization:
    """Both trials share it, and so its compiled programs."""
    example = scaling.examples.regression(16)[0][0]
    return scaling.parameterize(_standard_mlp, example, base_width=32)


def _width_scaling(inside: bool, seed: int) -> Outcome:
    x, y = scaling.examples.regression(16)
    scaled, adam = _scaled_mlp(), optax.adam(1e-3)
    report = scaling.check(
        scaled.model,
        x,
        y,
        widths=[32, 64, 256],
        optimizer=functools.partial(scaled.optimizer, adam) if inside else adam,
        seeds=8,
        key=jax.random.key(seed),
    )
    exponents = np.array([exponent.value for exponent in report.details.exponents.values()])
    return _worst("exponent", report, np.zeros_like(exponents), exponents)


def _s_curve(inside: bool, seed: int) -> Outcome:
    x, y = deep_linear.examples.hierarchy()
    x = x if inside else 1.3 * x
    model = deep_linear.DeepLinear.aligned(x, y, layers=2, a0=0.005, key=jax.random.key(seed))
    report = deep_linear.check(model, x, y)
    return _worst("mode", report, report.details.predicted, report.details.modes)


def _policy_gradient(inside: bool, seed: int) -> Outcome:
    report = policy.check(
        *policy.examples.not_a_gradient(), gamma_t=inside, key=jax.random.key(seed)
    )
    return _worst("∂J/∂θ", report, report.details.gradient, report.details.samples.mean)


def _projection(inside: bool, seed: int) -> Outcome:
    data = boltzmann.examples.parity(3)
    start = boltzmann.BoltzmannMachine.random(3, scale=0, key=jax.random.key(seed))
    weights = np.array([1, 2, 3, 4])
    model = boltzmann.fit(start, data, weights=weights) if inside else start
    report = boltzmann.check(model, data, weights=weights)
    return _worst("moment", report, report.details.clamped, report.details.free)


def _classical_mds(inside: bool, seed: int) -> Outcome:
    plane = pdist(np.random.default_rng(seed).normal(size=(12, 2)))
    distances = plane if inside else mds.examples.ring_road()[np.triu_indices(12, 1)]
    report = mds.check(distances, kind="distance")
    return _worst("distance", report, distances, pdist(report.details.coordinates))


def _additivity(inside: bool, seed: int) -> Outcome:
    additive = np.exp(np.add.outer(*np.random.default_rng(seed).normal(size=(2, 4))))
    report = conjoint.check(additive if inside else np.array([[1, 2, 6], [3, 4, 7], [5, 8, 9]]))
    return Outcome(report, "share out of order", 0.0, report.error or 0.0)


def _readout(inside: bool, seed: int) -> Outcome:
    response, weights, stimulus = readout.examples.population(seed=seed)
    transform = readout.examples.mixing(seed=seed)
    report = readout.check(
        response, weights, stimulus, transform=transform, new_weights=None if inside else weights
    )
    return _worst("wᵀJ", report, report.details.sensitivity, report.details.new_sensitivity)


TRIALS = (
    Trial("tangent kernel", "width 16384", None, _tangent_kernel),
    Trial("tangent kernel", "the same under muP", "constant_kernel", _tangent_kernel),
    Trial("width scaling", "Adam under muP", None, _width_scaling),
    Trial("width scaling", "one rate for all", "own_updates", _width_scaling),
    Trial("S-curve", "whitened inputs", None, _s_curve),
    Trial("S-curve", "inputs times 1.3", "whitened", _s_curve),
    Trial("policy gradient", "with γ^t", None, _policy_gradient),
    Trial("policy gradient", "without γ^t", "unbiased", _policy_gradient),
    Trial("Boltzmann", "fitted", None, _projection),
    Trial("Boltzmann", "not fitted", "moments_match", _projection),
    Trial("classical MDS", "points in a plane", None, _classical_mds),
    Trial("classical MDS", "a ring road", "euclidean", _classical_mds),
    Trial("additivity", "exp(row + column)", None, _additivity),
    Trial("additivity", "independence only", "double_cancellation", _additivity),
    Trial("readout", "weights carried", None, _readout),
    Trial("readout", "weights kept", "weights_carried", _readout),
)


def run_trials(trials: Sequence[Trial], seed: int, progress: Progress) -> list[Outcome]:
    """The outcomes, in order. The longest trials run on a thread of their own where that helps."""

    @repeated(ONLY_CALL)
    def run(trial: Trial) -> Outcome:
        return trial.run(trial.broken is None, seed)

    # These use neither LAPACK nor callbacks, so no other program can wait for theirs.
    aside = [trial for trial in trials if trial.run is _width_scaling and may_use_threads()]
    outcomes: dict[Trial, Outcome] = {}
    with ThreadPoolExecutor(1) as other:
        begun = {trial: other.submit(run, trial) for trial in aside}
        for trial in sorted(trials, key=lambda trial: trial in begun):
            outcomes[trial] = begun[trial].result() if trial in begun else run(trial)
            progress(len(outcomes), len(trials))
    return [outcomes[trial] for trial in trials]
