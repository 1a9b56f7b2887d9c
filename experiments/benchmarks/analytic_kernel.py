"""Time both infinite-width kernels of a network: `python analytic_kernel.py [--peer PYTHON]`.

`--network pooled` or `flattened` takes `depth` 3×3 convolutions, on images of `side`² × 3.
"""

import argparse
import json

import jax
import numpy as np
from timing import Timing, ask_peer, import_neural_tangents, show, timed

W_STD, B_STD = 2**0.5, 0.1


def ours(options, x):
    import equinox as eqx

    from jaxcond import nn
    from jaxcond.ntk import analytic

    layout = {"w_std": W_STD, "b_std": B_STD}
    keys = jax.random.split(jax.random.key(0), options.depth + 1)
    if options.network == "mlp":
        sizes = options.features, 1, 512, options.depth
        model = nn.MLP(*sizes, activation=options.activation, key=keys[0], **layout)
    else:
        layers = []
        for key in keys[1:]:
            conv = nn.Conv(32 if layers else 3, 32, (3, 3), key=key, **layout)
            layers += [conv, nn.Activation(options.activation)]
        pooled = options.network == "pooled"
        readout = nn.Dense(32 if pooled else 32 * options.side**2, 1, key=keys[0], **layout)
        model = eqx.nn.Sequential(
            [*layers, nn.GlobalAvgPool() if pooled else nn.Flatten(), readout]
        )
    return lambda: analytic(model, x)


def theirs(options, x):
    stax = import_neural_tangents().stax
    activation = {
        "relu": stax.Relu,
        "erf": stax.Erf,
        "gelu": stax.Gelu,
        "tanh": lambda: stax.ElementwiseNumerical(jax.numpy.tanh, 25),
    }[options.activation]
    if options.network == "mlp":
        hidden = [stax.Dense(512, W_STD, B_STD), activation()] * options.depth
    else:
        conv = stax.Conv(32, (3, 3), padding="SAME", W_std=W_STD, b_std=B_STD)
        merge = stax.GlobalAvgPool() if options.network == "pooled" else stax.Flatten()
        hidden, x = [conv, activation()] * options.depth + [merge], x.transpose(0, 2, 3, 1)
    kernel = stax.serial(*hidden, stax.Dense(1, W_STD, B_STD))[2]
    compiled = jax.jit(lambda x: kernel(x, None, ("ntk", "nngp")))
    return lambda: compiled(x)


def measure(build, options, dtype):
    """The timing, and a few entries by which to see that both sides compute the same kernel."""
    jax.config.update("jax_enable_x64", dtype == "float64")
    x = np.random.default_rng(0).normal(size=(options.examples, *example_shape(options)))
    job, results = build(options, jax.numpy.asarray(x, dtype)), {}

    def keep():
        results["last"] = job()
        return results

    return timed(keep, options.repeats), np.asarray(results["last"].ntk)[0, -8:].tolist()


def example_shape(options):
    return (options.features,) if options.network == "mlp" else (3, options.side, options.side)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", metavar="PYTHON", help="an interpreter with neural-tangents")
    parser.add_argument("--activation", default="relu", choices=["relu", "erf", "gelu", "tanh"])
    parser.add_argument("--network", default="mlp", choices=["mlp", "pooled", "flattened"])
    parser.add_argument("--dtypes", default="float32,float64")
    numbers = {"examples": 4096, "features": 32, "side": 8, "depth": 5, "repeats": 5}
    for name, default in numbers.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--as-peer", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_peer:
        print(json.dumps(measure(theirs, options, options.as_peer)))
        return
    flags = [f"--{name}={value}" for name, value in vars(options).items() if "peer" not in name]
    for dtype in options.dtypes.split(","):
        timing, entries = measure(ours, options, dtype)
        peers = {}
        if options.peer:
            seconds, expected = ask_peer(options.peer, __file__, *flags, "--as-peer", dtype)
            np.testing.assert_allclose(entries, expected, rtol=1e-2)
            peers["neural-tangents"] = Timing(*seconds)
        shape = options.examples, *example_shape(options)
        sizes = f"{options.network}, depth {options.depth}, inputs {shape}"
        show(f"Analytic kernels, {options.activation}, {sizes}, {dtype}", timing, peers)


if __name__ == "__main__":
    main()
