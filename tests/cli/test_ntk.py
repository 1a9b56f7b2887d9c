import numpy as np
import pandas as pd
import pytest

from jaxcond import Report

QUICK = "--widths 8,16 --seeds 2 --steps 20 --examples 16"


@pytest.fixture
def table(tmp_path):
    values = np.random.default_rng(0).normal(size=(30, 7)).round(4)
    frame = pd.DataFrame(values, columns=[*"abcdef", "Yield"])
    frame.to_csv(tmp_path / "clean.csv", index=False)
    return frame


def test_the_built_in_example_prints_and_saves(command):
    outcome = command(f"ntk {QUICK} --out report.html")
    assert outcome.status == 0
    assert outcome.out.strip() == str(Report.load("report.html"))
    assert "Used 16 of the 64" in outcome.out and "Standardised" in outcome.out
    assert "100%" in outcome.err


def test_strict_and_seed(command):
    first = command(f"ntk {QUICK} --json --strict")
    assert (first.status, first.report["verdict"]) == (1, "breaks")
    assert command(f"ntk {QUICK} --strict --tolerance 5").status == 0
    assert command(f"ntk {QUICK} --json").out == first.out
    assert command(f"ntk {QUICK} --json --seed 1").report["error"] != first.report["error"]


def test_other_forms_and_units_give_the_clean_result(command, table):
    wanted = command(f"ntk clean.csv --target Yield {QUICK} --json").report["details"]["errors"]
    table.assign(site=3).to_csv("saved.csv", sep=";", decimal=",", encoding="utf-8-sig")
    np.savez("arrays.npz", x=1e3 * table.to_numpy()[:, :6] + 5, y=table["Yield"])
    for source in ("saved.csv --target yield", "arrays.npz"):
        found = command(f"ntk {source} {QUICK} --json").report["details"]["errors"]
        np.testing.assert_allclose(found, wanted, rtol=1e-4)


def test_class_labels_become_outputs(command, table):
    table.assign(Yield=["low", "mid", "high"] * 10).to_csv("labels.csv", index=False)
    report = command(f"ntk labels.csv --target Yield {QUICK} --json").report
    assert np.shape(report["details"]["example"]["outputs"])[1:] == (16, 3)


@pytest.mark.parametrize("name", ["own_network:make", "own_network.py:make"])
def test_a_users_model(command, tmp_path, monkeypatch, name):
    monkeypatch.syspath_prepend(tmp_path / "restored afterwards")
    (tmp_path / "own_network.py").write_text(
        "import equinox as eqx\n"
        "def make(width, key):\n"
        "    return eqx.nn.MLP(6, 1, width, 1, activation=eqx.nn.PReLU(), key=key)\n"
    )
    line = f"ntk --model {name} {QUICK} --against linearized --json"
    assert "linearisation" in command(line).report["claim"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.csv --target y", "missing.csv"),
        ("clean.csv", "--target"),
        ("clean.csv --target nothing", "Yield"),
        ("--optimizer lion", "adamw"),
        ("--loss cross-entropy", "class labels"),
        ("--holdout 64", "--holdout"),
        ("--widths 8,x", "--widths"),
        ("--widths 1000000", "GB"),
        ("--activation rellu", "relu"),
        ("--learning-rate -1", "--learning-rate"),
        ("--model nowhere:make", "nowhere"),
        ("--model math:sqrt", "(width, key)"),
        ("--model a:b --depth 3", "--depth"),
        ("--out report.txt", ".html"),
    ],
)
def test_bad_input_gets_one_message(command, table, arguments, message):
    outcome = command(f"ntk {arguments}")
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err and len(outcome.err.splitlines()) == 1


@pytest.mark.parametrize("axis", ["learning-rate", "scale"])
def test_maps(command, axis):
    details = command(f"ntk {QUICK} --map {axis} --json").report["details"]
    assert np.shape(details["phases"]) == (len(details["values"]), 2)
    assert "--depth" in command("ntk --map depth --depth 2").err


def test_adamw_on_classes_gives_both_accuracies_on_held_out_rows(command, table):
    table.assign(Yield=["low", "mid", "high"] * 10).to_csv("labels.csv", index=False)
    line = f"ntk labels.csv --target Yield {QUICK} --optimizer AdamW --loss cross-entropy"
    report = command(f"{line} --batch-size 8 --json").report
    assert "linearisation" in report["compared"] and "held out 6 others" in " ".join(
        report["notes"]
    )
    assert np.shape(report["details"]["example"]["test_outputs"])[1:] == (6, 3)
    for scores in map(report["details"]["scores"].get, ["network", "prediction"]):
        assert scores["accuracy"] > 0.5 and 0 <= scores["test_accuracy"] <= 1


def test_momentum_keeps_the_default_rate(command):
    plain, momentum = (
        command(f"ntk {QUICK} --optimizer {name} --json").report["details"]["example"]
        for name in ("sgd", "momentum")
    )
    assert momentum["learning_rate"] == pytest.approx(plain["learning_rate"])
    assert momentum["stability_limit"] == pytest.approx(3.8)


def test_a_sweep_begun_without_held_out_rows_resumes_without_them(command):
    first = command(f"ntk {QUICK} --holdout 0 --resume runs --json").report
    line = "ntk --widths 8,16 --seeds 2 --examples 16 --resume runs --json"
    assert command(line).report == first and first["details"]["example"]["test_outputs"] is None
    assert "other test inputs" in command(f"{line} --holdout 4").err
