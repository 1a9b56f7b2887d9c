import functools
import json

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.nn import relu

from jaxcond import InputError, Report, scaling

WIDTHS = (32, 96, 288)
X, Y = scaling.examples.regression(16)
SGD, ADAM = optax.sgd(1.0), optax.adam(1.0)
# Exponents of the width in the initial deviations, and in Adam's and SGD's rates, under muP.
STARTS = {"first": 0, "bias": -0.5, "hidden": -0.5, "readout": -1}
RATES = {
    ADAM: {"first": 0, "bias": 0, "hidden": -1, "readout": -1},
    SGD: {"first": 1, "bias": 1, "hidden": 0, "readout": -1},
}


def mlp(p, x):
    return jnp.tanh(relu(x @ p["first"] + p["bias"]) @ p["hidden"]) @ p["readout"]


class ByLayer(eqx.Module):
    """Its rates are data, so that most tests share one compiled program for each width."""

    inner: optax.GradientTransformation = eqx.field(static=True)
    rates: dict

    def init(self, parameters):
        return self.inner.init(parameters)

    def update(self, gradients, state, parameters, **_):
        steps, state = self.inner.update(gradients, state, parameters)
        return jax.tree.map(jnp.multiply, steps, self.rates), state


def maker(starts, shapes=None):
    def make_model(width, key):
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        own = {"first": (8, width), "bias": (width,), "hidden": (width, width)}
        own |= {"readout": (width, 1)} | (shapes(width) if shapes else {})
        sizes = {name: (width / 32) ** starts[name] / 4 for name in own}
        return {name: (rng.normal(size=own[name]) * sizes[name]).astype("f4") for name in own}

    return make_model


def by_layer(inner, exponents, rate):
    def optimizer(width):
        rates = {name: np.array(rate * (width / 32) ** p, "f4") for name, p in exponents.items()}
        return ByLayer(inner, rates)

    return optimizer


def check(inner=ADAM, starts=(), rates=(), rate=2e-3, shapes=None, **options):
    options = {"widths": WIDTHS, "apply": mlp, "seeds": 8} | options
    optimizer = by_layer(inner, RATES.get(inner, RATES[ADAM]) | dict(rates), rate)
    make_model = maker(STARTS | dict(starts), shapes)
    return scaling.check(make_model, options.pop("x", X), Y, optimizer=optimizer, **options)


def paths(*names):
    return tuple(f"['{name}']" for name in names)


@pytest.fixture(scope="module")
def correct():
    return check()


def test_mup_holds_and_is_not_the_kernel_limit(correct):
    assert (correct.verdict, correct.details.regime, correct.failed) == (
        "holds",
        "feature_learning",
        (),
    )
    assert check(SGD).verdict == "holds"
    other = check(expect="kernel")
    assert (other.verdict, other.details.regime) == ("breaks", "feature_learning")


def test_the_kernel_limit():
    options = {"starts": {"readout": -0.5}, "rates": {"first": -0.5, "bias": -0.5, "hidden": -1.5}}
    report = check(expect="kernel", **options)
    assert (report.verdict, report.details.regime) == ("holds", "kernel")
    assert report.details.exponents["['hidden']"].is_within(0.1, of=-0.5)
    assert check(**options).details.regime == "kernel"


def test_sizes_are_those_of_a_plain_step():
    drawn = []

    def make_model(width, key):
        drawn.append(maker(STARTS)(width, key))
        return drawn[-1]

    optimizer = by_layer(SGD, RATES[SGD], 2e-3)
    report = scaling.check(make_model, X, Y, widths=WIDTHS, optimizer=optimizer, apply=mlp, seeds=1)
    p = next(model for model in reversed(drawn) if len(model["bias"]) == 96)
    with jax.numpy_rank_promotion("allow"):
        gradient = jax.grad(lambda p: -(mlp(p, X) * Y).sum())(p)["hidden"]
        given, loss = relu(X @ p["first"] + p["bias"]), ((mlp(p, X) - Y) ** 2).sum() / 2
    own = np.sqrt(np.mean((given @ gradient * 2e-3) ** 2) / np.mean(given**2))
    assert report.details.updates["['hidden']"][1, 0] == pytest.approx(own, rel=1e-3)
    assert report.details.losses[1, 0, 0] == pytest.approx(float(loss), rel=1e-5)
    assert report.verdict == "undecided" and report.details.regime is None


