from pathlib import Path

import jax
import numpy as np
import pandas as pd

from jaxcond.conjoint import examples


def test_the_built_in_table_breaks_with_a_certificate(command):
    outcome = command("conjoint --json --strict")
    assert outcome.status == 1 and len(outcome.report["details"]["certificate"]) == 4


def test_a_column_of_counts_is_not_taken_for_cells(command):
    Path("table.csv").write_text(",N,x,y\na,2000,0.1,0.4\nb,3000,0.5,0.9\n")
    report = command("conjoint table.csv --json --out table.html").report
    assert report["verdict"] == "holds" and report["details"]["columns"] == ["x", "y"]
    assert command("conjoint table.csv --counts size").status == 2
    assert "its own trials" in command("conjoint table.csv --counts 50").err
    assert "at most" in command(f"conjoint --counts {'9' * 5000}").err
    assert "file of proportions" in command("conjoint --counts size").err


def test_a_list_of_trials(command):
    data = examples.paired_comparisons(np.eye(3), trials=600, key=jax.random.key(0))
    pd.DataFrame(np.column_stack(data), columns=[*"pqrsk"]).to_csv("trials.csv")
    line = "conjoint trials.csv --response k --first p,q --second r,s --json --out trials.html"
    report = command(line).report
    assert report["verdict"] == "breaks" and report["details"]["degrees_of_freedom"] == 4


def crossed_ratings():
    lines = pd.MultiIndex.from_product(
        [range(12), ["low", "high"], ["01", "02"]], names=["subject", "dose", "drug"]
    ).to_frame(index=False)
    noise = np.random.default_rng(0).normal(0, 0.3, len(lines))
    return lines.assign(rating=np.tile([1, 3, 4, 2], 12) + noise)


def test_a_list_of_ratings_in_each_layout(command):
    lines = crossed_ratings()
    means = lines.rating.to_numpy().reshape(12, 2, 2).mean(0)
    unknown = lines.set_axis([*"wxyz"], axis=1).assign(age=30)
    for frame, options in (
        (lines, ""),
        (lines[["rating", "dose", "subject", "drug"]], ""),
        (lines.assign(remark=["late"] + [""] * 47), ""),
        (lines.drop(columns="subject"), ""),
        (pd.concat([lines.assign(repeat=1), lines.assign(repeat=2)]), ""),
        (unknown, "--subject w --factors x,y --rating z"),
    ):
        frame.to_csv("ratings.csv", index=False)
        report = command(f"conjoint ratings.csv --json {options}").report
        assert report["failed"][0] == "independence"
        assert report["details"]["columns"] == ["01", "02"]
        assert report["details"]["counts"] == [[12, 12], [12, 12]]
        np.testing.assert_allclose(report["details"]["table"], means)
    assert command(f"conjoint ratings.csv {options} --out ratings.html").status == 0


def test_ratings_whose_columns_are_in_doubt_are_refused(command):
    crossed_ratings().set_axis([*"wxyz"], axis=1).to_csv("ratings.csv", index=False)
    assert "--subject NAME" in command("conjoint ratings.csv").err
    assert command("conjoint ratings.csv --subject w").status == 0
    assert "each once" in command("conjoint ratings.csv --subject w --factors w,x").err
    assert "Leave out" in command("conjoint ratings.csv --subject w --counts 5").err


def test_a_misspelt_level_is_pointed_out(command):
    lines = crossed_ratings()
    lines.loc[0, "dose"] = "Low"
    lines.to_csv("ratings.csv", index=False)
    assert "'Low' occur on one line" in str(command("conjoint ratings.csv --json").report["notes"])


def test_a_wide_table_with_a_row_for_each_subject_stays_one(command):
    Path("table.csv").write_text("subject,x,y,z\na,1,2,3\nb,4,5,6\n")
    assert command("conjoint table.csv --json").report["details"]["rows"] == ["a", "b"]
