import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxcond import nn, ntk
from jaxcond._jaxpr.compiling import chooser, filter_jit, repeated


def iterated(x, steps):
    return jax.lax.scan(lambda x, _: (jnp.cos(x), None), x, length=steps)[0]


def test_the_effort_follows_the_size_the_loops_and_the_calls():
    choose, x = chooser(iterated, static_argnums=1), np.ones(1000, np.float32)
    optimized = choose(x, 10)
    with repeated():
        light, longer, longest = (choose(x, steps) for steps in (10, 10**5, 10**7))
        with repeated(10**4):
            often = choose(x, 10)
    if jax.default_backend() == "cpu":
        assert len({id(light), id(longer), id(longest), id(optimized)}) == 4
    assert often is longer
    for program in (light, longer, longest, optimized):
        np.testing.assert_allclose(program(x, 50), 0.7390851, rtol=1e-6)


def test_a_light_program_works_under_every_transformation():
    @filter_jit
    def scaled(model, x, factor):
        return factor * model(x)[0], "a label"

    model, x = eqx.nn.MLP(2, 1, 4, 1, key=jax.random.key(0)), jnp.array([0.5, -2.0])
    with repeated():
        value, label = scaled(model, x, 3)
        inside = jax.jit(lambda: scaled(model, x, 3)[0])()
        slopes = jax.vmap(jax.grad(lambda x: scaled(model, x, 3)[0]))(x[None])
    assert label == "a label"
    np.testing.assert_allclose([value, inside], 3 * model(x)[0], rtol=1e-5)
    np.testing.assert_allclose(slopes, 3 * jax.jacobian(model)(x), rtol=1e-5)


def test_a_first_check_compiles_few_programs_and_a_second_none(compilations):
    model, data = nn.MLP(5, 1, 19, 2, key=jax.random.key(0)), ntk.examples.smooth_regression(13, 5)
    compilations.clear()
    first = ntk.check(model, *data, steps=20)
    assert 0 < len(compilations) <= 10
    compilations.clear()
    assert ntk.check(model, *data, steps=20).to_json() == first.to_json()
    assert not compilations
