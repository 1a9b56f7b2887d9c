"""Ways of writing a model that must give a kernel known from elsewhere, or a refusal."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import relu

from jaxcond import InputError, nn, ntk
from jaxcond._network.network import Network
from jaxcond.ntk._limit.model_reading import read_model

from .readings import missing_rule

RANDOM, WIDTH = np.random.default_rng(0), 64
X, LINES = (RANDOM.normal(size=shape).astype(np.float32) for shape in [(4, 20), (3, 5, 20)])
KEYS = jax.random.split(jax.random.key(0), 60)


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


A, B, V, BIAS = normal(20, WIDTH), normal(WIDTH, WIDTH), normal(WIDTH), normal(WIDTH)
PARAMETERS = {"a": A, "b": B, "v": V, "bias": BIAS}


def kernels(function, x=X, parameters=PARAMETERS, **options):
    with jax.numpy_rank_promotion("allow"):
        return ntk.analytic(parameters, x, apply=function, **options)


def assert_close(actual, expected, tolerance=2e-6):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max())


def hidden(p, x):
    return relu(x @ p["a"] / math.sqrt(x.shape[-1]) + 0.3 * p["bias"])


def plain(p, x):
    return hidden(p, x) @ p["v"] / 8


def arc_cosine(x, bias_variance=0.09):
    """Both kernels of one hidden ReLU layer (Cho and Saul 2009)."""
    first = x.astype(float) @ x.T / x.shape[1] + bias_variance
    most = np.sqrt(np.outer(np.diag(first), np.diag(first)))
    angle = np.arccos(np.clip(first / most, -1, 1))
    nngp = most * (np.sin(angle) + (np.pi - angle) * np.cos(angle)) / (2 * np.pi)
    return nngp + first * (np.pi - angle) / (2 * np.pi), nngp


def by_where(p, x):
    h = (p["a"].T / math.sqrt(20)) @ x + p["bias"] * 0.3
    return jnp.sum(p["v"] * jnp.where(h > 0, h, 0)) / 8


def by_halves(p, x):
    h = jnp.einsum("i,ij->j", x, p["a"]) / math.sqrt(20) + 0.3 * p["bias"]
    return (
        p["v"] @ jnp.concatenate([jnp.maximum(part, 0) for part in jnp.split(h, [20])]) / 8 + x[0]
    )


def by_checkpoint(p, x):
    return jax.checkpoint(jax.jit(plain))(p, x.astype(jnp.float32))


@pytest.mark.parametrize("function", [plain, by_where, by_halves, by_checkpoint])
def test_however_a_network_is_written_it_has_its_kernel(function):
    assert_close(kernels(function), arc_cosine(X))


def test_one_input_times_a_vector_is_a_first_layer():
    def scalar(p, x):
        return relu(p["a"][0] * x + 0.3 * p["bias"]) @ p["v"] / 8

    assert_close(kernels(scalar, X[:, 0]), arc_cosine(X[:, :1]), 1e-5)


class Deep(eqx.Module):
    layers: list

    def __call__(self, x):
        h = self.layers[0](x)
        for layer in self.layers[1:-1]:
            h = h + layer(relu(h))
        return self.layers[-1](h)


def test_a_deep_twin_has_the_same_kernel_and_its_layers_are_one_loop():
    sizes = [(20, 16), *[(16, 16)] * 48, (16, 1)]
    layers = [nn.Dense(*pair, w_std=0.5, key=key) for pair, key in zip(sizes, KEYS, strict=False)]
    blocks = [nn.Residual([nn.Activation("relu"), layer]) for layer in layers[1:-1]]
    twin = eqx.nn.Sequential([layers[0], *blocks, layers[-1]])
    assert_close(ntk.analytic(Deep(layers), X), ntk.analytic(twin, X))
    stretches = read_model(Network.of(Deep(layers), None, None), X).schedule.stretches
    assert max(stretch.repeats for stretch in stretches) >= 47


def test_he_weights_in_a_stock_mlp_get_hes_kernel_also_when_traced():
    model = eqx.nn.MLP(20, 1, 4096, 1, use_bias=False, use_final_bias=False, key=KEYS[0])
    weights = [normal(4096, 20) * math.sqrt(2 / 20), normal(1, 4096) * math.sqrt(2 / 4096)]
    model = eqx.tree_at(lambda m: [layer.weight for layer in m.layers], model, weights)
    whole, nngp = arc_cosine(X, 0)
    expected = 2 * 4096 * nngp + 2 * 20 * (whole - nngp), 4 * nngp
    assert_close(ntk.analytic(model, X), expected)
    # Traced, the variance is the measured one: four standard errors of 4096 squares.
    assert_close(eqx.filter_jit(ntk.analytic)(model, X), expected, 0.09)


@pytest.mark.parametrize("activation", [relu, jnp.tanh])
def test_uniform_weights_on_one_input_get_their_real_law(activation):
    x, width = np.array([[-3.0], [-0.4], [0.1], [2.5]], np.float32), 100_000
    grid = (np.arange(400) + 0.5) / 200 - 1
    weights, biases = (each.ravel() for each in np.meshgrid(grid, grid))
    z = x * weights + biases
    values, slopes = map(np.asarray, jax.jvp(activation, (z,), (np.ones_like(z),)))
    features = values @ values.T / len(weights)
    whole = width * features + 1 + (x @ x.T + 1) * (slopes @ slopes.T) / len(weights) / 3
    found = ntk.analytic(eqx.nn.MLP(1, 1, width, 1, activation, key=KEYS[0]), x)
    assert_close(found, (whole, features / 3 + 1 / (3 * width)), 1e-3)


def test_inputs_joined_to_hidden_units_add_their_own_kernel():
    def skipping(p, x):
        return jnp.concatenate([hidden(p, x), x]) @ p["both"] / 8

    found = kernels(skipping, parameters=PARAMETERS | {"both": normal(WIDTH + 20)})
    assert_close(found, [kernel + X @ X.T / 64 for kernel in arc_cosine(X)])


def test_a_fixed_adjacency_in_the_model_is_not_taken_for_weights():
    adjacency = (RANDOM.random((5, 5)) < 0.5).astype(np.float32)
    parameters = PARAMETERS | {"graph": adjacency}

    def on_graph(p, x, stop=jax.lax.stop_gradient):
        return plain(p, (stop(p["graph"]) @ x)[2])

    assert_close(kernels(on_graph, LINES, parameters), arc_cosine((adjacency @ LINES)[:, 2]))
    with pytest.raises(InputError, match=r"model\['graph'\]"):
        kernels(lambda p, x: (p["graph"] @ hidden(p, x))[2] @ p["v"], LINES, parameters)


def test_a_class_token_is_a_position():
    def with_token(p, x):
        tokens = jnp.concatenate([p["bias"][None], x @ p["a"] / math.sqrt(20)])
        return relu(0.3 * tokens[0] + tokens[3]) @ p["v"] / 8

    assert_close(kernels(with_token, LINES), arc_cosine(LINES[:, 2]), 1e-5)


class Cube(eqx.Module):
    def __call__(self, x):
        return jnp.sort(x)


def test_a_registered_layer_replaces_its_code_inside_any_module():
    def cube_rule(layer, k11, k12, k22, tangent):
        return 9 * k11 * k22 * k12 + 6 * k12**3, 9 * (k11 * k22 + 2 * k12**2) * tangent

    def pooled(p, x, function):
        return function(x @ p["a"] / math.sqrt(20)).mean(0) @ p["v"]

    ntk.register_rule(Cube, cube_rule)
    found = kernels(
        lambda p, x: pooled(p, x, jax.vmap(p["cube"])), LINES, PARAMETERS | {"cube": Cube()}
    )
    assert_close(found, kernels(lambda p, x: pooled(p, x, lambda h: h**3), LINES), 1e-5)


def test_stock_attention_is_refused_and_named():
    attention = eqx.nn.MultiheadAttention(4, WIDTH, key=KEYS[0])

    def attend(p, x):
        h = hidden(p, x)
        return p["attention"](h, h, h).mean(0) @ p["v"]

    with pytest.raises(InputError, match=r"test_reading.py:\d+.*over √d"):
        kernels(attend, LINES, PARAMETERS | {"attention": attention})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda p, x: (p["v"][0] * hidden(p, x)) @ p["b"], "one entry of the trained"),
        (lambda p, x: hidden(p, x).mean(), "output is not a sum"),
        (lambda p, x: relu(hidden(p, x) @ p["b"]) @ p["copy"], "the transpose of"),
        (lambda p, x: hidden(p, x) @ (p["b"] / jnp.linalg.norm(p["b"])), r"model\['b'\]"),
        (lambda p, x: relu(hidden(p, x).reshape(8, 8) @ p["b"][:8, :8]), "many groups"),
        (lambda p, x: hidden(p, x) * jax.nn.sigmoid(plain(p, x)), "single unit"),
    ],
)
def test_what_stays_random_or_is_tied_is_refused(function, message):
    with pytest.raises(InputError, match=message):
        kernels(function, parameters=PARAMETERS | {"copy": B.T.copy()})


class Heads(eqx.Module):
    first: nn.Dense
    second: nn.Dense
    is_centred: bool = eqx.field(static=True)

    def __call__(self, x):
        outputs = self.first(x)
        return outputs - outputs.mean() if self.is_centred else jnp.append(outputs, self.second(x))


def test_outputs_that_are_not_alike_have_a_mean_kernel_and_no_prediction():
    first, second = (nn.Dense(20, 3, w_std=s, b_std=0, key=KEYS[s]) for s in (1, 3))
    assert_close(ntk.analytic(Heads(first, second, False), X), [5 * X @ X.T / 20] * 2)
    assert "several branches" in missing_rule(Heads(first, second, False), X)
    assert "stays random" in missing_rule(Heads(first, second, True), X)
