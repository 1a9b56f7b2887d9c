import json
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special

from jaxcond import nn
from jaxcond._device.precision import float64_scope
from jaxcond._errors import InputError
from jaxcond.ntk import analytic

from .readings import missing_rule

KEY = jax.random.key(0)
ROWS = json.loads(Path(__file__).with_name("reference_kernels.json").read_text())["rows"]
X = np.random.default_rng(0).normal(size=(7, 5))


def mlp(activation="relu", depth=2, width=8, features=5, **options):
    return nn.MLP(features, 1, width, depth, activation=activation, key=KEY, **options)


def base_net(activation="relu"):
    return mlp(activation, depth=1, features=2, w_std=1, b_std=0)


def dense(in_size=5, out_size=5, **options):
    return nn.Dense(in_size, out_size, key=KEY, **options)


def on_circle(angles, variances=1.0):
    points = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    return points * np.sqrt(2 * np.asarray(variances)).reshape(-1, 1)


def assert_close(actual, expected, tolerance):
    """Relative to the largest entry, for each kernel or array given."""
    for ours, theirs in zip(actual, expected, strict=True):
        assert np.isfinite(ours).all()
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max())


def unrecognised(x, value):
    """A change where no input reaches, which keeps a function from getting its closed form."""
    return jnp.where(x > 1e9, 5.0, value)


def rectifier(x):
    return unrecognised(x, jnp.maximum(x, 0))


def build(descriptions, shape):
    layers = []
    for description in descriptions:
        options = dict(description)
        kind = getattr(nn, options.pop("layer"))
        if "out" in options:
            layer = kind(shape[0], options.pop("out"), key=KEY, **options)
        elif "block" in options:
            layer = kind(build(options["block"], shape))
        else:
            layer = kind(*options.values())
        layers.append(layer)
        shape = eqx.filter_eval_shape(layer, np.zeros(shape)).shape
    return eqx.nn.Sequential(layers)


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row["name"])
def test_matches_neural_tangents(row, x64):
    x = np.array(row["x"])
    kernels = analytic(build(row["layers"], x.shape[1:]), x)
    # These two references come from a quadrature of their own.
    tolerance = 1e-6 if row["name"] in ("mlp_tanh", "mlp_softplus") else 1e-7
    assert_close(kernels, (row["ntk"], row["nngp"]), tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-14), (np.float32, 1e-6)])
def test_base_net_at_every_angle(dtype, tolerance, x64):
    angles = np.concatenate([np.linspace(0, np.pi, 37), 10.0 ** -np.arange(1.0, 10.0)])
    x = on_circle(angles).astype(dtype)
    kernels = analytic(base_net(), x[:1], x)
    nngp = (np.sin(angles) + (np.pi - angles) * np.cos(angles)) / (2 * np.pi)
    ntk = nngp + np.cos(angles) * (np.pi - angles) / (2 * np.pi)
    assert kernels.ntk.dtype == dtype
    assert_close(kernels, (ntk[None], nngp[None]), tolerance)
    np.testing.assert_allclose(kernels.ntk[0, [0, 18, 36]], [1, 0.5 / np.pi, 0], atol=tolerance)


def test_base_net_with_erf_and_with_a_frozen_last_layer():
    x, model = on_circle([0.3]), base_net()
    assert analytic(base_net("erf"), x).ntk.item() == pytest.approx(1.033969, abs=1e-6)
    mask = eqx.tree_at(lambda m: m.layers[-1].weight, jax.tree.map(lambda _: True, model), False)
    assert analytic(model, x, trainable=mask).ntk.item() == pytest.approx(0.5)


