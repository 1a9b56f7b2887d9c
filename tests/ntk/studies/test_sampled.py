import functools
import json

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import linalg

from jaxcond import Estimate, InputError, Report, nn, ntk
from jaxcond._network.task import TaskOptions
from jaxcond._training.networks import Networks
from jaxcond.ntk._dynamics import sampled
from jaxcond.ntk._studies.attention import FixedHeads
from jaxcond.ntk._studies.has_limit import KernelScatter
from jaxcond.ntk._studies.seeds import judge_seeds

RNG = np.random.default_rng(0)
X, X_TEST, Y = RNG.normal(size=(5, 3)), RNG.normal(size=(2, 3)), RNG.normal(size=(5, 2))
RATE, STEPS = 0.02, 30
OPTIONS = {"x": X, "y": Y, "x_test": X_TEST, "optimizer": optax.sgd(RATE), "steps": STEPS}


def normal(key, *shapes):
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    return [rng.normal(size=shape).astype("f4") for shape in shapes]


class Features(eqx.Module):
    """Two readouts of ReLUs, the second twice as loud. `sort` has no infinite-width rule."""

    readout: jax.Array
    hidden: jax.Array
    power: float = eqx.field(static=True)

    def __call__(self, x):
        features = jnp.sort(jax.nn.relu(jax.lax.stop_gradient(self.hidden) @ x))
        return jnp.array([1.0, 2.0]) * (self.readout @ features) / len(features) ** self.power


def features(width, key, power=0.5):
    return Features(np.zeros((2, width), "f4"), *normal(key, (width, 3)), power)


def kernel_by_hand(model):
    values = np.sort(np.maximum(np.vstack([X, X_TEST]) @ model.hidden.T, 0), axis=1)
    return np.kron(values @ values[:5].T / values.shape[1] ** (2 * model.power), np.diag([1, 4]))


def flow(kernel):
    """The training and the test outputs at the end, from f(0) = 0."""
    train = kernel[:10]
    learned = Y.ravel() - linalg.expm(-RATE * STEPS * train) @ Y.ravel()
    return kernel @ np.linalg.solve(train, learned)


@pytest.fixture(scope="module")
def swept():
    made = []

    def recorded(width, key):
        model = features(width, key)
        made.append((width, tuple(jax.random.key_data(key).tolist()), model))
        return model

    return ntk.sweep(recorded, widths=[16, 64], seeds=6, **OPTIONS), made


def test_auto_predicts_from_the_mean_kernel_of_wider_networks_that_are_not_run(swept):
    report, made = swept
    run = report.details.example
    assert (run.against, run.sampled_width, run.kernel_grows) == ("sampled", 256, False)
    assert list(report.details.budget) == ["initial_kernel", "step_size", "kernel_drift"]
    networks = Networks(features, X, Y, TaskOptions(), jax.random.key(0))
    judged = [networks.task(64, seed).network.model().hidden for seed in range(6)]
    distinct = {(width, key): model for width, key, model in made}
    others = [
        model
        for (width, _), model in distinct.items()
        if width == 64 and not any(np.array_equal(model.hidden, each) for each in judged)
    ]
    assert len(others) >= 32
    # The first network of a width is made only to count its parameters.
    wide = [model for (width, _), model in distinct.items() if width == 256][1:]
    assert len(wide) == run.sampled_networks
    wanted = flow(np.mean([kernel_by_hand(model) for model in wide], axis=0))
    found = np.concatenate([run.predicted[-1], run.test_predicted[-1]]).ravel()
    np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-6)
    assert report.conditions["has_limit"].holds is True
    assert report.details.scatter.exponent.value == pytest.approx(-0.5, abs=0.15)


def test_the_references_stated_error_is_its_distance_from_a_far_better_one(swept):
    run, keys = swept[0].details.example, jax.random.split(jax.random.key(5), 50)
    truth = flow(np.mean([kernel_by_hand(features(20_000, key)) for key in keys], axis=0))
    missed = np.linalg.norm(run.predicted[-1].ravel() - truth[:10]) / run.movement
    stated = swept[0].details.reference_errors[-1, 0]
    assert stated == run.sampling_error + run.width_bias
    assert missed < 3 * stated and stated < swept[0].error / 2


