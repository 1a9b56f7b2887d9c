"""On four virtual CPU devices, which need a process of their own."""

import os
import re
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import pytest

from jaxcond import nn, ntk
from jaxcond._device import precision, tiles

SETUP = """
import jax, numpy as np, optax
from jaxcond import boltzmann, nn, ntk, policy
from jaxcond._device import precision
assert jax.device_count() == 4
key = jax.random.key(0)
x, y = ntk.examples.smooth_regression(13, 4)
def make(width, key):
    return nn.MLP(4, 1, width, 1, activation="erf", key=key)
"""


def run_on_four_devices(program):
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    command = [sys.executable, "-c", SETUP + program]
    finished = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


@pytest.mark.slow
def test_results_do_not_depend_on_the_number_of_devices():
    run_on_four_devices("""
machine, model = boltzmann.BoltzmannMachine.random(5, scale=1, key=key), make(8, key)
mdp, table = policy.examples.random_mdp(key=key)
jobs = [
    lambda: boltzmann.sample(machine, chains=12, sweeps=5, key=key),
    lambda: boltzmann.sample(machine, chains=7, sweeps=5, key=key),
    lambda: policy.rollout(mdp, table, episodes=8, steps=4, key=key).rewards,
    lambda: ntk.empirical(model, x, tile=5),
    lambda: ntk.analytic(model, x, tile=5).ntk,
]
for job in jobs:
    everywhere = job()
    with jax.default_device(jax.devices()[0]):
        np.testing.assert_allclose(everywhere, job(), rtol=1e-5, atol=1e-6)
    assert len(everywhere.devices()) == 4
assert jobs[0]().addressable_shards[0].data.shape == (3, 5)
np.testing.assert_array_equal(jax.jit(jobs[0])(), jobs[0]())

compiled = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, **named: compiled.append((event, named.get("fun_name")))
)
def sweep():
    optimizer = optax.chain(optax.clip_by_global_norm(50.0), optax.sgd(0.01, 0.5))
    options = {"optimizer": optimizer, "steps": 300, "batch_size": 6}
    return ntk.sweep(make, x, y, widths=[8], seeds=5, **options).details.errors
everywhere = sweep()
assert [name for event, name in compiled if "backend" in event].count("jit(_advance_each)") == 1
with jax.default_device(jax.devices()[0]):
    np.testing.assert_allclose(everywhere, sweep(), rtol=1e-4)
assert len(np.unique(everywhere)) == 5
""")


@pytest.mark.slow
def test_a_device_without_float64_trains_while_the_cpu_does_the_formulas():
    run_on_four_devices("""
from jaxcond import deep_linear
host, device = jax.devices()[:2]
jax.config.update("jax_default_device", device)
precision.device_has_float64 = lambda: False
places = set()
def watch(*_):
    places.update((array.dtype.name, *array.devices()) for array in jax.live_arrays())
report = ntk.check(make(4096, key), x, y, progress=watch, batch_size=6, steps=100)
report.assert_holds()
tree = deep_linear.examples.hierarchy(1)
model = deep_linear.DeepLinear.aligned(*tree, layers=2, a0=0.01, key=key)
deep_linear.check(model, *tree, progress=watch).assert_holds()
policy.check(*policy.examples.not_a_gradient(), episodes=100, progress=watch).assert_holds()
assert {("float32", device), ("float64", host)} <= places and ("float64", device) not in places
""")


def test_full_precision_reaches_the_users_products(tmp_path):
    x, y = ntk.examples.smooth_regression(5, 3)
    model = nn.Dense(3, 7, key=jax.random.key(0))
    jax.config.update("jax_dump_ir_to", str(tmp_path))
    try:
        with jax.default_matmul_precision("default"):
            ntk.check(
                model,
                x,
                y,
                apply=lambda layer, example: jnp.tanh(layer(example)) @ jnp.ones(7),
                steps=2,
            )
    finally:
        jax.config.update("jax_dump_ir_to", "")
    (program,) = (path.read_text() for path in tmp_path.glob("*_advance*.mlir"))
    products = re.findall(r"stablehlo\.dot_general.*", program)
    assert len(products) >= 3 and all("precision = [HIGHEST, HIGHEST]" in line for line in products)


def test_the_chosen_device_decides_the_tiles_and_where_formulas_run(monkeypatch):
    """Beside a pretended TPU, which is the first device unless the CPU is asked for."""
    cpu, tpu = jax.local_devices(backend="cpu")[0], types.SimpleNamespace(platform="tpu")
    monkeypatch.setattr(jax, "local_devices", lambda backend=None: [cpu if backend else tpu])

    def choice():
        return precision.current_device(), tiles.by_device(cpu="small", accelerator="large")

    assert choice() == (tpu, "large") and not precision.device_has_float64()
    for scope in (jax.default_device(cpu), jax.default_device("cpu"), precision.float64_scope()):
        with scope:
            assert choice() == (cpu, "small") and precision.device_has_float64()


@pytest.mark.slow
def test_the_first_device_holds_no_more_seeds_than_the_others():
    run_on_four_devices("""
import collections
from jaxcond import scaling
def deep(width, key):
    return nn.MLP(4, 1, width, 2, activation="erf", key=key)
peaks = collections.Counter()
def watch(*_):
    shards = [s for a in jax.live_arrays() if a.size >= 200**2 for s in a.addressable_shards]
    held = collections.Counter()
    for shard in {s.data.unsafe_buffer_pointer(): s for s in shards}.values():
        held[shard.device.id] += shard.data.nbytes
    peaks.update(held - peaks)
ntk.sweep(deep, x, y, widths=[200], seeds=4, steps=3, optimizer=optax.adam(1e-3), progress=watch)
# The weights and Adam's two moments, at the least.
assert 12 * 200**2 <= peaks[0] <= 1.5 * peaks[1], peaks

def exponents():
    found = scaling.check(deep, x, y, widths=[8, 16, 32], seeds=2, optimizer=optax.sgd(0.01))
    return [exponent.value for exponent in found.details.exponents.values()]
everywhere = exponents()
with jax.default_device(jax.devices()[0]):
    np.testing.assert_allclose(everywhere, exponents(), atol=1e-4)
""")
