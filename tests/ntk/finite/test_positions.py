"""Weights that are applied at many positions, against full Jacobians."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcond._network.network import Network
from jaxcond.ntk import empirical
from jaxcond.ntk._finite import empirical as _empirical
from jaxcond.ntk._finite import position_sums, structure
from jaxcond.ntk._finite.layer_kernels import layer_kernels

pytestmark = pytest.mark.usefixtures("x64")
convolve = jax.lax.conv_general_dilated


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def jacobians(model, apply, x):
    def outputs(model):
        return jax.vmap(apply, (None, 0))(model, x).ravel()

    leaves = jax.tree.leaves(jax.jit(jax.jacrev(outputs))(model))
    return [np.reshape(leaf, (len(leaf), -1)) for leaf in leaves]


def full_kernel(model, apply, x):
    return sum(leaf @ leaf.T for leaf in jacobians(model, apply, x))


def assert_close(actual, expected, tolerance=1e-11):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def repeated_leaves(model, apply, x):
    example = jax.ShapeDtypeStruct(x.shape[1:], x.dtype)
    found = structure.Structure(Network.of(model, None, apply), example)
    return [[weight.leaf for weight in weights] for weights in found.repeated.values()]


@pytest.fixture(params=["pairs", "slices"])
def fresh(request, monkeypatch):
    """Forces one of the two sums at tiny sizes, and wraps `apply` so that it is traced again."""
    monkeypatch.setattr(structure, "_is_worth_keeping_apart", lambda *_: True)
    monkeypatch.setattr(position_sums, "_pairs_are_cheaper", lambda *_: request.param == "pairs")
    # Several tiles and slices, the last of which overlap.
    monkeypatch.setattr(position_sums, "by_device", lambda cpu, accelerator: 12)
    monkeypatch.setattr(position_sums, "_LEAST_SLICE_COLUMNS", 8)
    monkeypatch.setattr(position_sums, "block_tile", lambda rows: 2)
    return lambda apply: lambda model, x: apply(model, x)


def products(w, x):
    """Each weight meets the positions in another way."""
    first = jnp.tanh(x @ w[0]) * jnp.cos(x @ (x[0, 0] * w[1] / 3).T)
    second = jnp.sin(jax.vmap(lambda row: w[2] @ row)(first))
    heads = jnp.tanh(jnp.einsum("hed,td->eth", w[3], second))
    merged = jnp.tanh(jnp.einsum("eth,hoe->to", heads, w[4]))
    over_rows = jnp.tanh(w[5] @ x).sum()
    return jnp.sin(merged[:2].sum(axis=1) + merged[2, 0]) * over_rows


PRODUCTS = [normal(*shape) / 2 for shape in [(4, 5), (5, 4), (4, 5), (2, 3, 4), (2, 5, 3), (2, 3)]]
SEQUENCES = normal(5, 3, 4)


def test_products_in_any_arrangement(fresh):
    assert repeated_leaves(PRODUCTS, fresh(products), SEQUENCES) == [[0, 1], [2], [3], [4], [5]]
    expected = full_kernel(PRODUCTS, products, SEQUENCES)
    assert_close(empirical(PRODUCTS, SEQUENCES, apply=fresh(products)), expected)


def test_weights_that_meet_each_other_or_differ_by_position(fresh):
    def apply(w, x):
        h = jnp.tanh(x @ (w[0] @ w[1]))
        h = jnp.tanh(h @ (w[2] - w[3]))
        return jnp.einsum("td,tde->e", h, w[4])

    model = [normal(4, 2), normal(2, 3), normal(3, 2), normal(3, 2)[::-1], normal(3, 2, 2)]
    assert repeated_leaves(model, fresh(apply), SEQUENCES) == [[0], [1], [2, 3]]
    expected = full_kernel(model, apply, SEQUENCES)
    assert_close(empirical(model, SEQUENCES, apply=fresh(apply)), expected)


def test_convolutions_in_any_layout(fresh):
    def apply(w, x):
        h = jnp.tanh(convolve(x, w[0], (2, 1), "SAME", rhs_dilation=(1, 2)))
        h = jnp.tanh(convolve(h, w[1], (1, 1), "SAME", feature_group_count=2))
        layout = "NCHW", "HWIO", "WCNH"
        h = convolve(h, w[2], (1, 1), [(1, 0), (0, -1)], (2, 1), dimension_numbers=layout)
        return jnp.sin(h * normal(*h.shape)).reshape(2, -1).sum(axis=1)

    model = [normal(4, 2, 2, 2) / 2, normal(2, 2, 1, 2), normal(2, 1, 2, 3)]
    x = normal(3, 2, 2, 4, 3)
    assert repeated_leaves(model, fresh(apply), x) == [[0], [2]]
    assert_close(empirical(model, x, apply=fresh(apply)), full_kernel(model, apply, x))


def test_lookups_with_repeated_negative_and_missing_tokens(fresh):
    def apply(tables, tokens):
        known = tokens % 4
        found = [
            tables[0][tokens],
            jnp.take(tables[1], tokens, axis=0, fill_value=0.5),
            jnp.take(2 * tables[2].T, tokens, axis=1, mode="clip").T,
            jax.vmap(lambda token: tables[3][token])(known),
            tables[4][known[0]][None],
            tables[5][known.astype(jnp.uint8), :2].sum(axis=1, keepdims=True),
        ]
        return jnp.sin(sum(found) * normal(3, 5)).sum(axis=0)[:2] * jnp.cos(sum(found)).sum()

    tables = list(normal(6, 4, 5))
    x = np.array([[0, 1, 1], [3, -1, 0], [7, 2, 7], [1, 7, -9], [2, 2, 2]])
    assert repeated_leaves(tables, fresh(apply), x) == [[0], [1], [2], [3], [4]]
    assert_close(empirical(tables, x, apply=fresh(apply)), full_kernel(tables, apply, x))


def gated(w, x):
    return (jnp.tanh(x @ w[0]) * jnp.sin(x @ w[1]) + w[2][None]).mean(axis=0)[:2]


GATED = [normal(4, 5), normal(4, 5)[::-1], normal(5)]


def test_two_sets_means_tiles_chunks_and_layers(fresh, monkeypatch):
    monkeypatch.setattr(_empirical, "_chunk", lambda _: 2)
    apply, x = fresh(gated), SEQUENCES
    leaves = jacobians(GATED, gated, x)
    expected = sum(leaf @ leaf.T for leaf in leaves)
    assert_close(empirical(GATED, x, x[:3], apply=apply), expected[:, :6])
    means = [leaf.reshape(5, -1) @ leaf.reshape(5, -1).T / 2 for leaf in leaves]
    assert_close(empirical(GATED, x, apply=apply, outputs="mean", tile=2), sum(means))
    assert_close(list(layer_kernels(Network.of(GATED, None, apply), x).values()), means)


def test_the_kernel_has_a_derivative(fresh):
    def total(scale):
        return empirical(GATED, scale * SEQUENCES, apply=apply).sum()

    apply = fresh(gated)
    up, down = (full_kernel(GATED, gated, (1 + h) * SEQUENCES).sum() for h in (1e-6, -1e-6))
    np.testing.assert_allclose(jax.grad(total)(1.0), (up - down) / 2e-6, rtol=1e-6)


@pytest.mark.parametrize("outlier", [1, 1e4])
def test_float32_survives_an_offset_that_cancels(fresh, outlier):
    def apply(w, x):
        h = (x @ w)[1:]
        return jnp.tanh(h - h.mean(axis=0, keepdims=True))[0]

    # Multiples of 1/8, so that the float32 model itself rounds little.
    weight, x = np.round(4 * normal(4, 2)) / 8, 1000 + np.round(8 * normal(3, 5, 4)) / 8
    x[:, 0] *= outlier
    kernel = empirical(weight.astype(np.float32), x.astype(np.float32), apply=fresh(apply))
    assert kernel.dtype == np.float32
    assert_close(kernel, full_kernel(weight, apply, x), 1e-3)


def encode(model, tokens):
    embedding, attention, readout = model
    h = jax.vmap(embedding)(tokens)
    return readout((h + attention(h, h, h, inference=True)).mean(axis=0))


def encoder(width, vocabulary):
    keys = jax.random.split(jax.random.key(0), 3)
    return (
        eqx.nn.Embedding(vocabulary, width, key=keys[0]),
        eqx.nn.MultiheadAttention(2, width, key=keys[1]),
        eqx.nn.Linear(width, 2, key=keys[2]),
    )


def test_stock_attention_shares_one_gram_of_its_inputs():
    model, x = encoder(32, 40), np.random.default_rng(0).integers(40, size=(4, 3))
    arrays, rest = eqx.partition(model, eqx.is_array)
    assert repeated_leaves(model, encode, x) == [[0], [1, 2, 3], [4]]
    expected = full_kernel(arrays, lambda at, x: encode(eqx.combine(at, rest), x), x)
    assert_close(empirical(model, x, apply=encode), expected)


@pytest.mark.parametrize(("tokens", "shares"), [(4, {"pairs"}), (100, {"jacobians"}), (200, set())])
def test_the_sum_follows_the_length(monkeypatch, tokens, shares):
    used = set()
    for name in ("pairs", "jacobians"):
        record = lambda *_, name=name: used.add(name) or jnp.zeros((16, 16))  # noqa: E731
        monkeypatch.setattr(position_sums, f"_by_{name}", record)
    weight, x = normal(256, 256), normal(16, tokens, 256)
    jax.eval_shape(lambda: empirical(weight, x, apply=lambda w, x: jnp.tanh(x @ w).sum()))
    assert used == shares


def test_no_jacobian_of_an_embedding_or_of_attention_is_formed():
    if jax.default_backend() != "cpu":
        pytest.skip("An accelerator's matrix library adds a workspace of its own.")
    arrays, rest = eqx.partition(encoder(256, 2000), eqx.is_array)
    kernel = jax.jit(lambda at, x: empirical(eqx.combine(at, rest), x, apply=encode))
    program = kernel.lower(arrays, np.zeros((16, 4), int)).compile()
    one_weights_jacobian = 16 * 2 * 256**2 * 8
    assert program.memory_analysis().temp_size_in_bytes < one_weights_jacobian / 2
