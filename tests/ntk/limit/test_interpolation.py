"""Many nearly parallel pairs, whose integrals are interpolated."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special

from jaxcond import nn
from jaxcond.ntk import analytic
from jaxcond.ntk._limit.rules.interpolation import interpolate

POINTS = np.random.default_rng(0).uniform(-1, 1, (3, 20_000))


def interpolated(function):
    def sample(nodes, _):
        return function(nodes)[None], jnp.ones_like(nodes[:1])

    groups = np.where(np.arange(POINTS.shape[1]) < 100, -1, 0).astype(np.int32)
    values, left = interpolate(
        sample, jnp.asarray(POINTS), groups, jnp.full((1, len(groups)), 7.0), (8, 8, 8), 1e-6
    )
    found = (groups == 0) & ~np.asarray(left)
    np.testing.assert_allclose(values[0][found], function(POINTS)[found], rtol=0, atol=1e-6)
    np.testing.assert_array_equal(values[0][~found], 7)
    return np.asarray(left)


def test_a_smooth_function_leaves_no_point(x64):
    assert not interpolated(lambda p: jnp.exp(p[0] / 2 + p[1] / 5) * p[2]).any()


def test_only_points_near_a_kink_are_left(x64):
    left = interpolated(lambda p: jnp.abs(p[1] - 0.3) + p[0] * p[2])
    assert left.any()
    assert np.abs(POINTS[1, left] - 0.3).max() < 0.1


def clipped_moments(low, high, u, v):
    """E[φφ] and E[φ′φ′] for φ = clip(·, low, high), by adaptive quadrature."""
    first = np.linalg.norm(u)
    along, across = u @ v / first, abs(u[0] * v[1] - u[1] * v[0]) / first

    def integrand(z):
        scores = (np.array([low, high]) - along * z) / across
        (below, under), bells = special.ndtr(scores), np.exp(-(scores**2) / 2) / np.sqrt(2 * np.pi)
        mean = low * below + high * (1 - under) + along * z * (under - below)
        mean += across * (bells[0] - bells[1])
        parts = np.clip(first * z, low, high) * mean, (low < first * z < high) * (under - below)
        return np.array(parts) * np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)

    points = [kink / first for kink in (low, high)]
    points += [(kink + n * across) / along for kink in (low, high) for n in (-6, 0, 6)]
    return integrate.quad_vec(integrand, -9, 9, points=np.clip(points, -8, 8), epsabs=1e-12)[0]


def close_points(count, signs=(-1, 1)):
    """Nearly parallel or nearly opposite, with norms that differ a little."""
    rng = np.random.default_rng(1)
    return rng.choice(signs, (count, 1)) * ([2, 0] + 0.02 * rng.normal(size=(count, 2)))


def one_layer(activation):
    return nn.MLP(2, 1, 8, 1, activation=activation, w_std=1, b_std=0, key=jax.random.key(0))


@pytest.mark.parametrize(
    ("activation", "low", "high", "signs", "dtype", "tolerance"),
    [
        # Float32 cannot hold the angle between nearly opposite inputs to this accuracy.
        (jax.nn.hard_tanh, -1, 1, [1], np.float32, 2e-6),
        pytest.param(jax.nn.relu6, 0, 6, [-1, 1], np.float64, 1e-8, marks=pytest.mark.slow),
    ],
)
def test_close_pairs_match_adaptive_quadrature(activation, low, high, signs, dtype, tolerance, x64):
    x = close_points(200, signs).astype(dtype)
    kernels = analytic(one_layer(activation), x)
    for row, column in np.arange(40).reshape(-1, 2):
        u, v = x[[row, column]].astype(float) / np.sqrt(2)
        values, slopes = clipped_moments(low, high, u, v)
        assert kernels.nngp[row, column] == pytest.approx(values, abs=tolerance)
        expected = values + slopes * (u @ v)
        assert kernels.ntk[row, column] == pytest.approx(expected, abs=2 * tolerance)


@pytest.mark.slow
def test_the_gradient_matches_finite_differences(x64):
    model, x = one_layer(jax.nn.hard_tanh), close_points(60)

    def entry(scale):
        return analytic(model, jnp.asarray(x).at[0].multiply(scale)).ntk[0, 1]

    expected = (entry(1 + 1e-4) - entry(1 - 1e-4)) / 2e-4
    assert jax.grad(entry)(1.0) == pytest.approx(float(expected), rel=1e-4)
