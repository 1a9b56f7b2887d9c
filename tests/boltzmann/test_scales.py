"""Each unit and each pair is judged on its own scale."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.special

from jaxcond import boltzmann
from jaxcond.boltzmann import RBM, BoltzmannMachine

KEY = jax.random.key(0)
ROWS = np.array(list(itertools.product((0, 1), repeat=4)))


def sparse_counts(rate, rows):
    """Rare units, which are six times as likely during one row in ten."""
    chances = sum(
        share * np.prod(np.where(ROWS, own, 1 - own), axis=1)
        for share, own in ((0.9, rate), (0.1, 6 * rate))
    )
    return np.round(rows * chances)


def independent(data, counts):
    return BoltzmannMachine(np.zeros((4, 4)), scipy.special.logit(counts @ data / counts.sum()))


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("data", [ROWS, 1 - ROWS], ids=["rarely on", "rarely off"])
def test_sparse_data_need_their_couplings(data, exact):
    counts = sparse_counts(0.02, 50_000)
    start = independent(data, counts)
    report = boltzmann.check(start, data, weights=counts, exact=exact)
    assert (report.verdict, report.failed) == ("breaks", ("moments_match",))
    assert np.abs(report.details.clamped - report.details.free).max() < 0.002
    fitted = boltzmann.fit(start, data, weights=counts)
    boltzmann.check(fitted, data, weights=counts, exact=exact).assert_holds()


def test_more_rows_resolve_rarer_pairs():
    counts = sparse_counts(3e-4, 1e9)
    start = independent(ROWS, counts)
    for weights in (counts, counts / counts.sum()):
        assert boltzmann.check(start, ROWS, weights=weights).verdict == "breaks"
        fitted = boltzmann.fit(start, ROWS, weights=weights)
        boltzmann.check(fitted, ROWS, weights=weights).assert_holds()


@pytest.mark.parametrize("exact", [True, False])
def test_a_machine_that_never_fires_breaks(exact):
    silent = BoltzmannMachine(np.zeros((4, 4)), np.full(4, -40.0))
    data = pd.DataFrame(ROWS[[0, -1]], columns=[*"abcd"])
    report = boltzmann.check(silent, data, weights=[995, 5], exact=exact)
    assert report.verdict == "breaks" and "chance 0.005 in the data" in report.reason


def test_hidden_units_do_not_hide_a_rare_pair():
    counts = sparse_counts(0.02, 50_000)
    idle = RBM(np.zeros((4, 3)), independent(ROWS, counts).biases, np.zeros(3))
    # Idle hidden units are a true stationary point. Coupled ones that rarely fire are not.
    boltzmann.check(idle, ROWS, weights=counts).assert_holds()
    rare = RBM(np.full((4, 3), 2.0), idle.visible_biases, np.full(3, -6.0))
    report = boltzmann.check(rare, ROWS, weights=counts)
    assert report.verdict == "breaks"
    assert np.abs(report.details.clamped - report.details.free).max() < 0.01


def test_the_error_is_the_plain_gap_for_an_even_chance():
    model = BoltzmannMachine([[0]], [scipy.special.logit(0.505)])
    assert boltzmann.check(model, [[0], [1]]).error == pytest.approx(0.005, rel=1e-3)


@pytest.mark.slow
def test_a_sampled_fit_of_sparse_data_finds_the_couplings():
    counts, start = sparse_counts(0.02, 50_000), BoltzmannMachine.random(4, key=KEY)
    report = boltzmann.check_fit(start, ROWS, weights=counts, method="pcd")
    report.assert_holds()
    best = boltzmann.fit(start, ROWS, weights=counts)
    np.testing.assert_allclose(report.details.model.weights, best.weights, atol=0.1)
