import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcond import InputError, nn

KEY = jax.random.key(0)
X = np.array([0.3, -1.2, 0.7], np.float32)


def test_dense_follows_its_formula():
    layer = nn.Dense(3, 2000, w_std=2.0, b_std=0.5, key=KEY)
    np.testing.assert_allclose(
        layer(X), 2 * layer.weight @ X / np.sqrt(3) + 0.5 * layer.bias, atol=1e-5
    )
    assert layer.weight.std() == pytest.approx(1, abs=0.05)
    assert layer.bias.std() == pytest.approx(1, abs=0.05)
    assert nn.Dense(3, 2, b_std=0, key=KEY).bias is None


@pytest.mark.parametrize("depth", [0, 1, 3])
def test_parameterizations_relate_as_documented(depth):
    base, standard, mup = (
        nn.MLP(3, 2, 16, depth, parameterization=name, key=KEY)
        for name in ("ntk", "standard", "mup")
    )
    np.testing.assert_allclose(standard(X), base(X), rtol=1e-4)
    np.testing.assert_allclose(mup(X), base(X) / 4, rtol=1e-4)
    for stored, original in zip(jax.tree.leaves(mup), jax.tree.leaves(base), strict=True):
        np.testing.assert_allclose(stored, original / 4, rtol=1e-6)
    first = standard.layers[0]
    np.testing.assert_allclose(first(X), first.weight @ X + first.bias, rtol=1e-6)


def test_layers_compose_and_pass_through_plain_jit():
    model = eqx.nn.Sequential([nn.Dense(3, 4, key=KEY), nn.Activation(jnp.cos)])
    np.testing.assert_allclose(
        jax.jit(lambda model: model(X))(model), np.cos(model[0](X)), rtol=1e-5
    )


@pytest.mark.parametrize(
    "change",
    [
        {"width": 0},
        {"depth": -1},
        {"in_size": 2.5},
        {"activation": "rellu"},
        {"parameterization": "mean_field"},
        {"w_std": float("nan")},
        {"key": 0},
    ],
)
def test_bad_arguments_are_named(change):
    with pytest.raises(InputError, match=next(iter(change))):
        nn.MLP(**{"in_size": 3, "out_size": 1, "width": 4, "depth": 1, "key": KEY} | change)


def test_a_batch_is_refused_even_when_it_is_square():
    with pytest.raises(InputError, match="vmap"):
        nn.Dense(3, 2, key=KEY)(jnp.ones((3, 3)))


def test_one_key_gives_one_model_inside_and_outside_jit():
    def make(key):
        return nn.MLP(3, 2, 100, 2, parameterization="standard", key=key)

    for eager, traced in zip(*map(jax.tree.leaves, (make(KEY), jax.jit(make)(KEY))), strict=True):
        np.testing.assert_allclose(eager, traced, rtol=1e-6)
