import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcond import nn
from jaxcond._errors import InputError
from jaxcond.ntk import analytic, register_rule
from jaxcond.ntk._limit import tiles

from .readings import missing_rule, off_law

KEY = jax.random.key(0)
RELU, WIDTH = nn.Activation("relu"), 64
RANDOM = np.random.default_rng(0)
# Positions differ in scale and are correlated, so that a misplaced window shows.
IMAGES = (RANDOM.normal(size=(5, 2, 5, 4)) + 0.5) * np.linspace(0.2, 2, 20).reshape(5, 4)
LINES, VECTORS = IMAGES[..., 0], RANDOM.normal(size=(5, 24))
chain, Lambda = eqx.nn.Sequential, eqx.nn.Lambda


def conv(key=KEY, channels=2, size=(3, 2), **options):
    return nn.Conv(channels, WIDTH, size, b_std=0.3, key=key, **options)


def dense(key=KEY, size=WIDTH, out=WIDTH):
    return nn.Dense(size, out, b_std=0.3, key=key)


class Square(eqx.Module):
    gain: float

    def __call__(self, x, *, key=None):
        return self.gain * x**2


def square_rule(layer, k11, k12, k22, ntk):
    return layer.gain**2 * (k11 * k22 + 2 * k12**2), layer.gain**2 * 4 * k12 * ntk


register_rule(Square, square_rule)


def stock_conv(key, **options):
    return eqx.nn.Conv2d(2, WIDTH, (3, 2), key=key, **options)


# The layers before a dense readout, from two keys.
BODIES = {
    "same": (IMAGES, lambda a, b: [conv(a, stride=2), RELU, nn.Flatten()]),
    "valid": (IMAGES, lambda a, b: [conv(a, padding="valid"), RELU, nn.Flatten()]),
    "circular": (
        LINES,
        lambda a, b: [conv(a, size=(4,), stride=2, padding="circular"), RELU, nn.Flatten()],
    ),
    "pool": (IMAGES, lambda a, b: [conv(a), nn.AvgPool((2, 2)), RELU, nn.Flatten()]),
    "global_pool": (IMAGES, lambda a, b: [conv(a), nn.GlobalAvgPool(), RELU]),
    "layer_norm": (
        LINES,
        lambda a, b: [conv(a, size=(2,)), nn.LayerNorm(), RELU, nn.GlobalAvgPool()],
    ),
    "residual": (VECTORS, lambda a, b: [dense(a, 24), nn.Residual([RELU, dense(b)]), RELU]),
    "bent_residual": (VECTORS, lambda a, b: [dense(a, 24), nn.Residual([dense(b), RELU])]),
    "flattened_first": (IMAGES, lambda a, b: [conv(a), nn.Flatten(), RELU]),
    "norm_after_relu": (VECTORS, lambda a, b: [dense(a, 24), RELU, nn.LayerNorm()]),
    "own_residual": (VECTORS, lambda a, b: [dense(a, 24), nn.Residual(RELU)]),
    "bent_twice": (VECTORS, lambda a, b: [dense(a, 24), RELU, nn.Residual([dense(b), RELU])]),
    "groups": (IMAGES, lambda a, b: [stock_conv(a, groups=2), RELU, nn.Flatten()]),
    "registered": (LINES, lambda a, b: [conv(a, size=(2,)), Square(0.5), nn.GlobalAvgPool()]),
    "stock_mlp": (VECTORS, lambda a, b: [eqx.nn.MLP(24, WIDTH, WIDTH, 2, key=a)]),
    "stock_conv": (
        IMAGES,
        lambda a, b: [
            stock_conv(a, padding=1, dilation=(1, 2), padding_mode="REFLECT"),
            Lambda(jax.nn.relu),
            Lambda(jnp.ravel),
        ],
    ),
}


def network(name, key):
    x, body = BODIES[name]
    a, b, c = jax.random.split(key, 3)
    layers = body(a, b)
    (size,) = eqx.filter_eval_shape(chain(layers), x[0]).shape
    return chain([*layers, dense(c, size, 1)])


def assert_close(actual, expected, tolerance):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max())


@pytest.mark.parametrize("name", BODIES)
def test_wide_random_networks_approach_each_rule(name):
    x = BODIES[name][0][:3]

    def own_kernels(key):
        model = network(name, key)
        gradients = jax.vmap(lambda one: eqx.filter_grad(lambda m: m(one)[0])(model))(x)
        flat = jnp.concatenate([leaf.reshape(3, -1) for leaf in jax.tree.leaves(gradients)], axis=1)
        # The readout's weights are averaged out exactly.
        features = jax.vmap(model[:-1])(x)
        return flat @ flat.T, 2 * features @ features.T / features.shape[1] + 0.3**2

    samples = jax.lax.map(own_kernels, jax.random.split(KEY, 400))
    model = network(name, KEY)
    assert missing_rule(model, x) is None
    assert_close([sample.mean(axis=0) for sample in samples], analytic(model, x), 0.04)