@pytest.mark.parametrize("parameterization", ["ntk", "standard", "mup"])
@pytest.mark.parametrize("trainable", [None, lambda leaf: leaf.ndim == 1], ids=["all", "biases"])
def test_wide_networks_approach_it(parameterization, trainable):
    def make(key):
        return nn.MLP(
            5, 1, 128, 2, activation="erf", b_std=0.5, parameterization=parameterization, key=key
        )

    def own_kernels(key):
        parameters, rest = eqx.partition(make(key), trainable or eqx.is_array)
        jacobian = jax.jacrev(lambda p: jax.vmap(eqx.combine(p, rest))(X[:3])[:, 0])(parameters)
        flat = jnp.concatenate([leaf.reshape(3, -1) for leaf in jax.tree.leaves(jacobian)], axis=1)
        return flat @ flat.T, jax.vmap(eqx.combine(parameters, rest))(X[:3])[:, 0]

    ntks, outputs = jax.lax.map(own_kernels, jax.random.split(KEY, 200))
    kernels = analytic(make(KEY), X[:3], trainable=trainable)
    assert_close([ntks.mean(axis=0)], [kernels.ntk], 0.03)
    # Four standard errors of a variance from 200 draws.
    assert_close([outputs.T @ outputs / 200], [kernels.nngp], 0.4)


@pytest.mark.slow_cases("tanh relu")
@pytest.mark.parametrize("activations", ["relu relu relu", "erf abs", "gelu relu", "tanh relu"])
def test_float32_on_the_diagonal_and_on_repeated_rows(activations):
    layers = [part for name in activations.split() for part in (dense(), nn.Activation(name))]
    model = eqx.nn.Sequential([*layers, dense()])
    x = np.concatenate([X, X[:3]]).astype(np.float32)
    with float64_scope():
        exact = np.asarray(analytic(model, x.astype(np.float64)).ntk)
    same = (x[:, None] == x[None]).all(axis=-1)
    for x2, columns in ((None, slice(None)), (x[4:], slice(4, None))):
        error = np.abs(np.asarray(analytic(model, x, x2).ntk) / exact[:, columns] - 1)
        assert error[same[:, columns]].max() < 2e-6


@pytest.mark.slow_cases("tanh")
@pytest.mark.parametrize("activation", ["relu", "erf", "gelu", "sin", "tanh"])
def test_zero_input(activation):
    model, x = mlp(activation, depth=1, b_std=0), jnp.asarray(X[:3]).at[0].set(0)
    gradient, kernels = jax.grad(lambda x: (sum(k := analytic(model, x)).sum(), k), has_aux=True)(x)
    assert not np.any(kernels.ntk[0]) and not np.any(kernels.nngp[0])
    assert np.isfinite(gradient).all()


def test_gradient_on_the_diagonal():
    x = jnp.asarray(on_circle([0.3, 2.0]))
    assert_close([jax.grad(lambda x: jnp.trace(analytic(base_net(), x).ntk))(x)], [x], 1e-6)


def test_gradient_at_a_right_angle():
    x1, x2 = jnp.array([[1.0, 1.0]]), jnp.array([[1.0, -1.0]])
    gradient = jax.grad(lambda x: analytic(base_net(), x, x2).ntk.sum())(x1)
    assert_close([gradient], [x1 / (4 * np.pi) + x2 / 4], 1e-6)


@pytest.mark.slow_cases("rectifier")
@pytest.mark.parametrize("activation", ["relu", "gelu", rectifier])
def test_gradient_matches_differences_even_at_a_zero_input(activation, x64):
    model, x = mlp(activation, depth=1, b_std=0.5), X[:4].copy()
    x[0], x[3] = 0, x[2] + 0.05
    direction = np.random.default_rng(1).normal(size=x.shape)

    def total(x):
        return sum(analytic(model, x)).sum()

    difference = (total(x + 1e-5 * direction) - total(x - 1e-5 * direction)) / 2e-5
    assert (jax.grad(total)(x) * direction).sum() == pytest.approx(float(difference), rel=1e-5)


