import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest

from jaxcond import Estimate, InputError, Report, nn, ntk
from jaxcond.ntk._plan import Plan
from jaxcond.ntk._run import run_together
from jaxcond.ntk._study import Study
from jaxcond.ntk._sweep import judge_seeds

X, Y = ntk.examples.smooth_regression(12, 4)
WIDTHS = [64, 512, 4096]


def shallow(width, key, **options):
    return nn.MLP(4, 1, width, 1, activation="erf", key=key, **options)


@pytest.fixture(scope="module")
def lazy():
    return ntk.sweep(shallow, X, Y, widths=WIDTHS, seeds=24, optimizer=optax.sgd(4e-3), steps=200)


def test_terms_fall_with_the_exponents_of_the_theory(lazy):
    for name, exponent in {"initial_kernel": -0.5, "kernel_drift": -1, "step_size": 0}.items():
        assert lazy.details.slopes[name].value == pytest.approx(exponent, abs=0.12)
    assert lazy.details.errors.shape == (3, 24)
    assert lazy.error == pytest.approx(np.exp(np.log(lazy.details.errors[-1]).mean()))
    lazy.assert_holds()


def test_the_forecast_meets_a_width_that_was_not_run(lazy):
    far = ntk.sweep(shallow, X, Y, widths=[16384], seeds=24, optimizer=optax.sgd(4e-3), steps=200)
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
    assert len(loaded.images) == 5
    np.testing.assert_array_equal(loaded.details["errors"], lazy.details.errors)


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


def test_divergence_and_adam_are_findings():
    def relu(width, key):
        return nn.MLP(4, 1, width, 1, key=key)

    diverged = ntk.sweep(relu, X, Y, widths=[8, 16], seeds=2, optimizer=optax.sgd(50.0), steps=60)
    assert (diverged.verdict, diverged.failed[0]) == ("breaks", "stable_step")
    assert diverged.details.width_for(0.05) is None
    adam = ntk.sweep(relu, X, Y, widths=[8, 16], seeds=2, optimizer=optax.adam(0.01))
    assert (adam.verdict, adam.error, adam.failed) == ("undecided", None, ("linear_optimizer",))
    assert all("data:image/png" in report._repr_html_() for report in (diverged, adam))


def test_a_model_without_a_rule_is_swept_against_its_linearisation():
    def doubled(model, example):
        return 2 * model(example)

    report = ntk.sweep(shallow, X, Y, widths=[64, 512], seeds=8, apply=doubled)
    assert set(report.details.slopes) == {"error", "kernel_drift"}
    assert report.details.slopes["error"].high < 0 and "linearisation" in report.claim


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"widths": []}, "widths"),
        ({"widths": 64}, "widths"),
        ({"widths": [0]}, "widths"),
        ({"seeds": [0, 1]}, "seeds"),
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

    options = {"against": "linearized", "trainable": None, "apply": None}
    study = Study(relu, X, Y, options, optax.sgd(0.01, 0.5), 300, jax.random.key(0))
    problems = [study.problem(8, seed) for seed in range(2)]
    problems[0] = problems[0].with_output_scale(1e-6)
    plan = Plan.of(problems[1], study.optimizer, study.steps)
    together = list(run_together(problems, plan, size=3))
    alone = [next(run_together([problem], plan)) for problem in problems]
    assert [run.diverged_at is None for run in together] == [False, True]
    assert [run.error for run in together] == pytest.approx([run.error for run in alone], rel=1e-3)
    assert together[1].kernel_change == pytest.approx(alone[1].kernel_change, rel=1e-3)


@pytest.mark.parametrize(
    ("errors", "verdict"),
    [
        ([0.048, 0.049], "undecided"),
        ([0.01, 0.04], "holds"),
        ([0.049] * 7, "holds"),
        ([0.051, 0.052], "breaks"),
    ],
)
def test_a_few_seeds_just_within_the_tolerance_do_not_hold(lazy, errors, verdict):
    runs = [dataclasses.replace(lazy.details.example, error=error) for error in errors]
    assert judge_seeds(runs, 0.05, 0.01)[0] == verdict
