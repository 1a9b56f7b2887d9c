"""Networks whose gap from the kernel's prediction is known in closed form or by a plain loop."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from harness import Family, Trial, draw_key, log_uniform
from scipy import special

from jaxcond import ntk
from jaxcond._training.optimizers import PlainDescent

TOLERANCE, LEVEL, EXAMPLES, FEATURES = 0.05, 0.01, 8, 3
SAMPLED_WIDTH = 256
KINDS = ("bent", "late", "false derivative")


class Bent(eqx.Module):
    """Two outputs u + strength·flaw(u), with u = Wx. Without a flaw the kernel is constant.

    The flaw is u², or a bend that begins at `onset`, or a part of u that has no derivative.
    """

    weight: jax.Array
    strengths: jax.Array
    onset: jax.Array

    def __call__(self, x):
        u = self.weight @ x
        flaws = jnp.stack([u**2, jnp.maximum(u - self.onset, 0) ** 2, jax.lax.stop_gradient(u)])
        return u + jnp.sum(self.strengths * flaws, axis=0)


ONLY_WEIGHT = Bent(True, False, False)


def plain_gap(x, y, rate, steps, kind, strength, onset=0.0):
    """The error of one output that starts at W = 0, by descent in NumPy."""
    real = linear = np.zeros(FEATURES)
    gap = movement = 0.0
    for _ in range(steps + 1):
        u, over = x @ real, np.maximum(x @ real - onset, 0)
        flaw, slope = {"bent": (u**2, 2 * u), "late": (over**2, 2 * over)}.get(kind, (u, 0))
        f, predicted = u + strength * flaw, x @ linear
        gap = max(gap, np.linalg.norm(f - predicted))
        movement = max(movement, np.linalg.norm(predicted))
        real = real - rate * x.T @ ((f - y) * (1 + strength * slope))
        linear = linear - rate * x.T @ (predicted - y)
    return gap / movement


def strength_for(error, gap_at):
    """A strength whose gap is just above `error`, and that gap."""
    strength = 1e-3
    while (gap := gap_at(strength)) < error:
        strength *= 1.3
    return strength, gap


def data(rng):
    x = rng.normal(size=(EXAMPLES, FEATURES)) * (rng.random((EXAMPLES, FEATURES)) < 0.8)
    y = x @ rng.normal(size=FEATURES)
    y = y / y[np.abs(y).argmax()]
    return x, y, 0.1 / np.linalg.norm(x, 2) ** 2


def check(rng, faulty):
    (x, y, rate), steps = data(rng), int(rng.choice([100, 300]))
    kind, dtype = KINDS[rng.integers(3)], rng.choice(["float32", "float64"])
    reached = x @ np.linalg.pinv(x) @ y
    left = np.linalg.matrix_power(np.eye(EXAMPLES) - rate * x @ x.T, steps) @ reached
    onset = rng.uniform(0.3, 0.6) * (reached - left).max()
    wanted = TOLERANCE * (log_uniform(rng, 2, 3) if faulty else log_uniform(rng, 0.01, 0.35))
    strength, gap = strength_for(wanted, lambda s: plain_gap(x, y, rate, steps, kind, s, onset))
    # The flawed output is far smaller or far larger than the other, which is linear.
    size = log_uniform(rng, 1e-3, 1e3)
    other = size * log_uniform(rng, 12, 1e4) ** rng.choice([1, 1, -1])
    strengths = np.zeros((3, 2))
    strengths[KINDS.index(kind), 0] = strength / (1 if kind == "false derivative" else size)
    with jax.enable_x64(dtype == "float64"):
        model = Bent(*(np.asarray(a, dtype) for a in (np.zeros((2, 3)), strengths, onset * size)))
        report = ntk.check(
            model,
            x,
            np.stack([size * y, other * y], axis=1),
            optimizer=PlainDescent(rate),
            steps=steps,
            trainable=ONLY_WEIGHT,
        )
    cause = "true_derivative" if kind == "false derivative" else "constant_kernel"
    label = f"{kind}, gap {gap:.3g}, sizes {size:.2g} and {other:.2g}, {dtype}"
    return Trial(report, label, (cause,))


def drift(rng, faulty):
    """Scaling one output's gain by √(1 + c) changes its part of the kernel by exactly c."""
    change = TOLERANCE * (log_uniform(rng, 2, 40) if faulty else log_uniform(rng, 1e-3, 0.5))
    gains = log_uniform(rng, 1e-3, 1e3) * np.array([1, log_uniform(rng, 12, 1e4)])
    dtype = rng.choice(["float32", "float64"])
    before = np.asarray(rng.normal(size=(2, FEATURES)), dtype), np.asarray(gains, dtype)
    after = before[0], np.asarray(gains * np.sqrt([1 + change, 1]), dtype)
    with jax.enable_x64(dtype == "float64"):
        report = ntk.drift(before, after, data(rng)[0], apply=gained, trainable=(True, False))
    return Trial(report, f"change {change:.3g}, {dtype}", ("constant_kernel",))


