import os
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

from jaxcond import Report
from jaxcond.cli._models import lines_that_import
from jaxcond.cli._training import FixedOptimizer

QUICK = "--widths 32,64,256 --examples 16"
MODELS = """
import equinox as eqx
import jax


def make_model(width, key):
    return eqx.nn.MLP(8, 1, width, 2, key=key)


def fixed(width, key):
    return make_model(4, key)


def deepening(width, key):
    return eqx.nn.MLP(8, 1, width, width // 32, key=key)


def three_inputs(width, key):
    return eqx.nn.MLP(3, 1, width, 1, key=key)


class Tied(eqx.Module):
    embedding: eqx.nn.Embedding

    def __init__(self, width, key):
        self.embedding = eqx.nn.Embedding(16, width, key=key)

    def __call__(self, tokens):
        return self.embedding.weight @ jax.vmap(self.embedding)(tokens).mean(axis=0)


class Bag(eqx.Module):
    embedding: eqx.nn.Embedding
    mlp: eqx.nn.MLP

    def __init__(self, width, key):
        first, second = jax.random.split(key)
        self.embedding = eqx.nn.Embedding(7, width, key=first)
        self.mlp = eqx.nn.MLP(width, 2, width, 1, key=second)

    def __call__(self, tokens):
        return self.mlp(jax.vmap(self.embedding)(tokens).mean(axis=0))
"""


@pytest.fixture(autouse=True)
def models(command, monkeypatch):
    """A user's file, which can be imported as it can by a script beside it."""
    Path("my_models.py").write_text(MODELS)
    monkeypatch.setattr(sys, "path", [os.getcwd(), *sys.path])
    yield
    sys.modules.pop("my_models", None)


def executed(code):
    names = {}
    exec(code, names)
    return names


def pasted(outcome):
    return executed(outcome.out[outcome.out.index("# Lines to paste") :])


def first_steps(names):
    """The largest entry of each parameter's first update, from a gradient of ones."""
    parameters = eqx.filter(names["model"], eqx.is_inexact_array)
    optimizer, gradient = names["optimizer"], jax.tree.map(jnp.ones_like, parameters)
    updates, _ = optimizer.update(gradient, optimizer.init(parameters), parameters)
    return jax.tree.map(lambda update: float(np.abs(update).max()), updates)


def test_fix_shows_both_verdicts_and_its_lines_run(command):
    outcome = command(
        f"scaling --model my_models.py:make_model {QUICK} --fix --strict --out r.json"
    )
    assert outcome.status == 0
    assert outcome.out.index("scaling: BREAKS") < outcome.out.index("scaling: HOLDS")
    before, after = Report.load_all("r.json")
    assert (before.details["regime"], after.details["regime"]) == ("unstable", "feature_learning")
    assert set(before.details["faulty"]) == {"layers[1].weight", "layers[2].weight"}
    assert outcome.out.endswith("".join(f"{line}\n" for (line,) in after.tables[-1].rows))

    names = pasted(outcome)
    assert names["model"].width_size == 256
    steps = [layer.weight for layer in first_steps(names).layers]
    np.testing.assert_allclose(steps, [1e-3, 1e-3 / 8, 1e-3 / 8], rtol=1e-4)


def test_fix_fits_one_screen_unless_it_is_verbose(command):
    line = f"scaling --model my_models.py:make_model {QUICK} --fix"
    brief, whole = command(line).out, command(f"{line} --verbose").out
    assert len(brief.splitlines()) <= 36
    for part in ("Cause:", "initial_sizes", "own_updates", "scaling: HOLDS", "Standardised"):
        assert part in brief
    for title in ("Exponents p", "Gaps from the widest runs", "\nConditions\n"):
        assert (brief.count(title), whole.count(title)) == (0, 2)
    assert whole.endswith(brief[brief.index("# Lines to paste") :])


def test_without_fix_there_is_one_report_and_strict_follows_it(command):
    outcome = command(f"scaling --model my_models.py:make_model {QUICK} --json --strict")
    assert outcome.status == 1
    assert outcome.report["verdict"] == "breaks"
    assert set(outcome.report["failed"]) == {"own_updates", "initial_sizes", "total_change"}


