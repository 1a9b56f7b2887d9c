import json
import os
import socket
import subprocess
import sys
import time
import types
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxcond.cli import _cluster
from jaxcond.cli._cache import trim

SWEEP = "ntk --widths 8,16 --seeds 3 --steps 20 --examples 16 --json"


@pytest.fixture
def start(tmp_path):
    settings = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "JAX_PLATFORMS": "cpu"}
    started = []

    def run(line, program=("-m", "jaxcond"), **more):
        command, environment = (
            [sys.executable, *program, *line.split()],
            os.environ | settings | more,
        )
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, cwd=tmp_path, env=environment, **pipes))
        return started[-1]

    yield run
    for process in started:
        process.kill()
        process.communicate()


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def output_of(process):
    out, err = process.communicate(timeout=600)
    assert process.returncode == 0, err
    return out


@pytest.mark.slow
def test_a_killed_sweep_is_finished_by_two_processes(start, command, tmp_path):
    victim = start(f"{SWEEP} --resume runs")
    while victim.poll() is None and not list(tmp_path.glob("runs/run-*")):
        time.sleep(0.01)
    victim.kill()
    victim.wait()
    assert 0 < len(list(tmp_path.glob("runs/run-*"))) < 6
    assert sys.platform != "linux" or list(tmp_path.glob("cache/jaxcond/compiled/*"))

    job = f"{SWEEP} --resume runs --distributed --coordinator {free_address()} --processes 2"
    pair = [start(f"{job} --process-id {index} --out report-{index}.json") for index in (0, 1)]
    first, second = map(output_of, pair)
    assert second == "" and [path.name for path in tmp_path.glob("report-*")] == ["report-0.json"]
    assert len(list(tmp_path.glob("runs/run-*"))) == 6
    wanted = command(SWEEP).report["details"]["errors"]
    np.testing.assert_allclose(json.loads(first)["details"]["errors"], wanted, rtol=1e-4)


@pytest.mark.slow
def test_when_a_process_dies_the_other_stops_and_the_same_command_resumes(start, tmp_path):
    model = Path(__file__).with_name("hosts_model.py")
    sweep = f"ntk --model {model}:make --widths 8 --seeds 40 --steps 20 --examples 16 --json"

    def job(*fates):
        line = f"{sweep} --resume runs --coordinator {free_address()} --processes 2 --process-id"
        return [start(f"{line} {index}", FATE=fate) for index, fate in enumerate(fates)]

    def stored():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("runs/run-*")}

    for victim, fate in [(0, "kill"), (1, "raise")]:
        before = stored()
        pair = job(*(f"{fate} {len(before) + 2}" if index == victim else "" for index in (0, 1)))
        out, err = pair[1 - victim].communicate(timeout=600)
        assert pair[1 - victim].returncode == 2 and out == "", err
        said = [
            line
            for line in err.splitlines()
            if line and not line.startswith(("[Gloo]", "Training"))
        ]
        assert len(said) == 1 and f"Process {victim} of 2 has stopped" in said[0], err
        assert pair[victim].wait(60) != 0 and before.items() < stored().items()
    before = stored()
    first, _ = map(output_of, job("", ""))
    assert before.items() < stored().items() and len(stored()) == 40
    assert np.isfinite(json.loads(first)["details"]["errors"]).sum() == 40


TRANSFER = """
import json, sys, time
import jax, optax
from jaxcond import nn, scaling
address, index = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(
    address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address
)
def transfer(**options):
    return scaling.transfer(
        lambda width, key: nn.MLP(8, 1, width, 1, key=key), *scaling.examples.regression(),
        widths=[8, 16, 32], rates=[0.01, 0.1, 1.0], optimizer=lambda rate, _: optax.sgd(rate),
        steps=3, seeds=2, **options,
    )
jax.devices()
# JAX's first collective waits for 30 seconds.
time.sleep(40 * index)
shared = transfer(distributed=True)
print(f"\\n{json.dumps(shared.details.losses.tolist())}")
if index == 0:
    print(json.dumps(transfer().details.losses.tolist()))
"""