def gained(model, x):
    return model[1] * (model[0] @ x)


@functools.cache
def seed_problem():
    """For a weak bend, the error is proportional to its strength. This gives their ratio."""
    x, y, rate = data(np.random.default_rng(0))
    return x, np.stack([y, y], axis=1), rate, plain_gap(x, y, rate, 20, "bent", 1e-4) / 1e-4


def scattered(error_at, scatter):
    """Makes networks whose log errors are normal around log `error_at(width)`."""

    def make_model(width, key):
        noise = np.random.default_rng(np.asarray(jax.random.key_data(key))).normal()
        strengths = np.zeros((3, 2), "f4")
        strengths[0] = error_at(width) * np.exp(scatter * noise) / seed_problem()[3]
        return Bent(np.zeros((2, FEATURES), "f4"), strengths, np.zeros((), "f4"))

    return make_model


def seeds_setup(rng, faulty):
    """The tolerance is small, so that even the worst seed's bend is weak."""
    tolerance, seeds = 5e-4, int(rng.choice([2, 3, 5, 8]))
    scatter, factor = rng.uniform(0.1, 0.9), log_uniform(rng, 2, 8)
    error = tolerance * (factor if faulty else 1 / factor)
    x, y, rate, _ = seed_problem()
    options = {"x": x, "y": y, "seeds": seeds, "steps": 20, "tolerance": tolerance}
    options |= {"optimizer": PlainDescent(rate), "trainable": ONLY_WEIGHT, "key": draw_key(rng)}
    label = f"{seeds} seeds, scatter {scatter:.2f}, error {error / tolerance:.2g} tolerances"
    return error, scatter, options, label, np.log(factor) * np.sqrt(seeds) / scatter


def sweep(rng, faulty):
    error, scatter, options, label, signal = seeds_setup(rng, faulty)
    widths = [8, 16][rng.integers(2) :]
    report = ntk.sweep(
        scattered(lambda w: error * (16 / w) ** 0.5, scatter), widths=widths, **options
    )
    ample = len(widths) * (options["seeds"] - 1) >= 4 and signal > 6
    return Trial(report, f"{label}, widths {widths}", ("constant_kernel",), ample)


def flow_gaps(x, y, rate, steps, gains):
    """The errors of descent under gain·xxᵀ, for each gain, against the flow under xxᵀ."""
    values, vectors = np.linalg.eigh(x @ x.T)
    times, targets = np.arange(steps + 1)[:, None], vectors.T @ y
    flow = -np.expm1(-rate * values * times) * targets
    descent = (1 - (1 - rate * gains[:, None, None] * values) ** times) * targets
    return np.linalg.norm(descent - flow, axis=2).max(axis=1) / np.linalg.norm(flow[-1])


