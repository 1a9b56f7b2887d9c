"""Sharing the host's cores between NumPy and XLA."""

import contextlib
import functools
import threading
from collections.abc import Iterator

import threadpoolctl

_is_limited = threading.Lock()


@functools.cache
def _libraries() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def fewer_blas_threads() -> Iterator[None]:
    """After each product NumPy's threads spin for a while, on the cores that training needs."""
    with contextlib.ExitStack() as stack:
        # The limit is the whole process's, so only the first to ask may set and restore it.
        if _is_limited.acquire(blocking=False):
            stack.callback(_is_limited.release)
            most = min((each["num_threads"] for each in _libraries().info()), default=1)
            stack.enter_context(_libraries().limit(limits=max(most // 3, 1)))
        yield
