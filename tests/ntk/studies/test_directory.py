import errno
import functools
import json
import os
import shutil
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxcond import InputError, Report, nn, ntk
from jaxcond.ntk._studies.archive import SweepArchive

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
    assert all(json.loads(text)["format"] == 2 for text, _ in contents(tmp_path).values())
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
    (tmp_path / "sweep.json").write_text('{"format": 3}')
    with pytest.raises(InputError, match="Upgrade"):
        sweep(tmp_path)


def test_a_diverged_run_is_stored_as_such(tmp_path):
    options = {"optimizer": optax.sgd(50.0), "steps": 60, "widths": [8]}
    first = sweep(tmp_path, **options)
    assert json.loads((tmp_path / "run-8-1.json").read_text())["diverged_at"] > 0
    assert np.isinf(first.details.errors).all()
    assert sweep(tmp_path, progress=pytest.fail, **options).to_json() == first.to_json()


def clipped(width, key):
    """The same network until its outputs pass 3, which they do only late in a run."""
    return eqx.nn.Sequential([shallow(width, key), eqx.nn.Lambda(at_most_three)])


def at_most_three(outputs):
    return jnp.clip(outputs, -3, 3)


LATE = {"y": 5 * Y, "widths": [8], "steps": 100, "against": "linearized"}


@pytest.mark.parametrize("widths", [[8], [16]], ids=["the same width", "another width"])
def test_an_edit_that_shows_late_in_a_run_is_refused(tmp_path, widths):
    sweep(tmp_path, **LATE)
    before = contents(tmp_path)
    with pytest.raises(InputError, match="repeated"):
        sweep(tmp_path, make_model=clipped, **LATE | {"widths": widths})
    assert contents(tmp_path) == before


def test_an_edit_to_one_seed_is_refused(tmp_path, stored):
    seen = []

    def edited(width, key):
        model = shallow(width, key)
        if isinstance(key, jax.core.Tracer):
            return model
        seen.append(jax.random.key_data(key).tolist())
        return model if seen[-1] == seen[0] else jax.tree.map(lambda leaf: 1.02 * leaf, model)

    with pytest.raises(InputError, match="repeated"):
        sweep(stored, make_model=edited, widths=[8])


def test_a_rewrite_that_computes_the_same_gives_the_fresh_result(tmp_path, stored):
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    options = {"loss": lambda f, y: 0.5 * jnp.vdot(f - y, f - y), "widths": [8], "steps": 100}
    assert sweep(tmp_path, **options).to_json() == sweep(None, **options).to_json()
    before = contents(tmp_path)
    sweep(tmp_path, **options)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("other", "message"), [({"y": -Y}, "other targets"), ({"make_model": clipped}, "another model")]
)
def test_of_two_sweeps_that_start_together_one_is_refused(tmp_path, monkeypatch, other, message):
    def interrupt(*_):
        raise KeyboardInterrupt

    settings = SweepArchive.settings

    def after_the_rival(*arguments):
        """The rival begins the directory after this sweep has found it empty."""
        monkeypatch.undo()
        with pytest.raises(KeyboardInterrupt):
            sweep(tmp_path, progress=interrupt, **LATE)
        return settings(*arguments)

    monkeypatch.setattr(SweepArchive, "settings", after_the_rival)
    with pytest.raises(InputError, match=message):
        sweep(tmp_path, **LATE | other)
    assert not list(tmp_path.glob("run-*"))


# Written by jaxcond 0.1.0, with `steps=12`.
FORMAT_1 = Path(__file__).parent / "format_1"


def test_a_directory_in_format_1_resumes_to_the_fresh_result(tmp_path):
    shutil.copytree(FORMAT_1 / "sweep", tmp_path, dirs_exist_ok=True)
    before = contents(tmp_path)
    resumed, fresh = sweep(tmp_path, seeds=3).details, sweep(None, seeds=3, steps=12).details
    assert before.items() <= contents(tmp_path).items()
    old = Report.load(FORMAT_1 / "report.json").details["errors"]
    np.testing.assert_allclose(resumed.errors[:, :2], old, rtol=1e-4)
    np.testing.assert_allclose(resumed.errors, fresh.errors, rtol=1e-4)
    np.testing.assert_allclose(resumed.learned, fresh.learned, rtol=1e-4)
    assert sweep(tmp_path, seeds=3).details.errors.tolist() == resumed.errors.tolist()


def test_a_directory_in_format_1_is_refused_after_an_edit_that_its_probes_miss(tmp_path):
    shutil.copytree(FORMAT_1 / "sweep", tmp_path, dirs_exist_ok=True)
    before = contents(tmp_path)

    def flat_near_the_targets(f, y):
        return (
            jnp.sum(jnp.where(jnp.abs(jnp.sum((f - y) ** 2) - 4) < 1.5, 0.5, 1) * (f - y) ** 2) / 2
        )

    with pytest.raises(InputError, match="repeated"):
        sweep(tmp_path, loss=flat_near_the_targets)
    assert contents(tmp_path) == before


def test_runs_that_assumed_the_wrong_law_are_made_again(tmp_path, whole):
    sweep(tmp_path)
    for path in tmp_path.glob("run-*.json"):
        stale = {"uniform_inputs": 4, "error": 0.9, "fingerprint": "of another kernel"}
        path.write_text(json.dumps(json.loads(path.read_text()) | stale))
    assert sweep(tmp_path).to_json() == whole
