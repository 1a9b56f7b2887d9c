"""Training inside a sweep, against one large float32 matrix product in the same process."""

import argparse
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from timing import timed

from jaxcond import nn, ntk

FEATURES, SEEDS = 10, 2


class SweepTiming(NamedTuple):
    """Seconds for the first and a later sweep, and two shares of the product's rate."""

    first: float
    warm: float
    whole_share: float
    steps_share: float


def product_rate(side: int) -> float:
    """Floating-point operations a second."""
    matrix = jax.random.normal(jax.random.key(0), (side, side))
    product = jax.jit(lambda a: jnp.matmul(a, a, precision="highest"))
    return 2 * side**3 / timed(lambda: product(matrix)).warm


def time_sweep(
    peak: float,
    *,
    width: int,
    examples: int,
    steps: int,
    depth: int = 2,
    optimizer: optax.GradientTransformation | None = None,
) -> SweepTiming:
    x, y = ntk.examples.smooth_regression(examples, FEATURES)

    def make_model(width, key):
        return nn.MLP(FEATURES, 1, width, depth, key=key)

    def seconds(steps: int) -> float:
        start = time.perf_counter()
        ntk.sweep(make_model, x, y, widths=[width], seeds=SEEDS, steps=steps, optimizer=optimizer)
        return time.perf_counter() - start

    first, warm = seconds(steps), seconds(steps)
    # A run of one step is compiled with less effort, and so once more.
    fixed = min(seconds(1), seconds(1))
    # Forward, and backward to the weights and to the inputs; the first layer has no input gradient.
    per_step = 2 * examples * (3 * (depth - 1) * width**2 + 2 * FEATURES * width + 3 * width)
    at_peak = SEEDS * steps * per_step / peak
    return SweepTiming(first, warm, at_peak / warm, at_peak / (warm - fixed))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--examples", type=int, default=128)
    parser.add_argument("--depth", type=int, default=2)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--side", type=int, default=2048, help="of the reference product")
    sizes = vars(parser.parse_args())

    peak = product_rate(sizes.pop("side"))
    print(f"matrix product on {jax.devices()[0].device_kind}: {peak / 1e9:,.0f} GFLOP/s")
    optimizers = {"default": None, "optax.sgd": optax.sgd(0.05 / sizes["examples"])}
    for name, optimizer in optimizers.items():
        timing = time_sweep(peak, optimizer=optimizer, **sizes)
        print(
            f"{name:10} first {timing.first:6.2f} s  warm {timing.warm:6.2f} s  "
            f"whole sweep {timing.whole_share:.0%} of that rate, "
            f"its steps alone {timing.steps_share:.0%}"
        )
