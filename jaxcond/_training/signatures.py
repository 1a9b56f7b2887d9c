"""Probes of a sweep's model, loss and optimizer, which name the one that has plainly changed."""

import hashlib
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree

from .._device.precision import float64_scope
from .._jaxpr.compiling import jit
from .._network.inputs import is_structured
from .._network.start import Start
from .._network.task import Task
from .loop import Step, descent_step
from .networks import Networks
from .optimizers import Optimizer, with_rate
from .train import follow

_SAMPLE = 32
# Each part's allowance for the rounding of another device, as a share of its largest entry.
_ALLOWANCES = {"loss": 1e-6, "optimizer": 1e-6, "outputs": 1e-4, "kernel": 1e-4}


def _digest(array: Any) -> str | None:
    """Equal numbers have one digest, whatever their dtype."""
    if array is None:
        return None
    if is_structured(array):
        return " ".join(str(_digest(leaf)) for leaf in jax.tree.leaves(array))
    if isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    values = np.ascontiguousarray(array, np.float64)
    return hashlib.sha256(repr(values.shape).encode() + (values + 0.0).tobytes()).hexdigest()


def sample_of(values: Any) -> list[float]:
    flat = np.ravel(values)
    return flat[np.linspace(0, len(flat) - 1, min(len(flat), _SAMPLE)).astype(int)].tolist()


def probe_settings(
    networks: Networks, task: Task, start: Start, optimizer: Optimizer | None, steps: int
) -> dict[str, Any]:
    return {
        "x": _digest(networks.x),
        "y": _digest(np.ravel(networks.y)),
        "x_test": _digest(networks.options.x_test),
        "y_test": _digest(networks.options.y_test),
        "key": np.asarray(jax.random.key_data(networks.key)).tolist(),
        "steps": steps,
        "batch_size": task.objective.batch_size,
        "loss": _probe_loss(start),
        "optimizer": _probe_optimizer(optimizer, task, steps),
    }


def probe_model(task: Task, start: Start) -> dict[str, Any]:
    leaves = jax.tree.leaves(task.network.parameters)
    types = [f"{leaf.dtype}{list(leaf.shape)}" for leaf in leaves]
    return {"parameters": types, "outputs": sample_of(start.f0)}


def _probe_loss(start: Start) -> list[list[float]]:
    noise = np.random.default_rng(0).normal(size=start.f0.shape)
    with float64_scope():
        slope = jit(jax.grad(start.objective.loss))
        return [sample_of(slope(size * noise, start.objective.y)) for size in (0.1, 3.0, 100.0)]


@final
class _Exercise(eqx.Module):
    """No gradient at first, which shows weight decay, and then all sizes, which show clipping."""

    def __call__(self, parameters: PyTree, previous: Array, step: Int[Array, ""]) -> Step:
        size = jnp.where(step < 2, 0, 10.0 ** (step % 7 - 3))

        def loss(parameters: PyTree) -> tuple[Array, None]:
            return size * _flat(parameters).sum(), None

        now = _flat(parameters)
        return descent_step(loss, parameters)._replace(record=now - previous, state=now)


def _flat(tree: PyTree) -> Array:
    return jnp.concatenate(jax.tree.leaves(tree), axis=None)


def _probe_optimizer(
    optimizer: Optimizer | None, task: Task, steps: int
) -> list[list[float]] | None:
    """Its updates over a run as long as the real one, on a tiny model of the same structure."""
    if optimizer is None:
        return None
    tiny = jax.tree.map(lambda leaf: np.ones((1,) * leaf.ndim), task.network.parameters)
    with float64_scope():
        recorder = follow(
            _Exercise(), tiny, with_rate(optimizer, 1.0), max(steps, 9), state=_flat(tiny)
        )[1]
    return [sample_of(row) for row in recorder.stored()[1]]


def first_difference(stored: dict[str, Any], current: dict[str, Any]) -> str | None:
    """The name of a part that differs."""
    return next(
        (name for name in current if not _agree(name, stored.get(name), current[name])), None
    )


def _agree(name: str, stored: Any, current: Any) -> bool:
    if name not in _ALLOWANCES or stored is None or current is None:
        return stored == current
    stored, current = (
        np.nan_to_num(np.atleast_2d(np.array(part, float)), nan=1, posinf=2, neginf=3)
        for part in (stored, current)
    )
    allowed = _ALLOWANCES[name] * np.abs(stored).max(axis=1, keepdims=True)
    return stored.shape == current.shape and bool(np.all(np.abs(stored - current) <= allowed))
