"""Refusing a job that cannot fit, before it allocates."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from .._errors import InputError

_OWN_GROUPS = Path("/proc/self/cgroup")
_ALL_GROUPS = Path("/sys/fs/cgroup")


def host_bytes() -> int:
    """A container or a Slurm job may be held to less than the machine has."""
    limits = [psutil.virtual_memory().total, _slurm_limit(), *_group_limits()]
    return min(limit for limit in limits if limit)


def _slurm_limit() -> int:
    """Zero if there is none. Slurm can enforce it without a control group."""

    def number(name: str) -> int:
        text = os.environ.get(f"SLURM_{name}", "")
        return int(text) if text.isdecimal() else 0

    return 2**20 * (number("MEM_PER_NODE") or number("MEM_PER_CPU") * number("CPUS_ON_NODE"))


def _group_limits() -> Iterator[int]:
    """Those of this process's control group and of each one above it, in versions 2 and 1."""
    for line in _text_of(_OWN_GROUPS).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        # A container may show the host's path, and yet have its own group at the top.
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            if (limit := _text_of(_ALL_GROUPS / controllers / folder / name)).isdecimal():
                yield int(limit)


def _text_of(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""


def device_bytes() -> int:
    # Here, so that reading a file does not wait for JAX.
    from .precision import current_device

    statistics = current_device().memory_stats() or {}
    return statistics.get("bytes_limit") or host_bytes()


def require_memory(needed: float, what: str, remedy: str, *, on_host: bool = False) -> None:
    available = host_bytes() if on_host else device_bytes()
    if needed > available:
        raise InputError(
            f"{what} needs about {needed / 1e9:,.1f} GB of memory, "
            f"and there are {available / 1e9:,.1f} GB. {remedy}"
        )
