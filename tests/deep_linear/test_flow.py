import numpy as np
import pytest

from jaxcond.deep_linear import DeepLinear
from jaxcond.deep_linear._dynamics import Dynamics
from jaxcond.deep_linear._flow import Flow


def flow_of(curvature, target, start):
    one = np.ones((1, 1))
    dynamics = Dynamics(curvature * one, target * one, one, one, np.zeros(0, int))
    return Flow(dynamics, DeepLinear([start**0.5 * one] * 2), start**0.5)


@pytest.mark.parametrize("count", [3, 500])
def test_the_logistic_curve_is_followed_between_steps_and_across_stretches(x64, count):
    flow = flow_of(1.0, 3.0, 1e-4)
    for times in np.linspace(0, 2, count), np.linspace(2, 5, count):
        exact = 3 / (1 + (3 / 1e-4 - 1) * np.exp(-6 * times))
        np.testing.assert_allclose(flow.advance(times)[:, 0], exact, rtol=1e-6)


def test_a_solution_that_blows_up_is_infinite_from_then_on(x64):
    flow, times = flow_of(-1.0, 0.0, 0.5), np.linspace(0, 2, 200)
    path = flow.advance(times)[:, 0]
    np.testing.assert_allclose(path[times < 0.9], 0.5 / (1 - times[times < 0.9]), rtol=1e-6)
    assert np.isinf(path[times > 1]).all() and np.isinf(flow.advance(times + 2)).all()
