"""Additive tables, choices and metrics. A faulty set-up is wrong in one small part."""

import numpy as np
from harness import Family, Trial, draw_key, log_uniform
from scipy import special
from scipy.spatial.distance import pdist, squareform

from jaxcond import conjoint

TOLERANCE, LEVEL = 0.05, 0.01
CROSSED = np.array([[-1, 1], [1, -1]])


def draw_table(rng: np.random.Generator, faulty: bool) -> Trial:
    dtype, shape = rng.choice([np.float32, np.float64]), rng.integers(3, 7, 2)
    kind = str(rng.choice(["spread", "tenths", "whole", "product"]))
    scales = {
        "spread": lambda n: rng.choice([-1, 1], n) * log_uniform(rng, 1e-3, 1e3, n),
        "tenths": lambda n: rng.integers(-9, 10, n) / 10,
        "whole": lambda n: rng.integers(-9, 10, n),
        "product": lambda n: rng.normal(0, 8, n),
    }
    table = np.add.outer(*(scales[kind](size).astype(dtype) for size in shape))
    table = np.exp(table) if kind == "product" else table
    table[1:][rng.random(table[1:].shape) < rng.choice([0, 0.3])] = np.nan
    # Whether distinct cells lie well apart, and ties cannot be rounding's.
    cells = np.sort(table[~np.isnan(table)]).astype(float)
    is_apart = np.diff(cells) > 1e3 * np.finfo(dtype).eps * np.maximum(
        abs(cells[1:]), kind == "tenths"
    )
    ample = faulty or kind == "whole" or bool(is_apart.all())
    if faulty:
        # Two rows change order between two columns, by a small share of one cell.
        rows, columns = (rng.choice(size, 2, replace=False) for size in shape)
        size = np.nanmax(np.abs(table[np.ix_(rows, columns)]), initial=1e-3 * np.nanmax(abs(table)))
        share = log_uniform(rng, 1e5 * np.finfo(dtype).eps, 0.5)
        table[np.ix_(rows, columns)] = (size or 1) * (1 + share * CROSSED)
    report = conjoint.check(table, ties=str(rng.choice(["equal", "ignore"])))
    return Trial(report, f"{kind} {shape}, {dtype.__name__}", ("independence",), ample)


def draw_proportions(rng: np.random.Generator, faulty: bool) -> Trial:
    shape, rarity = rng.integers(2, 9, 2), rng.choice([1, 1, log_uniform(rng, 1e-4, 0.1)])
    sums = np.add.outer(*(rng.uniform(-1, 1, size) for size in shape))
    chances = [special.expit(2 * sums), special.ndtr(sums), ((sums + 2) / 4) ** 3][rng.integers(3)]
    counts = np.full(shape, log_uniform(rng, 300, 1e6) / rarity)
    part = np.ix_(*(rng.choice(size, 2, replace=False) for size in shape))
    if rng.random() < 0.3:
        counts[part] = log_uniform(rng, 5, 5000) / rarity
    if faulty:
        # Any additive order misses one of these four cells by the whole amount.
        chances[part] = 0.5 + log_uniform(rng, 2 * TOLERANCE, 0.4) * CROSSED
    counts = counts.round()
    shares = rng.binomial(counts.astype(int), rarity * chances) / counts
    report = conjoint.check(shares, counts=counts)
    label = f"{shape}, rarity {rarity:.2g}, {counts.min():.0f} to {counts.max():.0f} trials"
    return Trial(report, label, ("independence",), counts.min() * rarity >= 2000)


