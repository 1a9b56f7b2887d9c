"""Sharing plain data among the processes of `jax.distributed`."""

import atexit
import os
from typing import Any, final

import jax

from .links import Links, connect
from .train import Progress

# They outlast a sweep, since the command makes them as it joins.
_links: Links | None = None


@final
class Hosts:
    """All processes if `distributed`, and otherwise this one alone.

    The first one made waits for the other processes. `coordinator` is process 0's HOST:PORT.
    """

    def __init__(self, distributed: bool, coordinator: str | None = None):
        global _links
        self.count = jax.process_count() if distributed else 1
        self.index = jax.process_index() if distributed else 0
        if self.count > 1 and _links is None:
            _links = connect(coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS"))
            # This runs before JAX's own handler, which waits for the others to exit too.
            atexit.register(_links.close)
        self._links = _links if self.count > 1 else None

    def gather(self, data: Any) -> list[Any]:
        """Every process's `data`, in order. All of them must call it."""
        return [data] if self._links is None else self._links.gather(data)

    def watching(self, progress: Progress | None) -> Progress | None:
        """`progress`, which also ends the work here once another process has stopped."""
        if (links := self._links) is None:
            return progress

        def watched(done: int, total: int) -> None:
            links.require_all()
            if progress is not None:
                progress(done, total)

        return watched

    def leave(self) -> None:
        """The other processes stop, if they still need this one."""
        global _links
        if self._links is not None:
            self._links.close()
            _links = None