def test_the_report_shows_the_references_error_and_saves(swept, tmp_path):
    report = swept[0]
    assert "reference's own error" in str(report) and "fresh networks of width 256" in str(report)
    report.save(tmp_path / "sweep.json")
    loaded = Report.load(tmp_path / "sweep.json")
    np.testing.assert_array_equal(
        loaded.details["reference_errors"], report.details.reference_errors
    )


@pytest.mark.parametrize(
    ("error", "sampling_error", "width_bias", "verdict"),
    [
        (0.03, 0.001, 0.001, "holds"),
        (0.03, 0.01, 0.0, "undecided"),
        (0.03, 0.0, 0.03, "undecided"),
        (0.001, np.inf, 0.0, "undecided"),
        (0.001, 0.0, np.nan, "undecided"),
        (0.2, 0.01, 0.01, "breaks"),
        (0.2, 0.06, 0.0, "undecided"),
        (0.2, 0.0, 0.2, "undecided"),
        (np.inf, np.inf, np.inf, "undecided"),
    ],
)
def test_a_noisy_reference_decides_nothing_however_many_seeds(
    swept, error, sampling_error, width_bias, verdict
):
    changes = {"error": error, "sampling_error": sampling_error, "width_bias": width_bias}
    runs = [swept[0].details.example.replace(**changes)] * 50
    assert judge_seeds(runs, 0.05, 0.01)[0] == verdict


def test_a_growing_kernel_is_sampled_at_the_runs_own_width():
    stock = functools.partial(features, power=0.0)
    options = OPTIONS | {"optimizer": None}
    report = ntk.sweep(stock, widths=[64], seeds=4, against="sampled", **options)
    run = report.details.example
    assert (run.sampled_width, run.kernel_grows, run.width_bias) == (64, True, 0)
    assert run.kernel_ratio == pytest.approx(1, abs=0.5) and report.error < 0.3


@pytest.mark.parametrize(
    ("size", "width"),
    [(lambda w: 1 + 30 / w, 256), (lambda w: 1 - 20 / w, 256), (lambda w: 1 + w / 400, 64)],
    ids=["a limit from above", "a limit from below", "slow growth"],
)
def test_a_large_bias_is_not_taken_for_growth(size, width):
    def make_model(width, key):
        return np.zeros((2, 3), "f4"), np.asarray(size(width) ** 0.5, "f4")

    options = TaskOptions(trainable=(True, False), apply=gained)
    sampler = sampled.Sampler(Networks(make_model, X, Y, options, jax.random.key(0)), 64)
    reference = sampler.reference(64)
    assert reference.width == width
    if reference.narrower:
        bias = reference.bias_share * (reference.narrower.top - reference.mean.top)
        assert reference.mean.top - bias == pytest.approx(np.linalg.norm(X, 2) ** 2, rel=1e-5)


def gained(model, x):
    return model[1] * (model[0] @ x)


@pytest.mark.slow
def test_a_kernel_that_stays_random_has_no_limit_and_no_width_is_named():
    def with_random_gain(width, key):
        model, (gain,) = features(width, key), normal(key, ())
        return Features(model.readout, model.hidden * np.exp(0.4 * gain), 0.5)

    report = ntk.sweep(with_random_gain, widths=[16, 64], seeds=12, **OPTIONS)
    assert (report.verdict, report.failed[0]) == ("breaks", "has_limit")
    message = report.conditions["has_limit"].message
    assert "no deterministic limit" in message and "attention" not in message
    assert report.details.width_for(0.9) is None and "names no width" in report.reason
    assert report.details.width_needed is report.details.width_for_nine_in_ten is None


FALLS, UNCLEAR, STAYS = (Estimate(p, p - 0.1, p + 0.1) for p in (-0.5, -0.3, -0.1))


