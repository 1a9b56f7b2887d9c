"""An MLP, a CNN and a transformer, scaled by hand, with one wrong exponent in one layer."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from harness import Family, Trial, draw_key, log_uniform

from jaxcond import scaling

WIDTHS, CLASSES, EXAMPLES, HEAD = (32, 96, 256), 4, 24, 8
# Exponents of the width for the initial deviation, the gradient and the update (Yang and Littwin
# 2023), by which of a parameter's axes grow.
EXPONENTS = {
    "feature_learning": {"output": (0, 1, 0), "both": (-0.5, 1, -1), "input": (-1, 0, -1)},
    "kernel": {"output": (0, 0.5, -0.5), "both": (-0.5, 0.5, -1.5), "input": (-0.5, 0, -1)},
}


def mlp(p, x):
    h = jnp.tanh(x @ p["first"] + p["bias"])
    return jax.nn.relu(jax.nn.relu(h @ p["second"]) @ p["third"]) @ p["readout"]


def cnn(p, x):
    def convolve(h, weights):
        return jax.lax.conv_general_dilated(
            h, weights, (1,), "SAME", None, None, ("NWC", "WIO", "NWC")
        )

    h = jax.nn.relu(convolve(x[None], p["first"]) + p["bias"][None, None])
    return jax.nn.relu(convolve(h, p["second"]))[0].mean(0) @ p["readout"]


def transformer(p, tokens):
    h = p["embedding"][tokens] + p["positions"]
    normed = jax.nn.standardize(h) * p["gain"][None]
    q, k, v = ((normed @ p[name]).reshape(len(h), -1, HEAD) for name in ("query", "key", "value"))
    weights = jax.nn.softmax(jnp.einsum("phd,qhd->hpq", q, k) / HEAD**0.5)
    h += jnp.einsum("hpq,qhd->phd", weights, v).reshape(h.shape) @ p["merge"]
    h += jax.nn.gelu(jax.nn.standardize(h) @ p["up"]) @ p["down"]
    return jax.nn.standardize(h).mean(0) @ p["readout"]


# Each parameter's shape, with 0 for the width, and how to draw the examples.
MODELS = {
    mlp: (
        {"first": (6, 0), "bias": (0,), "second": (0, 0), "third": (0, 0)},
        lambda rng: rng.normal(size=(EXAMPLES, 6)).astype(np.float32),
    ),
    cnn: (
        {"first": (3, 2, 0), "bias": (0,), "second": (2, 0, 0)},
        lambda rng: rng.normal(size=(EXAMPLES, 4, 2)).astype(np.float32),
    ),
    transformer: (
        {"embedding": (9, 0), "positions": (4, 0), "gain": (0,)}
        | dict.fromkeys(("query", "key", "value", "merge", "up", "down"), (0, 0)),
        lambda rng: rng.integers(9, size=(EXAMPLES, 4), dtype=np.int32),
    ),
}


def squared(f, y):
    return jnp.mean((f - y) ** 2)


def cross_entropy(f, y):
    return optax.softmax_cross_entropy(f, y).mean()


# An optimizer at rate 1, the range of its rates, and a loss. The rate is data, to compile less.
TRAININGS = {
    "momentum": (optax.sgd(1.0, 0.9), (3e-3, 5e-2), squared),
    "sgd": (optax.sgd(1.0), (1e-2, 2e-1), cross_entropy),
    "adamw": (optax.adamw(1.0, weight_decay=0.1), (3e-4, 1e-2), cross_entropy),
    "lion": (optax.lion(1.0), (1e-4, 3e-3), squared),
}


class Scaled(eqx.Module):
    inner: optax.GradientTransformation = eqx.field(static=True)
    gradients: dict
    updates: dict
    rate: np.ndarray

    def init(self, parameters):
        return self.inner.init(parameters)

    def update(self, gradients, state, parameters, **_):
        seen = jax.tree.map(jnp.divide, parameters, self.updates)
        steps, state = self.inner.update(
            jax.tree.map(jnp.multiply, gradients, self.gradients), state, seen
        )
        return jax.tree.map(
            lambda step, factor: self.rate * factor * step, steps, self.updates
        ), state


def role(shape):
    return "both" if shape.count(0) == 2 else "output" if shape[-1] == 0 else "input"


def networks(shapes, exponents, seed) -> Callable:
    def make_model(width, key):
        # NumPy compiles nothing, and JAX's key still decides the draw.
        rng = np.random.default_rng([seed, *np.asarray(jax.random.key_data(key))])

        def draw(name, shape):
            base = [n or WIDTHS[0] for n in shape]
            values = rng.normal(size=[n or width for n in shape])
            if name not in ("embedding", "positions"):
                values = 1 + 0 * values if name == "gain" else values / np.prod(base[:-1]) ** 0.5
            return (values * (width / WIDTHS[0]) ** exponents[name][0]).astype(np.float32)

        return {name: draw(name, shape) for name, shape in shapes.items()}

    return make_model


def draw_check(rng, faulty):
    model = list(MODELS)[rng.integers(len(MODELS))]
    shapes, draw_examples = MODELS[model][0] | {"readout": (0, CLASSES)}, MODELS[model][1]
    training, limit = rng.choice(list(TRAININGS)), rng.choice(list(EXPONENTS), p=[0.75, 0.25])
    inner, rates, loss = TRAININGS[training]
    exponents = {name: list(EXPONENTS[limit][role(shape)]) for name, shape in shapes.items()}
    planted, wrong, is_start = (
        rng.choice(list(shapes)),
        rng.choice([-1, -0.5, 0.5, 1]),
        rng.random() < 0.5,
    )
    if is_start and planted in ("readout", "bias", "positions"):
        # These may start smaller.
        wrong = abs(wrong)
    exponents[planted][0 if is_start else 2] += wrong * faulty
    rate = np.float32(log_uniform(rng, *rates))

    def optimizer(width):
        factors = (
            {
                name: np.array((width / WIDTHS[0]) ** each[index], np.float32)
                for name, each in exponents.items()
            }
            for index in (1, 2)
        )
        return Scaled(inner, *factors, np.array(rate))

    seeds = int(rng.choice([2, 3, 6, 6, 6]))
    report = scaling.check(
        networks(shapes, exponents, int(rng.integers(2**31))),
        draw_examples(rng),
        np.eye(CLASSES, dtype=np.float32)[rng.integers(CLASSES, size=EXAMPLES)],
        widths=WIDTHS,
        optimizer=optimizer,
        expect=str(limit),
        loss=loss,
        seeds=seeds,
        apply=model,
        key=draw_key(rng),
    )
    fault = f", {'start' if is_start else 'rate'} of {planted} {wrong:+}" * faulty
    label = f"{model.__name__}, {limit}, {training} at {rate:.2g}, {seeds} seeds{fault}"
    cause = "initial_sizes" if is_start else "own_updates"
    # The cause is right only if the planted layer comes first too.
    is_first = report.details.faulty[:1] == (f"['{planted}']",)
    return Trial(
        report,
        f"{label}; named {report.details.faulty[:3]}",
        (cause if is_first else planted,),
        seeds == 6,
    )


FAMILIES = {"scaling.check": Family(draw_check, level=0.01)}