def test_float32_survives_variances_whose_product_overflows():
    layers = [part for n in range(1, 16) for part in (dense(w_std=n), nn.Activation("relu"))]
    model = eqx.nn.Sequential([*layers, dense()])
    with float64_scope():
        exact = jax.tree.map(np.asarray, analytic(model, X))
    assert exact.nngp.max() ** 2 > float(np.finfo(np.float32).max)
    assert_close(analytic(model, X), exact, 1e-5)


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_any_tile_size_gives_the_same_kernel(activation, x64):
    model = mlp(activation, depth=1)
    whole, tiled = analytic(model, X), analytic(model, X, tile=3)
    assert_close(tiled, whole, 1e-8)
    assert np.array_equal(tiled.ntk, tiled.ntk.T)
    assert_close(analytic(model, X, X[2:], tile=3), [kernel[:, 2:] for kernel in whole], 1e-8)


HARD_INPUTS = on_circle(
    [0, 1e-4, 0.02, 0.2, 1.3, np.pi - 0.1, np.pi - 1e-3, np.pi], [25, 25, 1, 9, 25, 16, 25, 0.01]
)


@pytest.mark.parametrize(
    ("name", "function", "scale"),
    [
        ("relu", rectifier, 1),
        ("erf", lambda x: unrecognised(x, jax.scipy.special.erf(x)), 30),
        ("gelu", lambda x: unrecognised(x, jax.nn.gelu(x, approximate=False)), 1),
        ("sin", lambda x: unrecognised(x, jnp.sin(x)), 1),
    ],
)
def test_numerical_path_matches_closed_forms(name, function, scale, x64):
    x = scale * HARD_INPUTS
    assert_close(analytic(base_net(function), x), analytic(base_net(name), x), 1e-7)


@pytest.mark.parametrize(
    ("activation", "value", "slope", "kinks"),
    [
        ("tanh", np.tanh, lambda t: 1 - np.tanh(t) ** 2, [0]),
        ("softplus", lambda t: np.logaddexp(t, 0), special.expit, [0]),
        (
            "elu",
            lambda t: np.where(t > 0, t, np.expm1(-abs(t))),
            lambda t: np.exp(t * (t < 0)),
            [0],
        ),
        (jax.nn.relu6, lambda t: np.clip(t, 0, 6), lambda t: 1.0 * ((t > 0) & (t < 6)), [0, 6]),
        (jax.nn.hard_tanh, lambda t: np.clip(t, -1, 1), lambda t: 1.0 * (abs(t) < 1), [-1, 1]),
    ],
    ids=["tanh", "softplus", "elu", "relu6", "hard_tanh"],
)
def test_numerical_path_matches_adaptive_integration(activation, value, slope, kinks, x64):
    nodes, weights = np.polynomial.legendre.leggauss(200)

    def mean(function, first, along, across):
        def integrand(z):
            cuts = np.clip((np.array([-np.inf, *kinks, np.inf]) - along * z) / across, -9, 9)
            half = np.diff(cuts)[:, None] / 2
            e = cuts[:-1, None] + half * (1 + nodes)
            inner = half * weights * np.exp(-(e**2) / 2) * function(along * z + across * e)
            return function(first * z) * inner.sum() * np.exp(-(z**2) / 2) / (2 * np.pi)

        points = [
            *(kink / first for kink in kinks),
            *((kink + n * across) / along for kink in kinks for n in (-6, 0, 6)),
        ]
        return integrate.quad(integrand, -9, 9, points=np.clip(points, -8, 8), limit=200)[0]

    others = HARD_INPUTS[1:7]
    nngp, slopes = (
        np.array([[mean(function, 5, *(other / np.sqrt(2))) for other in others]])
        for function in (value, slope)
    )
    ntk = nngp + slopes * (HARD_INPUTS[:1] @ others.T) / 2
    assert_close(analytic(base_net(activation), HARD_INPUTS[:1], others), (ntk, nngp), 1e-7)


