import types

import jax
import psutil
import pytest

from jaxcond import InputError
from jaxcond._device import memory

NO_LIMIT_IN_VERSION_1 = 2**63 - 4096


@pytest.mark.parametrize(
    ("own", "files", "slurm", "wanted"),
    [
        ("0::/", {"memory.max": 5000}, {}, 5000),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 7000}, {}, 7000),
        ("0::/job", {"job/memory.max": "max", "other/memory.max": 7000}, {}, None),
        (
            "5:cpu,cpuacct:/other\n4:memory:/slurm/job\n0::/",
            {
                "memory/memory.limit_in_bytes": NO_LIMIT_IN_VERSION_1,
                "memory/slurm/job/memory.limit_in_bytes": 9000,
                "memory/other/memory.limit_in_bytes": 10,
            },
            {},
            9000,
        ),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 3000}, {}, 3000),
        (None, {}, {"MEM_PER_NODE": "64"}, 64 * 2**20),
        (None, {}, {"MEM_PER_CPU": "16", "CPUS_ON_NODE": "3"}, 48 * 2**20),
        (None, {}, {"MEM_PER_NODE": "0"}, None),
    ],
)
def test_the_tightest_limit_counts(tmp_path, monkeypatch, own, files, slurm, wanted):
    for name, text in (files | ({"own": own} if own else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_ALL_GROUPS", tmp_path)
    for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE"):
        monkeypatch.setenv(f"SLURM_{name}", slurm.get(name, ""))
    wanted = wanted or psutil.virtual_memory().total
    memory.require_memory(wanted, "This", "Do less.", on_host=True)
    with pytest.raises(InputError, match="Do less"):
        memory.require_memory(wanted + 1, "This", "Do less.", on_host=True)


def test_the_chosen_device_decides_the_limit(monkeypatch):
    cpu = jax.local_devices(backend="cpu")[0]
    card = types.SimpleNamespace(memory_stats=lambda: {"bytes_limit": 1234})
    monkeypatch.setattr(jax, "local_devices", lambda backend=None: [cpu if backend else card])
    assert memory.device_bytes() == 1234
    with jax.default_device(cpu):
        assert memory.device_bytes() == memory.host_bytes() > 1234
