"""S-curves against SciPy's solve_ivp per mode, and the cost of a step against the data's size."""

import jax
import numpy as np
from scipy.integrate import solve_ivp
from timing import show, timed

from jaxcond import deep_linear

LAYERS, START = 3, 1e-3
values, times = np.linspace(0.5, 5, 1000), np.linspace(0, 30, 1000)


def by_scipy(method, tolerance, values=values):
    def field(t, a, s):
        return LAYERS * np.abs(a) ** (2 - 2 / LAYERS) * (s - a)

    options = {"rtol": tolerance, "atol": tolerance * START}
    return np.vstack(
        [solve_ivp(field, (0, 30), [START], method, times, args=(s,), **options).y for s in values]
    )


def loosest_tolerance(method, exact):
    """The cheapest setting that meets 1e-8·s on every tenth mode."""
    for tolerance in 10.0 ** -np.arange(8, 14):
        error = np.abs(by_scipy(method, tolerance, values[::10]) - exact[::10]) / values[::10, None]
        if error.max() <= 1e-8:
            return tolerance
    raise RuntimeError(f"{method} does not agree with s_curve")


with jax.enable_x64(True):

    def ours():
        return deep_linear.s_curve(times, values[:, None], START, layers=LAYERS)

    own, peers = timed(ours), {}
    for method in ("LSODA", "DOP853"):
        tolerance = loosest_tolerance(method, np.asarray(ours()))
        peers[f"solve_ivp {method}, rtol {tolerance:g}"] = timed(
            lambda method=method, tolerance=tolerance: by_scipy(method, tolerance), repeats=1
        )
show("1000 modes × 1000 times, 3 layers", own, peers)

generator = np.random.default_rng(0)
for examples in (100, 100_000):
    x = deep_linear.whiten(generator.normal(size=(examples, 32)))
    y = x @ np.random.default_rng(1).normal(size=(32, 16)) / 6
    model = deep_linear.DeepLinear.aligned(x, y, layers=3, a0=0.01, key=jax.random.key(0))
    long, short = (
        timed(
            lambda job=(model, x, y), steps=steps: deep_linear.check(*job, steps=steps).error,
            repeats=3,
        ).warm
        for steps in (22_000, 2000)
    )
    print(f"check on {examples:,} examples: {(long - short) / 20_000 * 1e6:.1f} µs a step")
