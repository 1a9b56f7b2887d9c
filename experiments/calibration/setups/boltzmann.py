"""Boltzmann machines whose distribution is known, from a list of all states of small parts.

A correct set-up gives the check a machine's own visible distribution as its data. A faulty one
shifts one weight or bias, or gives the machine a mode that the data lack.

`python -m setups.boltzmann`, in the folder above, measures the coverage of annealed intervals.
"""

import itertools

import numpy as np
from harness import Family, Trial, draw_key, log_uniform
from scipy import linalg, special

from jaxcond import boltzmann
from jaxcond.boltzmann import RBM, BoltzmannMachine

TOLERANCE = 0.01
VISIBLE, HIDDEN = 6, 2
ROWS = np.array(list(itertools.product((0, 1), repeat=VISIBLE)))
WIDE, WIDE_HIDDEN = 40, 4


def joint(weights, biases):
    """All states, and their probabilities with a row for each visible state."""
    states = np.array(list(itertools.product((0, 1), repeat=len(biases))))
    scores = np.sum(states @ weights * states, axis=1) / 2 + states @ biases
    return states, special.softmax(scores).reshape(len(ROWS), -1)


def true_error(weights, biases, shares, allowed, rows):
    """The documented error, with each event's chance summed over the states that show it."""
    states, free = joint(weights, biases)
    clamped = shares[:, None] * free / free.sum(axis=1, keepdims=True)
    events = [states[:, unit] == 1 for unit in range(len(biases))] + [
        (states[:, i] == a) & (states[:, j] == b)
        for (i, j), a, b in itertools.product(np.argwhere(np.triu(allowed)), (0, 1), (0, 1))
    ]
    events = np.array(events)
    q, p = (np.stack([events, ~events]) @ chances.ravel() for chances in (clamped, free))
    scale = np.clip(4 * q[0] * q[1], min(40_000 / rows, 1), 1)
    squares = special.kl_div(q, p).sum(axis=0) / 2 / scale
    return np.sqrt(np.max(squares * (np.abs(q[0] - p[0]) > 1e-7)))


def small_machine(rng, kind, rarest):
    """Units whose rates span orders of magnitude, some of them nearly always on."""
    units = VISIBLE + HIDDEN * (kind != "visible")
    layers = np.arange(units) < VISIBLE
    allowed = layers[:, None] != layers[None] if kind == "RBM" else ~np.eye(units, dtype=bool)
    weights = np.triu(rng.normal(size=(units, units)) * log_uniform(rng, 0.05, 1), 1) * allowed
    weights, biases = weights + weights.T, special.logit(log_uniform(rng, rarest, 0.5, units))
    flipped = rng.random(units) < rng.choice([0, 0.5, 1])
    signs = 1 - 2 * flipped
    return weights * np.outer(signs, signs), signs * (biases + weights @ flipped), allowed


def build(kind, weights, biases, dtype):
    weights, biases = weights.astype(dtype), biases.astype(dtype)
    if kind == "RBM":
        return RBM(weights[:VISIBLE, VISIBLE:], biases[:VISIBLE], biases[VISIBLE:])
    return BoltzmannMachine(weights, biases, hidden=len(biases) - VISIBLE)


def shifted(rng, weights, biases, allowed, error_of):
    """Moves one visible unit's bias or weight until the error is 2 to 20 times the tolerance."""
    wanted = TOLERANCE * log_uniform(rng, 2, 20)
    while True:
        unit, step = rng.integers(VISIBLE), np.zeros_like(weights)
        other = rng.choice([unit, *np.flatnonzero(allowed[unit])])
        step[unit, other] = step[other, unit] = rng.choice([-1, 1])
        for size in np.geomspace(0.02, 20, 25):
            moved = weights + size * step * allowed, biases + size * np.diag(step)
            if error_of(*moved) >= wanted:
                return moved


