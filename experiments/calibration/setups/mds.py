"""A cluster beside other points, at any distance. In a faulty set-up it fits in no plane."""

import numpy as np
from harness import Family, Trial, log_uniform
from scipy.spatial.distance import pdist, squareform

from jaxcond import mds

# The largest distance over the cluster's size, up to which each dtype resolves the cluster.
RESOLVED = {np.float32: 1e4, np.float64: 1e6}


def cluster(rng: np.random.Generator, fault: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Places in the plane, and the distances that are claimed for them."""
    if fault == "ring":
        towns = int(rng.integers(4, 30))
        angles = 2 * np.pi * np.arange(towns) / towns
        return np.c_[np.cos(angles), np.sin(angles)], mds.examples.ring_road(towns) * 4 / towns
    places = rng.normal(size=(int(rng.integers(4, 60)), 2))
    if fault == "shortcut":
        # Three copies of the places at the corners of a triangle, one side of which is too long.
        corner = np.arange(len(places)) % 3
        places = 0.02 * places + np.c_[corner - 1, np.zeros(len(places))]
        far_sides = np.abs(np.subtract.outer(corner, corner)) == 2
        return places, squareform(pdist(places)) * (1 + rng.uniform(0.5, 2) * far_sides)
    if fault == "solid":
        # The corners of a simplex are all equally far apart, as no more than three in a plane are.
        corners = np.linalg.qr(rng.normal(size=(len(places), len(places)))).Q
        return corners[:, :2], squareform(pdist(corners))
    if rng.random() < 0.3:
        places[1:3] = places[0]
    depth = rng.choice([0, 1e-4]) * rng.normal(size=len(places))
    return places, squareform(pdist(np.c_[places, depth]))


def distances(rng: np.random.Generator, faulty: bool, farthest: float):
    fault = str(rng.choice(["ring", "shortcut", "solid"])) if faulty else None
    places, inner = cluster(rng, fault)
    far, others = log_uniform(rng, 30, farthest), int(rng.choice([1, 1, 2, 10]))
    angles = rng.uniform(0, 2 * np.pi, others)
    outer = far * rng.uniform(1, 2, (others, 1)) * np.c_[np.cos(angles), np.sin(angles)]
    d = squareform(pdist(np.vstack([places, outer])))
    d[: len(inner), : len(inner)] = inner
    order = rng.permutation(len(d))
    # What is not a plane inside the cluster is not Euclidean beside the plane's other points.
    causes = ("metric",) if fault == "shortcut" else ("metric", "euclidean", "enough_dimensions")
    return d[np.ix_(order, order)], far, f"{fault} of {len(inner)}, {others} at {far:.3g}", causes


def draw_check(rng: np.random.Generator, faulty: bool) -> Trial:
    dtype, kind = rng.choice(list(RESOLVED)), str(rng.choice(["distance", "squared"]))
    d, far, label, causes = distances(rng, faulty, 100 * RESOLVED[dtype])
    d = (d * log_uniform(rng, 1e-6, 1e6)) ** (2 if kind == "squared" else 1)
    report = mds.check(d.astype(dtype), kind=kind)
    return Trial(report, f"{label}, {kind}, {dtype.__name__}", causes, far <= RESOLVED[dtype])


def draw_similarities(rng: np.random.Generator, faulty: bool) -> Trial:
    dtype, reading = rng.choice(list(RESOLVED)), str(rng.choice(["distance", "squared"]))
    # Subtracting from 1 rounds every value alike, so the cluster must lie well above that.
    power, rounding = 2 if reading == "squared" else 1, np.finfo(dtype).eps
    farthest = min((2e-3 / rounding) ** (1 / power), 10 * RESOLVED[dtype])
    d, far, label, causes = distances(rng, faulty, farthest)
    report = mds.check_similarities((1 - (d / d.max()) ** power).astype(dtype), reading=reading)
    ample = far <= RESOLVED[dtype] and d.max() ** power * rounding <= 1e-2
    return Trial(report, f"{label}, {reading}, {dtype.__name__}", causes, bool(ample))


def draw_subjects(rng: np.random.Generator, faulty: bool) -> Trial:
    points, subjects = int(rng.integers(4, 25)), round(log_uniform(rng, 3, 300))
    places = rng.normal(size=(points, int(rng.integers(2, 5))))
    source = str(rng.choice(["even", "uneven", "squares"] + ["own maps"] * (not faulty)))
    # A ring's lowest eigenvalue is over twice the tolerance of its largest.
    d = squareform(mds.examples.ring_road(points)) if faulty else pdist(places)
    d, spread = d / d.mean(), log_uniform(rng, 0.003, 0.3)
    noise = spread * rng.normal(size=(subjects, len(d)))
    if source == "even":
        stack = np.abs(d + noise)
    elif source == "uneven":
        stack = np.abs(d * (1 + noise * rng.choice([0.1, 1], len(d))))
    elif source == "squares":
        stack = d * np.sqrt(np.abs(1 + noise))
    else:
        weights = np.exp(2 * spread * rng.normal(size=(subjects, places.shape[1])))
        stack = np.stack([pdist(places * own) for own in weights])
    stack *= log_uniform(rng, 1e-6, 1e6) * np.exp(
        rng.choice([0, 0.2]) * rng.normal(size=(subjects, 1))
    )
    dtype, kind = rng.choice(list(RESOLVED)), str(rng.choice(["distance", "squared"]))
    report = mds.check_subjects((stack ** (1 + (kind == "squared"))).astype(dtype), kind=kind)
    ample = subjects >= 15 and spread / np.sqrt(subjects) <= 0.004
    label = f"{subjects} subjects, {points} points, {source} {spread:.2g}, {kind}"
    return Trial(report, label, ("euclidean",), bool(ample))


FAMILIES = {
    "mds.check": Family(draw_check),
    "mds.check_similarities": Family(draw_similarities),
    "mds.check_subjects": Family(draw_subjects, level=0.01),
}
