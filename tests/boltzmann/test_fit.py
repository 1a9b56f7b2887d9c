import itertools

import jax
import numpy as np
import optax
import pytest
import scipy.special

from jaxcond import InputError, boltzmann
from jaxcond.boltzmann import RBM, BoltzmannMachine, examples

KEY = jax.random.key(0)
ROWS = np.array(list(itertools.product((0, 1), repeat=4)))
SHARES = np.random.default_rng(0).dirichlet(np.ones(16))


def divergence(q, p):
    return scipy.special.rel_entr(q, p).sum()


@pytest.mark.parametrize("seed", range(3))
def test_the_fit_is_a_projection_with_the_pythagorean_identity(enumerate_states, seed):
    q = np.random.default_rng(seed).dirichlet(np.ones(16))
    other = BoltzmannMachine.random(4, scale=1, key=jax.random.key(seed))
    fitted = boltzmann.fit(other, ROWS, weights=q)
    assert isinstance(fitted.weights, np.ndarray) and np.array_equal(
        fitted.weights, fitted.weights.T
    )
    best, p = enumerate_states(fitted)[1], enumerate_states(other)[1]
    np.testing.assert_allclose(ROWS.T * best @ ROWS, ROWS.T * q @ ROWS, atol=1e-8, rtol=0)
    assert divergence(q, p) == pytest.approx(divergence(q, best) + divergence(best, p), abs=1e-6)
    assert boltzmann.kl(fitted, ROWS, weights=q) == pytest.approx(divergence(q, best))

    report = boltzmann.check(fitted, ROWS, weights=q)
    assert (report.verdict, report.failed) == ("holds", ())
    assert report.conditions["finite_optimum"].holds and len(report.plot().axes) == 6
    report, flat = boltzmann.check(other, ROWS, weights=q), np.full(16, 1 / 16)
    assert (report.verdict, report.failed) == ("breaks", ("moments_match",))
    residual = divergence(q, flat) - divergence(q, p) - divergence(p, flat)
    assert report.details.pythagorean_residual == pytest.approx(residual)


@pytest.mark.parametrize(
    "shape", [BoltzmannMachine.random(4, 2, scale=1, key=KEY), RBM.random(4, 2, scale=1, key=KEY)]
)
def test_alternating_projections_never_raise_the_kl(enumerate_states, shape):
    states, joint, _ = enumerate_states(shape)
    joint = joint.reshape(16, 4)
    clamped = (SHARES[:, None] * joint / joint.sum(axis=1, keepdims=True)).ravel()
    moments = boltzmann.data_projection(shape, ROWS, weights=SHARES)
    np.testing.assert_allclose(moments, states.T * clamped @ states, atol=1e-12)

    path = []
    boltzmann.fit(
        shape, ROWS, weights=SHARES, method="em", steps=30, callback=lambda _, m: path.append(m)
    )
    values = [boltzmann.kl(model, ROWS, weights=SHARES) for model in path]
    assert np.all(np.diff(values) < 0) and len(values) == 31
    once = boltzmann.model_projection(shape, moments)
    assert boltzmann.kl(once, ROWS, weights=SHARES) == pytest.approx(values[1], rel=0.02)


@pytest.mark.parametrize("scale", [0.1, 1.0])
def test_one_hidden_unit_learns_parity_and_no_visible_model_does(scale):
    data = examples.parity(3)
    for key in jax.random.split(KEY, 8):
        fitted = boltzmann.fit(BoltzmannMachine.random(3, 1, scale=scale, key=key), data)
        assert boltzmann.kl(fitted, data) < 0.01
    visible = boltzmann.fit(BoltzmannMachine.random(3, scale=scale, key=KEY), data)
    assert boltzmann.kl(visible, data) == pytest.approx(np.log(2))


