"""Identities that are true by algebra, in mixed units, with a fault in one part."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from harness import Family, Trial, draw_key, log_uniform
from jax.tree_util import Partial

from jaxcond import probes
from setups.policy import LEVEL, TOLERANCE, is_quiet


def precision(rng):
    dtype = (np.float32, np.float64)[rng.integers(2)]
    return dtype, math.sqrt(np.finfo(dtype).eps)


def fault(rng, faulty, tolerance):
    """A relative error of either sign, from twice the tolerance to a half."""
    return faulty * rng.choice([-1, 1]) * log_uniform(rng, 2 * tolerance, 0.5)


@jax.custom_vjp
def misruled(values, factors):
    """The identity, with a derivative rule that multiplies by `factors`."""
    return values


misruled.defvjp(
    lambda values, factors: (values, factors),
    lambda factors, cotangent: (cotangent * factors, jnp.zeros_like(factors)),
)


def rule_factors(rng, size, part, error):
    """In a third of the set-ups the rule is wrong, so autodiff hides a fault or invents one."""
    factors, is_wrong = np.ones(size), rng.random() < 1 / 3
    factors[part] += is_wrong * (error or 0.3)
    return factors, ", wrong rule" * is_wrong


def regression_loss(x, y, offsets, rule, w):
    w = misruled(w, rule.astype(w.dtype))
    return jnp.sum((x @ w - y) ** 2) / 2 + jnp.sum(offsets @ w)


def normal_equations(gram, moments, factors, w):
    return factors * (gram @ w - moments)


def gradient(rng, faulty):
    (dtype, tolerance), size = precision(rng), rng.choice([4, 80])
    units = log_uniform(rng, 1e-5, 1e5, size)
    x = rng.normal(size=(30, size)) * (rng.random((30, size)) < rng.uniform(0.3, 1)) * units
    w, y = rng.normal(size=size) * log_uniform(rng, 0.1, 10, size) / units, rng.normal(size=30)
    # The last entry is zero by cancellation.
    x[:, -1], offsets = 0, np.zeros((30, size))
    column = rng.normal(size=30) * units[-1]
    offsets[:, -1] = column - column.mean()
    x, y, w, offsets = (item.astype(dtype) for item in (x, y, w, offsets))
    # The fault goes into the smallest entry whose terms do not nearly cancel.
    exact = x.T.astype(float) @ (x.astype(float) @ w - y)
    terms = np.linalg.norm(x.T, axis=1) * np.linalg.norm(np.abs(x) @ np.abs(w) + np.abs(y)) / 30
    part = np.argmin(np.where(np.abs(exact) > terms / 2, np.abs(exact), np.inf))
    error, factors = fault(rng, faulty, tolerance), np.ones(size)
    factors[part] += error
    rule, label = rule_factors(rng, size, part, error)
    report = probes.gradient(
        Partial(regression_loss, x, y, offsets, rule),
        Partial(normal_equations, x.T @ x, x.T @ y, factors),
        w,
    )
    return Trial(report, f"{dtype.__name__}, {size} weights, {error:.1e}{label}", ("gradient",))


def coupled_field(couplings, units, rule, x):
    """The gradient of u·Cu/2 with u = sin(x / units), if C is symmetric."""
    angles = misruled(x, rule.astype(x.dtype)) / units
    return jnp.cos(angles) / units * (couplings @ jnp.sin(angles))


def conservative(rng, faulty):
    (dtype, tolerance), size = precision(rng), rng.choice([4, 40, 150])
    units, stiffness = log_uniform(rng, 1e-3, 1e3, size), log_uniform(rng, 1e-3, 1e3, size)
    couplings = rng.normal(size=(size, size)) * (rng.random((size, size)) < rng.uniform(0.1, 1))
    row, column = rng.choice(size, 2, replace=False)
    couplings[row, column] = rng.uniform(0.5, 2)
    couplings = (couplings + couplings.T) * np.outer(stiffness, stiffness)
    error = fault(rng, faulty, tolerance)
    couplings[row, column] *= 1 + error
    rule, label = rule_factors(rng, size, row, error)
    field = Partial(coupled_field, couplings.astype(dtype), units.astype(dtype), rule)
    x = (rng.uniform(-1, 1, size) * (rng.random(size) < 0.8) * units).astype(dtype)
    report = probes.conservative(field, x, key=draw_key(rng))
    label = f"{dtype.__name__}, {size} coordinates, {error:.1e}{label}"
    return Trial(report, label, ("symmetric_jacobian",))


def spirals(amplitudes, rates, turns, rule, t):
    phases = misruled(t * jnp.ones(3, t.dtype), rule.astype(t.dtype))
    radii = amplitudes * jnp.exp(rates * phases)
    return {"q": radii * jnp.cos(turns * phases), "p": radii * jnp.sin(turns * phases)}


def spiral_field(rates, turns, errors, onset, t, state):
    q, p, factors = state["q"], state["p"], 1 + errors * (t >= onset)
    return {"q": factors * (rates * q - turns * p), "p": factors * (rates * p + turns * q)}


def solves(rng, faulty):
    (dtype, tolerance), span = precision(rng), log_uniform(rng, 1e-3, 1e3)
    times = np.linspace(0, span, rng.choice([3, 9, 25])).astype(dtype)
    amplitudes, rates = log_uniform(rng, 1e-6, 1e6, 3), rng.uniform(-12, 12, 3) / span
    # The first spiral does not grow, and its coordinates cross zero at some of the times.
    rates[0], turns = 0, np.array([2 * np.pi, *rng.uniform(0, 20, 2)]) / span
    part, error, errors = rng.integers(3), fault(rng, faulty, tolerance), np.zeros(3)
    errors[part], onset = error, np.array(rng.choice(times), float)
    rule, label = rule_factors(rng, 3, part, error)
    amplitudes, rates, turns = (item.astype(dtype) for item in (amplitudes, rates, turns))
    report = probes.solves(
        Partial(spirals, amplitudes, rates, turns, rule),
        Partial(spiral_field, rates, turns, errors, onset),
        times,
    )
    label = f"{dtype.__name__}, {error:.1e} from t = {onset:.2g} of {span:.2g}{label}"
    return Trial(report, label, ("solves",))


def energies(masses, stiffness, rule, mixing, state):
    q, p = state["q"], misruled(state["p"], rule.astype(state["p"].dtype))
    return mixing @ (p**2 / (2 * masses) - stiffness * jnp.cos(q))


def pendulums(inverse_masses, stiffness, errors, onset, depth, t, state):
    """A wrong mass acts from the time `onset`, at angles below `depth`."""
    q, p = state["q"], state["p"]
    factors = 1 + errors * (t >= onset) * (q < depth)
    return {"q": factors * inverse_masses * p, "p": -stiffness * jnp.sin(q)}


def conserved(rng, faulty):
    dtype, tolerance = precision(rng)
    pace = log_uniform(rng, 1e-2, 1e2)
    masses, frequencies = log_uniform(rng, 1e-4, 1e4, 2), pace * rng.uniform(0.5, 2, 2)
    mixing = np.eye(2)
    if rng.random() < 1 / 3:
        # One sum of both energies, in which the smaller is still above the larger's rounding.
        mixing[0, 1], mixing[1, 1] = 1, 0
        masses[1] = masses[0] * log_uniform(rng, 1e-3, 1)
    part, error, errors = rng.integers(2), fault(rng, faulty, tolerance), np.zeros(2)
    if mixing[0, 1]:
        error = faulty * rng.uniform(0.1, 0.5)
    errors[part], start = error, rng.uniform(0.5, 2, 2)
    kind = rng.choice(["at once", "late", "far from the start"])
    onset = np.array(rng.uniform(5, 30) / pace if kind == "late" else 0.0)
    depth = np.array(-0.4 if kind == "far from the start" else np.inf)
    rule, label = rule_factors(rng, 2, part, -error / (1 + error))
    masses, stiffness = masses.astype(dtype), (masses * frequencies**2).astype(dtype)
    report = probes.conserved(
        Partial(energies, masses, stiffness, rule, mixing),
        Partial(pendulums, 1 / masses, stiffness, errors, onset, depth),
        {"q": start.astype(dtype), "p": np.zeros(2, dtype)},
        key=draw_key(rng),
    )
    label = f"{dtype.__name__}, {error:.1e} {kind}{label}{', summed' * bool(mixing[0, 1])}"
    return Trial(report, label, ("conserved",))


def order(rng, faulty):
    points, repeats = rng.choice([3, 5, 10]), rng.choice([1, 4])
    sizes = log_uniform(rng, 1e-6, 1e3) * rng.choice([2.0, 4.0]) ** np.arange(points)
    expected, scatter = rng.choice([-1, -0.5, 1, 2, 4]), log_uniform(rng, 1e-3, 0.5)
    exponent = expected + faulty * rng.choice([-1, 1]) * log_uniform(rng, 0.3, 2)
    is_late = bool(faulty and points == 10 and rng.random() < 0.5)
    # A late fault has the right exponent until the last three sizes.
    logs = np.log(sizes / sizes[2 if expected > 0 else -3])
    exponents = np.where(is_late & (logs * expected > 0), expected, exponent)
    scatter = min(scatter, 0.02) if is_late else scatter
    noise = np.exp(scatter * rng.normal(size=(points, repeats)))
    errors = log_uniform(rng, 1e-8, 1e8) * np.exp(exponents * logs)[:, None] * noise
    standard_error = scatter / (np.log(sizes).std() * math.sqrt(noise.size))
    return Trial(
        probes.order(sizes, errors, expected=expected),
        f"{points} sizes, {repeats} repeats, scatter {scatter:.2g}, exponent {exponent:.2f}"
        + ", late" * is_late,
        ("exponent",),
        ample=standard_error < (0.003 if noise.size == 3 else 0.02),
    )


SIZE, FIRST_LEAF = 24, 20
LAWS = ("normal", "exponential", "lognormal", "events", "shared")


def noisy(mean, spread, law, chance, key):
    """Each coordinate's noise has mean 0 and variance 1 under its `law`."""
    normal = jax.random.normal(key, (SIZE,), mean.dtype)
    uniform = jax.scipy.special.ndtr(normal)
    laws = [
        normal,
        -jax.scipy.special.log_ndtr(normal) - 1,
        (jnp.exp(normal - 0.5) - 1) / (np.e - 1) ** 0.5,
        ((uniform < chance) - chance) / jnp.sqrt(chance * (1 - chance)),
        jnp.full(SIZE, normal[0]),
    ]
    sample = mean + spread * jax.lax.select_n(law, *laws)
    return {"first": sample[:FIRST_LEAF], "second": sample[FIRST_LEAF:]}


