import importlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

BENCHMARKS = Path(__file__).parents[1] / "experiments" / "benchmarks"
FAULTY_JOBS = """
import os, time
def fails(scale): raise ValueError("planted")
def crashes(scale): os._exit(3)
def hangs(scale): time.sleep(3600)
def passes(scale): return {"scale": scale}
"""


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("accelerator")


@pytest.mark.slow
def test_every_job_runs_and_is_written(accelerator, tmp_path):
    command = [sys.executable, BENCHMARKS / "accelerator.py", "--quick", "--seconds", "3600"]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    lines = (tmp_path / "accelerator.jsonl").read_text("utf-8").splitlines()
    assert [json.loads(line)["job"] for line in lines] == list(accelerator.JOBS)


@pytest.mark.slow
def test_a_failing_job_does_not_stop_the_rest(accelerator, tmp_path, monkeypatch):
    (tmp_path / "faulty_jobs.py").write_text(FAULTY_JOBS, "utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("faulty_jobs")
    jobs = {name: getattr(module, name) for name in ("fails", "crashes", "passes")}
    failed, crashed, passed = accelerator.run_all(jobs, 600, True)
    assert (failed["status"], failed["error"]) == ("failed", "ValueError: planted")
    assert (crashed["status"], passed["status"], passed["scale"]) == ("crashed", "ok", "quick")
    late = accelerator.run_all({"first": module.hangs, "second": module.hangs}, 2, True)
    assert [result["status"] for result in late] == ["out of time"] * 2


@pytest.mark.parametrize(("found", "status"), [(1, "ok"), (1.001, "differs"), (np.nan, "differs")])
def test_a_result_that_is_not_the_cpus_is_reported(accelerator, found, status):
    results = iter([(np.array([found, 0.5]),), (np.array([1, 0.5]),)])
    assert accelerator.compare(results.__next__, accelerator.ROUNDING, "quick")["status"] == status
