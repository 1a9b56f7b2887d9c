import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcond import InputError, boltzmann
from jaxcond.boltzmann import RBM, BoltzmannMachine, examples
from jaxcond.boltzmann._machines import sums as _sums

KEY = jax.random.key(0)
PAIR = 1 - np.eye(2)


def randomised(model, scale, seed=0):
    size = len(model.to_vector())
    return model.with_vector(scale * np.random.default_rng(seed).normal(size=size))


def test_known_partition_functions(x64):
    assert boltzmann.log_partition(BoltzmannMachine(PAIR, [0, 0])) == pytest.approx(
        np.log(3 + np.e)
    )
    value, gradient = jax.value_and_grad(boltzmann.log_partition)(
        BoltzmannMachine(1000 * PAIR, [0, 0])
    )
    assert value == 1000
    np.testing.assert_allclose(gradient.weights, PAIR / 2)

    spins = BoltzmannMachine.from_spins(PAIR, [0, 0])
    assert (spins.weights[0, 1], spins.biases.tolist()) == (4, [-2, -2])
    assert boltzmann.log_partition(spins) + 1 == pytest.approx(1.820075, abs=1e-6)
    critical = np.log(1 + np.sqrt(2)) / 2
    lattice = boltzmann.log_partition(examples.ising_lattice(4, critical))
    assert lattice + 32 * critical == pytest.approx(15.521915458755, abs=1e-11)


@pytest.mark.parametrize("scale", [0.7, 300])
@pytest.mark.parametrize(
    "shape",
    [
        BoltzmannMachine.random(1, key=KEY),
        BoltzmannMachine.random(3, 2, key=KEY),
        BoltzmannMachine.random(2, 11, key=KEY),
        RBM.random(3, 5, key=KEY),
        RBM.random(6, 2, key=KEY),
    ],
    ids=["1", "3+2", "2+11", "3x5", "6x2"],
)
def test_against_brute_force(x64, enumerate_states, shape, scale):
    model = randomised(shape, scale)
    states, chances, log_sum = enumerate_states(model)
    assert boltzmann.log_partition(model) == pytest.approx(log_sum, rel=1e-12)
    np.testing.assert_allclose(boltzmann.moments(model), states.T * chances @ states, atol=1e-11)
    row = states[chances.argmax(), : model.visible]
    marginal = chances[np.all(states[:, : model.visible] == row, axis=1)].sum()
    assert boltzmann.log_prob(model, row) == pytest.approx(np.log(marginal), abs=1e-10)
    first, second = model.edges()
    statistics = np.hstack([states[:, first] * states[:, second], states])
    centred = statistics - chances @ statistics
    np.testing.assert_allclose(boltzmann.fisher(model), centred.T * chances @ centred, atol=1e-10)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_frustration_at_every_strength(x64, enumerate_states, dtype):
    signs = np.triu(np.random.default_rng(0).choice([-1.0, 1.0], (14, 14)), 1)
    for strength in (1, 2, 4, 8, 16, 32, 64, 200):
        model = BoltzmannMachine.from_spins(strength * (signs + signs.T), np.zeros(14))
        states, chances, log_sum = enumerate_states(model)
        model = jax.tree.map(lambda leaf: leaf.astype(dtype), model)
        slack = 200 * strength * float(np.finfo(dtype).eps)
        assert boltzmann.log_partition(model) == pytest.approx(log_sum, abs=4 * slack)
        np.testing.assert_allclose(
            boltzmann.moments(model), states.T * chances @ states, atol=slack
        )


def test_a_wide_rbm_sums_over_its_smaller_layer(x64):
    # With one hidden unit there are two terms.
    model = randomised(RBM.random(500, 1, key=KEY), 0.3)
    off, on = (
        np.logaddexp(0, model.visible_biases + h * model.weights[:, 0]).sum() for h in (0, 1)
    )
    assert boltzmann.log_partition(model) == pytest.approx(
        np.logaddexp(off, on + model.hidden_biases[0])
    )
    restricted = randomised(RBM.random(8, 14, key=KEY), 0.5)
    dense = BoltzmannMachine(*restricted.couplings(), hidden=14)
    np.testing.assert_allclose(boltzmann.moments(restricted), boltzmann.moments(dense), atol=1e-12)


def test_a_million_blocks_of_34_units_add_up_in_float32(monkeypatch):
    monkeypatch.setattr(_sums, "_block_numbers", lambda: 2**19)
    # One state of each block stands for the block, since all 2³⁴ would take hours.
    weights, blocks = np.zeros((34, 34), np.float32), 2**21
    on = jax.jit(lambda: _sums.over_blocks(lambda states: states[0] / 10, weights, summed=True))()
    np.testing.assert_allclose(on[13:], blocks / 20, rtol=1e-5)


def test_an_rbm_sums_over_a_tree_of_blocks(x64, enumerate_states, monkeypatch):
    monkeypatch.setattr(_sums, "_block_numbers", lambda: 18)
    model = randomised(RBM.random(8, 9, key=KEY), 0.7)
    states, chances, log_sum = enumerate_states(model)
    value, gradient = jax.value_and_grad(boltzmann.log_partition)(model)
    assert value == pytest.approx(log_sum, rel=1e-12)
    wanted = states.T * chances @ states
    np.testing.assert_allclose(boltzmann.moments(model), wanted, atol=1e-11)
    np.testing.assert_allclose(gradient.weights, wanted[:8, 8:], atol=1e-11)


def test_spins_round_trip_and_transformations_compile_once(compilations):
    model = randomised(BoltzmannMachine.random(4, key=KEY), 1)
    again = BoltzmannMachine.from_spins(*model.to_spins())
    np.testing.assert_allclose(again.to_vector(), model.to_vector(), atol=1e-14)
    rows = (np.arange(16)[:, None] >> np.arange(4)) & 1
    assert jnp.exp(jax.vmap(boltzmann.log_prob, (None, 0))(model, rows)).sum() == pytest.approx(1)
    boltzmann.moments(model)
    compilations.clear()
    boltzmann.moments(again)
    assert compilations == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: BoltzmannMachine(np.diag([0, 2.0]), [0, 0]), r"weights\[1, 1\]"),
        (lambda: BoltzmannMachine([[0, 1], [0, 0]], [0, 0]), r"weights\[0, 1\].*symmetric"),
        (lambda: BoltzmannMachine(PAIR, [0]), "biases"),
        (lambda: BoltzmannMachine(PAIR, [0, 0], hidden=2), "hidden"),
        (lambda: BoltzmannMachine(PAIR, [0, 0], mask=np.eye(2)), "forbids"),
        (lambda: RBM(np.ones((2, 3)), np.ones(3), np.ones(2)), "visible_biases"),
        (lambda: boltzmann.log_prob(BoltzmannMachine(PAIR, [0, 0]), [[0, 1]]), "one row"),
        (lambda: boltzmann.moments(BoltzmannMachine.random(64, key=KEY)), "estimate_log_partition"),
        (lambda: boltzmann.log_partition(RBM.random(784, 256, key=KEY)), "estimate_log_partition"),
        (lambda: BoltzmannMachine.random(10**5, key=KEY), "limit"),
        (lambda: RBM.random(9, 10**8, key=KEY), "limit"),
        (lambda: boltzmann.moments(RBM.random(1, 10**5, key=KEY)), "limit"),
        (lambda: examples.ising_lattice(1000, 0.4), "limit"),
        (lambda: examples.parity(50), "limit"),
        (lambda: examples.bars_and_stripes(50), "limit"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call()
