import jax
import jax.numpy as jnp
import numpy as np

from jaxcond import boltzmann
from jaxcond.boltzmann._sampling.splitmix import split_mix

KEY = jax.random.key(0)


def test_split_mix_gives_the_published_sequence(x64):
    # The first outputs for the seed 1234567.
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423, 4593380528125082431]
    drawn = [split_mix(np.uint64(1234567), jnp.int32(block), (2,)) for block in (0, 1)]
    np.testing.assert_allclose(np.hstack(drawn), np.array(published, float) / 2**64, atol=2**-24)


def one_unit(bias, chains):
    model = boltzmann.BoltzmannMachine(np.zeros((1, 1)), [bias])
    return boltzmann.estimate_log_partition(model, key=KEY, chains=chains, steps=1)


def test_weights_too_large_for_float32_are_annealed_in_float64():
    bias = 1e9 + 30
    assert abs(one_unit(bias, 101).value - bias) < 1 < abs(float(np.float32(bias)) - bias)


def test_chains_that_all_left_their_group_give_only_a_lower_bound():
    found = one_unit(1e9, 2)
    assert found.low < 1e9 < found.high == np.inf


def test_a_ring_has_the_log_z_of_its_transfer_matrix():
    units, coupling = 60, 0.6
    ring = coupling * np.roll(np.eye(units), 1, axis=0)
    model = boltzmann.BoltzmannMachine.from_spins(ring + ring.T, np.zeros(units))
    exact = np.log((2 * np.cosh(coupling)) ** units + (2 * np.sinh(coupling)) ** units)
    found = boltzmann.estimate_log_partition(model, key=KEY, chains=510)
    assert abs(found.value + units * coupling - exact) < found.high - found.low < 0.1