def test_bars_and_stripes_approach_their_entropy():
    data, seen = examples.bars_and_stripes(), []
    start = RBM.random(9, 8, scale=0.5, key=KEY)
    boltzmann.fit(start, data, callback=lambda _, model: seen.append(model))
    values = [
        boltzmann.check(model, data).details.log_likelihood
        for model in seen[:: len(seen) // 5] + seen[-1:]
    ]
    assert (
        len(data) == 14 and max(values) <= -np.log(14) + 1e-12 and values[-1] > -np.log(14) - 0.01
    )


@pytest.mark.slow_cases("cd", "pcd")
@pytest.mark.parametrize("method", ["exact", "cd", "pcd"])
def test_masked_edges_stay_zero_and_every_method_fits(method):
    chain = np.abs(np.subtract.outer(range(4), range(4))) == 1
    start = BoltzmannMachine(np.zeros((4, 4)), np.zeros(4), mask=chain)
    # Enough chains that their noise is a fifth of the tolerance.
    options = {"method": method, "key": KEY, "sweeps": 5, "batch_size": 2000}
    fitted = boltzmann.fit(start, ROWS, weights=SHARES, **options)
    assert not fitted.weights[~chain].any() and np.array_equal(fitted.weights, fitted.weights.T)
    boltzmann.check(fitted, ROWS, weights=SHARES).assert_holds()


@pytest.mark.slow
@pytest.mark.parametrize(
    "start",
    [
        RBM.random(4, 3, key=KEY),
        BoltzmannMachine.random(4, 2, key=KEY),
        BoltzmannMachine.random(4, 11, key=KEY),
    ],
)
def test_pcd_matches_moments_with_hidden_units(start):
    fitted = boltzmann.fit(start, ROWS, weights=SHARES, method="pcd", key=KEY)
    boltzmann.check(fitted, ROWS, weights=SHARES).assert_holds()


def test_the_expected_update_of_cd1_is_not_the_gradient():
    model = RBM([[4.0], [-4.0]], [-1, 1], [0.5])
    rows, rate = np.array([[0, 1], [1, 1]]), 1e-2
    options = {"method": "cd", "steps": 1, "batch_size": 400_000, "optimizer": optax.sgd(rate)}
    update = (boltzmann.fit(model, rows, **options).to_vector() - model.to_vector()) / rate

    def hidden(v):
        return scipy.special.expit(v @ model.weights[:, 0] + 0.5)

    def statistics(v):
        return np.concatenate([v * hidden(v), v, [hidden(v)]])

    wanted = 0
    for v, h in itertools.product(rows, (0, 1)):
        on = scipy.special.expit(model.visible_biases + h * model.weights[:, 0])
        for after in np.array(list(itertools.product((0, 1), repeat=2))):
            chance = (hidden(v) if h else 1 - hidden(v)) * np.prod(np.where(after, on, 1 - on)) / 2
            wanted += chance * (statistics(v) - statistics(after))
    np.testing.assert_allclose(update, wanted, atol=0.004)
    details = boltzmann.check(model, rows).details
    assert np.abs(details.clamped - details.free - wanted).max() > 0.1


def test_the_last_of_101_rows_counts_like_any_other():
    data = (np.arange(101) == 100)[:, None]
    options = {"method": "cd", "steps": 2000, "batch_size": 100, "optimizer": optax.sgd(1e-3)}
    # Far below zero the model's own mean is 0, so the bias gathers the data's mean.
    fitted = boltzmann.fit(BoltzmannMachine([[0]], [-20]), data, **options)
    assert (fitted.biases[0] + 20) / 2 == pytest.approx(1 / 101, rel=0.1)


@pytest.mark.parametrize("dtype", [bool, np.int8])
def test_all_one_rows_have_no_finite_optimum(dtype):
    data = np.ones((300, 3), dtype)
    start = BoltzmannMachine.random(3, key=KEY)
    assert np.all(boltzmann.data_projection(start, data) == 1)
    report = boltzmann.check(boltzmann.fit(start, data), data)
    assert (report.verdict, report.failed) == ("holds", ("finite_optimum",))


def test_the_linear_program_sees_what_the_simple_signs_miss():
    start, cube = BoltzmannMachine.random(3, key=KEY), ROWS[:8, 1:]
    # Without 000 and 111 every pair still has four cells, but a triangle inequality is tight.
    assert boltzmann.check(start, cube[1:7]).failed[0] == "finite_optimum"
    assert boltzmann.check(start, examples.parity(3)).conditions["finite_optimum"].holds
    hidden = BoltzmannMachine.random(3, 1, key=KEY)
    assert boltzmann.check(hidden, cube[1:7]).conditions["finite_optimum"].holds is None
    copied = cube[:, [0, 0, 1]]
    assert (
        "0 and 1 are never" in boltzmann.check(hidden, copied).conditions["finite_optimum"].message
    )
    assert (
        boltzmann.check(RBM.random(3, 1, key=KEY), copied).conditions["finite_optimum"].holds
        is None
    )


@pytest.mark.slow
def test_sampled_checks_agree_with_exact_ones():
    fitted = boltzmann.fit(BoltzmannMachine.random(4, key=KEY), ROWS, weights=SHARES)
    report = boltzmann.check(fitted, ROWS, weights=SHARES, exact=False, key=KEY)
    assert (report.verdict, report.failed) == ("holds", ())
    assert report.error < 5 * report.details.standard_errors.max()
    few = boltzmann.check(fitted, ROWS, weights=SHARES, exact=False, chains=16, sweeps=50)
    assert few.verdict == "undecided"

    coupled = BoltzmannMachine.random(4, 22, scale=0.3, key=KEY)
    sampled, exact = (boltzmann.check(coupled, ROWS, exact=flag).details for flag in (False, True))
    gaps = sampled.clamped - sampled.free - (exact.clamped - exact.free)
    assert 0.7 < np.std(gaps / sampled.standard_errors) < 1.5
    assert boltzmann.check(RBM.random(40, 40, key=KEY), np.eye(40), sweeps=50).verdict == "breaks"


def test_a_chain_stuck_in_one_mode_fails_mixing():
    model = BoltzmannMachine.from_spins(0.2 * (1 - np.eye(50)), np.zeros(50))
    report = boltzmann.check(model, np.ones((3, 50)), key=KEY, sweeps=50)
    assert (report.verdict, report.failed[0]) == ("undecided", "mixing")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": [[0, 1], [-1, 1]]}, r"data\[1, 0\]` is -1.*spins"),
        ({"data": np.array([[0, 255]], np.uint8)}, r"data\[0, 1\]` is 255"),
        ({"data": [[0, 1, 1]]}, r"\(rows, 2\)"),
        ({"weights": [-1]}, "weights"),
        ({"method": "gibbs"}, "method"),
        ({"method": "pcd", "steps": 10**10}, "limit"),
        ({"method": "cd", "batch_size": 10**12}, "GB"),
        ({"optimizer": optax.sgd(1)}, "optimizer"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(InputError, match=message):
        boltzmann.fit(BoltzmannMachine.random(2, key=KEY), **{"data": [[0, 1]]} | options)


@pytest.mark.slow
def test_an_unfinished_fit_warns_and_impossible_moments_are_refused():
    with pytest.warns(UserWarning, match="steps"):
        boltzmann.fit(BoltzmannMachine.random(4, key=KEY), ROWS, weights=SHARES, steps=1)
    with pytest.raises(InputError, match="No distribution"):
        boltzmann.model_projection(BoltzmannMachine.random(2, key=KEY), [[0.2, 0.5], [0.5, 0.2]])


def test_check_fit_returns_the_fitted_model_and_a_falling_kl():
    start = BoltzmannMachine.random(4, key=KEY)
    report = boltzmann.check_fit(start, ROWS, weights=SHARES)
    np.testing.assert_allclose(report.details.free, report.details.clamped, atol=1e-8, rtol=0)
    first, *_, last = report.details.history[1]
    assert first == pytest.approx(boltzmann.kl(start, ROWS, weights=SHARES))
    assert first > last >= boltzmann.kl(report.details.model, ROWS, weights=SHARES) - 1e-12