@pytest.mark.slow
def test_a_late_process_with_more_devices_takes_its_share_of_a_transfer(start):
    address = free_address()
    pair = [
        start(f"{address} {index}", ("-c", TRANSFER), JAX_NUM_CPU_DEVICES=str(index + 1))
        for index in (0, 1)
    ]
    first, second = (output_of(process).splitlines() for process in pair)
    assert first[-2] == second[-1]
    np.testing.assert_allclose(json.loads(first[-2]), json.loads(first[-1]), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME moves the cache only on Linux")
def test_a_truncated_cache_entry_is_stored_afresh(start, tmp_path):
    line = "ntk --widths 8 --seeds 1 --steps 2 --examples 4"
    settings = {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    wanted = output_of(start(line, **settings))
    entries = list(tmp_path.glob("cache/jaxcond/compiled/*"))
    for path in entries:
        path.write_bytes(path.read_bytes()[:20])
    out, err = start(line, **settings).communicate(timeout=600)
    assert out == wanted and "Warning" not in err
    assert entries and all(path.stat().st_size > 20 for path in entries)


def test_the_cache_loses_the_entries_that_were_used_longest_ago(tmp_path):
    for name, times in {"read": (40, 10), "old": (20, 20), "new": (30, 30)}.items():
        (tmp_path / f"{name}-cache").write_bytes(bytes(100))
        os.utime(tmp_path / f"{name}-cache", times)
    trim(tmp_path, 250)
    assert {path.name for path in tmp_path.iterdir()} == {"read-cache", "new-cache"}


@pytest.mark.parametrize(
    ("slurm", "visible", "wanted"),
    [
        ({"STEP_TASKS_PER_NODE": "1(x2)", "GPUS_ON_NODE": "4"}, "0,1,2,3", [0, 1, 2, 3]),
        ({"STEP_NUM_NODES": "2", "NTASKS": "2"}, "4,6", [0, 1]),
        # JAX hides no device for an empty list.
        ({"STEP_TASKS_PER_NODE": "1"}, None, []),
        ({"STEP_TASKS_PER_NODE": "4(x2),2", "NODEID": "2", "LOCALID": "1"}, "0,1,2,3", [1, 3]),
        ({"STEP_TASKS_PER_NODE": "4", "LOCALID": "3"}, "0,1,2,3", [3]),
        ({"STEP_TASKS_PER_NODE": "4", "LOCALID": "3", "GPUS_ON_NODE": "4"}, "3", [0]),
        ({"STEP_TASKS_PER_NODE": "2", "LOCALID": "1", "GPUS_PER_TASK": "2"}, "2,3", [0, 1]),
        ({"STEP_TASKS_PER_NODE": "2", "LOCALID": "1"}, None, [1]),
    ],
)
def test_slurm_tasks_share_all_gpus_of_their_node(command, monkeypatch, slurm, visible, wanted):
    calls = []

    def initialize(*_, **options):
        calls.append(options)
        raise RuntimeError("Only pretended.")

    environment = {f"SLURM_{name}": value for name, value in ({"LOCALID": "0"} | slurm).items()}
    environment |= {"CUDA_VISIBLE_DEVICES": visible} if visible else {}
    monkeypatch.setattr(_cluster, "os", types.SimpleNamespace(environ=environment))
    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    assert command("ntk --distributed").status == 2
    assert [call["local_device_ids"] for call in calls] == [wanted]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--distributed --processes 2", "--coordinator"),
        ("--coordinator 127.0.0.1 --processes 2 --process-id 0", "HOST:PORT"),
        ("--map scale --resume runs", "--resume"),
    ],
)
def test_bad_input(command, arguments, message):
    outcome = command(f"ntk {arguments}")
    assert outcome.status == 2 and message in outcome.err
