import pytest

from jaxcond import InputError, Report
from jaxcond.cli import _trials


@pytest.mark.slow
def test_every_outcome_is_the_expected_one(command):
    outcome = command("verify --json --out all.json")
    assert outcome.status == 0
    assert [report["verdict"] for report in outcome.report] == ["holds", "breaks"] * 8
    assert [report.to_data() for report in Report.load_all("all.json")] == outcome.report
    with pytest.raises(InputError, match="16 reports.*load_all"):
        Report.load("all.json")


def test_a_surprise_is_shown_and_exits_with_one(command, monkeypatch, tmp_path):
    inside, broken = _trials.TRIALS[-2:]
    monkeypatch.setattr(_trials, "TRIALS", (inside, broken._replace(broken="invertible")))
    outcome = command("verify --out all.html")
    assert outcome.status == 1 and "1 of 2" in outcome.out and "breaks: UNEXPECTED" in outcome.out
    saved = [(report.verdict, len(report.images)) for report in Report.load_all("all.html")]
    assert saved == [("holds", 3), ("breaks", 3)]
    page = (tmp_path / "all.html").read_text("utf-8")
    (tmp_path / "half.html").write_text(page[: len(page) * 3 // 4], "utf-8")
    with pytest.raises(InputError, match="not a whole"):
        Report.load_all("half.html")
