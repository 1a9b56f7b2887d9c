"""Time and peak memory of `ntk.check` on many examples."""

import argparse
import resource
import time

import jax

from jaxcond import nn, ntk

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--examples", type=int, default=20_000)
parser.add_argument("--width", type=int, default=256)
parser.add_argument("--against", default="auto")
options = parser.parse_args()

x, y = ntk.examples.smooth_regression(options.examples, 10)
model = nn.MLP(10, 1, options.width, 2, key=jax.random.key(0))
start = time.perf_counter()
report = ntk.check(model, x, y, against=options.against)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
print(f"{report!r}, {report.details.steps[-1]} steps")
print(f"{time.perf_counter() - start:.0f} s, peak {peak:.2f} GB")