@pytest.mark.parametrize(
    ("exponent", "attention", "holds"),
    [
        (FALLS, None, True),
        (UNCLEAR, None, None),
        (STAYS, None, False),
        (FALLS, FixedHeads(STAYS, 0.3, STAYS), False),
        (FALLS, FixedHeads(STAYS, 0.3, UNCLEAR), None),
        (FALLS, FixedHeads(STAYS, 0.01, FALLS), True),
        (FALLS, FixedHeads(FALLS, 0.3, STAYS), True),
    ],
)
def test_has_limit_decides_only_beyond_its_interval(exponent, attention, holds):
    assert KernelScatter((64, 1024), (0.7, 0.3), exponent, attention).has_limit is holds


def test_a_scatter_near_its_cap_shows_no_floor():
    assert KernelScatter((16, 256), (1.7, 1.3), STAYS, None).has_limit is None


@pytest.mark.slow
def test_a_directory_resumes_with_more_widths_to_the_fresh_result(swept, tmp_path):
    ntk.sweep(features, widths=[16], seeds=2, directory=tmp_path, **OPTIONS)
    stored = (tmp_path / "run-16-1.json").read_bytes()
    resumed = ntk.sweep(features, widths=[16, 64], seeds=6, directory=tmp_path, **OPTIONS)
    assert resumed.to_json() == swept[0].to_json()
    assert (tmp_path / "run-16-1.json").read_bytes() == stored
    with pytest.raises(InputError, match="against"):
        ntk.sweep(
            features, widths=[16], seeds=2, directory=tmp_path, against="linearized", **OPTIONS
        )


def test_a_directory_that_auto_began_against_the_linearisation_goes_on_so(tmp_path):
    sweep = functools.partial(ntk.sweep, features, widths=[16], directory=tmp_path, **OPTIONS)
    first = sweep(seeds=2, against="linearized")
    with pytest.raises(InputError, match="against"):
        sweep(seeds=2)
    # As `"auto"` stored them before there was a sampled kernel.
    for path in tmp_path.glob("run-*"):
        run = json.loads(path.read_text()) | {"no_rule": "It has no rule."}
        kept = {name: run[name] for name in run if not name.startswith(("sampl", "width_bias"))}
        path.write_text(json.dumps(kept))
    for seeds in (3, 4):
        report = sweep(seeds=seeds)
        assert report.details.errors[0, :2].tolist() == first.details.errors[0].tolist()
        assert list(report.details.budget) == ["kernel_drift"]
        assert "A new directory" in " ".join(report.notes)


@pytest.mark.slow
def test_other_optimizers():
    def sweep(optimizer, **more):
        return ntk.sweep(
            features, widths=[16], seeds=2, **OPTIONS | {"optimizer": optimizer}, **more
        )

    momentum = sweep(optax.sgd(RATE, 0.5)).details
    assert momentum.example.against == "sampled" and not momentum.budget["step_size"].any()
    assert 0 < momentum.reference_errors.max() < momentum.errors.min()
    for optimizer in (optax.adam(0.01), optax.chain(optax.clip(0.1), optax.sgd(RATE))):
        assert sweep(optimizer).details.example.against == "linearized"
        with pytest.raises(InputError, match="no kernel formula"):
            sweep(optimizer, against="sampled")


def test_where_nothing_can_be_sampled():
    def narrow_only(width, key):
        return features({16: 16}[width], key)

    report = ntk.sweep(narrow_only, widths=[16], seeds=2, **OPTIONS)
    assert report.details.example.against == "linearized" and "KeyError" in report.notes[0]
    with pytest.raises(InputError, match="needs networks of width"):
        ntk.sweep(narrow_only, widths=[16], seeds=2, against="sampled", **OPTIONS)
    with pytest.raises(InputError, match=r"ntk\.sweep"):
        ntk.check(features(16, jax.random.key(0)), X, Y, against="sampled")


@pytest.mark.slow
def test_a_kernel_too_large_to_diagonalise_gives_the_same_result(swept, monkeypatch):
    monkeypatch.setattr(sampled, "DENSE_ROWS", 4)
    found = ntk.sweep(features, widths=[16], seeds=6, **OPTIONS).details
    np.testing.assert_allclose(found.errors[0], swept[0].details.errors[0], rtol=1e-4)
    np.testing.assert_allclose(
        found.reference_errors[0], swept[0].details.reference_errors[0], rtol=1e-4
    )