@pytest.mark.parametrize("inner", [ADAM, SGD], ids=["adam", "sgd"])
@pytest.mark.parametrize(
    ("name", "wrong", "regime", "mend"),
    [
        ("hidden", 1, "unstable", "divide the learning rate by the width"),
        ("first", -1, "mixed", "multiply the learning rate by the width"),
        ("bias", -0.5, "mixed", "multiply the learning rate by the square root of the width"),
    ],
)
def test_a_wrong_rate_is_blamed_on_its_own_layer_alone(inner, name, wrong, regime, mend):
    report = check(inner, rates={name: RATES[inner][name] + wrong})
    assert (report.verdict, report.details.regime) == ("breaks", regime)
    assert report.details.faulty == paths(name) and report.failed[0] == "own_updates"
    assert report.details.exponents[f"['{name}']"].value == pytest.approx(wrong, abs=0.15)
    assert mend in report.conditions["own_updates"].message


@pytest.mark.parametrize("inner", [ADAM, SGD], ids=["adam", "sgd"])
@pytest.mark.parametrize(("name", "wrong"), [("first", -0.5), ("hidden", -1), ("readout", 0.5)])
def test_a_wrong_start_is_blamed_on_its_own_layer_alone(inner, name, wrong):
    report = check(inner, starts={name: STARTS[name] + wrong})
    assert report.verdict == "breaks" and report.failed[0] == "initial_sizes"
    assert report.details.faulty == paths(name)


@pytest.mark.parametrize("inner", [ADAM, SGD], ids=["adam", "sgd"])
def test_a_readout_that_starts_smaller_or_at_zero_is_no_fault(inner):
    assert check(inner, starts={"readout": -1.5}).verdict == "holds"

    def at_zero(width, key):
        return maker(STARTS)(width, key) | {"readout": np.zeros((width, 1), "f4")}

    def run(**rates):
        optimizer = by_layer(inner, RATES[inner] | rates, 2e-3)
        return scaling.check(at_zero, X, Y, widths=WIDTHS, optimizer=optimizer, apply=mlp, seeds=8)

    assert run().verdict == "holds"
    assert run(hidden=RATES[inner]["hidden"] - 0.5).details.faulty == paths("hidden")


def test_frozen_diverging_and_still_runs():
    frozen = check(rates={name: p - 1 for name, p in RATES[ADAM].items()})
    assert (frozen.details.regime, frozen.conditions["total_change"].holds) == ("frozen", False)
    wide = check(SGD, rates={"readout": 3})
    assert (wide.verdict, wide.details.regime) == ("breaks", "unstable")
    assert wide.details.faulty == paths("readout") and 288 in wide.details.diverged
    everywhere = check(SGD, rate=30.0)
    assert everywhere.verdict == "undecided"
    assert "lower the learning rate" in everywhere.conditions["stays_finite"].message
    assert check(rate=0.0).verdict == "undecided"


def test_a_fault_that_shows_only_at_the_wide_end_does_not_hold():
    def optimizer(width):
        return by_layer(ADAM, RATES[ADAM] | {"bias": 0.22 * (width > 96)}, 2e-3)(width)

    report = scaling.check(maker(STARTS), X, Y, widths=WIDTHS, optimizer=optimizer, apply=mlp)
    assert report.verdict == "undecided"


def test_a_fault_that_shows_only_after_the_first_step_breaks():
    def optimizer(width):
        rates = by_layer(ADAM, RATES[ADAM], 2e-3)(width).rates
        later = optax.scale_by_schedule(lambda step: jnp.where(step > 0, width / 32, 1.0))
        only_bias = {name: name == "bias" for name in rates}
        return ByLayer(optax.chain(ADAM, optax.masked(later, only_bias)), rates)

    report = scaling.check(
        maker(STARTS), X, Y, widths=WIDTHS, optimizer=optimizer, apply=mlp, seeds=3
    )
    assert report.details.regime == "unstable" and report.details.faulty[0] == "['bias']"
    assert "first update was not shown to be wrong" in report.conditions["own_updates"].message


