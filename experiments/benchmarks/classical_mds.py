"""`mds.embed` against scikit-learn's ClassicalMDS and scikit-bio's exact pcoa. Needs both."""

import sys
import time
import tracemalloc

import numpy as np
from scipy.spatial.distance import cdist
from skbio import DistanceMatrix
from skbio.stats.ordination import pcoa
from sklearn.manifold import ClassicalMDS
from timing import Timing, show, timed

from jaxcond import mds

POINTS = int(sys.argv[1]) if len(sys.argv) > 1 else 4000
MOST_PEER_POINTS = 5000


def distances(axes, metric):
    x = np.random.default_rng(0).normal(size=(POINTS, axes))
    return cdist(x, x, metric)


def once(job):
    start = time.perf_counter()
    result = job()
    return result, Timing(*[time.perf_counter() - start] * 2)


def embed(d):
    return mds.embed(d, kind="distance", dimensions=3)


d = distances(10, "cityblock")
tracemalloc.start()
ours, first = once(lambda: embed(d))
print(f"{first.first:.2f} s, with {tracemalloc.get_traced_memory()[1] / d.nbytes:.2f} more copies")
tracemalloc.stop()

if POINTS <= MOST_PEER_POINTS:
    learn, learn_time = once(lambda: ClassicalMDS(3, metric="precomputed").fit(d))
    _, bio_time = once(lambda: pcoa(DistanceMatrix(d, validate=False), "eigh", dimensions=3))
    peers = {"scikit-learn ClassicalMDS": learn_time, "scikit-bio pcoa, eigh": bio_time}
    show(f"{POINTS} points, city-block, 3 axes", timed(lambda: embed(d), repeats=3), peers)
    gap = np.abs(ours.eigenvalues - learn.eigenvalues_).max() / ours.eigenvalues[0]
    print(f"  eigenvalues differ from scikit-learn's by {gap:.1e} of the largest")
    for axes in (10, 100):
        d = distances(axes, "euclidean")
        print(f"  Euclidean in {axes} dimensions: {once(lambda d=d: embed(d))[1].first:.3f} s")
