"""What a pairwise model of spike trains needs: a penalty, a quiet mode, and its predictions."""

import itertools

import jax
import numpy as np
import optax
import pytest
import scipy.special

from jaxcond import InputError, boltzmann
from jaxcond.boltzmann import RBM, BoltzmannMachine

KEY = jax.random.key(0)
ROWS = np.array(list(itertools.product((0, 1), repeat=4)))
# Units 0 and 1 never fire together.
COUNTS = np.random.default_rng(0).integers(1, 30, 16) * (ROWS[:, :2].sum(axis=1) < 2)
START = BoltzmannMachine.random(4, key=KEY)


@pytest.mark.parametrize("method", ["exact", "em"])
def test_the_penalised_fit_balances_each_edge(enumerate_states, method):
    fitted = boltzmann.fit(START, ROWS, weights=COUNTS, penalty=3, method=method)
    excess = ROWS.T * (COUNTS - COUNTS.sum() * enumerate_states(fitted)[1]) @ ROWS
    np.testing.assert_allclose(excess, 3 * fitted.weights, atol=1e-5)


@pytest.mark.parametrize("exact", [True, False])
def test_the_check_tests_the_penalised_optimum_and_no_other(exact):
    fitted = boltzmann.fit(START, ROWS, weights=COUNTS, penalty=3)
    report = boltzmann.check(fitted, ROWS, weights=COUNTS, penalty=3, exact=exact)
    assert (report.verdict, report.failed) == ("holds", ())
    assert "L2 penalty of 3" in report.claim
    for other in (0, 30):
        report = boltzmann.check(fitted, ROWS, weights=COUNTS, penalty=other, exact=exact)
        assert report.verdict == "breaks"
    plain = boltzmann.fit(START, ROWS, weights=COUNTS)
    assert boltzmann.check(plain, ROWS, weights=COUNTS, penalty=3, exact=exact).verdict == "breaks"


def test_a_pull_past_a_chance_of_zero_still_breaks():
    # The pair is never on in the data or the model, and its weight should still shrink.
    model = BoltzmannMachine([[0, 5], [5, 0]], [-30, -30])
    assert boltzmann.check(model, [[0, 0]], weights=[100]).verdict == "holds"
    report = boltzmann.check(model, [[0, 0]], weights=[100], penalty=1)
    assert (report.verdict, report.failed[0]) == ("breaks", "finite_optimum")


@pytest.mark.parametrize("function", [boltzmann.fit, boltzmann.check, boltzmann.check_fit])
def test_a_negative_penalty_is_refused(function):
    with pytest.raises(InputError, match="penalty"):
        function(START, ROWS, penalty=-1)


@pytest.mark.slow
@pytest.mark.parametrize("start", [START, RBM.random(4, 3, key=KEY)])
def test_sampled_fits_reach_the_penalised_optimum(start):
    boltzmann.check_fit(start, ROWS, weights=COUNTS, penalty=3, method="pcd").assert_holds()


@pytest.mark.slow
def test_your_own_optimizer_feels_the_penalty():
    options = {"weights": COUNTS, "penalty": 30}
    optimizer = optax.sgd(optax.linear_schedule(0.5, 0, 3000))
    fitted = boltzmann.fit(START, ROWS, method="pcd", optimizer=optimizer, **options)
    best = boltzmann.fit(START, ROWS, **options)
    np.testing.assert_allclose(fitted.weights, best.weights, atol=0.03)


@pytest.mark.slow
def test_a_sampled_fit_of_rare_spikes_stops_at_the_exact_couplings():
    generator, seen = np.random.default_rng(0), []
    drive = np.exp(0.7 * generator.normal(size=(50_000, 1)))
    spikes = generator.random((50_000, 12)) < drive * np.geomspace(0.005, 0.03, 12)
    start = BoltzmannMachine.random(12, key=KEY)
    fitted = boltzmann.fit(start, spikes, method="pcd", callback=lambda step, _: seen.append(step))
    found, best = (model.to_vector()[:-12] for model in (fitted, boltzmann.fit(start, spikes)))
    assert np.corrcoef(found, best)[0, 1] > 0.99 and seen[-1] == 2000


def two_modes(log_odds, units=40, bias=-4.0):
    """Alike units, whose all-on state has these odds against the silent one. And quiet rows."""
    coupling = (log_odds - units * bias) / scipy.special.comb(units, 2)
    on, generator = np.arange(units + 1), np.random.default_rng(0)
    scores = np.log(scipy.special.comb(units, on)) + coupling * on * (on - 1) / 2 + bias * on
    counts = generator.choice(on[:16], 20_000, p=scipy.special.softmax(scores[:16]))
    rows = generator.permuted(on[:-1] < counts[:, None], axis=1)
    return BoltzmannMachine(coupling * (1 - np.eye(units)), np.full(units, bias)), rows


@pytest.mark.parametrize("log_odds", [-6, 0, 12])
def test_an_active_mode_is_named_as_the_cause(log_odds):
    model, rows = two_modes(log_odds)
    report = boltzmann.check(model, rows, sweeps=60)
    assert report.verdict != "holds" and report.failed[0] == "no_active_mode"
    active = scipy.special.expit(model.weights.sum(axis=1) + model.biases).sum()
    assert f"{active:.0f} of 40 units on" in report.conditions["no_active_mode"].message


def test_a_model_that_is_only_too_active_has_no_second_mode():
    model = BoltzmannMachine(np.zeros((40, 40)), np.zeros(40))
    report = boltzmann.check(model, two_modes(0)[1], sweeps=60)
    assert report.verdict == "breaks" and report.conditions["no_active_mode"].holds


def test_an_active_mode_without_mass_is_mentioned_but_is_no_cause():
    condition = boltzmann.check(*two_modes(-25), sweeps=60).conditions["no_active_mode"]
    assert condition.holds and "too little mass" in condition.message


@pytest.mark.parametrize(("idle", "atol"), [(0, 1e-12), (15, 0.005)], ids=["listed", "sampled"])
def test_the_population_against_plain_sums(enumerate_states, idle, atol):
    small = BoltzmannMachine.random(4, scale=1, key=KEY)
    model = BoltzmannMachine(np.pad(small.weights, (0, idle)), np.zeros(4 + idle), hidden=idle)
    found = boltzmann.check(model, ROWS, weights=COUNTS).details.population
    assert found.is_exact == (not idle)
    for side, chances in enumerate([COUNTS / COUNTS.sum(), enumerate_states(small)[1]]):
        centred = ROWS - chances @ ROWS
        for size, values in ((2, found.pairs), (3, found.triplets)):
            groups = itertools.combinations(range(4), size)
            wanted = [chances @ centred[:, group].prod(axis=1) for group in groups]
            np.testing.assert_allclose(values[side], wanted, atol=atol)
        wanted = [chances[ROWS.sum(axis=1) == count].sum() for count in range(5)]
        np.testing.assert_allclose(found.active[side], wanted, atol=atol)