@pytest.mark.slow
def test_no_arguments_show_a_stock_mlp_going_wrong_and_mended(command):
    outcome = command("scaling")
    assert outcome.status == 0
    assert outcome.out.index("regime is unstable") < outcome.out.index("scaling: HOLDS")
    assert pasted(outcome)["model"](np.ones(8, np.float32)).shape == (1,)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "regime"),
    [
        ("--optimizer sgd", "feature_learning"),
        ("--optimizer lion --batch-size 8", "feature_learning"),
        ("--optimizer momentum --expect kernel", "kernel"),
    ],
)
def test_other_optimizers_and_the_kernel_limit_are_mended(command, options, regime):
    before, after = command(f"scaling {options} --json").report
    assert (before["verdict"], after["verdict"]) == ("breaks", "holds")
    assert after["details"]["regime"] == regime


@pytest.mark.slow
def test_a_table_of_tokens_with_classes(command):
    tokens = np.random.default_rng(0).integers(7, size=(16, 4))
    labels = np.where(tokens[:, 0] > 2, "high", "low")
    pd.DataFrame(tokens, columns=[*"abcd"]).assign(y=labels).to_csv("tokens.csv", index=False)
    line = "tokens.csv --target y --model my_models.py:Bag --loss cross-entropy"
    outcome = command(f"scaling {line} --fix --strict --out r.html")
    assert outcome.status == 0
    assert [report.verdict for report in Report.load_all("r.html")] == ["breaks", "holds"]
    assert pasted(outcome)["model"](tokens[0]).shape == (2,)


@pytest.mark.slow
def test_what_cannot_be_mended_is_said_beside_the_first_verdict(command):
    outcome = command(f"scaling --model my_models.py:Tied {QUICK} --fix --strict --out r.json")
    assert outcome.status == 1 and "scaling: BREAKS" in outcome.out
    assert "cannot mend" in outcome.out and "Lines to paste" not in outcome.out
    note = Report.load("r.json").notes[0]
    assert "cannot mend" in note and "embedding.weight" in note


@pytest.mark.parametrize(
    "name",
    ["my_models.py:fixed", "my_models:fixed", "my_models:fixed.__call__", "a b/my-models.py:fixed"],
)
def test_the_pasted_import_finds_the_function(name):
    Path("a b").mkdir()
    Path("a b/my-models.py").write_text("from neighbour_of_models import fixed")
    Path("a b/neighbour_of_models.py").write_text(MODELS)
    make_model = executed("\n".join(lines_that_import(name)))["make_model"]
    sys.modules.pop("neighbour_of_models", None)
    assert eqx.filter_eval_shape(make_model, 9, jax.random.key(0)).width_size == 4


@pytest.mark.parametrize(
    ("name", "rate", "expected"),
    [
        ("sgd", None, optax.sgd(0.003)),
        ("momentum", None, optax.sgd(0.001, 0.9)),
        ("Adam", None, optax.adam(0.001)),
        ("adamw", 0.5, optax.adamw(0.5)),
        ("lion", None, optax.lion(0.0003)),
    ],
)
def test_the_printed_optimizer_is_the_one_that_ran(name, rate, expected):
    def two_steps(optimizer):
        point = jnp.ones(2)
        _, state = optimizer.update(3 * point, optimizer.init(point), point)
        return optimizer.update(point, state, point)[0]

    fixed = FixedOptimizer.named(name, rate, summed_examples=10)
    for optimizer in (fixed.build(), eval(fixed.source(), {"optax": optax})):
        np.testing.assert_array_equal(two_steps(optimizer), two_steps(expected))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--widths 32,64", "at least three"),
        ("--widths wide", "--widths must be"),
        ("--model my_models.py:fixed", "No parameter's shape changes"),
        ("--model my_models.py:deepening --widths 32,64,96", "paths change with the width"),
        ("--model my_models.py:three_inputs", "Give a FILE"),
        ("--model my_models.py:missing", "Cannot load"),
        ("--optimizer lamb", "lion"),
        ("--expect chaos", "feature-learning"),
        ("--learning-rate 0", "--learning-rate"),
        ("--loss cross-entropy", "class labels"),
        ("--target y", "needs a FILE"),
    ],
)
def test_bad_input_gets_one_message(command, options, message):
    outcome = command(f"scaling {options}")
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err