def draw_ratings(rng: np.random.Generator, faulty: bool) -> Trial:
    shape, subjects = rng.integers(2, 7, 2), round(log_uniform(rng, 3, 3000))
    sums = np.add.outer(*(rng.permutation(np.linspace(-1, 1, size)) for size in shape))
    means = [sums, np.exp(sums), np.tanh(sums), np.maximum(sums, -0.5)][rng.integers(4)]
    means = (means - means.min()) / np.ptp(means)
    fault = str(rng.choice(["independence", "double_cancellation"])) if faulty else None
    if fault == "double_cancellation":
        # Rows and columns keep their order, but each of the three comparisons is wrong by 0.2.
        means = np.array([[0, 0.05, 0.7], [0.25, 0.45, 0.75], [0.5, 0.95, 1]])
    elif fault:
        part = np.ix_(*(rng.choice(size, 2, replace=False) for size in shape))
        means[part] = 0.5 + log_uniform(rng, 2 * TOLERANCE, 0.5) * CROSSED
    size, spread = (subjects, *means.shape), log_uniform(rng, 0.01, 0.5)
    noises = rng.normal(size=size), rng.exponential(size=size) - 1, rng.standard_t(4, size) / 2**0.5
    noise = noises[rng.integers(3)] * spread * log_uniform(rng, 0.1, 1, means.shape)
    ratings = means + noise + rng.choice([0, 1]) * rng.normal(size=(subjects, 1, 1))
    step = rng.choice([0, 1 / 6, 1])
    if step:
        # Rounding up or down at random makes ties, and keeps the true means.
        ratings = step * np.floor(ratings / step + rng.random(size))
    ratings[2:][rng.random(ratings[2:].shape) < rng.choice([0, 0.2])] = np.nan
    dtype = rng.choice([np.float32, np.float64])
    report = conjoint.check_ratings((ratings * log_uniform(rng, 1e-6, 1e6)).astype(dtype))
    ample = subjects >= 20 and np.hypot(spread, step / 2) / np.sqrt(subjects) <= 0.008
    label = f"{fault}, {size}, noise {spread:.2g}, step {step:.2g}"
    return Trial(report, label, (fault,) if fault else (), bool(ample))


def draw_trials(rng: np.random.Generator, faulty: bool) -> Trial:
    shape, spread = rng.integers(2, 8, 2), log_uniform(rng, 0.01, 0.5)
    values = np.add.outer(*(rng.uniform(-spread, spread, size) for size in shape))
    showings = log_uniform(rng, 100, 4000)
    if faulty:
        # Row and column values cannot take up a crossed pattern, and 0.4 in probit units moves
        # each of these four stimuli's chances by over 0.1.
        part = np.ix_(*(rng.choice(size, 2, replace=False) for size in shape))
        values[part] += log_uniform(rng, 0.4, 1.5) * CROSSED
    trials = int(showings * values.size / 2)
    data = conjoint.examples.paired_comparisons(values, trials=trials, key=draw_key(rng))
    ample = showings >= 1000 and trials >= 4000
    return Trial(conjoint.check_trials(*data), f"{shape}, {trials} trials", ("additive",), ample)


def draw_minkowski(rng: np.random.Generator, faulty: bool) -> Trial:
    objects, members = int(rng.integers(15, 45)), int(rng.integers(6, 10))
    order, dtype = float(rng.choice([1, 2, 4])), rng.choice([np.float32, np.float64])
    points, tightness = rng.normal(size=(objects, 2)), log_uniform(rng, 1e-6, 1e-2)
    points[:members] *= tightness
    d = squareform(pdist(points * log_uniform(rng, 0.5, 2, 2), "minkowski", p=order))
    fault = str(rng.choice(["cluster", "object"])) if faulty else None
    if fault == "cluster":
        inner = squareform(d[:members, :members])
        d[:members, :members] = squareform(inner.max() + inner.min() - inner)
    elif fault == "object":
        d[-1, :-1] = d[:-1, -1] = (
            d.max() * np.linspace(0.01, 1, objects - 1)[np.argsort(np.argsort(-d[-1, :-1]))]
        )
    d = [d, np.log1p(d), d**2][rng.integers(3)] * log_uniform(rng, 1e-6, 1e6)
    units = log_uniform(rng, 1e-6, 1e6, 2)
    report = conjoint.minkowski(d.astype(dtype), points * units, orders=[1, 2, 4])
    return Trial(report, f"{fault}, r = {order:g}, {members} of {objects} within {tightness:.2g}")


FAMILIES = {
    "conjoint.check": Family(draw_table),
    "conjoint.check(counts=)": Family(draw_proportions, LEVEL),
    "conjoint.check_ratings": Family(draw_ratings, LEVEL),
    "conjoint.check_trials": Family(draw_trials, LEVEL),
    "conjoint.minkowski": Family(draw_minkowski),
}
