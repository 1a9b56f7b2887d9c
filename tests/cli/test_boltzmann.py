from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jaxcond import InputError, Report, files


def test_the_built_in_example_has_six_plots(command):
    assert command("boltzmann --hidden 2 --strict --out fit.html").status == 0
    report = Report.load("fit.html")
    history = report.details["history"][1]
    assert len(report.images) == 6 and history[-1] < history[0]


def test_every_way_of_writing_the_rows_gives_one_fit(command):
    frame = pd.DataFrame(np.random.default_rng(0).integers(2, size=(60, 3)), columns=[*"abc"])
    frame.to_csv("clean.csv", index=False)
    frame.to_csv("bare.txt", index=False, header=False, sep=" ")
    frame.astype(bool).to_csv("words.csv", sep=";")
    (2 * frame - 1).to_csv("spins.csv", index=False)
    (255 * frame).assign(label=300, remark="seen").to_csv("pixels.csv", index=False)
    frame.value_counts().reset_index().to_csv("counts.csv", index=False)
    wanted = command("boltzmann clean.csv --json").report["details"]["weights"]
    for source in (
        "bare.txt",
        "words.csv",
        "spins.csv --spins",
        "pixels.csv --threshold 127 --ignore Label",
        "counts.csv --weights count",
    ):
        found = command(f"boltzmann {source} --json").report["details"]["weights"]
        np.testing.assert_allclose(found, wanted, atol=1e-6)
    refusal = command("boltzmann spins.csv")
    assert refusal.status == 2 and "line" in refusal.err and "--spins" in refusal.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--method gibbs", "`method` must be one of"),
        ("--hidden 60 --method exact", "pcd"),
        ("--restricted", "hidden"),
        ("--penalty -1", "--penalty"),
        ("--penalty nan", "--penalty"),
        ("--couplings fit.txt", ".csv"),
        ("--couplings fit.csv --restricted --hidden 5000", "--couplings"),
        ("--hidden 100000", "hidden"),
        ("--hidden 100000000 --restricted", "hidden"),
        ("--method pcd --steps 10000000000", "steps"),
    ],
)
def test_bad_input(command, arguments, message):
    outcome = command(f"boltzmann {arguments}")
    assert outcome.status == 2 and message in outcome.err


def test_units_keep_the_files_names(command, tmp_path):
    (tmp_path / "signs.csv").write_text("fever,cough\n0,0\n1,1\n0,1\n")
    report = command("boltzmann signs.csv --json --out signs.html").report
    assert "fever and cough are never 1 and 0" in report["conditions"]["finite_optimum"]["message"]
    assert "`penalty`" in report["conditions"]["finite_optimum"]["message"]


@pytest.mark.parametrize(
    "names", [("=1+1", "007", "bias"), ("1", "2", "x"), ("'a", 'é, "b"', "NA"), ("-x", "@y", "3")]
)
def test_the_saved_couplings_are_read_back(command, names):
    rows = np.random.default_rng(0).integers(2, size=(60, 3))
    pd.DataFrame(rows, columns=names).to_csv("cells.csv", index=False)
    outcome = command("boltzmann cells.csv --header --penalty 1 --couplings fit.csv --json")
    saved, details = files.read_couplings("fit.csv"), outcome.report["details"]
    assert (saved.names, saved.hidden) == (names, 0) and "penalty of 1" in outcome.report["claim"]
    np.testing.assert_allclose(saved.weights, details["weights"], rtol=1e-12)
    np.testing.assert_allclose(saved.biases, details["biases"], rtol=1e-12)
    frame = pd.read_csv("fit.csv", keep_default_na=False)
    assert all(text[0].isalpha() or text[0] == "'" for text in [*frame.columns, *frame["unit"]])
    assert "overwrite" in command("boltzmann cells.csv --couplings cells.csv").err


def test_hidden_units_are_saved_too(command):
    details = command("boltzmann --hidden 2 --couplings fit.csv --json").report["details"]
    saved = files.read_couplings("fit.csv")
    assert saved.hidden == 2
    np.testing.assert_allclose(saved.weights, details["weights"], rtol=1e-12)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n0,1\n1,0\n", "unit, hidden and bias"),
        ("unit,hidden,bias,a,b\na,0,1,0,1\n", "1 units but 2"),
        ("unit,hidden,bias,a,b\na,0,,0,1\nb,0,1,1,0\n", "finite"),
        ("unit,hidden,bias,a,b\na,1,1,0,1\nb,0,1,1,0\n", "come last"),
        ("unit,hidden,bias,a,b\na,0,1,0,1\nb,0,1,2,0\n", "mirror"),
    ],
)
def test_a_damaged_file_of_couplings_is_refused(tmp_path, text, message):
    Path(tmp_path, "fit.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        files.read_couplings(tmp_path / "fit.csv")
