import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxcond import InputError, Report, ntk, scaling
from jaxcond._network.task import TaskOptions
from jaxcond._training.networks import Networks
from jaxcond.scaling._transfer import report_on
from jaxcond.scaling._transfer_runs import RateCurve, RateGrid

X, Y = scaling.examples.regression(8)
WIDTHS, RATES, STEPS = [2, 4, 16], [0.001, 0.01, 30.0], 5


def make_model(width, key):
    weights = np.random.default_rng(width).normal(size=(9, width)).astype(np.float32) / 4
    return {"weights": weights + jax.random.normal(key) / 10}


def apply(model, example):
    return (jnp.tanh(example @ model["weights"][:8]) @ model["weights"][8])[None]


def momentum(rate, width):
    return optax.sgd(rate / width, 0.5)


def transfer(**changes):
    options = {"widths": WIDTHS, "rates": RATES, "optimizer": momentum, "steps": STEPS, "seeds": 2}
    return scaling.transfer(make_model, X, Y, apply=apply, **options | changes)


@jax.jit
@jax.value_and_grad
def loss_and_gradient(weights, x, y):
    return jnp.sum((jnp.tanh(x @ weights[:8]) @ weights[8] - y[:, 0]) ** 2) / 2


def plain_loop(width, seed, rate, x=X, y=Y):
    networks = Networks(make_model, X, Y, TaskOptions(apply=apply), jax.random.key(0))
    weights, velocity = np.asarray(networks.task(width, seed).network.parameters["weights"]), 0
    for _ in range(STEPS):
        velocity = 0.5 * velocity + np.asarray(loss_and_gradient(weights, X, Y)[1])
        weights = weights - rate / width * velocity
    return float(loss_and_gradient(weights, x, y)[0])


@pytest.fixture(scope="module")
def report():
    return transfer()


def test_losses_are_those_of_a_plain_loop(report):
    plain = [[[plain_loop(w, seed, r) for r in RATES[:2]] for seed in range(2)] for w in WIDTHS]
    np.testing.assert_allclose(report.details.losses[..., :2], plain, rtol=1e-4)
    assert np.isinf(report.details.losses[..., 2]).all()
    assert report.details.best_rates.tolist() == [0.01] * 3
    assert not any("compiled" in note for note in report.notes)


def test_report_is_saved_and_drawn(report, tmp_path):
    report.save(tmp_path / "report.json")
    assert Report.load(tmp_path / "report.json").details["best_rates"] == [0.01] * 3
    assert len(report.plot().axes[0].lines) == 2 * len(WIDTHS)


@pytest.mark.slow
def test_optimizer_may_need_a_number_and_rates_may_be_judged_on_test_examples():
    x, y = scaling.examples.regression(8, seed=1)
    found = transfer(optimizer=lambda r, w: momentum(float(r), w), x_test=x, y_test=y, seeds=1)
    plain = [plain_loop(width, 0, RATES[1], x, y) for width in WIDTHS]
    np.testing.assert_allclose(found.details.losses[:, 0, 1], plain, rtol=1e-4)
    assert "compiled separately" in found.notes[0]


@pytest.mark.slow
def test_more_rates_and_seeds_trace_nothing_more():
    def traces(**changes):
        widths = []
        transfer(optimizer=lambda r, w: widths.append(w) or momentum(r, w), **changes)
        return len(widths)

    assert traces(seeds=1) == traces(rates=[*RATES, 0.1, 0.2])


