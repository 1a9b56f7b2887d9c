"""Kernels read from hand-written code are those of real wide networks, or are refused."""

import contextlib
import functools
import re

import equinox as eqx
import jax
import numpy as np
import pytest

from jaxcond import InputError, nn, ntk

from .programs import READ, REFUSED, RIGHT_OR_REFUSED, VECTORS
from .wide_networks import WIDTH, assert_is_the_limit, model_of, wide_kernels

# The programs are shared out, so that several workers can take them.
PARTS = 4


def test_wide_networks_admit_a_known_kernel_and_not_one_a_tenth_off():
    def dense(inputs, outputs):
        return nn.Dense(inputs, outputs, w_std=1.5**0.5, b_std=0.3, key=key)

    key = jax.random.key(0)
    readout = nn.Dense(WIDTH, 1, w_std=1.0, b_std=0.0, key=jax.random.key(1))
    layers = [dense(5, WIDTH), nn.Activation("relu"), dense(WIDTH, WIDTH), nn.Activation("tanh")]
    kernels = ntk.analytic(eqx.nn.Sequential([*layers, readout]), VECTORS)
    for estimate, kernel in zip(wide_kernels(*READ["raw_arrays"][:2]), kernels, strict=True):
        assert estimate.admits(kernel)
        assert not estimate.admits(0.9 * kernel)
        assert not estimate.admits(1.1 * kernel)


@contextlib.contextmanager
def naming(program):
    try:
        yield
    except Exception as error:
        error.add_note(f"In the program `{program}`.")
        raise


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_the_kernel_is_that_of_wide_networks(part):
    for name, (body, x, _) in list(READ.items())[part::PARTS]:
        with naming(name):
            estimates = assert_is_the_limit(functools.partial(ntk.analytic, x1=x), body, x)
            assert all(np.all(each.tolerance < 0.07 * each.size) for each in estimates)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "array"),
    [
        ("layer_norm_before_weights", 2),
        ("layer_norm_before_weights", 3),
        ("layer_norm_before_an_activation", 2),
        ("layer_norm_before_an_activation", 3),
        ("rms_norm_before_an_activation", 0),
        ("embedding_with_learned_positions", 1),
        ("depthwise_convolution", 2),
    ],
)
def test_one_trained_array_has_its_own_term(name, array):
    body, x, _ = READ[name]

    def kernels_of(model):
        leaves, structure = jax.tree.flatten(model)
        trainable = structure.unflatten([index == array for index in range(len(leaves))])
        return ntk.analytic(model, x, trainable=trainable)

    assert_is_the_limit(kernels_of, body, x, trained=[array])


@pytest.mark.parametrize(
    "name", ["graph_of_each_example", "dropout_with_a_key_per_example", "stock_embedding"]
)
def test_two_sets_of_examples_give_a_block_of_the_whole_kernel(name):
    body, x, _ = READ[name]
    model = model_of(body, x)
    rows, columns = (jax.tree.map(lambda leaf, cut=cut: leaf[cut], x) for cut in np.s_[:2, 1:])
    for block, whole in zip(
        ntk.analytic(model, rows, columns), ntk.analytic(model, x), strict=True
    ):
        np.testing.assert_allclose(block, whole[:2, 1:], rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_operation_and_its_line(name):
    program = REFUSED[name]
    model = model_of(program.body, program.x)
    with pytest.raises(InputError, match="|".join(program.names)) as refusal:
        ntk.analytic(model, program.x)
    named = re.findall(r"\bprograms\.py:(\d+)", str(refusal.value))
    assert set(map(int, named)) & set(program.lines()), refusal.value


@pytest.mark.slow
def test_a_program_at_the_edge_of_the_rules_is_right_or_refused():
    for name, (body, x, _) in RIGHT_OR_REFUSED.items():
        with naming(name):
            try:
                assert_is_the_limit(functools.partial(ntk.analytic, x1=x), body, x)
            except InputError as refusal:
                assert re.search(r"(programs|wide_networks)\.py:\d+", str(refusal))
