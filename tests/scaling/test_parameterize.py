"""`parameterize`, judged by plain loops and exact twins, and never by `scaling.check`."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxcond import InputError, nn, ntk, scaling

KEY, BASE = jax.random.key(7), 8
X, Y = scaling.examples.regression(16)
TOKENS, LABELS = scaling.examples.sequences(16)
LIMITS = ("feature_learning", "kernel")


def normal(key, *shape):
    """Cut from one long draw, so that a new shape compiles nothing."""
    return np.asarray(jax.random.normal(key, (2**14,)))[: np.prod(shape)].reshape(shape)


def weights(width, key, deviation=lambda fan_in: fan_in**-0.5, second=None):
    second, keys = second or width, jax.random.split(key, 4)
    return {
        "first": normal(keys[0], 8, width) * deviation(8),
        "middle": normal(keys[1], second, width) * deviation(width),
        "gain": np.ones(second, np.float32),
        "shift": np.zeros(second, np.float32),
        "last": normal(keys[2], second, 1) * deviation(second),
        "bias": normal(keys[3], 1) * deviation(second),
    }


def concrete(make):
    """Such a `make_model` computes with NumPy, and so cannot be traced."""
    return lambda width, key: jax.tree.map(jax.device_put, make(width, key))


def plain(w, x):
    h = jnp.tanh(w["middle"] @ jnp.tanh(x @ w["first"]))
    return (w["gain"] * h + w["shift"]) @ w["last"] + w["bias"]


def parameterized(make=weights, apply=plain, example=X[0], **options):
    return scaling.parameterize(concrete(make), example, base_width=BASE, apply=apply, **options)


@functools.cache
def usual(limit="feature_learning"):
    return parameterized(limit=limit)


def rms(array):
    return float(np.sqrt(np.mean(np.square(array))))


def first_update(optimizer, model, gradient=1.0, **extra):
    gradients = jax.tree.map(lambda leaf: np.full(leaf.shape, gradient, leaf.dtype), model)
    return optimizer.update(gradients, optimizer.init(model), model, **extra)[0]


def rates(scaled, width):
    """Under SGD and under an optimizer that ignores the gradient's size."""
    model = scaled.model(width, KEY)
    found = [
        first_update(scaled.optimizer(inner, width), model)
        for inner in (optax.identity(), optax.scale_by_sign())
    ]
    return {name: tuple(round(rms(each[name]), 4) for each in found) for name in model}


def test_nothing_changes_at_the_base_width():
    model, inner = concrete(weights)(BASE, KEY), optax.adam(0.1)
    assert eqx.tree_equal(usual().model(BASE, KEY), model)
    assert usual().optimizer(inner, BASE) is inner


@pytest.mark.parametrize(
    ("limit", "first", "middle", "last"),
    [
        ("feature_learning", (4, 1), (1, 1 / 4), (1 / 4, 1 / 4)),
        ("kernel", (1, 0.5), (1 / 4, 1 / 8), (1 / 4, 1 / 4)),
    ],
)
def test_the_rates_are_those_of_the_table(limit, first, middle, last):
    assert rates(usual(limit), 4 * BASE) == {
        **dict.fromkeys(("first", "gain", "shift"), first),
        "middle": middle,
        "last": last,
        "bias": (1, 1),
    }


def test_it_prints_roles_and_exponents():
    rows = [line.split() for line in str(usual()).splitlines()]
    assert ["middle" in row[0] for row in rows].count(True) == 1
    assert ["['middle']", "hidden", "-0.5", "1", "-1"] in rows
    assert ["['last']", "readout", "-1", "0", "-1"] in rows


@pytest.mark.parametrize("width", [4, 12, 32])
@pytest.mark.parametrize("power", [0, -0.5, -1])
def test_initial_sizes_do_not_depend_on_the_users_own_trend(power, width):
    scaled = parameterized(functools.partial(weights, deviation=lambda n: 0.02 * (n / 8) ** power))
    found, r = scaled.model(width, KEY), width / BASE
    unit = weights(width, KEY, lambda _: 0.02)
    for name, wanted in {"first": 1, "middle": r**-0.5, "last": 1 / r, "bias": 1}.items():
        np.testing.assert_allclose(found[name], wanted * unit[name], rtol=1e-5)
    assert np.all(found["gain"] == 1) and not np.any(found["shift"])


