"""`jax.checkpoint` is read through, in both of the forms that JAX gives it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name

from jaxcond import nn, ntk, probes
from jaxcond._jaxpr.program import Program
from jaxcond._jaxpr.rewriting import plainly, rules_in
from jaxcond._training.fingerprint import _constants


@pytest.fixture(autouse=True, params=[False, True], ids=["remat2", "remat3"])
def _form(request):
    before = jax.config.jax_remat3
    jax.config.update("jax_remat3", request.param)
    yield
    jax.config.update("jax_remat3", before)


def checkpointed(function):
    return jax.checkpoint(lambda *arguments: checkpoint_name(function(*arguments), "kept"))


def test_a_program_has_the_steps_inside():
    def layer(x):
        return jnp.tanh(x @ x)

    def steps(function):
        return [step.primitive for step in Program(jax.make_jaxpr(function)(jnp.eye(2))).steps]

    assert steps(checkpointed(layer)) == steps(layer) == [jax.lax.dot_general_p, jax.lax.tanh_p]


@pytest.mark.parametrize("kernel", [ntk.empirical, ntk.analytic])
def test_kernels_are_those_of_the_plain_model(kernel):
    model = nn.MLP(3, 1, 16, 1, key=jax.random.key(0))
    x, _ = ntk.examples.smooth_regression(4, 3)
    found = kernel(model, x, apply=lambda model, example: checkpointed(model)(example))
    np.testing.assert_allclose(found, kernel(model, x), rtol=1e-5)


def test_rules_and_constants_inside_are_found():
    traced = jax.make_jaxpr(checkpointed(lambda x: 0.375 * jax.lax.stop_gradient(x)))(1.0)
    assert rules_in(traced.jaxpr) == ("`stop_gradient`",)
    assert 0.375 in list(_constants(traced))


def test_the_inside_is_widened_to_float64():
    traced = jax.make_jaxpr(checkpointed(lambda x: (1 + x) - 1))(jnp.float32(0))
    with jax.enable_x64(True):
        assert float(plainly(traced, [jnp.float64(2**-40)])[0]) == 2**-40


def test_a_gradient_is_judged_through_it():
    energy = checkpointed(lambda x: jnp.sin(x).sum())
    assert probes.gradient(energy, jnp.cos, np.ones(3)).verdict == "holds"
    assert probes.gradient(energy, jnp.sin, np.ones(3)).verdict == "breaks"