def small_trial(rng, faulty, *, exact):
    kind, dtype = rng.choice(["visible", "hidden", "RBM"]), rng.choice(["float32", "float64"])
    rarest = log_uniform(rng, 1e-5 if exact else 1e-3, 0.3)
    weights, biases, allowed = small_machine(rng, kind, rarest)
    shares = joint(weights, biases)[1].sum(axis=1)
    counts, rows = shares, 1 / shares.min()
    if not exact:
        # Whole counts, as data have them. Rounding must leave the machine well within tolerance.
        for size in log_uniform(rng, 1e3, 1e5) * 2.0 ** np.arange(30):
            counts = np.round(size * shares)
            rows = counts.sum()
            if true_error(weights, biases, counts / rows, allowed, rows) < TOLERANCE / 2:
                break
        shares = counts / rows
    if faulty:
        weights, biases = shifted(
            rng, weights, biases, allowed, lambda *own: true_error(*own, shares, allowed, rows)
        )
    is_scarce = not exact and rng.random() < 0.25
    options = {"chains": 16, "sweeps": 20} if is_scarce else {}
    model = build(kind, weights, biases, dtype)
    report = boltzmann.check(model, ROWS, weights=counts, exact=exact, key=draw_key(rng), **options)
    label = f"{kind}, {dtype}, rates from {rarest:.1g}, {rows:.1g} rows, {options}"
    causes = ("moments_match",) if counts.all() else ("moments_match", "finite_optimum")
    return Trial(report, label, causes, ample=exact or (not is_scarce and rows <= 1e6))


def trapped_machine(rng, log_odds):
    """An RBM with a mode behind a high barrier. Elsewhere its visible units are fair coins."""
    weights, biases = np.zeros((WIDE, WIDE_HIDDEN)), rng.normal(size=WIDE_HIDDEN)
    pattern = rng.choice([-1, 1], WIDE) * rng.uniform(4, 10) * rng.uniform(0.7, 1.3, WIDE)
    bias = log_odds + WIDE * np.log(2) - np.logaddexp(0, pattern).sum()
    # The same distribution with the hidden unit's meaning flipped, half of the time.
    sign = rng.choice([-1, 1])
    weights[:, 0], biases[0] = sign * pattern, sign * bias
    return RBM(weights, pattern * (sign < 0), biases)


def trapped_trial(rng, faulty):
    log_odds = rng.uniform(-2, 20) if faulty else rng.uniform(-30, -14)
    # In Sylvester's Hadamard matrix, every pair of columns has its four values equally often.
    bits = np.array(list(itertools.product((0, 1), repeat=6)))
    rows = (bits @ bits.T % 2)[:, 1 : WIDE + 1]
    model = trapped_machine(rng, log_odds)
    report = boltzmann.check(model, rows, exact=False, key=draw_key(rng))
    return Trial(report, f"a trap with log odds {log_odds:.1f}", ample=abs(log_odds) > 8)


def active_trial(rng, faulty):
    """Alike, rarely active units, with a second mode in which nearly all are on."""
    log_odds, bias = rng.uniform(-3, 20) if faulty else rng.uniform(-30, -16), rng.uniform(-5, -4)
    on, coupling = np.arange(WIDE + 1), (log_odds - WIDE * bias) / special.comb(WIDE, 2)
    scores = np.log(special.comb(WIDE, on)) + coupling * on * (on - 1) / 2 + bias * on
    counts = rng.choice(on[:16], 40_000, p=special.softmax(scores[:16]))
    rows = rng.permuted(on[:-1] < counts[:, None], axis=1)
    model = BoltzmannMachine(coupling * (1 - np.eye(WIDE)), np.full(WIDE, bias))
    # The rows are a sample, whose own noise reaches the usual tolerance.
    report = boltzmann.check(model, rows, tolerance=2 * TOLERANCE, key=draw_key(rng))
    label = f"an active mode with log odds {log_odds:.1f}"
    return Trial(report, label, ("no_active_mode",), ample=not faulty or log_odds > 8)


def draw_exact(rng, faulty):
    return small_trial(rng, faulty, exact=True)


def draw_sampled(rng, faulty):
    kind = rng.random()
    if kind < 0.25:
        return trapped_trial(rng, faulty)
    if kind < 0.4:
        return active_trial(rng, faulty)
    return small_trial(rng, faulty, exact=False)


