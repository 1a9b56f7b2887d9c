"""Training inside a sweep, against one large float32 matrix product in the same process."""

import argparse
import time

import jax
import jax.numpy as jnp
import optax
from harness import timed

from jaxcond import nn, ntk

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--width", type=int, default=1024)
parser.add_argument("--examples", type=int, default=128)
parser.add_argument("--depth", type=int, default=2)
parser.add_argument("--steps", type=int, default=500)
parser.add_argument("--side", type=int, default=2048, help="of the reference product")
options = parser.parse_args()
width, examples, depth, features, seeds = options.width, options.examples, options.depth, 10, 2

matrix = jax.random.normal(jax.random.key(0), (options.side,) * 2)
product = jax.jit(lambda a: jnp.matmul(a, a, precision="highest"))
peak = 2 * options.side**3 / timed(lambda: product(matrix)).warm
print(f"matrix product on {jax.devices()[0].device_kind}: {peak / 1e9:,.0f} GFLOP/s")

x, y = ntk.examples.smooth_regression(examples, features)
# Forward, and backward to the weights and to the inputs; the first layer has no input gradient.
per_step = 2 * examples * (3 * (depth - 1) * width**2 + 2 * features * width + 3 * width)


def make_model(width, key):
    return nn.MLP(features, 1, width, depth, key=key)


for name, optimizer in {"default": None, "optax.sgd": optax.sgd(0.05 / examples)}.items():
    seconds = []
    for steps in (options.steps, options.steps, 1):
        start = time.perf_counter()
        ntk.sweep(make_model, x, y, widths=[width], seeds=seeds, steps=steps, optimizer=optimizer)
        seconds.append(time.perf_counter() - start)
    first, warm, fixed = seconds
    work = seeds * options.steps * per_step
    print(
        f"{name:10} first {first:6.2f} s  warm {warm:6.2f} s  "
        f"whole sweep {work / warm / peak:.0%} of that rate, "
        f"its steps alone {work / (warm - fixed) / peak:.0%}"
    )
