import errno
import functools
import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxcond import InputError, nn, ntk

X, Y = ntk.examples.smooth_regression(12, 4)
OPTIMIZER = optax.sgd(0.01)


def shallow(width, key, **options):
    return nn.MLP(4, 1, width, 1, key=key, **options)


def sweep(directory, **changes):
    options = {
        "make_model": shallow,
        "x": X,
        "y": Y,
        "widths": [8, 16],
        "seeds": 2,
        "optimizer": OPTIMIZER,
    }
    return ntk.sweep(**options | changes, directory=directory)


def contents(directory):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in directory.iterdir()}


@pytest.fixture(scope="module")
def whole():
    return sweep(None).to_json()


def test_an_interrupted_sweep_goes_on_to_the_same_report(tmp_path, whole):
    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sweep(tmp_path, progress=interrupt)
    before = contents(tmp_path)
    assert sorted(before) == [
        "run-16-0.json",
        "run-16-1.json",
        "sweep.json",
        "width-16.json",
        "width-8.json",
    ]
    assert sweep(tmp_path).to_json() == whole
    assert before.items() <= contents(tmp_path).items()
    assert sweep(tmp_path, progress=pytest.fail).to_json() == whole


def test_a_full_disk_and_a_damaged_run_lose_nothing_else(tmp_path, monkeypatch, whole):
    def sync(descriptor):
        if (tmp_path / "run-16-1.json").exists():
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(InputError, match="No space"):
        patch.setattr(os, "fsync", sync)
        sweep(tmp_path)
    assert all(json.loads(text)["format"] == 1 for text, _ in contents(tmp_path).values())
    (tmp_path / "run-16-1.json").write_text('{"format": 1, "ag')
    assert sweep(tmp_path).to_json() == whole


def test_more_widths_and_seeds_reuse_what_is_stored(tmp_path, whole):
    sweep(tmp_path, widths=[8], seeds=1)
    before = contents(tmp_path)
    assert sweep(tmp_path).to_json() == whole
    assert before.items() <= contents(tmp_path).items()


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stored")
    sweep(directory, widths=[8], steps=100)
    return directory


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": X + 1e-9}, "other inputs"),
        ({"y": -Y}, "other targets"),
        ({"key": jax.random.key(1)}, "another key"),
        ({"steps": 99}, "number of steps"),
        ({"batch_size": 4}, "batch size"),
        ({"loss": lambda f, y: jnp.sum((f - y) ** 2)}, "another loss"),
        ({"optimizer": None}, "another optimizer"),
        (
            {"optimizer": optax.sgd(optax.piecewise_constant_schedule(0.01, {90: 0.5}))},
            "another optimizer",
        ),
        (
            {"optimizer": optax.chain(optax.add_decayed_weights(1e-6), OPTIMIZER)},
            "another optimizer",
        ),
        ({"against": "linearized"}, "against"),
        ({"make_model": functools.partial(shallow, parameterization="standard")}, "another model"),
        ({"make_model": functools.partial(shallow, w_std=1.4), "widths": [16]}, "another model"),
    ],
)
def test_another_sweeps_directory_is_refused_and_untouched(stored, changes, message):
    before = contents(stored)
    with pytest.raises(InputError, match=message):
        sweep(stored, **{"widths": [8]} | changes)
    assert contents(stored) == before


def test_other_files_and_later_formats_are_refused(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(InputError, match="other files"):
        sweep(tmp_path)
    (tmp_path / "sweep.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match="Upgrade"):
        sweep(tmp_path)


def test_a_diverged_run_is_stored_as_such(tmp_path):
    options = {"optimizer": optax.sgd(50.0), "steps": 60, "widths": [8]}
    first = sweep(tmp_path, **options)
    assert json.loads((tmp_path / "run-8-1.json").read_text())["diverged_at"] > 0
    assert np.isinf(first.details.errors).all()
    assert sweep(tmp_path, progress=pytest.fail, **options).to_json() == first.to_json()
