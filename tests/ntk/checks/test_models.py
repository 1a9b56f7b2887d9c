"""Models as they are written, against plain loops and Jacobians."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

from jaxcond import InputError, ntk
from jaxcond._network.objective import Objective

RNG, KEY, STEPS = np.random.default_rng(0), jax.random.key(0), 8


def normal(*shape):
    return RNG.normal(size=shape).astype("f4")


X, Y, X_TEST = normal(6, 3), normal(6, 1), normal(3, 3)


def plain_runs(outputs, parameters, y, optimizer, batches):
    """The last outputs of the network and of its expansion. `outputs(θ, rows)` maps a batch."""

    def expanded(at, rows):
        change = jax.tree.map(jnp.subtract, at, parameters)
        return sum(jax.jvp(lambda point: outputs(point, rows), (parameters,), (change,)))

    def trained(function):
        def step(carry, rows):
            at, state = carry
            slope = jax.grad(lambda at: jnp.sum((function(at, rows) - jnp.array(y)[rows]) ** 2) / 2)
            updates, state = optimizer.update(slope(at), state, at)
            return (optax.apply_updates(at, updates), state), None

        (last, _), _ = jax.lax.scan(step, (parameters, optimizer.init(parameters)), batches)
        return function(last, jnp.arange(len(y)))

    return jax.jit(lambda: (trained(outputs), trained(expanded)))()


def assert_close(found, wanted):
    np.testing.assert_allclose(np.ravel(found), np.ravel(wanted), atol=1e-4 * np.abs(wanted).max())


def assert_is_the_kernel_of(kernel, outputs, parameters):
    flat, unravel = ravel_pytree(parameters)
    rows = np.asarray(jax.jit(jax.jacrev(lambda at: outputs(unravel(at)).ravel()))(flat))
    assert_close(kernel, rows @ rows.T)


class ResNet(eqx.Module):
    convolution: eqx.nn.Conv2d
    norm: eqx.nn.BatchNorm
    head: eqx.nn.Linear

    def __init__(self):
        self.convolution = eqx.nn.Conv2d(2, 2, 3, padding=1, use_bias=False, key=KEY)
        self.norm = eqx.nn.BatchNorm(2, "batch", mode="batch")
        self.head = eqx.nn.Linear(2, 1, key=KEY)

    def __call__(self, image, state):
        branch, state = self.norm(self.convolution(image), state)
        return self.head(jnp.tanh(image + branch).mean((1, 2))), state


def test_a_resnet_with_batch_norm_is_checked_as_it_is_trained():
    model, state = eqx.nn.make_with_state(ResNet)()
    images, tests, optimizer = normal(6, 2, 3, 3), normal(2, 2, 3, 3), optax.sgd(0.05)

    def apply(model, batch):
        return jax.vmap(model, (0, None), (0, None), axis_name="batch")(batch, state)[0]

    with pytest.raises(InputError, match="Pass `batched=True`"):
        ntk.check(model, images, Y)
    options = {"apply": apply, "batched": True, "optimizer": optimizer, "steps": STEPS}
    details = ntk.check(model, images, Y, x_test=tests, **options).details
    parameters, rest = eqx.partition(model, eqx.is_inexact_array)

    def outputs(at, rows):
        return apply(eqx.combine(at, rest), jnp.array(images)[rows])

    real, linear = plain_runs(outputs, parameters, Y, optimizer, np.tile(np.arange(6), (STEPS, 1)))
    assert_close(details.outputs[-1], real)
    assert_close(details.predicted[-1], linear)
    assert_close(details.test_outputs[0], eqx.filter_jit(apply)(model, tests))


def test_linen_batch_norm_sees_each_minibatch_alone():
    linen = pytest.importorskip("flax.linen", exc_type=ImportError)

    class Normed(linen.Module):
        @linen.compact
        def __call__(self, x):
            hidden = linen.BatchNorm(use_running_average=False)(linen.Dense(4, use_bias=False)(x))
            return linen.Dense(1)(linen.Dropout(0.3, deterministic=False)(jnp.tanh(hidden)))

    def apply_linen(variables, batch):
        return Normed().apply(variables, batch, mutable=["batch_stats"], rngs={"dropout": KEY})[0]

    variables, optimizer = jax.jit(Normed().init)(KEY, X), optax.sgd(0.05)
    batches = jax.vmap(Objective(None, Y, 3, KEY).rows)(jnp.arange(STEPS))
    with pytest.raises(InputError, match=r"each example of `x` by itself\. Pass `batched=True`"):
        ntk.check(variables, X, Y, apply=lambda model, x: apply_linen(model, x[None])[0])
    options = {"optimizer": optimizer, "steps": STEPS, "batch_size": 3, "key": KEY}
    details = ntk.check(variables, X, Y, apply=apply_linen, batched=True, **options).details

    def outputs(at, rows):
        return apply_linen(variables | {"params": at}, jnp.array(X)[rows])

    real, linear = plain_runs(outputs, variables["params"], Y, optimizer, batches)
    assert_close(details.outputs[-1], real)
    assert_close(details.predicted[-1], linear)


@pytest.mark.parametrize("is_training", [True, False], ids=["training", "inference"])
def test_running_statistics_of_nnx_are_not_parameters(is_training):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class NormedNnx(nnx.Module):
        def __init__(self):
            self.a = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
            self.norm = nnx.BatchNorm(2, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.norm(jnp.tanh(self.a(x)))

    model = NormedNnx()
    if is_training:
        with pytest.raises(InputError, match="Pass `batched=True`"):
            ntk.empirical(model, X)
    else:
        model.eval()
    graph, parameters, rest = nnx.split(model, nnx.Param, ...)
    kernel = ntk.empirical(model, X, batched=is_training)
    assert_is_the_kernel_of(kernel, lambda at: nnx.merge(graph, at, rest, copy=True)(X), parameters)
    assert not model.norm.mean[...].any()


def attention(weights, example):
    hidden = weights["embedding"][example["tokens"]]
    queries, keys, values = (hidden @ weights[name] for name in "qkv")
    scores = jnp.where(example["mask"][None], queries @ keys.T, -1e9)
    hidden = jax.nn.standardize(hidden + jax.nn.softmax(scores) @ values)
    return jnp.sum(jnp.tanh(hidden) @ weights["head"] * example["mask"])


def test_a_transformer_does_not_see_its_padding():
    weights = {name: normal(3, 3) for name in "qkv"} | {
        "embedding": normal(5, 3),
        "head": normal(3),
    }
    mask = np.arange(4) < np.array([[1], [2], [4], [3]])
    x = {"tokens": RNG.integers(5, size=(4, 4)), "mask": mask}
    repadded = x | {"tokens": np.where(mask, x["tokens"], (x["tokens"] + 1) % 5)}
    kernel = ntk.empirical(weights, repadded, apply=attention)
    assert_is_the_kernel_of(kernel, lambda at: jax.vmap(attention, (None, 0))(at, x), weights)


def residual(weights, point):
    """u″ inside the interval, and u at its ends."""
    place, is_boundary = point

    def solution(place):
        return weights[2] @ jnp.tanh(weights[0] * place + weights[1])

    return jnp.where(is_boundary, solution(place), jax.grad(jax.grad(solution))(place))


def test_a_pinn_is_trained_on_its_residual():
    places, weights, optimizer = np.linspace(0, 1, 6, dtype="f4"), normal(3, 4), optax.adam(0.01)
    x, y = (places, places % 1 == 0), -np.sin(np.pi * places)
    details = ntk.check(weights, x, y, apply=residual, optimizer=optimizer, steps=STEPS).details

    def outputs(at, rows):
        return jax.vmap(residual, (None, 0))(at, x)[rows]

    real, linear = plain_runs(outputs, weights, y, optimizer, np.tile(np.arange(6), (STEPS, 1)))
    assert_close(details.outputs[-1], real)
    assert_close(details.predicted[-1], linear)


def dropped(weights, example):
    values, key = example
    dropout = functools.partial(eqx.nn.Dropout(0.3), values)
    return weights @ (dropout(key=key) + dropout(key=KEY))


def test_a_linear_model_with_dropout_is_predicted_and_its_sweep_resumes(tmp_path):
    keys = jax.random.split(KEY, 9)

    def sweep(own_keys):
        return ntk.sweep(
            lambda width, key: jax.random.normal(key, (1, 3)),
            (X, own_keys),
            Y,
            x_test=(X_TEST, keys[6:]),
            apply=dropped,
            against="linearized",
            widths=[3],
            seeds=2,
            steps=STEPS,
            directory=tmp_path,
        )

    report = sweep(keys[:6])
    assert report.error < 1e-5
    assert sweep(keys[:6]).error == report.error
    with pytest.raises(InputError, match="other inputs"):
        sweep(keys[1:7])