def test_tiles_and_traced_columns_give_the_same_kernel(x64, monkeypatch):
    model = network("pool", KEY)
    whole = analytic(model, IMAGES)
    monkeypatch.setattr(tiles, "by_device", lambda **_: 800)
    assert_close(analytic(model, IMAGES, tile=3), whole, 1e-12)
    traced = jax.jit(lambda x1, x2: analytic(model, x1, x2))(IMAGES, IMAGES[2:])
    assert_close(traced, [kernel[:, 2:] for kernel in whole], 1e-7)


@pytest.mark.slow
def test_numerical_activation_and_gradient_on_images_with_zeros(x64):
    def model(activation):
        layers = [conv(size=(2,)), nn.Activation(activation), nn.GlobalAvgPool()]
        return chain([*layers, dense(out=1)])

    x, erf = LINES[:3].copy(), model("erf")
    x[0, :, :3] = 0
    assert_close(analytic(model(lambda t: jax.lax.erf(t)), x), analytic(erf, x), 1e-7)

    def total(x):
        return sum(analytic(erf, x)).sum()

    step = 1e-5 * LINES[2:]
    difference = (total(x + step) - total(x - step)) / 2
    assert (jax.grad(total)(x) * step).sum() == pytest.approx(float(difference), rel=1e-5)


def test_stock_variants_agree():
    expected = analytic(eqx.nn.MLP(24, 1, 8, 3, key=KEY), VECTORS)
    scanned = eqx.nn.MLP(24, "scalar", 8, 3, scan=True, key=KEY)
    assert_close(analytic(scanned, VECTORS), expected, 1e-6)
    flattened = chain([Lambda(lambda x: x.reshape(-1)), scanned])
    assert_close(analytic(flattened, VECTORS.reshape(5, 2, 3, 4)), expected, 1e-6)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([conv(), RELU, nn.AvgPool((2, 2)), RELU], r"layers\[3\].*Gaussian"),
        ([conv(), dense()], r"Dense layer takes one example of shape \(64,\)"),
        ([conv(), nn.AvgPool((6, 2))], r"at least \(6, 2\)"),
        ([conv(size=(6, 2), padding="valid")], r"at least \(6, 2\)"),
        ([conv(channels=4)], "4 input channels"),
        ([nn.Residual(nn.Conv(2, 2, (1, 1), key=KEY))], "inputs, they are not wide"),
        ([conv(), RELU, nn.Residual(conv(channels=WIDTH)), RELU], r"layers\[3\].*Gaussian"),
        ([conv(), nn.Residual(conv(channels=WIDTH, stride=2))], "turns shape"),
        ([conv(), eqx.nn.MaxPool2d(2)], r"layers\[1\]` \(MaxPool2d.*register_rule"),
        ([Square(1.0), conv()], "Square.*Gaussian"),
    ],
)
def test_invalid_orders_are_named(layers, message):
    with pytest.raises(InputError, match=message):
        analytic(chain(layers), IMAGES)


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ([], "spatial axes"),
        ([nn.Flatten()], "spatial axes"),
        ([RELU, nn.GlobalAvgPool()], "activation"),
    ],
)
def test_outputs_without_a_limit_of_their_own(last, message):
    assert message in missing_rule(chain([conv(), *last]), IMAGES)


def test_bad_registration_and_an_image_too_large():
    with pytest.raises(InputError, match="`layer_type`"):
        register_rule(nn.Dense, square_rule)
    with pytest.raises(InputError, match="`kind`"):
        register_rule(Square, square_rule, kind="other")
    with pytest.raises(InputError, match="one pair of examples"):
        analytic(network("global_pool", KEY), np.ones((1, 2, 1000, 1000)))


@pytest.mark.parametrize("make", [nn.MLP, eqx.nn.MLP])
def test_off_law(make):
    x = np.ones((1, 400), np.float32)
    for width in (1, 3, 400):
        assert all(
            off_law(make(400, 1, width, 2, key=jax.random.key(n)), x) is None for n in range(8)
        )
    model = make(400, 1, 400, 2, key=KEY)
    weight = np.asarray(model.layers[0].weight)
    signs = np.sign(weight) * weight.std()
    for changed in (1.05 * weight, 0.95 * weight, signs):
        altered = eqx.tree_at(lambda m: m.layers[0].weight, model, changed)
        assert "`model.layers[0].weight`" in off_law(altered, x)
    with pytest.raises(InputError, match=r"model.layers\[0\].weight.*NaN"):
        analytic(eqx.tree_at(lambda m: m.layers[0].weight, model, np.nan * weight), x)


def test_fresh_convolutions_stacks_and_half_precision_follow_their_law():
    for dtype in (jnp.float32, jnp.bfloat16, jnp.float16):
        assert off_law(eqx.nn.MLP(24, 1, 200, 3, scan=True, dtype=dtype, key=KEY), VECTORS) is None
    for layer in (conv(parameterization="standard"), stock_conv(KEY)):
        assert off_law(layer, IMAGES) is None