@pytest.mark.slow
def test_directory_goes_on_and_refuses_other_runs(report, tmp_path, monkeypatch):
    transfer(directory=tmp_path, seeds=1, rates=[0.001, 0.002, 30.0])
    trained, train = [], RateGrid._train
    monkeypatch.setattr(RateGrid, "_train", lambda *args: trained.extend(args[1]) or train(*args))
    resumed = transfer(directory=tmp_path)
    np.testing.assert_allclose(resumed.details.losses, report.details.losses, rtol=1e-5)
    # One new rate for the first seed, and all three for the second.
    assert len(trained) == len(WIDTHS) * (1 + 3)
    with pytest.raises(InputError, match="another model, loss or optimizer"):
        transfer(directory=tmp_path, optimizer=lambda rate, width: optax.sgd(5 * rate))
    with pytest.raises(InputError, match="holds a sweep with"):
        ntk.sweep(
            make_model,
            X,
            Y,
            widths=WIDTHS,
            steps=STEPS,
            seeds=2,
            against="linearized",
            apply=apply,
            directory=tmp_path,
        )
    settings = json.loads((tmp_path / "sweep.json").read_text())
    del settings["kind"]
    (tmp_path / "sweep.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match="another kind of runs"):
        transfer(directory=tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rates": [0.1, 0.1, 1]}, "at least three different rates"),
        ({"rates": [0, 0.1, 1]}, "`rates`"),
        ({"widths": [2, 4]}, "at least three different widths"),
        ({"optimizer": optax.adam}, "function of the rate and the width"),
        ({"optimizer": optax.adam(0.1)}, "function of the rate and the width"),
        ({"optimizer": lambda rate: optax.adam(rate)}, "function of the rate and the width"),
        ({"optimizer": lambda rate, width: rate}, "must be an optax optimizer"),
        ({"x_test": X}, "needs `y_test`"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(InputError, match=message):
        transfer(**changes)


# The logarithm of a loss that starts at 1, against that of the rate over the best one.
def bell(distance):
    return -3 * np.exp(-(distance**2) / 4)


def broad(distance):
    return -2 * np.exp(-(distance**2) / 18)


def cliff(distance):
    return np.where(distance < 0, -3 * np.exp(distance / 2), np.inf)


def judged(shape, exponent=0.0, *, factor=2.0, best=1.2, noise=0.03, draw=0):
    widths, reach = [32, 64, 128, 256], round(4 / np.log(factor))
    rates = (factor ** np.arange(-reach, reach + 1)).tolist()
    generator = np.random.default_rng(draw)

    def curve(width, seed):
        heights = shape(np.log(rates) - np.log(best * (width / 90) ** exponent))
        losses = np.exp(heights + noise * generator.normal(size=len(rates)))
        return RateCurve((width, seed), 1.0, dict(zip(rates, losses, strict=True)), "float32")

    curves = [[curve(width, seed) for seed in range(3)] for width in widths]
    return report_on(widths, rates, curves, 1 / 3, 0.05)


@pytest.mark.parametrize("factor", [2.0, 4.0])
@pytest.mark.parametrize("shape", [bell, broad, cliff])
def test_only_a_rate_that_stays_holds_wherever_the_grid_falls(shape, factor):
    for draw, best in enumerate(np.geomspace(0.55, 1.9, 6)):
        options = {"factor": factor, "best": best, "draw": draw}
        assert judged(shape, **options).verdict == "holds"
        for exponent in (-1, -0.5, -0.35, -0.3, 0.5):
            assert judged(shape, exponent, **options).verdict != "holds"


def test_best_rate_may_wobble_in_a_broad_minimum():
    found = judged(broad, best=2**0.5)
    assert set(found.details.best_rates) == {1, 2} and found.verdict == "holds"


def test_minimum_that_moves_inside_a_still_valley_does_not_hold():
    offsets = np.log(2.0) * np.arange(-6, 7)

    def tilted(distance):
        return np.maximum(bell(offsets), -1.5) - 0.2 * np.exp(-2 * distance**2)

    assert judged(tilted, 0, noise=0.002).verdict == "holds"
    assert judged(tilted, -0.5, noise=0.002).verdict != "holds"


def test_sharp_minimum_that_tips_over_to_the_next_rate_does_not_break():
    found = judged(cliff, -0.05, factor=4.0, best=1.0)
    assert found.details.best_rates.tolist() == [1, 1, 0.25, 0.25]
    assert found.verdict == "undecided"


def test_drift_has_its_exponent_and_its_cost():
    found = judged(bell, -2 / 3, best=2 * (90 / 32) ** (-2 / 3), noise=0)
    assert (found.verdict, found.failed) == ("breaks", ("rate_stays",))
    assert found.details.exponent.value == pytest.approx(-2 / 3, abs=0.02)
    assert found.details.loss_given_up == pytest.approx(np.exp(bell(np.log(4))) - np.exp(-3))


def test_drift_beyond_doubt_breaks_at_the_edge():
    found = judged(bell, -2, best=1 / 16)
    assert found.verdict == "breaks" and "inside_grid" in found.failed


@pytest.mark.parametrize(
    ("shape", "options", "condition", "advice"),
    [
        (bell, {"best": 150}, "inside_grid", "above 64"),
        (bell, {"best": 1 / 150}, "inside_grid", "below 0.0156"),
        (bell, {"factor": 10.0}, "fine_grid", "Add rates"),
        (lambda d: np.maximum(broad(d), -1), {"noise": 0.001}, "clear_minimum", "too flat"),
        (lambda d: bell(d) / 1000, {"noise": 0}, "learns", "No rate lowered"),
        (lambda d: d + np.inf, {}, "learns", "diverged at every rate"),
    ],
)
def test_undecided_says_what_to_change(shape, options, condition, advice):
    found = judged(shape, **options)
    assert (found.verdict, found.failed) == ("undecided", (condition,))
    assert advice in found.reason


def test_noise_alone_decides_nothing():
    verdicts = {judged(lambda d: 0 * d - 1, draw=draw).verdict for draw in range(30)}
    assert verdicts == {"undecided"}