def with_own_factors(p, x):
    """The readout is a product and a mean. The stacked layers scale their inputs."""

    def layer(h, weights):
        return jnp.tanh((h * 6 / jnp.sqrt(len(h))) @ weights), None

    return (
        p["readout"] * jax.lax.scan(layer, relu(x @ p["first"] + p["bias"]), p["hidden"])[0]
    ).mean(keepdims=True)


def test_factors_in_the_code_belong_to_their_own_layer_also_in_a_loop():
    options = {
        "apply": with_own_factors,
        "shapes": lambda width: {"hidden": (2, width, width), "readout": (width,)},
        "starts": {"hidden": 0, "readout": 0},
        "batch_size": 8,
    }
    assert check(rates={"hidden": -0.5, "readout": 0}, **options).verdict == "holds"
    assert check(rates={"hidden": -1, "readout": 0}, **options).details.faulty == paths("hidden")


def attention(p, x, power, cap):
    """One head that grows. Without a cap, the keys' bias adds the same to a query's logits."""
    h = jnp.tanh(x @ p["first"])
    queries, keys = h @ p["hidden"], h @ p["keys"] + p["bias"][None]
    logits = (queries * 3 / len(p["bias"]) ** power) @ keys.T
    weights = jax.nn.softmax(cap * jnp.tanh(logits / cap) if cap else logits)
    return jnp.tanh(weights @ h).mean(0) @ p["readout"]


@pytest.mark.parametrize(
    ("power", "cap", "faulty"), [(1.0, None, ()), (0.5, 30, ("hidden", "keys"))]
)
def test_logits_of_a_growing_head_must_be_means(power, cap, faulty):
    report = check(
        x=np.stack([X, X[::-1], X**2], axis=1),
        apply=functools.partial(attention, power=power, cap=cap),
        shapes=lambda width: {"keys": (width, width)},
        starts={"keys": -0.5},
        rates={"keys": -1},
    )
    assert report.details.faulty == paths(*faulty)
    assert report.conditions["attention_logits"].holds is (not faulty)
    assert report.details.regime == ("unstable" if faulty else "feature_learning")
    assert any("do not depend on them: `['bias']`" in note for note in report.notes) == (not cap)


def test_gaps_between_widths_fall_as_the_root_of_the_width(correct):
    convergence = correct.details.convergence
    assert convergence.exponent.value == pytest.approx(-0.5, abs=0.2)
    assert convergence.converged_from(1.01 * convergence.gaps[1]) == 96
    assert convergence.width_for(convergence.gaps[-1] / 4) > 4 * 288
    losses = correct.details.losses - correct.details.losses[..., :1]
    wide = losses[-1].mean(0)
    expected = np.abs(losses[0, 0] - wide).max() / np.abs(wide - wide[0]).max()
    assert convergence.loss_gaps[0, 0] == pytest.approx(expected)


def test_more_seeds_compile_nothing_and_the_report_is_saved(correct, compilations, tmp_path):
    check(seeds=9)
    assert compilations == []
    correct.save(tmp_path / "report.html")
    assert Report.load(tmp_path / "report.html").details["regime"] == "feature_learning"
    assert json.loads(correct.to_json())["details"]["faulty"] == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"widths": [8, 16, 16]}, "at least three"),
        ({"make_model": lambda w, k: eqx.nn.MLP(8, 1, w, w // 8, key=k)}, "paths change"),
        ({"make_model": lambda w, k: eqx.nn.MLP(8, 1, 8, 1, key=k)}, "No parameter's shape"),
        ({"expect": "mup"}, "`expect`"),
        ({"optimizer": None}, "`optimizer`"),
        ({"steps": 1}, "`steps`"),
    ],
)
def test_bad_input(changes, message):
    options = {"make_model": scaling.examples.mlp, "widths": [8, 16, 32], "optimizer": ADAM}
    with pytest.raises(InputError, match=message):
        scaling.check(x=X, y=Y, **options | changes)