def sampled_sweep(rng, faulty):
    """Linear models, whose kernels have a scatter of order width^−½ and a bias of order 1/width."""
    (x, y, rate), width, seeds = data(rng), int(rng.choice([16, 64])), int(rng.choice([4, 8, 32]))
    rate, steps, bias = rate / 10, 100, rng.choice([-1, 1]) * log_uniform(rng, 0.1, 10)
    factor = log_uniform(rng, 2, 4)

    def gains(strength, at, noise):
        return np.exp(strength * (noise * (width / at) ** 0.5 + bias * width / at))

    def log_gaps(strength):
        noise = special.ndtri((np.arange(200) + 0.5) / 200)
        return np.log(flow_gaps(x, y, rate, steps, gains(strength, width, noise)))

    # A correct set-up's gap is at most the tolerance over `factor`, even with the search's steps.
    wanted = TOLERANCE * (factor if faulty else 0.75 / factor)
    strength, gap = strength_for(wanted, lambda strength: np.exp(log_gaps(strength).mean()))

    def make_model(at, key):
        noise = np.random.default_rng(np.asarray(jax.random.key_data(key))).normal()
        return np.zeros(FEATURES, "f4"), np.asarray(gains(strength, at, noise) ** 0.5, "f4")

    options = {"optimizer": PlainDescent(rate), "steps": steps, "key": draw_key(rng)}
    options |= {"apply": gained, "trainable": (True, False), "against": "sampled"}
    report = ntk.sweep(make_model, x, y, widths=[width], seeds=seeds, **options)
    label = f"width {width}, {seeds} seeds, gap {gap:.3g}, bias {bias:.2g} of the scatter"
    # The reference's bias hides its share of a gap, and "breaks" allows for as much again.
    visible = factor * (1 - 2 * width / SAMPLED_WIDTH) if faulty else factor
    signal = np.log(visible) * np.sqrt(seeds) / log_gaps(strength).std()
    return Trial(report, label, ("initial_kernel",), seeds > 4 and signal > 6)


def map_depth(rng, faulty):
    """Only one cell of a faulty map is outside the tolerance."""
    error, scatter, options, label, signal = seeds_setup(rng, faulty)
    inside = min(error, options["tolerance"] ** 2 / error)

    def make_model(width, depth, key):
        return scattered(lambda _: error if depth == 2 else inside, scatter)(width, key)

    report = ntk.map_depth(make_model, widths=[8], depths=[1, 2], **options)
    return Trial(report, label, ("constant_kernel",), options["seeds"] >= 5 and signal > 7)


def monitor(rng, faulty):
    """The flawed output's gap is set by formula. The checkpoints go out, and may come back."""
    x, direction = data(rng)[0], rng.normal(size=FEATURES)
    direction /= (x @ direction)[np.abs(x @ direction).argmax()]
    kind, dtype = KINDS[rng.integers(3)], rng.choice(["float32", "float64"])
    distances = rng.permutation(np.append(rng.uniform(0, 1, rng.integers(1, 8)), 1))
    u, onset = np.outer(distances, x @ direction), rng.uniform(0.3, 0.6)
    flaw = {"bent": u**2, "late": np.maximum(u - onset, 0) ** 2}.get(kind, u)

    def gap_at(strength):
        gap, movement = (np.linalg.norm(part, axis=1).max() for part in (flaw, u + strength * flaw))
        return strength * gap / movement

    wanted = TOLERANCE * (log_uniform(rng, 2, 8) if faulty else log_uniform(rng, 0.01, 0.35))
    strength, gap = strength_for(wanted, gap_at)
    size = log_uniform(rng, 1e-3, 1e3)
    other = size * log_uniform(rng, 30, 1e4) ** rng.choice([1, 1, -1])
    strengths = np.zeros((3, 2))
    strengths[KINDS.index(kind), 0] = strength / (1 if kind == "false derivative" else size)

    def model_at(distance):
        weight = distance * np.outer([size, other], direction)
        return Bent(*(np.asarray(a, dtype) for a in (weight, strengths, onset * size)))

    with jax.enable_x64(dtype == "float64"):
        watcher = ntk.Monitor(model_at(0), x, trainable=ONLY_WEIGHT)
        for step, distance in enumerate(distances, 1):
            watcher.record(step, model_at(distance))
        report = watcher.report(TOLERANCE)
    cause = "unexplained" if kind == "false derivative" else "constant_kernel"
    label = f"{kind}, gap {gap:.3g}, sizes {size:.2g} and {other:.2g}, {dtype}"
    return Trial(report, label, (cause,))


FAMILIES = {
    "ntk.check": Family(check),
    "ntk.drift": Family(drift),
    "ntk.sweep": Family(sweep, LEVEL),
    "ntk.sweep(sampled)": Family(sampled_sweep, LEVEL),
    "ntk.map_depth": Family(map_depth, LEVEL),
    "ntk.Monitor": Family(monitor),
}
