"""Models that are written by hand, and know nothing of jaxcond."""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from jaxcond.cli._examples import load_examples

QUICK = "--widths 32 --seeds 2 --steps 20 --examples 8 --holdout 2 --json"
RNG = np.random.default_rng(0)
NUMBERS, TARGETS = RNG.normal(size=(12, 4)).round(3), RNG.normal(size=12).round(3)
# Each row begins with the same token.
TOKENS = RNG.integers(1, 7, size=(12, 4)) * np.array([0, 1, 1, 1])
TABLE = jnp.arange(7.0)


@pytest.fixture
def files(tmp_path):
    shutil.copy(Path(__file__).with_name("own_models.py"), tmp_path)
    for name, x in {"numbers": NUMBERS, "tokens": TOKENS}.items():
        frame = pd.DataFrame(x, columns=[*"abcd"]).assign(y=TARGETS)
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
        np.savez(tmp_path / f"{name}.npz", x=x, y=TARGETS)
    return tmp_path


@pytest.mark.parametrize(
    ("model", "columns", "kind"),
    [
        (lambda x: TABLE[x].sum(), 4, "i"),
        (lambda x: TABLE[x.astype(int)].sum(), 4, "i"),
        (lambda x: (jax.nn.one_hot(x, 7) @ TABLE).sum(), 4, "i"),
        (lambda x: jax.lax.map(lambda token: TABLE[token], x).sum(), 4, "i"),
        (lambda x: TABLE[x] @ TABLE[:3], 3, "i"),
        (lambda x: x @ TABLE[:3], 3, "f"),
        (lambda x: x @ TABLE[:4], 4, "f"),
        (lambda x: jnp.sin(x[jnp.array([2, 0])] * 0.5).sum(), 3, "f"),
    ],
)
def test_a_table_of_whole_numbers_has_the_form_that_the_model_takes(files, model, columns, kind):
    x = load_examples(files / "tokens.csv", ["y"], None, None, pytest.fail, model).x
    assert x.dtype.kind == kind
    np.testing.assert_array_equal(x, TOKENS[:, -columns:])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "model", "against"),
    [
        ("numbers.csv --target y", "residual", "infinite_width"),
        ("numbers.csv --target y", "graph", "infinite_width"),
        ("numbers.csv --target y --against sampled", "residual", "sampled"),
        ("tokens.csv --target y", "transformer", "sampled"),
    ],
)
def test_each_gets_the_whole_budget(command, files, source, model, against):
    details = command(f"ntk {source} --model own_models.py:{model} {QUICK}").report["details"]
    assert details["example"]["against"] == against
    assert list(details["budget"]) == ["initial_kernel", "step_size", "kernel_drift"]
    assert np.all(np.array(list(details["budget"].values())) > 0)


@pytest.mark.slow
def test_tokens_in_a_table_and_in_arrays_give_one_result(command, files):
    line = f"--model own_models.py:transformer {QUICK}"
    table, arrays = (
        command(f"ntk {source} {line}").report for source in ("tokens.csv --target y", "tokens.npz")
    )
    assert table["details"]["errors"] == arrays["details"]["errors"]
    assert table["conditions"]["has_limit"]["holds"] is False
    assert "fixed number of heads" in table["conditions"]["has_limit"]["message"]
