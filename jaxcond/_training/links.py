"""Connections among a job's processes, which wait without a limit and notice a death at once.

JAX's collectives do neither: they give up on a late process, and hang on one that has left. So they
only say where process 0 listens, and it then passes on what each process sends.
"""

import contextlib
import json
import queue
import secrets
import socket
import threading
from typing import Any, final

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .._errors import InputError

_CONNECT_SECONDS = 120
_CARD_BYTES = 512
# A machine that loses its power closes nothing. These find it out in about a minute.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 4}


@final
class Links:
    """This process's end. `sockets` lead from process 0 to each other one, and from those to 0."""

    def __init__(self, index: int, count: int, sockets: dict[int, socket.socket]):
        self._index, self._sockets = index, sockets
        self._inboxes = [queue.SimpleQueue() for _ in range(count)]
        self._sending, self._stopped, self._is_closed = threading.Lock(), [], False
        for peer in sockets:
            threading.Thread(target=self._receive, args=(peer,), daemon=True).start()

    def gather(self, data: Any) -> list[Any]:
        """Every process's `data`, in order. All of them must call it."""
        self._deliver(json.dumps({"from": self._index, "data": data}).encode() + b"\n")
        return [self._next(inbox)["data"] for inbox in self._inboxes]

    def require_all(self) -> None:
        if self._stopped:
            raise InputError(
                f"Process {self._stopped[0]} of {len(self._inboxes)} has stopped or cannot be "
                "reached, so this one stops too. Its own output may say why. If the runs were "
                "stored (`--resume`, or `directory`), the same command goes on from them."
            )

    def close(self) -> None:
        self._is_closed = True
        for link in self._sockets.values():
            with link, contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def _next(self, inbox: queue.SimpleQueue) -> dict[str, Any]:
        while True:
            # A process that has sent its last message may leave before that is read.
            if self._stopped and inbox.empty():
                self.require_all()
            with contextlib.suppress(queue.Empty):
                return inbox.get(timeout=0.2)

    def _receive(self, peer: int) -> None:
        with contextlib.suppress(OSError, ValueError), self._sockets[peer].makefile("rb") as lines:
            for line in lines:
                self._deliver(line, peer)
        stopped = self._index if self._is_closed else peer
        self._deliver(json.dumps({"stopped": stopped}).encode() + b"\n", peer)

    def _deliver(self, line: bytes, source: int | None = None) -> None:
        message, onward = json.loads(line), self._sockets.keys() - {source}
        # Process 0 passes on one message at a time, so a stop is heard after all that led to it.
        # The others must go on reading while they send, or two full buffers would block for ever.
        with self._sending if self._index == 0 else contextlib.nullcontext():
            for peer in onward:
                # A broken link is reported by the thread that reads it.
                with contextlib.suppress(OSError):
                    self._sockets[peer].sendall(line)
            if "stopped" in message:
                self._stopped.append(message["stopped"])
            else:
                self._inboxes[message["from"]].put(message)


def connect(coordinator: str | None) -> Links:
    """Every process of `jax.distributed` calls it. `coordinator` is process 0's HOST:PORT."""
    index, count = jax.process_index(), jax.process_count()
    # Unlike a collective, this waits for a late process however long it takes.
    with multihost_utils.live_devices(jax.devices()):
        machines = _exchange(socket.gethostname())
    host = "127.0.0.1" if len(set(machines)) == 1 else machines[0]
    host = coordinator.rpartition(":")[0].strip("[]") if coordinator else host
    try:
        sockets = _accept(host, count) if index == 0 else _call(host, index)
    except OSError as error:
        raise InputError(
            f"The processes cannot connect to process 0 at {host}: {error}. Set "
            "JAX_COORDINATOR_ADDRESS to a HOST:PORT of process 0 that all of them can reach."
        ) from None
    for link in sockets.values():
        link.settimeout(None)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name in _KEEPALIVE.keys() & vars(socket).keys():
            link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE[name])
    return Links(index, count, sockets)


def is_loopback(host: str) -> bool:
    return host.startswith("127.") or host in ("localhost", "::1")


def _accept(host: str, count: int) -> dict[int, socket.socket]:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    password, sockets = secrets.token_hex(16), {}
    greetings = {_greeting(password, peer): peer for peer in range(1, count)}
    address = (host if is_loopback(host) else "", 0)
    with socket.create_server(address, family=family, backlog=count) as server:
        server.settimeout(_CONNECT_SECONDS)
        _exchange([server.getsockname()[1], password])
        while len(sockets) < count - 1:
            link, _ = server.accept()
            link.settimeout(_CONNECT_SECONDS)
            greeting = link.recv(len(_greeting(password, 0)), socket.MSG_WAITALL)
            if greeting in greetings:
                sockets[greetings[greeting]] = link
            else:
                link.close()
    return sockets


def _call(host: str, index: int) -> dict[int, socket.socket]:
    port, password = _exchange(None)[0]
    link = socket.create_connection((host, port), _CONNECT_SECONDS)
    link.sendall(_greeting(password, index))
    return {0: link}


def _greeting(password: str, index: int) -> bytes:
    return f"{password}{index:08}".encode()


def _exchange(data: Any) -> list[Any]:
    """Every process's few bytes. `process_allgather` needs equally many devices in each."""
    devices = jax.devices()
    mesh = Mesh(np.array(devices), ("devices",))
    card = np.frombuffer(json.dumps(data).encode().ljust(_CARD_BYTES), np.uint8)
    cards = jax.make_array_from_callback(
        (len(devices), _CARD_BYTES),
        NamedSharding(mesh, PartitionSpec("devices")),
        lambda _: card[None],
    )
    rows = multihost_utils.process_allgather(cards, tiled=True)
    by_process = {device.process_index: row for device, row in zip(devices, rows, strict=True)}
    return [json.loads(by_process[process].tobytes()) for process in sorted(by_process)]
