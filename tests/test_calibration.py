"""A slice of experiments/calibration, which docs/calibration.md reports in full."""

import dataclasses
import re
import sys
from pathlib import Path

import pytest

import jaxcond

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "experiments" / "calibration"))

import harness  # noqa: E402

FAMILIES = harness.families()


@pytest.mark.slow_cases(
    "policy.check",
    "policy.check(estimator)",
    "policy.check(simulator)",
    "policy.compare",
    "deep_linear.check",
    "boltzmann.check_sampled",
    "probes.conserved",
    "scaling.check",
)
@pytest.mark.parametrize("name", FAMILIES)
def test_the_first_set_ups_get_no_false_verdict(name):
    tally = harness.calibrate(name, FAMILIES[name], range(4))
    assert (tally.false_holds, tally.false_breaks, tally.wrong_causes) == ([], [], [])
    assert len(tally.undecided) <= 1


def test_the_docs_report_every_family():
    page = (ROOT / "docs" / "calibration.md").read_text("utf-8")
    assert re.findall(r"^\| `(.*?)` \| 200 \|", page, re.MULTILINE) == list(FAMILIES)


@pytest.mark.parametrize(
    ("verdict", "mistakes"),
    [("holds", "false_holds"), ("breaks", "false_breaks"), ("undecided", "undecided")],
)
def test_a_check_that_always_says_the_same_is_not_clean(verdict, mistakes):
    report = dataclasses.replace(jaxcond.conjoint.check([[1, 2], [3, 4]]), verdict=verdict)
    family = harness.Family(lambda rng, faulty: harness.Trial(report, ""), level=0.01)
    tally = harness.calibrate("constant", family, range(20))
    assert len(getattr(tally, mistakes)) >= 10 and not tally.is_clean()
