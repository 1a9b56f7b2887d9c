import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcond import nn, ntk
from jaxcond._training import grid
from jaxcond._training.overlap import Job, in_order, may_run_beside_another, may_use_threads


def test_two_jobs_run_at_once_and_are_told_in_order():
    both, told = threading.Barrier(2, timeout=60), []

    def job(name):
        def run(progress):
            both.wait()
            progress(1, 1)
            return name

        return Job(run, lambda *_: told.append((name, threading.current_thread())), True)

    assert list(in_order(map(job, "abcd"))) == list("abcd")
    assert told == [(name, threading.current_thread()) for name in "abcd"]


def test_jobs_that_were_begun_are_finished_before_a_later_error():
    def jobs():
        yield from (Job(lambda _, name=name: name, None, True) for name in "ab")
        raise KeyError

    results = in_order(jobs())
    assert [next(results), next(results)] == ["a", "b"]
    with pytest.raises(KeyError):
        next(results)


def test_an_interruption_stops_the_other_threads():
    def endless(progress):
        while True:
            progress(0, 1)

    def interrupt(*_):
        raise KeyboardInterrupt

    before = threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        list(in_order(iter([Job(endless, interrupt, True)] * 5)))
    assert threading.active_count() == before


def test_runs_stay_on_a_thread_that_has_settings_of_its_own():
    assert may_use_threads() == (jax.default_backend() == "cpu" and jax.device_count() == 1)
    for setting in (jax.enable_x64(True), jax.default_matmul_precision("high")):
        with setting:
            assert not may_use_threads()


@pytest.mark.parametrize(
    "function, is_free",
    [
        (jnp.tanh, True),
        (jax.jit(jnp.linalg.inv), False),
        (lambda a: jax.pure_callback(np.sin, jax.ShapeDtypeStruct(a.shape, a.dtype), a), False),
    ],
)
def test_programs_that_wait_for_threads_run_alone(function, is_free):
    assert may_run_beside_another(jax.make_jaxpr(function)(jnp.eye(2)).jaxpr) == is_free


def test_a_sweep_gives_the_same_report_on_one_thread(monkeypatch):
    def sweep():
        x, y = ntk.examples.smooth_regression(8)
        make_model = lambda width, key: nn.MLP(6, 1, width, 1, key=key)  # noqa: E731
        return ntk.sweep(make_model, x, y, widths=[8, 16], seeds=3, steps=20).to_json()

    overlapped = sweep()
    monkeypatch.setattr(grid, "may_use_threads", lambda: False)
    assert sweep() == overlapped