def test_sampling_noise_does_not_set_a_scale():
    def unrelated_draws(width, key):
        return weights(width, jax.random.fold_in(key, width), lambda _: 0.02)

    found, own = parameterized(unrelated_draws).model(32, KEY), unrelated_draws(32, KEY)
    for name, wanted in {"first": 1, "middle": 1 / 2, "last": 1 / 4, "bias": 1}.items():
        np.testing.assert_allclose(found[name], wanted * own[name], rtol=1e-5)


def test_each_axis_grows_at_its_own_rate():
    scaled = parameterized(lambda width, key: weights(width, key, second=width**2 // BASE))
    found = rates(scaled, 2 * BASE)
    assert (found["middle"], found["gain"], found["last"]) == ((2, 0.5), (4, 1), (0.25, 0.25))


def with_factors(w, x):
    """The same function as `plain` at the base width, with factors in three places."""
    c = (BASE / len(w["gain"])) ** 0.5
    h = jnp.tanh((c * w["middle"]) @ jnp.tanh(x @ w["first"] / c))
    return (c * (w["gain"] * h + w["shift"])) @ w["last"] + c * w["bias"]


@pytest.mark.parametrize("limit", LIMITS)
def test_a_layers_own_factors_are_divided_out(limit):
    @functools.partial(jax.jit, static_argnums=(0, 1))
    def trained_outputs(apply, optimizer, model):
        def outputs(model):
            return jax.vmap(apply, (None, 0))(model, X)

        gradient = jax.grad(lambda model: jnp.mean((outputs(model) - Y) ** 2))(model)
        updates, _ = optimizer.update(gradient, optimizer.init(model), model)
        return outputs(optax.apply_updates(model, updates))

    # With a large eps, the gradient's factor matters too.
    inner = optax.adamw(0.1, eps=0.1, weight_decay=0.5)
    twins = {plain: usual(limit), with_factors: parameterized(apply=with_factors, limit=limit)}
    found = [trained_outputs(f, s.optimizer(inner, 32), s.model(32, KEY)) for f, s in twins.items()]
    np.testing.assert_allclose(*found, atol=1e-5)


@pytest.mark.parametrize(("limit", "strength"), [("feature_learning", 1), ("kernel", 0.5)])
def test_weight_decay_keeps_its_strength_or_fades(limit, strength):
    model = usual(limit).model(32, KEY)
    mask = {name: name != "gain" for name in model}
    inner = optax.adamw(optax.linear_schedule(0.1, 0, 5), weight_decay=0.2, mask=mask)
    updates = first_update(usual(limit).optimizer(inner, 32), model, gradient=0.0)
    for name, leaf in model.items():
        np.testing.assert_allclose(updates[name], -0.02 * strength * mask[name] * leaf, rtol=1e-5)


def test_labels_and_extra_arguments_reach_the_optimizer():
    def update(updates, state, params, *, boost):
        return jax.tree.map(lambda leaf: boost * leaf, updates), state

    model = usual().model(32, KEY)
    boosting = optax.GradientTransformationExtraArgs(lambda _: (), update)
    labels = {name: name == "last" for name in model}
    inner = optax.multi_transform({True: boosting, False: optax.set_to_zero()}, labels)
    updates = first_update(usual().optimizer(inner, 32), model, boost=8.0)
    assert (rms(updates["last"]), rms(updates["middle"])) == (2, 0)
    clipped = usual().optimizer(optax.chain(optax.clip_by_global_norm(1.0), inner), 32)
    with pytest.raises(InputError, match="not entrywise"):
        first_update(clipped, model, boost=8.0)


def test_one_optimizer_is_traced_once():
    traces, inner = [], optax.sgd(0.1)
    for compiler in (eqx.filter_jit, functools.partial(jax.jit, static_argnums=0)):
        step = compiler(lambda optimizer, model: traces.append(optimizer.init(model)))
        for key in jax.random.split(KEY):
            step(usual().optimizer(inner, 32), usual().model(32, key))
    assert len(traces) == 2


@pytest.mark.parametrize(
    "make",
    [
        optax.lamb,
        optax.adafactor,
        lambda rate: optax.chain(optax.clip_by_global_norm(100.0), optax.adam(rate)),
        lambda rate: optax.lars(lambda step: rate * (step > 20)),
    ],
)
def test_an_optimizer_that_uses_norms_is_refused_even_with_a_traced_rate(make):
    with pytest.raises(InputError, match="not entrywise"):
        jax.eval_shape(lambda rate: usual().optimizer(make(rate), 32) and None, 0.1)


def test_a_guard_against_overflow_is_entrywise_enough():
    optimizer = usual().optimizer(optax.apply_if_finite(optax.sgd(1.0), 3), 32)
    assert rms(first_update(optimizer, usual().model(32, KEY))["first"]) == 4


def test_the_kernel_limit_refuses_an_optimizer_with_a_copy_of_the_parameters():
    with pytest.raises(InputError, match="keeps no copy"):
        usual("kernel").optimizer(optax.contrib.schedule_free_sgd(0.1), 32)


def test_an_optimizer_refuses_another_model():
    optimizer = usual().optimizer(optax.sgd(0.1), 32)
    with pytest.raises(InputError, match="for width 32"):
        optimizer.init(usual().model(16, KEY))
    with pytest.raises(InputError, match="does not name one array"):
        optimizer.init({"other": np.ones(3)})


@pytest.mark.parametrize(("limit", "power"), [("feature_learning", -1), ("kernel", -0.5)])
def test_a_tied_embedding_needs_the_edit_that_is_given(limit, power):
    def tied(power):
        def apply(w, token):
            h = jnp.tanh(w["middle"] @ w["first"][token])
            return w["first"] @ h * (len(h) / BASE) ** power

        return parameterized(apply=apply, example=3, limit=limit)

    with pytest.raises(InputError, match=rf"'first'.*tied.*\(width / 8\) \*\* {power}`"):
        tied(0)
    assert tied(power).roles["['first']"] == "input and readout"
    assert rates(tied(power), 32)["first"] == rates(usual(limit), 32)["first"]


def test_growing_heads_need_logits_over_d():
    def attention(power, **options):
        def apply(w, x):
            h = x @ w["first"]
            logits = (h @ w["middle"]) @ h.T * h.shape[1] ** power
            return jax.nn.softmax(logits) @ h @ w["last"]

        return parameterized(apply=apply, example=X[:3], **options)

    with pytest.raises(InputError, match=r"logits.*width\^0.5.*divide the product by d"):
        attention(-0.5)
    assert rates(attention(-1), 32)["middle"] == (1, 0.25)
    assert rates(attention(-0.5, limit="kernel"), 32)["middle"] == (0.25, 0.125)


def test_stacked_layers_and_a_shared_gain():
    def make(width, key):
        stack = normal(key, BASE, width, width)
        return weights(width, key) | {"middle": stack, "gain": np.float32(1)}

    def apply(w, x):
        def layer(h, matrix):
            return jnp.tanh(w["gain"] * (h @ matrix)), None

        return (
            jax.lax.scan(layer, x @ w["first"], w["middle"] / len(w["last"]) ** 0.5)[0] @ w["last"]
        )

    scaled = parameterized(make, apply)
    found = rates(scaled, 32)
    assert (found["middle"], found["gain"]) == ((4, 0.5), (1, 1))
    np.testing.assert_allclose(scaled.model(32, KEY)["middle"], make(32, KEY)["middle"])


def test_frozen_random_weights_get_their_size_and_patterns_stay():
    def make(width, key):
        return weights(width, key) | {"shift": np.arange(width, dtype=np.float32)}

    trainable = {name: name != "last" for name in weights(BASE, KEY)}
    found, own = parameterized(make, trainable=trainable).model(32, KEY), make(32, KEY)
    np.testing.assert_allclose(found["last"], own["last"] / 2, rtol=1e-5)
    np.testing.assert_array_equal(found["shift"], own["shift"])


def test_it_probes_a_width_that_the_model_takes():
    def odd_multiples(width, key):
        assert width // BASE % 2
        return weights(width, key)

    assert parameterized(odd_multiples).roles == usual().roles


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"make": lambda width, key: weights(8, key)}, "No parameter's shape changes"),
        ({"make": lambda n, key: weights(n, key) | {str(n): np.ones(1)}}, "paths change"),
        ({"make": lambda n, key: weights({8: 8}[n], key)}, "works at width 8, but not"),
        ({"apply": lambda w, x: x @ w["first"]}, "outputs have shape"),
        ({"apply": lambda w, x: jnp.tanh(x @ w["first"]).sum()}, "no readout"),
        ({"apply": lambda w, x: x @ (w["first"] @ w["last"])}, "one array at a time"),
        ({"example": X}, "cannot run"),
        ({"limit": "lazy"}, "`limit`"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(InputError, match=message):
        parameterized(**options)


@pytest.mark.slow
@pytest.mark.parametrize("parameterization", ["ntk", "standard", "mup"])
def test_our_own_mlp_starts_alike_in_every_parameterization(parameterization):
    def make(width, key):
        return nn.MLP(8, 1, width, 2, parameterization=parameterization, key=key)

    model = scaling.parameterize(make, X[0], base_width=BASE, limit="kernel").model(32, KEY)
    wanted = nn.MLP(8, 1, 32, 2, key=KEY)(X[0]) * (BASE**-0.5 if parameterization == "mup" else 1)
    assert type(model) is nn.MLP
    np.testing.assert_allclose(model(X[0]), wanted, rtol=1e-4)


@pytest.mark.slow
def test_flax_variables_and_their_params_alone():
    linen = pytest.importorskip("flax.linen")

    def module(width):
        norm = linen.BatchNorm(use_running_average=False)
        return linen.Sequential([linen.Dense(width), norm, linen.tanh, linen.Dense(1)])

    def apply(variables, batch):
        width = len(variables["params"]["layers_0"]["bias"])
        return module(width).apply(variables, batch, mutable="batch_stats")[0]

    scaled = scaling.parameterize(
        lambda width, key: module(width).init(key, X), X, base_width=BASE, apply=apply, batched=True
    )
    updates = first_update(scaled.optimizer(optax.identity(), 32), scaled.model(32, KEY)["params"])
    assert [rms(updates[name]["kernel"]) for name in ("layers_0", "layers_3")] == [4, 0.25]


@pytest.mark.slow
def test_a_flax_module_and_its_state():
    nnx = pytest.importorskip("flax.nnx")

    def make(width, key):
        rngs = nnx.Rngs(key)
        return nnx.Sequential(nnx.Linear(8, width, rngs=rngs), nnx.Linear(width, 1, rngs=rngs))

    scaled = scaling.parameterize(make, X[0], base_width=BASE)
    state = nnx.state(scaled.model(32, KEY), nnx.Param)
    updates = first_update(scaled.optimizer(optax.identity(), 32), state)
    assert [rms(leaf) for leaf in jax.tree.leaves(updates)] == [4, 4, 1, 0.25]


class CNN(eqx.Module):
    layers: list
    readout: eqx.nn.Linear

    def __init__(self, width, key):
        keys = jax.random.split(key, 4)
        self.layers = [
            eqx.nn.Conv1d(1, width, 3, key=keys[0]),
            eqx.nn.Conv1d(width, width, 3, groups=width, key=keys[1]),
            eqx.nn.Conv1d(width, width, 3, key=keys[2]),
        ]
        self.readout = eqx.nn.Linear(2 * width, 1, key=keys[3])

    def __call__(self, x):
        h = x[None]
        for layer in self.layers:
            h = jnp.tanh(layer(h))
        return self.readout(h.ravel())


def mlp(width, key):
    return eqx.nn.MLP(8, 1, width, 2, jnp.tanh, key=key)


# For each: the model, its readout, and the examples.
MODELS = {
    "mlp": (mlp, lambda model: model.layers[-1], X, Y),
    "cnn": (CNN, lambda model: model.readout, X, Y),
    "transformer": (scaling.examples.Transformer, lambda m: m.readout, TOKENS, np.eye(16)[LABELS]),
}
OPTIMIZERS = {
    "sgd": optax.sgd(0.05),
    "momentum": optax.sgd(0.02, momentum=0.9),
    "adam": optax.adam(1e-3),
    "adamw": optax.adamw(1e-3, weight_decay=0.1),
    "lion": optax.lion(1e-3),
}


@eqx.filter_jit
def feature_change(name, model, optimizer):
    """Of the readout's input in three steps. The loss is on f − f(0), whose start does not fade."""
    _, readout, x, y = MODELS[name]
    start, rest = eqx.partition(model, eqx.is_inexact_array)

    def outputs(parameters):
        return jax.vmap(eqx.combine(parameters, rest))(x)

    def features(parameters):
        return jax.vmap(eqx.tree_at(readout, eqx.combine(parameters, rest), eqx.nn.Identity()))(x)

    def step(carry, _):
        parameters, state = carry
        gradient = jax.grad(lambda p: jnp.mean((outputs(p) - outputs(start) - y) ** 2))(parameters)
        updates, state = optimizer.update(gradient, state, parameters)
        return (optax.apply_updates(parameters, updates), state), None

    (end, _), _ = jax.lax.scan(step, (start, optimizer.init(start)), length=3)
    return jnp.sqrt(jnp.mean((features(end) - features(start)) ** 2))


def feature_exponent(name, make_model, optimizer_at):
    sizes = [
        rms(
            [
                feature_change(name, make_model(n, k), optimizer_at(n))
                for k in jax.random.split(KEY, 6)
            ]
        )
        for n in (64, 256)
    ]
    return np.log(sizes[1] / sizes[0]) / np.log(4)


@functools.cache
def stock(name, limit):
    return scaling.parameterize(MODELS[name][0], MODELS[name][2][0], base_width=32, limit=limit)


@pytest.mark.parametrize(("limit", "wanted"), [("feature_learning", 0), ("kernel", -0.5)])
@pytest.mark.parametrize(
    ("name", "optimizer"),
    [
        ("mlp", "adam"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                *(("mlp", each) for each in ("sgd", "momentum", "adamw", "lion")),
                *(("cnn", each) for each in ("momentum", "lion")),
                *(("transformer", each) for each in ("sgd", "adamw")),
            ]
        ),
    ],
)
def test_features_move_as_the_limit_says(name, optimizer, limit, wanted):
    scaled = stock(name, limit)
    optimizer_at = functools.partial(scaled.optimizer, OPTIMIZERS[optimizer])
    assert feature_exponent(name, scaled.model, optimizer_at) == pytest.approx(wanted, abs=0.15)


@pytest.mark.slow
def test_the_same_loop_sees_a_stock_model_go_wrong():
    assert feature_exponent("mlp", mlp, lambda _: OPTIMIZERS["adam"]) > 0.5


def test_a_first_call_may_be_traced():
    scaled, keys = scaling.parameterize(mlp, X[0], base_width=32), jax.random.split(KEY)
    many = eqx.filter_vmap(scaled.model, in_axes=(None, 0))(256, keys)
    one = scaled.model(256, keys[1])
    assert type(one) is eqx.nn.MLP
    np.testing.assert_allclose(many.layers[-1].weight[1], one.layers[-1].weight, rtol=1e-6)


@pytest.mark.slow
def test_in_the_kernel_limit_the_error_of_a_sweep_falls():
    scaled = stock("mlp", "kernel")
    optimizer = functools.partial(scaled.optimizer, optax.sgd(0.02))
    report = ntk.sweep(
        scaled.model, X, Y, widths=[32, 64, 256], seeds=4, optimizer=optimizer, steps=40
    )
    errors = report.details.errors.mean(axis=1)
    assert errors[0] > errors[1] > errors[2] and errors[2] < errors[0] / 8**0.5