def sampled_mean(rng, faulty):
    dtype = rng.choice([np.float32, np.float64])
    samples = int(rng.choice([3, 40, 400, 8192, 32_768], p=[0.05, 0.1, 0.15, 0.1, 0.6]))
    units = log_uniform(rng, 1e-8, 1e8) * log_uniform(rng, 1e-6, 1e6, SIZE) ** rng.random()
    exact = units * rng.normal(size=SIZE) * (rng.random(SIZE) < rng.choice([0.3, 1]))
    exact[[0, -1]] = units[[0, -1]]
    spread = units * log_uniform(rng, 1e-3, 3) * log_uniform(rng, 0.3, 1, SIZE)
    spread *= np.where(exact == 0, 0.01, 1)
    law = rng.choice(rng.integers(len(LAWS), size=rng.integers(1, 4)), SIZE).astype(np.int32)
    chance = log_uniform(rng, log_uniform(rng, 1e-3, 0.3), 0.5, SIZE)
    leaves = [slice(FIRST_LEAF), slice(FIRST_LEAF, None)]

    mean, kind = exact.copy(), rng.choice(["all", "leaf", "smallest", "any"]) if faulty else ""
    change = rng.choice([-1, 1]) * log_uniform(rng, 2 * TOLERANCE, 2)
    if kind in ("all", "leaf"):
        mean[leaves[rng.integers(2)] if kind == "leaf" else slice(None)] *= 1 + change
    elif kind:
        index = np.argmin(units) if kind == "smallest" else rng.integers(SIZE)
        mean[index] += change * max(abs(exact[index]), spread[index])
    with jax.enable_x64(dtype is np.float64):
        data = mean.astype(dtype), spread.astype(dtype), law, chance.astype(dtype)
        report = probes.unbiased(
            jax.tree_util.Partial(noisy, *data),
            {"first": exact[leaves[0]], "second": exact[leaves[1]]},
            samples=samples,
            key=draw_key(rng),
        )
    events = samples * np.min(chance, where=law == LAWS.index("events"), initial=1)
    is_ample = (
        samples > 8000
        and events > 100
        and all(is_quiet(exact[part], spread[part], samples) for part in [slice(None), *leaves])
    )
    laws = ", ".join(LAWS[index] for index in np.unique(law))
    label = f"{kind} {change * faulty:.2g}, {samples} samples, {laws}, {dtype.__name__}"
    return Trial(report, label, ("unbiased",), bool(is_ample))