def draw_fit(rng, faulty):
    """A visible machine's fit can always match. A faulty one gets one step, from far away."""
    method, rows = rng.choice(["exact", "pcd"], p=[0.8, 0.2]), int(log_uniform(rng, 100, 1e5))
    rarest = log_uniform(rng, 1e-4, 0.3)
    weights, biases, _ = small_machine(rng, "visible", rarest)
    counts = rng.multinomial(rows, joint(weights, biases)[1].ravel())
    start = BoltzmannMachine.random(VISIBLE, key=draw_key(rng))
    if faulty:
        # One step moves no field by 10, so a unit starts and ends far on its rarer side.
        unit = rng.integers(VISIBLE)
        biases[unit] = -30 * np.sign(counts @ ROWS[:, unit] / rows - 0.5 or 1)
        start, method = BoltzmannMachine(weights, biases), "pcd"
    options = {"method": str(method), "steps": 1 if faulty else None, "key": draw_key(rng)}
    penalty = rng.choice([0, log_uniform(rng, 0.1, 100)])
    report = boltzmann.check_fit(start, ROWS, weights=counts, penalty=penalty, **options)
    label = f"{method}, rates from {rarest:.1g}, {rows} rows, penalty {penalty:.2g}"
    return Trial(report, label, ("moments_match", "finite_optimum"))


FAMILIES = {
    "boltzmann.check_exact": Family(draw_exact),
    "boltzmann.check_sampled": Family(draw_sampled, level=0.01),
    "boltzmann.check_fit": Family(draw_fit),
}


def rival_modes(rng):
    """An RBM whose few hidden units each hold a mode behind a barrier, with its log Z."""
    unseen = np.array(list(itertools.product((0, 1), repeat=WIDE_HIDDEN)))
    weights = rng.choice([-1, 1], (WIDE, WIDE_HIDDEN)) * rng.uniform(2, 10, WIDE_HIDDEN)
    rest = WIDE * np.log(2) - np.logaddexp(0, weights).sum(axis=0)
    biases = rest + rng.uniform(-8, 8, WIDE_HIDDEN)
    scores = unseen @ biases + np.logaddexp(0, unseen @ weights.T).sum(axis=1)
    return RBM(weights, np.zeros(WIDE), biases), special.logsumexp(scores)


def planted_patterns(rng):
    """Separate parts, each all but off or all but on, with the units' meanings flipped at random.

    A part's states count only by how many units are on, which gives log Z.
    """
    parts = rng.choice([1, 2, 4])
    size, log_sum, blocks, biases = WIDE // parts, 0, [], []
    on = np.arange(size + 1)
    for _ in range(parts):
        coupling = log_uniform(rng, 6, 80) / size
        bias = rng.uniform(-6, 6) / size - coupling * (size - 1) / 2
        scores = np.log(special.comb(size, on)) + coupling * on * (on - 1) / 2 + bias * on
        log_sum += special.logsumexp(scores)
        blocks.append(coupling * (1 - np.eye(size)))
        biases += [bias] * size
    weights, flipped = linalg.block_diag(*blocks), rng.random(WIDE) < 0.5
    signs, offset = 1 - 2 * flipped, flipped @ weights @ flipped / 2 + flipped @ np.array(biases)
    model = BoltzmannMachine(weights * np.outer(signs, signs), signs * (biases + weights @ flipped))
    return model, log_sum - offset


def dense_traps(rng):
    """`rival_modes` as a full machine, whose structure the estimator is not told."""
    model, log_sum = rival_modes(rng)
    return BoltzmannMachine(*model.couplings()), log_sum


def show_coverage(machines=40):
    """How often `estimate_log_partition`, with 1000 steps, covers log Z."""
    for number, draw in enumerate((rival_modes, dense_traps, planted_patterns)):
        results = []
        for seed in range(machines):
            rng = np.random.default_rng([number, seed])
            model, log_sum = draw(rng)
            found = boltzmann.estimate_log_partition(model, key=draw_key(rng), steps=1000)
            covers = found.low <= log_sum <= found.high
            results.append((covers, found.high == np.inf, abs(found.value - log_sum)))
        covered, unbounded, errors = np.transpose(results)
        print(
            f"{draw.__name__}: {covered.sum():.0f} of {machines} covered, {unbounded.sum():.0f} "
            f"with no upper end, largest error {errors.max():.2g}"
        )


if __name__ == "__main__":
    show_coverage()