@pytest.mark.slow
def test_it_agrees_with_the_infinite_width_kernel_within_its_stated_error():
    def mlp(width, key):
        return nn.MLP(3, 2, width, 2, key=key)

    exact, estimated = (
        ntk.sweep(mlp, widths=[64], seeds=4, against=against, **OPTIONS).details
        for against in ("infinite_width", "sampled")
    )
    assert np.all(np.abs(estimated.errors - exact.errors) < 3 * estimated.reference_errors)
    assert np.all(estimated.reference_errors < exact.errors / 2)


def two_layers(weights, x):
    return weights[1] @ jax.nn.relu(weights[0] @ x) / weights[1].shape[1] ** 0.5


@pytest.mark.slow
def test_each_seed_is_compared_with_the_limit_of_its_own_measured_law():
    def make_model(width, key):
        first, second, gain = normal(key, (width, 3), (2, width), ())
        return first * np.exp(0.3 * gain), second

    options = OPTIONS | {"apply": two_layers, "against": "infinite_width"}
    found = ntk.sweep(make_model, widths=[64], seeds=3, **options).details.errors[0]
    networks = Networks(make_model, X, Y, TaskOptions(apply=two_layers), jax.random.key(0))
    models = [networks.task(64, seed).network.model() for seed in range(3)]
    np.testing.assert_allclose(found, [ntk.check(each, **options).error for each in models], 1e-5)


class Attention(eqx.Module):
    weights: list
    heads: int = eqx.field(static=True)
    power: float = eqx.field(static=True)

    def __call__(self, x):
        embedding, *projections, readout = self.weights
        h, width = embedding[x], len(readout)
        q, k, v = ((h @ w / width**0.5).reshape(len(x), self.heads, -1) for w in projections)
        logits = jnp.einsum("shd,thd->hst", q, k) / q.shape[-1] ** self.power
        mixed = jnp.einsum("hst,thd->shd", jax.nn.softmax(logits), v)
        return mixed.mean(axis=0).ravel() @ readout / width**0.5


def attention(width, key, heads=lambda width: 2, power=0.5):
    shapes = [(6, width), *[(width, width)] * 3, (width,)]
    return Attention(normal(key, *shapes), heads(width), power)


TOKENS, TARGETS = RNG.integers(6, size=(6, 4)), RNG.normal(size=6)
WITH_LIMIT = {"logits over d": {"power": 1.0}, "heads of one size": {"heads": lambda w: w // 8}}


@pytest.mark.parametrize("change", [{}, *WITH_LIMIT.values()], ids=["two heads", *WITH_LIMIT])
def test_attention_is_named_only_where_it_stays_random(change):
    make = functools.partial(attention, **change)
    networks = Networks(make, TOKENS, TARGETS, TaskOptions(), jax.random.key(0))
    scatter = KernelScatter((16, 128), (0.3, 0.1), FALLS, FixedHeads.measure(networks, 16, 128))
    assert scatter.has_limit is bool(change)
    assert ("attention" in scatter.condition().message) == (not change)


@pytest.mark.slow
@pytest.mark.parametrize("change", [{}, *WITH_LIMIT.values()], ids=["two heads", *WITH_LIMIT])
def test_a_transformer_is_told_whether_it_has_a_limit(change):
    make = functools.partial(attention, **change)
    report = ntk.sweep(make, TOKENS, TARGETS, widths=[32, 64], seeds=4, against="sampled", steps=30)
    condition = report.conditions["has_limit"]
    assert condition.holds is bool(change)
    assert ("Logits over d, or heads of a fixed size" in condition.message) == (not change)


def test_narrow_networks_are_sampled_too_if_the_widest_has_no_rule(tmp_path):
    def bottleneck(width, key):
        sizes, keys = [(3, width), (width, 2), (2, 1)], jax.random.split(key, 3)
        return eqx.nn.Sequential([nn.Dense(*n, key=k) for n, k in zip(sizes, keys, strict=True)])

    x, y = ntk.examples.smooth_regression(6, 3)
    ntk.sweep(bottleneck, x, y, widths=[8, 32], seeds=1, steps=3, directory=tmp_path)
    used = [json.loads(path.read_text())["against"] for path in tmp_path.glob("run-*.json")]
    assert used == ["sampled", "sampled"]