def two_estimators(rng, faulty):
    """The same direction at any factor, or a wrong sign, a turn, or one coordinate that is off."""
    samples = int(rng.choice([40, 400, 16_384], p=[0.1, 0.15, 0.75]))
    units = log_uniform(rng, 1e-6, 1e6) * log_uniform(rng, 1e-4, 1e4, SIZE) ** rng.random()
    exact = units * rng.choice([-1, 1], SIZE)
    spread = units * log_uniform(rng, 1e-2, 1)
    other_spread = spread * log_uniform(rng, 0.1, 10)
    mean, kind = exact.copy(), rng.choice(["sign", "turn", "smallest"]) if faulty else ""
    if kind == "sign":
        mean = -mean
    elif kind == "turn":
        across = units * rng.normal(size=SIZE)
        across -= exact * (across @ exact) / (exact @ exact)
        length = log_uniform(rng, 2.1 * TOLERANCE, 2) * np.linalg.norm(exact)
        mean += length * across / np.linalg.norm(across)
    elif kind:
        mean[np.argmin(units)] *= 1 + rng.choice([-1, 1]) * log_uniform(rng, 2.2 * TOLERANCE, 2)

    def estimator(mean, spread):
        law = rng.choice(rng.integers(len(LAWS), size=2), SIZE).astype(np.int32)
        chance = log_uniform(rng, 0.02, 0.5, SIZE)
        return Partial(noisy, np.float32(mean), np.float32(spread), law, np.float32(chance))

    factor = log_uniform(rng, 1e-3, 1e3)
    report = probes.unbiased(
        estimator(factor * mean, factor * spread),
        estimator(exact, other_spread),
        samples=samples,
        key=draw_key(rng),
        up_to_scale=True,
    )
    is_ample = samples > 8000 and is_quiet(exact, np.hypot(spread, other_spread), samples)
    return Trial(report, f"{kind}, {samples} samples", ("unbiased",), bool(is_ample))


FAMILIES = {
    "probes.gradient": Family(gradient),
    "probes.conservative": Family(conservative),
    "probes.solves": Family(solves),
    "probes.conserved": Family(conserved),
    "probes.order": Family(order, level=0.05),
    "probes.unbiased": Family(sampled_mean, LEVEL),
    "probes.unbiased(up_to_scale)": Family(two_estimators, LEVEL),
}
