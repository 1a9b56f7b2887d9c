"""The hot programs, cut as for an accelerator and lowered for CUDA and TPU. No card is needed."""

import re
import types
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcond
from jaxcond import boltzmann, deep_linear, nn, ntk, policy, scaling
from jaxcond._device import precision, tiles
from jaxcond._jaxpr.walks import bodies_of, equations
from jaxcond._training import loop
from jaxcond.ntk._limit.rules import inputs

KEY = jax.random.key(0)
X, Y = ntk.examples.smooth_regression(6, 3)
ADAM = optax.adam(0.01)
# Each costs an accelerator a launch, and often a wait for the host.
MOST_SERIAL_STEPS = 500

# JAX's caches tell its values apart, so no other test meets a program that was cut in here.
cut_for = jax.make_user_context("cpu")


@pytest.fixture(autouse=True)
def _beside_a_tpu(monkeypatch):
    """Formulas move to the CPU. All else gets an accelerator's tiles and default precision."""

    def device():
        return jax.config.jax_default_device or types.SimpleNamespace(platform="tpu")

    monkeypatch.setattr(tiles, "current_device", device)
    monkeypatch.setattr(precision, "device_has_float64", lambda: device().platform == "cpu")
    with cut_for("tpu"), jax.default_matmul_precision(None):
        yield


def serial_steps(jaxpr):
    """Rounds of loops, and branches. A loop whose length is data counts as one round."""
    total = 0
    for step in jaxpr.eqns:
        inside = [serial_steps(body) for body in bodies_of(step)]
        if step.primitive is jax.lax.cond_p:
            total += 1 + max(inside)
        elif step.primitive in (jax.lax.scan_p, jax.lax.while_p):
            total += step.params.get("length", 1) * max(1, sum(inside))
        else:
            total += sum(inside)
    return total


def faults_of(function, *arguments, most_steps=MOST_SERIAL_STEPS):
    """Arrays and `ShapeDtypeStruct`s among the arguments are traced."""
    traced, rest = eqx.partition(arguments, lambda leaf: hasattr(leaf, "dtype"))
    leaves, structure = jax.tree.flatten(traced)

    @jax.jit
    def program(*leaves):
        results = function(*eqx.combine(structure.unflatten(leaves), rest))
        return jax.tree.leaves(eqx.filter(results, eqx.is_array))

    jaxpr, faults = program.trace(*leaves).jaxpr.jaxpr, {}
    if (steps := serial_steps(jaxpr)) > most_steps:
        faults["serial steps"] = steps
    if calls := [s for s in equations(jaxpr.eqns) if s.effects or "callback" in s.params]:
        # JAX exports no such program.
        return faults | {"host callback": calls[0].primitive}
    for platform in ("cuda", "tpu"):
        text = jax.export.export(program, platforms=[platform])(*leaves).mlir_module()
        for product in re.findall(r"stablehlo\.(?:dot_general|dot|convolution)\b.*", text):
            if product.count("HIGHEST") != 2 and re.search(r"f(32|64)>", product):
                faults["rounded product"] = product
        if platform == "tpu" and (wide := re.search(r"tensor<[\dx]*(complex<)?f64>", text)):
            faults["float64"] = wide[0]
    return faults


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def with_gradient(function):
    """In every floating argument. Derivative rules are traced after the function's scopes end."""

    def total(arguments):
        results = eqx.filter(eqx.filter_jit(function)(*arguments), eqx.is_inexact_array)
        return sum(leaf.sum() for leaf in jax.tree.leaves(results))

    return lambda *arguments: eqx.filter_value_and_grad(total)(arguments)


def in_float64(x):
    with jax.enable_x64(True):
        return jnp.sin(x.astype(jnp.float64)).astype(jnp.float32)


@jax.custom_jvp
def square(x):
    return x @ x


square.defjvp(lambda xs, dxs: (square(*xs), xs[0] @ dxs[0] + dxs[0] @ xs[0]))


