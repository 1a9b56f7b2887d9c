"""Time both infinite-width kernels of an MLP: `python analytic_kernel.py [--peer PYTHON]`."""

import argparse
import json

import jax
import numpy as np
from harness import Timing, ask_peer, import_neural_tangents, show, timed

W_STD, B_STD = 2**0.5, 0.1


def ours(options, x):
    from jaxcond import nn
    from jaxcond.ntk import analytic

    layout = {"activation": options.activation, "w_std": W_STD, "b_std": B_STD}
    model = nn.MLP(options.features, 1, 512, options.depth, key=jax.random.key(0), **layout)
    return lambda: analytic(model, x)


def theirs(options, x):
    stax = import_neural_tangents().stax
    activation = {
        "relu": stax.Relu,
        "erf": stax.Erf,
        "gelu": stax.Gelu,
        "tanh": lambda: stax.ElementwiseNumerical(jax.numpy.tanh, 25),
    }[options.activation]
    hidden = [stax.Dense(512, W_STD, B_STD), activation()] * options.depth
    kernel = stax.serial(*hidden, stax.Dense(1, W_STD, B_STD))[2]
    compiled = jax.jit(lambda x: kernel(x, None, ("ntk", "nngp")))
    return lambda: compiled(x)


def measure(build, options, dtype):
    """The timing, and a few entries by which to see that both sides compute the same kernel."""
    jax.config.update("jax_enable_x64", dtype == "float64")
    x = np.random.default_rng(0).normal(size=(options.examples, options.features))
    job = build(options, jax.numpy.asarray(x, dtype))
    return timed(job, options.repeats), np.asarray(job().ntk)[0, -8:].tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", metavar="PYTHON", help="an interpreter with neural-tangents")
    parser.add_argument("--activation", default="relu", choices=["relu", "erf", "gelu", "tanh"])
    for name, default in {"examples": 4096, "features": 32, "depth": 5, "repeats": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--as-peer", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_peer:
        print(json.dumps(measure(theirs, options, options.as_peer)))
        return
    flags = [f"--{name}={value}" for name, value in vars(options).items() if "peer" not in name]
    for dtype in ("float32", "float64"):
        timing, entries = measure(ours, options, dtype)
        peers = {}
        if options.peer:
            seconds, expected = ask_peer(options.peer, __file__, *flags, "--as-peer", dtype)
            np.testing.assert_allclose(entries, expected, rtol=1e-2)
            peers["neural-tangents"] = Timing(*seconds)
        sizes = f"depth {options.depth}, {options.examples} × {options.features}"
        show(f"Analytic kernels, {options.activation}, {sizes}, {dtype}", timing, peers)


if __name__ == "__main__":
    main()
