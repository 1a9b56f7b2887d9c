"""The law of an array of parameters is found, or the array is refused."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxcond import InputError, nn
from jaxcond.ntk._limit import draws
from jaxcond.ntk._limit.laws import Law, declared_laws, law_of

MIDPOINTS = (np.arange(64) + 0.5) / 64
CUT = stats.truncnorm(-2, 2)
FAMILIES = {
    "normal": stats.norm(),
    "uniform": stats.uniform(-(3**0.5), 12**0.5),
    "truncated": stats.truncnorm(-2, 2, scale=1 / CUT.std()),
}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def found(values, declared=None, role="weights"):
    fan_in = values.shape[-1] if values.ndim > 1 else 96
    return law_of(values, declared, role=role, fan_in=fan_in, fan_out=len(values))


def known_layers(key):
    return [
        nn.Dense(6, 8, parameterization="standard", key=key),
        nn.Conv(2, 8, (3,), stride=2, key=key),
        nn.Dense(6, 8, w_std=0.0, parameterization="standard", key=key),
        eqx.nn.Linear("scalar", 8, key=key),
        eqx.nn.Conv2d(4, 8, 3, groups=2, key=key),
        eqx.nn.ConvTranspose1d(4, 8, 3, key=key),
        eqx.nn.Embedding(6, 8, key=key),
        eqx.nn.LayerNorm(8),
        eqx.nn.RMSNorm(8, use_bias=False),
        eqx.nn.GroupNorm(2, 8),
    ]


def test_stacks_of_known_layers_follow_the_laws_that_they_declare():
    key = jax.random.key(0)
    stacks = eqx.filter_jit(eqx.filter_vmap(known_layers))(jax.random.split(key, 200))
    laws = declared_laws(stacks)
    assert laws == declared_laws(eqx.filter_eval_shape(known_layers, key))
    for values, declared in zip(map(np.asarray, jax.tree.leaves(stacks)), laws, strict=True):
        assert np.mean((values - declared.mean) ** 2) == pytest.approx(declared.variance, rel=0.12)
        law = found(values, declared, "added")
        assert law._replace(fingerprint=None) == declared


def test_other_leaves_declare_nothing():
    model = {"a": np.ones(3), "b": eqx.nn.LayerNorm(3), "c": jax.nn.relu}
    assert declared_laws(model) == [None, Law(1.0, 0.0), Law(0.0, 0.0), None]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("variance", [1, 1 / 96, 2 / 96, 1 / 288, 2 / 256, 0.02**2])
def test_a_usual_law_is_found_exactly(family, variance):
    values = variance**0.5 * FAMILIES[family].rvs((160, 96), random_state=0)
    law = found(values.astype(np.float32))
    assert (law.mean, law.variance, law.misfit) == (0, variance, None)
    if family == "normal":
        assert law.quantiles is None
    else:
        np.testing.assert_allclose(law.quantiles, FAMILIES[family].ppf(MIDPOINTS))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_scale_that_the_array_can_tell_apart_is_kept(family):
    values = 1.05 * FAMILIES[family].rvs((300, 300), random_state=0)
    law = found(values, Law(0.0, 1.0))
    assert law.variance == pytest.approx(np.mean(values**2))
    assert law.misfit == "its root mean square is 1.05, not 1"
    assert law.quantiles == found(values / 1.05).quantiles


def test_signs_and_unusual_laws_have_their_own_quantiles():
    law = found(np.sign(normal(64, 3)) / np.float32(3**0.5))
    assert (law.variance, law.quantiles) == (1 / 3, (-1,) * 32 + (1,) * 32)
    laplace = stats.laplace(scale=0.5**0.5)
    law = found(3 * laplace.rvs((4000, 4), random_state=0))
    np.testing.assert_allclose(law.quantiles, laplace.ppf(MIDPOINTS), atol=0.03, rtol=0.05)


def test_constants_means_and_single_entries():
    assert found(np.zeros((4, 4))) == Law(0.0, 0.0)
    assert found(np.ones(4), role="multiplied") == Law(1.0, 0.0)
    assert found(np.full(1, 0.1), role="added") == Law(0.1, 0.0)
    assert found(np.zeros(1), Law(0.0, 1.0), "added") == Law(0.0, 0.0, misfit="every entry is 0")
    assert found(np.array([-0.8317]), role="added") == Law(0.0, 1.0)
    assert found(1 + 0.1 * normal(200), role="multiplied")[:2] == (1.0, 0.1**2)
    shifted = 3 + normal(200)
    assert found(shifted, role="added")[:2] == (pytest.approx(shifted.mean()), 1.0)


def test_one_key_gives_one_fingerprint():
    for draw in (normal, lambda *shape, seed: np.sign(normal(*shape, seed=seed))):
        first, second = draw(32, 8, seed=1), draw(32, 8, seed=2)
        assert found(first).fingerprint == found(-0.3 * first).fingerprint
        assert found(first).fingerprint != found(second).fingerprint
    assert found(normal(3)).fingerprint is None


def sinusoids(length, width):
    angles = np.arange(length)[:, None] / 1e4 ** (np.arange(width // 2) * 2 / width)
    return np.stack([np.sin(angles), np.cos(angles)], -1).reshape(length, width)


EDGES = np.triu(normal(40, 40) > 0.5, 1)
PATTERNED = {
    "nan": (np.where(np.eye(8), np.nan, normal(8, 8)), "NaN"),
    "rows": (normal(128, 64) * np.repeat([1, 1.5], 64)[:, None], "scales along axis 0"),
    "taps": (normal(32, 1, 32, 3) * [[[[1, 2, 1]]]], "scales along axis 3"),
    "padding row": (normal(500, 128) * (np.arange(500) > 0)[:, None], "scales along axis 0"),
    "column means": (normal(64, 64) + normal(1, 64, seed=1), "means along axis 1"),
    "identity": (np.eye(5), "diagonal"),
    "near identity": (np.eye(64) + 0.05 * normal(64, 64), "diagonal"),
    "permutation": (np.roll(np.diag(normal(64)), 3, 0), "diagonal"),
    "low rank": (normal(256, 64) @ normal(64, 256, seed=1), "low rank"),
    "mirrored": (np.concatenate([normal(256, 3), -normal(256, 3)]), "repeat"),
    "repeated": (np.tile(normal(300, 300), 2), "repeat"),
    "position codes": (sinusoids(5, 128), "along axis"),
    "ramp": (np.linspace(-1, 1, 128), "smoothly"),
    "adjacency": (1.0 * (EDGES | EDGES.T), "transpose"),
    "cauchy": (normal(128, 128) / normal(128, 128, seed=1), "heavy"),
    "mean": (normal(128, 128) + 0.3, "need mean 0"),
    "ones": (np.ones((4, 4)), "every entry equal to 1"),
}


@pytest.mark.parametrize("name", PATTERNED)
def test_patterns_are_refused(name):
    values, clause = PATTERNED[name]
    with pytest.raises(InputError, match=rf"^(has|is|varies) .*{clause}.*(?<!\.)$"):
        found(values, Law(0.0, 1.0))


@pytest.mark.parametrize("shape", [(2,), (300,), (2, 2), (300, 2), (3, 200), (70, 70), (24, 9, 3)])
def test_independent_draws_are_never_refused(shape):
    rng = np.random.default_rng(0)
    for _ in range(20):
        plain = rng.normal(size=shape)
        assert found(plain, Law(0.0, 1.0)).misfit is None
        assert found(plain.astype(jnp.bfloat16), Law(0.0, 1.0)).misfit is None
        others = [rng.laplace(size=shape)]
        if plain.size > 100:
            others += [np.sign(plain), plain * (rng.random(shape) < 0.1)]
        for values in others:
            assert found(values).mean == 0


def test_orthogonal_and_lightly_trained_weights_have_a_law():
    assert found(np.linalg.qr(normal(128, 128))[0]).variance == 1 / 128
    declared = declared_laws(eqx.filter_eval_shape(eqx.nn.Linear, 256, 256, key=jax.random.key(0)))
    start = np.random.default_rng(0).uniform(-1, 1, (256, 256))
    trained = (start + 0.05 * np.outer(normal(256), abs(normal(256, seed=1)))) / 16
    law = found(trained, declared[0])
    assert law.variance == pytest.approx(np.mean(trained**2), rel=0.01)
    assert law.misfit.startswith("an entry has size")


def test_a_small_mean_is_a_misfit_of_a_known_layer_and_refused_elsewhere():
    drifted = normal(128, 128) + 0.1
    assert found(drifted, Law(0.0, 1.0)).misfit == f"its mean is {drifted.mean():.3g}, not 0"
    with pytest.raises(InputError, match="need mean 0"):
        found(drifted)


def test_small_arrays_compile_nothing_and_large_ones_agree_inside_jit(compilations, monkeypatch):
    values = jax.device_put(1.3 * normal(64, 48))
    mirrored = jax.device_put(np.tile(normal(64, 3), (2, 1)))
    on_host = found(values)
    assert compilations == []
    monkeypatch.setattr(draws, "WORTH_A_COMPILATION", 100)

    def program():
        law = found(values)
        assert law.variance == pytest.approx(on_host.variance, rel=1e-5)
        assert law.fingerprint == on_host.fingerprint
        with pytest.raises(InputError, match="repeat"):
            found(mirrored)

    jax.eval_shape(program)
    assert compilations


def test_traced_arrays_are_measured_or_poisoned():
    @jax.jit
    def traced(values):
        weights, gain = found(values, Law(0.0, 1.0)), found(values, role="multiplied")
        assert (weights.mean, gain.mean, gain.variance) == (0, 1, 0)
        return weights.variance, weights.poison, gain.poison

    values = normal(64, 64)
    np.testing.assert_equal(np.array(traced(values)), [1, 0, np.nan])
    np.testing.assert_allclose(traced(2 * values)[0], np.mean(4 * values**2), rtol=1e-5)
    np.testing.assert_equal(np.array(traced(0 * values)), [0, 0, np.nan])
    np.testing.assert_equal(np.array(traced(0 * values + 1)), [np.nan, np.nan, 0])