def square_in_a_scope(x):
    with precision.full_products():
        return square(x)


def in_a_loop(step):
    return lambda x: jax.lax.fori_loop(0, 3, lambda _, x: step(x), x)


PLANTED = {
    "float64": (in_float64, "float64"),
    "product": (lambda x: x @ x, "rounded product"),
    "convolution": (lambda x: jnp.convolve(x[0], x[1]), "rounded product"),
    "derivative rule": (with_gradient(square_in_a_scope), "rounded product"),
    "callback": (in_a_loop(lambda x: jax.pure_callback(np.sin, x, x)), "host callback"),
    "print": (in_a_loop(lambda x: jax.debug.print("{}", x) or x), "host callback"),
    "nested loops": (partial(jax.lax.map, partial(jax.lax.map, jnp.sin)), "serial steps"),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_found(name):
    function, fault = PLANTED[name]
    assert list(faults_of(function, floats(40, 40))) == [fault]


def mlp(width, key, features=3, activation="relu"):
    return nn.MLP(features, 1, width, 2, activation=activation, key=key)


def cnn():
    layers = [nn.Conv(3, 4, (3, 3), key=KEY), nn.Activation("relu")]
    return eqx.nn.Sequential([*layers, nn.GlobalAvgPool(), nn.Dense(4, 1, key=KEY)])


def played(mdp, actor, key):
    episodes = policy.rollout(mdp, actor, episodes=10_000, steps=50, key=key)
    return episodes, policy.reinforce(actor, episodes, mdp.discount)


def predicted(kernel, y):
    flow = ntk.predict(kernel, y, 0, times=[1.0, np.inf], test_kernel=kernel, test_f0=0)
    return flow, ntk.predict(kernel, y, 0, steps=[10_000], learning_rate=0.1)


def averaged(kernel, y):
    return ntk.ensemble(ntk.Kernels(kernel, kernel), y, tests=2, times=[1.0])


def two_layers(first, second, *data):
    return deep_linear.exact_two_layer(deep_linear.DeepLinear([first, second]), *data)


def machine(units):
    return boltzmann.BoltzmannMachine.random(units, key=KEY)


def rbm(visible, hidden):
    return boltzmann.RBM.random(visible, hidden, key=KEY)


gibbs = partial(boltzmann.sample, chains=4096, sweeps=10_000, key=KEY)
# Each gives a function and its arguments, of a size that is worth an accelerator.
DIFFERENTIABLE = {
    "empirical": lambda: (ntk.empirical, mlp(64, KEY, 784), floats(10_000, 784)),
    "empirical, CNN": lambda: (ntk.empirical, cnn(), floats(1000, 3, 8, 8)),
    "analytic": lambda: (partial(ntk.analytic, mlp(8, KEY, 784)), floats(8192, 784)),
    "analytic, CNN": lambda: (partial(ntk.analytic, cnn()), floats(500, 3, 8, 8)),
    "predict": lambda: (predicted, floats(200, 200), floats(200, 1)),
    "ensemble": lambda: (averaged, floats(200, 200), floats(198, 1)),
    "two layers": lambda: (two_layers, *[floats(9, 9)] * 2, *[floats(50, 9)] * 2, floats(1000)),
    "dense sum": lambda: (boltzmann.log_partition, machine(30)),
    "restricted sum": lambda: (boltzmann.log_partition, rbm(25, 128)),
    "return": lambda: (policy.objective, *policy.examples.random_mdp(key=KEY)),
}
OTHERS = {
    "dense moments": lambda: (boltzmann.moments, machine(30)),
    "restricted moments": lambda: (boltzmann.moments, rbm(25, 128)),
    "dense Gibbs": lambda: (gibbs, machine(100)),
    "tempered Gibbs": lambda: (partial(gibbs, betas=[1.0, 0.5]), rbm(784, 500)),
    "rollouts": lambda: (played, *policy.examples.random_mdp(key=KEY), KEY),
}


@pytest.mark.slow_cases("empirical, CNN", "analytic, CNN")
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_an_array_function_and_its_gradient_suit_an_accelerator(name):
    function, *arguments = DIFFERENTIABLE[name]()
    assert faults_of(function, *arguments) == {}
    # Under two checkpoints a loop runs forward three times, and back once.
    assert faults_of(with_gradient(function), *arguments, most_steps=4 * MOST_SERIAL_STEPS) == {}


@pytest.mark.slow
def test_a_kernel_by_quadrature_keeps_its_precision():
    """Its steps have no bound: where the series fails, pairs are integrated a few at a time."""
    kernel = partial(ntk.analytic, mlp(8, KEY, activation="tanh"))
    assert faults_of(with_gradient(kernel), floats(4096, 3), most_steps=np.inf) == {}


@pytest.mark.parametrize("name", OTHERS)
def test_a_sampler_or_sum_suits_an_accelerator(name):
    assert faults_of(*OTHERS[name]()) == {}


class Reached(Exception):
    """Carries the faults of a loop out of the job that was about to run it."""


def squared_error(model, x, y):
    return jnp.mean((jax.vmap(model)(x) - y) ** 2)


def small_network():
    return deep_linear.DeepLinear.aligned(*TREE, layers=2, a0=0.01, key=KEY)


TREE = deep_linear.examples.hierarchy(1)
IMAGES, BITS = np.random.default_rng(0).normal(size=(6, 3, 4, 4)), np.eye(6)
pcd = partial(boltzmann.fit, data=BITS, method="pcd", steps=5, key=KEY)
TRAINING = {
    "train": lambda: jaxcond.train(mlp(8, KEY), squared_error, ADAM, steps=5, args=(X, Y)),
    "one run": lambda: ntk.check(mlp(8, KEY), X, Y, steps=5, batch_size=3),
    "one run, CNN": lambda: ntk.check(cnn(), IMAGES, Y, steps=5, optimizer=ADAM),
    "seeds side by side": lambda: ntk.sweep(mlp, X, Y, widths=[8], seeds=2, steps=5),
    "scaling": lambda: scaling.check(mlp, X, Y, widths=[8, 16, 32], optimizer=ADAM),
    "deep linear": lambda: deep_linear.check(small_network(), *TREE, steps=5),
    "restricted PCD": lambda: pcd(rbm(6, 4)),
    "dense PCD": lambda: pcd(machine(6)),
    "policy": lambda: policy.train(
        *policy.examples.random_mdp(key=KEY), ADAM, steps=5, episodes=8, episode_steps=20, key=KEY
    ),
}


@pytest.mark.slow_cases("one run, CNN")
@pytest.mark.parametrize("name", TRAINING)
def test_a_training_loop_suits_an_accelerator(name, monkeypatch):
    """The loop is lowered at the moment of its call, and so in the scopes that the job opened."""
    called = "_advance_each" if name == "seeds side by side" else "_advance"
    advance = getattr(loop, called)

    def intercepted(*arguments):
        if precision.device_has_float64():
            return advance(*arguments)
        raise Reached(faults_of(advance, *arguments))

    monkeypatch.setattr(loop, called, intercepted)
    with pytest.raises(Reached) as caught:
        TRAINING[name]()
    assert caught.value.args == ({},)


def test_nearly_parallel_rows_are_refined_in_groups(x64, monkeypatch):
    angles = 1e-6 * np.arange(7.0) ** 2
    x = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    # Groups of three rows, of which the last is padded.
    monkeypatch.setattr(inputs, "_DIFFERENCES_AT_ONCE", 3 * x.size)
    lengths = np.ones((7, 1))
    gap = jax.jit(inputs._gap_by_product)(x, x, lengths, lengths.T, np.eye(7, dtype=bool))
    np.testing.assert_allclose(gap, 2 * np.sin(np.subtract.outer(angles, angles) / 2) ** 2, 1e-8)
