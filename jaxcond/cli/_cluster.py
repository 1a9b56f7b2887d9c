"""Joining the other processes of a job."""

import contextlib
import os
import sys
from collections.abc import Iterator

import jax

from .._errors import InputError


@contextlib.contextmanager
def joined(
    coordinator: str | None, processes: int | None, process_id: int | None
) -> Iterator[bool]:
    """Yields whether this process writes the report."""
    given = [value is not None for value in (coordinator, processes, process_id)]
    if any(given) and not (all(given) and (process_id or 0) < (processes or 0)):
        raise InputError(
            "Give --coordinator HOST:PORT, --processes N and --process-id 0 to N − 1 together."
        )
    # JAX would listen on every interface, even for a job on one machine.
    is_local = coordinator is not None and coordinator.startswith(("127.", "localhost:", "[::1]:"))
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            coordinator_bind_address=coordinator if is_local else None,
        )
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"--distributed found no job to join: {error} Start it with `srun`, or give "
            "--coordinator, --processes and --process-id."
        ) from None
    # The CPU's collectives greet each other on standard output, which belongs to the report.
    sys.stdout.flush()
    standard_output = os.dup(1)
    os.dup2(2, 1)
    try:
        yield jax.process_index() == 0
    finally:
        os.dup2(standard_output, 1)
        os.close(standard_output)
