import jax.numpy as jnp
import numpy as np
from scipy.integrate import solve_ivp

from jaxcond.deep_linear._solver import integrate


def solved(field, start, times):
    return integrate(field, lambda point: point, jnp.array(start), jnp.array(times), jnp.array(1.0))


def test_an_oscillator_is_followed_between_the_steps_too(x64):
    def field(point):
        return jnp.array([point[1], 2 * (1 - point[0] ** 2) * point[1] - point[0]])

    times = np.linspace(0, 10, 1500)
    last, path = solved(field, [2.0, 0.0], times)
    exact = solve_ivp(
        lambda _, y: [y[1], 2 * (1 - y[0] ** 2) * y[1] - y[0]],
        (0, 10),
        [2, 0],
        "DOP853",
        times,
        rtol=1e-13,
        atol=1e-13,
    ).y.T
    np.testing.assert_allclose(path, exact, atol=1e-6)
    np.testing.assert_allclose(last, exact[-1], atol=1e-6)


def test_a_quartic_is_read_exactly_from_a_few_long_steps(x64):
    times = np.linspace(0, 3, 400)
    _, path = solved(lambda point: jnp.array([1, 4 * point[0] ** 3]), [0.0, 0.0], times)
    np.testing.assert_allclose(path[:, 1], times**4, atol=1e-12)


def test_a_solution_that_blows_up_is_infinite_from_then_on(x64):
    times = np.linspace(0, 2, 200)
    last, path = solved(jnp.square, [1.0], times)
    np.testing.assert_allclose(path[times < 0.9, 0], 1 / (1 - times[times < 0.9]), rtol=1e-6)
    assert np.isinf(path[times > 1]).all() and np.isinf(last).all()
