import inspect
import runpy
from pathlib import Path

import numpy as np
import pytest

import jaxcond
from jaxcond import Report
from jaxcond.cli import app

EXPERIMENTS = Path(__file__).parents[1] / "experiments"
HOLDS, BREAKS = ("holds", None), ("breaks", None)

# Every lesson has a `formula` and a run `inside` its conditions, which hold. These are its other
# reports, each with its verdict and a condition that must fail.
LESSONS = {
    "1_boltzmann": {"broken": ("breaks", "finite_optimum"), "chased": ("holds", "finite_optimum")},
    "2_tangent_kernel": {"mistake": BREAKS, "broken": ("breaks", "constant_kernel")},
    "3_s_curve": {"broken": ("breaks", "whitened")},
    "4_policy_gradient": {"mistake": BREAKS, "broken": ("breaks", "conservative")},
    "5_distances": {"broken": ("breaks", "euclidean")},
    "6_additive_scales": {
        "mistake": BREAKS,
        "broken": ("breaks", "double_cancellation"),
        "hidden": ("breaks", "additive"),
    },
    "7_readout": {"broken": ("breaks", "weights_carried"), "refit": ("breaks", "penalty_carried")},
    "8_your_own_formula": {
        "ascent": HOLDS,
        "mistake": BREAKS,
        "convergence": HOLDS,
        "broken": BREAKS,
    },
    "9_width_scaling": {"mistake": BREAKS, "broken": ("breaks", "own_updates")},
    "10_token_estimators": {
        "shrunk": BREAKS,
        "rescaled": HOLDS,
        "turned": BREAKS,
        "broken": BREAKS,
    },
    "11_simulation": {"through_solver": HOLDS},
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAXCOND_QUICK", "1")
    monkeypatch.delenv("JAXCOND_OUT", raising=False)
    return lambda name: runpy.run_path(str(EXPERIMENTS / f"{name}.py"), run_name="__main__")


def test_every_script_is_tested_and_listed():
    lessons, studies = (sorted(EXPERIMENTS.glob(f"{name}/*.py")) for name in ("lessons", "studies"))
    assert [path.stem for path in lessons] == sorted(LESSONS)
    assert [path.stem for path in studies] == [
        "digits_width",
        "frozen_lake_discount",
        "linearized_training",
        "rate_transfer",
    ]
    readme = (EXPERIMENTS / "README.md").read_text(encoding="utf-8")
    assert all(f"({path.parent.name}/{path.name})" in readme for path in lessons + studies)


@pytest.mark.slow_cases(
    "2_tangent_kernel",
    "3_s_curve",
    "4_policy_gradient",
    "9_width_scaling",
    "10_token_estimators",
    "11_simulation",
)
@pytest.mark.parametrize("lesson", LESSONS)
def test_lesson_gives_the_verdicts_it_teaches(lesson, run, tmp_path):
    names = run(f"lessons/{lesson}")
    reports = {name: value for name, value in names.items() if isinstance(value, Report)}
    expected = {"formula": HOLDS, "inside": HOLDS, **LESSONS[lesson]}
    assert reports.keys() == expected.keys()
    for name, (verdict, condition) in expected.items():
        assert reports[name].verdict == verdict, name
        assert condition is None or condition in reports[name].failed, name
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_token_estimators_rescale_or_turn_as_the_lesson_says(run):
    exact = run("lessons/10_token_estimators")["exact"]
    assert exact["leave one out"][0] == pytest.approx(1, abs=1e-4)
    assert exact["group mean"][0] == pytest.approx(1 - 1 / 4, abs=1e-4)
    turned = [name for name, (_, angle) in exact.items() if angle > 0.01]
    assert turned == ["deviation, both prompts", "deviation, graded rewards", "length"]


@pytest.mark.slow
def test_each_probe_finds_one_bug_in_the_simulation_and_misses_two(run):
    names = run("lessons/11_simulation")
    found, drifts = names["found"], names["drifts"]
    verdicts = {bug: [report.verdict for report in row.values()] for bug, row in found.items()}
    assert verdicts == {
        "small angle": ["breaks", "holds", "holds"],
        "cut gradient": ["holds", "breaks", "holds"],
        "early end": ["holds", "holds", "breaks"],
    }
    rule = found["cut gradient"]["gradient"].conditions["derivative_rule"]
    assert "stop_gradient" in rule.message
    assert found["early end"]["order"].details.exponent.value == pytest.approx(1, abs=0.05)
    # A quarter of the step removes most of the solver's drift, and none of the wrong force's.
    ratios = {bug: fine / coarse for bug, (coarse, fine) in drifts.items()}
    assert ratios.pop("small angle") == pytest.approx(1, abs=0.05)
    assert max(ratios.values()) < 1 / 16


@pytest.mark.slow
def test_narrow_networks_break_on_digits_and_width_helps(run, tmp_path):
    reports = run("studies/digits_width")["reports"]
    assert list(reports) == ["mlp", "cnn"]
    for report in reports.values():
        narrow, wide = report.details.errors
        assert np.isfinite(narrow).all() and (narrow > report.tolerance).all()
        assert np.log(wide).mean() < np.log(narrow).mean()
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_dropping_the_discount_matters_less_as_it_nears_one(run, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXCOND_OUT", "saved")
    results = run("studies/frozen_lake_discount")["results"]
    assert results["verdict"].tolist() == ["breaks", "holds"]
    far, near = results["early cost"]
    assert abs(near) < far
    assert (results["J with"] > results["J at start"]).all()
    assert [path.name for path in tmp_path.rglob("*.*")] == ["frozen_lake.csv"]


@pytest.mark.slow
def test_adam_nears_its_linearisation_as_the_network_widens(run, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXCOND_OUT", "saved")
    names = run("studies/linearized_training")
    row = names["results"].loc["adam", "cross-entropy"]
    details = names["reports"]["adam", "cross-entropy"].details
    assert details.example.against == "linearized"
    assert 0 < row["gap at 128"] < row["gap at 8"]
    # Through two widths, the fitted line joins the two typical gaps.
    slope = np.log(row["gap at 128"] / row["gap at 8"]) / np.log(128 / 8)
    assert row["exponent"] == pytest.approx(slope)
    assert 0 < row["network"] <= 1 and 0 < row["linearisation"] <= 1
    saved = sorted(path.name for path in tmp_path.rglob("*.*"))
    assert saved == ["linearized_adam_cross-entropy.html", "linearized_training.csv"]


@pytest.mark.slow
def test_a_transformers_best_rate_drifts_until_it_is_mended(run, tmp_path):
    reports = run("studies/rate_transfer")["reports"]
    stock, mended = reports["stock"], reports["mended"]
    assert (stock.verdict, mended.verdict) == ("breaks", "holds")
    assert mended.details.loss_given_up < stock.details.loss_given_up
    assert not any(tmp_path.iterdir())


def test_every_public_function_and_command_is_timed(monkeypatch):
    monkeypatch.syspath_prepend(EXPERIMENTS / "benchmarks")
    jobs = runpy.run_path(str(EXPERIMENTS / "benchmarks" / "jobs.py"))
    topics = [name for name in jaxcond.__all__ if inspect.ismodule(getattr(jaxcond, name))]
    functions = {
        f"{topic}.{name}"
        for topic in topics
        for name, value in vars(getattr(jaxcond, topic)).items()
        if inspect.isfunction(value)
    }
    # Registering a rule only stores it.
    assert functions - jobs["FUNCTIONS"].keys() == {"ntk.register_rule"}
    commands = {command.name for command in app.registered_commands}
    assert commands == {name.split()[1] for name in jobs["COMMANDS"]}
