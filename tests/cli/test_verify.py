import json

from jaxcond import Report
from jaxcond.cli import _trials


def test_every_outcome_is_the_expected_one(command, tmp_path):
    outcome = command("verify --json")
    assert outcome.status == 0
    assert [report["verdict"] for report in outcome.report] == ["holds", "breaks"] * 7
    (tmp_path / "one.json").write_text(json.dumps(outcome.report[3]))
    assert Report.load("one.json").failed == ("whitened",)


def test_a_surprise_is_shown_and_exits_with_one(command, monkeypatch, tmp_path):
    inside, broken = _trials.TRIALS[-2:]
    monkeypatch.setattr(_trials, "TRIALS", (inside, broken._replace(broken="invertible")))
    outcome = command("verify --out all.html")
    assert outcome.status == 1 and "1 of 2" in outcome.out and "breaks: UNEXPECTED" in outcome.out
    assert (tmp_path / "all.html").read_text("utf-8").count("<img") == 6
