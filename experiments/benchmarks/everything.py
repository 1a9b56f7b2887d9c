"""Every public function and command: first call, warm call and peak memory, as a table.

python everything.py [PREFIX ...]

Each job runs in a new process, with jaxcond already imported for a function. A command's first run
has an empty compilation cache, and its warm run the cache that the first left.
"""

import contextlib
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

from jobs import COMMANDS, FUNCTIONS
from timing import timed


def measure(name: str, size: int) -> str:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        if name in FUNCTIONS:
            timing, who = timed(FUNCTIONS[name].prepare(size), repeats=1), resource.RUSAGE_SELF
        else:
            line = [sys.executable, "-m", "jaxcond", *COMMANDS[name].prepare(size)]
            options = {"env": os.environ | {"XDG_CACHE_HOME": folder}, "capture_output": True}
            timing = timed(lambda: subprocess.run(line, check=True, **options), repeats=1)
            who = resource.RUSAGE_CHILDREN
    seconds = " / ".join(f"{float(f'{value:.2g}'):g}" for value in timing)
    return f"{size:,} | {seconds} | {resource.getrusage(who).ru_maxrss / 1e6:.1f}"


if __name__ == "__main__":
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["jobs"])
    print("| Call | Size in |" + " Size | First / warm, s | Peak, GB |" * 2)
    print("|---" * 8 + "|")
    for name, job in (FUNCTIONS | COMMANDS).items():
        if name.startswith(tuple(sys.argv[1:]) or ""):
            cells = []
            for size in job.sizes:
                with ProcessPoolExecutor(1, context) as process:
                    cells.append(process.submit(measure, name, size).result())
            print(f"| `{name}` | {job.unit} | {' | '.join(cells)} |", flush=True)
