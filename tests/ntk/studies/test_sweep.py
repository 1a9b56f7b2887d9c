import functools

import equinox as eqx
import jax
import numpy as np
import optax
import pytest

from jaxcond import Estimate, InputError, Report, nn, ntk
from jaxcond._network.task import TaskOptions
from jaxcond._training.networks import Networks
from jaxcond.ntk._checks.problem import Problem
from jaxcond.ntk._checks.run import run_together
from jaxcond.ntk._studies.forecast import Forecast
from jaxcond.ntk._studies.seeds import judge_seeds

X, Y = ntk.examples.smooth_regression(12, 4)
WIDTHS = [64, 512, 4096]
OPTIMIZER = optax.sgd(4e-3)


def shallow(width, key, **options):
    return nn.MLP(4, 1, width, 1, activation="erf", key=key, **options)


@pytest.fixture(scope="module")
def lazy():
    return ntk.sweep(shallow, X, Y, widths=WIDTHS, seeds=24, optimizer=OPTIMIZER, steps=200)


def test_terms_fall_with_the_exponents_of_the_theory(lazy):
    for name, exponent in {"initial_kernel": -0.5, "kernel_drift": -1, "step_size": 0}.items():
        assert lazy.details.slopes[name].value == pytest.approx(exponent, abs=0.12)
    assert lazy.details.errors.shape == (3, 24)
    assert lazy.error == pytest.approx(np.exp(np.log(lazy.details.errors[-1]).mean()))
    lazy.assert_holds()


@pytest.mark.slow
def test_the_forecast_meets_a_width_that_was_not_run(lazy):
    far = ntk.sweep(shallow, X, Y, widths=[16384], seeds=24, optimizer=OPTIMIZER, steps=200)
    forecast = lazy.details.error_at(16384)
    measured = Estimate.mean_of(np.log(far.details.errors[0])).exp()
    assert forecast.low < measured.high and measured.low < forecast.high < 1.5 * forecast.low
    with pytest.raises(InputError, match="two or more"):
        far.details.error_at(64)


def test_width_for_inverts_error_at_until_the_step_size_floor(lazy):
    needed = lazy.details.width_for(0.02)
    assert needed.low < needed.value < needed.high
    assert lazy.details.error_at(needed.value).value == pytest.approx(0.02)
    floor = np.exp(np.log(lazy.details.budget["step_size"]).mean())
    assert lazy.details.error_at(1e12).value == pytest.approx(floor, rel=0.01)
    assert lazy.details.width_for(0.9 * floor) is None


def test_the_report_saves_with_its_plots(lazy, tmp_path):
    lazy.save(tmp_path / "sweep.html")
    loaded = Report.load(tmp_path / "sweep.html")
    assert len(loaded.images) == 7
    np.testing.assert_array_equal(loaded.details["errors"], lazy.details.errors)


@pytest.mark.slow
def test_under_mup_the_drift_stays_and_no_width_is_enough():
    mup = functools.partial(shallow, parameterization="mup")
    report = ntk.sweep(mup, X, 5 * Y, widths=WIDTHS, seeds=4)
    assert abs(report.details.slopes["kernel_drift"].value) < 0.1
    assert (report.verdict, report.failed[0]) == ("breaks", "constant_kernel")
    assert report.details.width_for(0.05) is None and "no width is enough" in report.reason


def test_more_seeds_compile_nothing_and_keep_the_earlier_runs(compilations):
    few = ntk.sweep(shallow, X, Y, widths=[64, 256], seeds=1)
    assert sum("_advance" in name for name in compilations) <= 2
    compilations.clear()
    many = ntk.sweep(shallow, X, Y, widths=[256, 64], seeds=5)
    assert compilations == []
    np.testing.assert_array_equal(many.details.errors[:, :1], few.details.errors)


def test_too_few_seeds_near_the_tolerance_decide_nothing():
    sweep = functools.partial(ntk.sweep, shallow, X, Y, widths=[256])
    assert sweep(seeds=1, tolerance=0.9).verdict == "undecided"
    assert sweep(seeds=4, tolerance=1.01 * sweep(seeds=4).error).verdict == "undecided"


@pytest.mark.slow
def test_divergence_and_adam_are_findings():
    def relu(width, key):
        return nn.MLP(4, 1, width, 1, key=key)

    diverged = ntk.sweep(relu, X, Y, widths=[8, 16], seeds=2, optimizer=optax.sgd(50.0), steps=60)
    assert (diverged.verdict, diverged.failed[0]) == ("breaks", "stable_step")
    assert diverged.details.width_for(0.05) is None
    adam = ntk.sweep(relu, X, Y, widths=[8, 16], seeds=2, optimizer=optax.adam(0.01))
    assert "its own linearisation" in adam.claim and np.isfinite(adam.details.errors).all()
    assert all("data:image/png" in report._repr_html_() for report in (diverged, adam))


