"""Timing, and running a peer in its own environment. It imports nothing from jaxcond."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax


class Timing(NamedTuple):
    first: float
    warm: float


def timed(job: Callable[[], Any], repeats: int = 7) -> Timing:
    """Seconds for the first call, which compiles, and the median of the later ones."""
    seconds = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        jax.block_until_ready(job())
        seconds.append(time.perf_counter() - start)
    return Timing(seconds[0], statistics.median(seconds[1:]))


def ask_peer(python: str, script: str, *arguments: object) -> Any:
    """Run `script` with another interpreter, and read the JSON on its last line."""
    command = [python, script, *map(str, arguments)]
    finished = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(finished.stdout.splitlines()[-1])


def import_neural_tangents() -> Any:
    # Its experimental module needs TensorFlow, which no benchmark uses.
    name = "neural_tangents.experimental"
    sys.modules[name] = type(sys)(name)
    import neural_tangents

    return neural_tangents


def show(job: str, ours: Timing, peers: dict[str, Timing]) -> None:
    print(f"{job}, on {jax.devices()[0].device_kind}")
    for name, timing in {"jaxcond": ours, **peers}.items():
        ratio = "" if name == "jaxcond" else f"  {timing.warm / ours.warm:8.1f}× ours"
        print(f"  {name:38} first {timing.first:8.3f} s  warm {timing.warm * 1e3:11.3f} ms{ratio}")