@pytest.mark.parametrize("activation", ["relu", lambda x: jnp.tanh(x / 2)])
def test_jit_and_vmap(activation):
    model, batches = mlp(activation, depth=1), jnp.asarray(X[:6].reshape(2, 3, 5))
    mapped = eqx.filter_jit(jax.vmap(analytic, in_axes=(None, 0)))(model, batches)
    assert_close([kernel[1] for kernel in mapped], analytic(model, batches[1]), 2e-6)


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_one_compilation_for_all_widths_and_scalings(activation, compilations):
    models = [
        mlp(activation, depth=1, width=width, parameterization=parameterization, b_std=b_std)
        for width, parameterization, b_std in [(8, "ntk", 0.1), (9, "standard", 0), (5, "mup", 1)]
    ]
    with float64_scope():
        analytic(models[0], X)
        compilations.clear()
        for model in models:
            analytic(model, X + 1)
    assert compilations == []


def test_nested_sequentials_and_integer_inputs():
    model, x = mlp(), np.arange(10).reshape(2, 5)
    nested = eqx.nn.Sequential([eqx.nn.Sequential(model.layers[:2]), *model.layers[2:]])
    assert missing_rule(nested, x) is None
    assert_close(analytic(nested, x), analytic(model, x.astype(float)), 1e-6)


RELU = nn.Activation("relu")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (eqx.nn.MLP(5, 1, 8, 1, eqx.nn.PReLU(), key=KEY), r"model.activation` \(PReLU"),
        (eqx.nn.Sequential([dense(), eqx.nn.Dropout()]), "Dropout needs a key"),
        (eqx.nn.Sequential([dense(), RELU] * 2), "shares its weights"),
        (mlp(jax.nn.softmax), r"`reduce_max` of `model.layers\[1\]`"),
        (mlp(jnp.log), r"layers\[1\].*not finite"),
        (mlp(jnp.floor), "too rough"),
        (mlp(jnp.cosh), "grows faster than a polynomial"),
        (mlp(features=4), r"shape \(4,\), not \(5,\)"),
        (eqx.nn.Sequential([dense(5, 64), RELU, dense(64, 2), RELU, dense(2, 64)]), "bottleneck"),
    ],
)
def test_models_without_a_rule_are_named(model, message):
    with pytest.raises(InputError, match=message) as caught:
        analytic(model, X)
    assert missing_rule(model, X) == str(caught.value)


def test_functions_of_the_inputs_and_of_an_activation():
    model = mlp(depth=1)
    on_inputs = eqx.nn.Sequential([RELU, model])
    assert_close(analytic(on_inputs, X), analytic(model, np.maximum(X, 0)), 1e-6)
    twice = eqx.nn.Sequential([*model.layers[:2], *model.layers[1:]])
    assert_close(analytic(twice, X), analytic(model, X), 1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x1": X, "x2": X[:, :4]}, "`x2`"),
        ({"x1": X * np.nan}, r"x1\[0, 0\]"),
        ({"x1": X, "trainable": False}, "no trainable parameter"),
        ({"x1": X, "tile": 0}, "`tile`"),
        ({"x1": np.broadcast_to(X[0], (2_000_000, 5))}, "GB of memory"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(InputError, match=message):
        analytic(mlp(), **arguments)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-7), (np.float32, 1e-5)])
def test_elu_on_close_points_equals_its_plain_integral(x64, dtype, tolerance):
    x = on_circle(np.array([0, 0, 1e-4, 0.05, 3.1, 0.01]), [1, 1, 1, 1e-3, 30, 400])
    named, plain = mlp("elu", features=2), mlp(lambda u: unrecognised(u, jax.nn.elu(u)), features=2)
    for ours, theirs in zip(analytic(named, x.astype(dtype)), analytic(plain, x), strict=True):
        scale = np.sqrt(np.outer(*[np.diag(theirs)] * 2))
        np.testing.assert_allclose(ours / scale, theirs / scale, rtol=0, atol=tolerance)