def test_a_sweep_against_the_linearisation_has_only_the_drift():
    def doubled(model, example):
        return 2 * model(example)

    report = ntk.sweep(
        shallow, X, Y, widths=[64, 512], seeds=8, apply=doubled, against="linearized"
    )
    assert set(report.details.slopes) == {"error", "kernel_drift"}
    assert report.details.slopes["error"].high < 0 and "linearisation" in report.claim


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"widths": []}, "widths"),
        ({"widths": 64}, "widths"),
        ({"widths": [0]}, "widths"),
        ({"seeds": [0, 1]}, "seeds"),
        ({"seeds": 10**9}, "limit is 10,000"),
        ({"widths": range(1, 10**9)}, "1,000 numbers"),
        ({"widths": [2**40]}, "GB.*narrower"),
        ({"make_model": shallow(4, jax.random.key(0))}, "make_model"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(InputError, match=message):
        ntk.sweep(**{"make_model": shallow, "x": X, "y": Y, "widths": [8], "seeds": 2} | change)


def test_a_batch_on_one_device_equals_single_runs_even_if_one_diverges():
    def relu(width, key):
        return nn.MLP(4, 1, width, 1, key=key)

    networks = Networks(relu, X, Y, TaskOptions(), jax.random.key(0))
    problems = [Problem.of(networks.task(8, seed), "linearized") for seed in range(2)]
    problems[0] = problems[0].with_output_scale(1e-6)
    plan = problems[1].plan(optax.sgd(0.01, 0.5), 300)
    together = list(run_together(problems, plan, size=3))
    alone = [next(run_together([problem], plan)) for problem in problems]
    assert [run.diverged_at is None for run in together] == [False, True]
    assert [run.error for run in together] == pytest.approx([run.error for run in alone], rel=1e-3)
    assert together[1].kernel_change == pytest.approx(alone[1].kernel_change, rel=1e-3)


def with_errors(lazy, errors):
    return [lazy.details.example.replace(error=error) for error in errors]


@pytest.mark.parametrize(
    ("errors", "verdict"),
    [
        ([0.048, 0.049], "undecided"),
        ([0.01, 0.04], "undecided"),
        ([0.051, 0.052], "undecided"),
        ([0.9], "undecided"),
        ([0.01, 0.011], "holds"),
        ([0.049] * 7, "holds"),
        ([0.2, 0.25, 0.3], "breaks"),
        ([0.3, 0.9], "breaks"),
    ],
)
def test_seeds_decide_only_beyond_their_own_scatter(lazy, errors, verdict):
    assert judge_seeds(with_errors(lazy, errors), 0.05, 0.01)[0] == verdict


@pytest.mark.parametrize(("seeds", "widths"), [(2, 1), (2, 4), (3, 1), (3, 3), (8, 2)])
def test_false_verdicts_stay_at_the_level_however_much_seeds_scatter(lazy, seeds, widths):
    draws = np.random.default_rng(0).normal(size=(1000, widths, seeds))
    verdicts = []
    for errors in 0.05 * np.exp(draws):
        widest, *others = (with_errors(lazy, row) for row in errors)
        verdicts.append(judge_seeds(widest, 0.05, 0.02, others)[0])
    # At a rate of 0.02, a count above 35 has a chance of 0.001.
    assert 0 < verdicts.count("holds") <= 35 and 0 < verdicts.count("breaks") <= 35


@pytest.mark.slow
def test_the_width_for_a_share_of_runs_passes_that_share(lazy):
    needed = [lazy.details.width_for(0.05, share).value for share in (0.1, 0.5, 0.9)]
    assert needed == sorted(needed) and needed[1] == lazy.details.width_needed.value
    promised = lazy.details.width_for_nine_in_ten
    assert promised > needed[2] and f"At width {promised:,}, at least nine runs" in lazy.reason
    options = {"seeds": 60, "optimizer": OPTIMIZER, "steps": 200, "key": jax.random.key(1)}
    errors = ntk.sweep(shallow, X, Y, widths=[round(needed[2])], **options).details.errors
    assert 0.78 <= np.mean(errors <= 0.05) < 1


@pytest.mark.slow
def test_no_width_is_named_where_a_growing_kernel_makes_the_step_unstable():
    def stock(width, key):
        return eqx.nn.MLP(4, 1, width, 1, key=key)

    options = {"seeds": 4, "optimizer": OPTIMIZER, "steps": 100}
    report = ntk.sweep(stock, X, Y, widths=[16, 64], **options)
    assert report.details.width_needed is None and "unstable from about width" in report.reason
    assert report.details.error_at(4096).value == np.inf
    assert ntk.sweep(stock, X, Y, widths=[4096], **options).failed[0] == "stable_step"


def test_no_width_is_named_for_networks_that_miss_their_limit():
    def louder(width, key):
        """By too little for one network's weights to show it."""
        model = shallow(width, key)
        return eqx.tree_at(lambda m: m.layers[2].weight, model, replace_fn=lambda w: 1.15 * w)

    report = ntk.sweep(louder, X, Y, widths=[64, 512], seeds=12, optimizer=OPTIMIZER, steps=200)
    assert report.details.example.off_law is None and report.details.width_for(0.02) is None
    assert "above the infinite-width one" in report.conditions["initial_kernel"].message


@pytest.mark.parametrize("floor", [0.0, 0.1])
def test_a_forecast_keeps_a_floor_that_the_runs_show(floor):
    widths = np.repeat([32.0, 128, 512, 2048], 8)
    noise = np.exp(0.2 * np.random.default_rng(0).normal(size=32))
    errors = np.hypot(floor, 30 / widths) * noise
    forecast = Forecast.fit(widths, errors, errors, {"kernel_drift": errors}, None)
    far, truth = forecast.error_at(30_000), np.hypot(floor, 1e-3)
    assert far.low < truth < far.high and (forecast.width_for(0.05, 0.5) is None) == (floor > 0)


def test_a_few_noisy_runs_do_not_show_that_no_width_is_enough(lazy):
    def run(size):
        return lazy.details.example.replace(
            error=size, finite_width=size, budget={"kernel_drift": size}
        )

    runs = [[run(0.3), run(0.6)], [run(0.35), run(0.55)]]
    details = ntk.SweepDetails.of([8, 16], runs, 0.05)
    assert details.width_needed is None and "too few" in details.why_no_width()
