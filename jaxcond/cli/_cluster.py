"""Joining the other processes of a job."""

import contextlib
import os
import re
import sys
import threading
from collections.abc import Iterator

import jax

from .._errors import InputError
from .._training.hosts import Hosts
from .._training.links import is_loopback
from ._show import say

# JAX's own limits are five minutes.
_PATIENCE_SECONDS = 3600
_SILENT_SECONDS = 60


@contextlib.contextmanager
def joined(
    coordinator: str | None, processes: int | None, process_id: int | None
) -> Iterator[bool]:
    """Yields whether this process writes the report."""
    _initialize(coordinator, processes, process_id)
    with _output_to_errors():
        hosts = Hosts(True, coordinator)
    # JAX's service aborts every process when one dies. Only a process with several GPUs may still
    # need it, to set up the collectives among them.
    if not any(hosts.gather(jax.default_backend() == "gpu" and jax.local_device_count() > 1)):
        jax.distributed.shutdown()
    try:
        yield hosts.index == 0
    finally:
        hosts.leave()


def _initialize(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    given = [value is not None for value in (coordinator, processes, process_id)]
    if any(given) and not (all(given) and (process_id or 0) < (processes or 0)):
        raise InputError(
            "Give --coordinator HOST:PORT, --processes N and --process-id 0 to N − 1 together."
        )
    host, _, port = (coordinator or "").rpartition(":")
    if coordinator is not None and not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise InputError(f"--coordinator must be HOST:PORT, not {coordinator!r}.")
    # With an address, all that is left to detect is the GPU that Open MPI means for this process.
    detects = coordinator is None or "OMPI_COMM_WORLD_RANK" in os.environ
    # It would swallow the SIGTERM of `scancel` or `kill`.
    jax.config.update("jax_enable_preemption_service", False)
    notice = threading.Timer(_SILENT_SECONDS, say, ["Waiting up to an hour for all to join."])
    notice.start()
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            local_device_ids=_slurm_gpus(),
            cluster_detection_method=None if detects else "deactivate",
            initialization_timeout=_PATIENCE_SECONDS,
            shutdown_timeout_seconds=_PATIENCE_SECONDS,
            # JAX would listen on every interface, even for a job on one machine.
            coordinator_bind_address=coordinator if is_loopback(host.strip("[]")) else None,
        )
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"--distributed found no job to join: {error} Start it with `srun`, or give "
            "--coordinator, --processes and --process-id."
        ) from None
    finally:
        notice.cancel()


def _slurm_gpus() -> list[int] | None:
    """This task's share of the GPUs that it sees. JAX would take one, and leave the rest idle."""
    setting = os.environ.get
    if "SLURM_LOCALID" not in os.environ or setting("JAX_LOCAL_DEVICE_IDS"):
        return None
    local_id, tasks = int(os.environ["SLURM_LOCALID"]), _slurm_tasks_here()
    listed = setting("CUDA_VISIBLE_DEVICES") or setting("ROCR_VISIBLE_DEVICES")
    on_node = int(setting("SLURM_GPUS_ON_NODE", "0"))
    visible = len(listed.split(",")) if listed else on_node
    if tasks == 1 or visible < on_node or "SLURM_GPUS_PER_TASK" in os.environ:
        # No other task sees these. Where their number is unknown, the empty list hides none.
        return list(range(visible))
    if not visible or not tasks:
        return [local_id]
    return list(range(local_id % visible, visible, tasks))


def _slurm_tasks_here() -> int | None:
    """Slurm writes the tasks of four nodes as `2(x3),1`."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    by_node = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]
    if by_node:
        return by_node[int(os.environ.get("SLURM_NODEID", "0"))]
    nodes = os.environ.get("SLURM_STEP_NUM_NODES")
    return 1 if nodes and nodes == os.environ.get("SLURM_NTASKS") else None


@contextlib.contextmanager
def _output_to_errors() -> Iterator[None]:
    """The CPU's collectives greet each other on standard output, which belongs to the report."""
    sys.stdout.flush()
    standard_output = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(standard_output, 1)
        os.close(standard_output)
