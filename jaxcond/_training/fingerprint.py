"""A digest of everything that decides a run: its arrays, and the program of one training step."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import PyTree

from .._jaxpr.walks import parameters_of
from .._network.task import Task
from .loop import Rule, take_step
from .optimizers import Optimizer, blaming_optimizer, with_rate
from .supervised import SupervisedRule


def fingerprint(task: Task, optimizer: Optimizer | None, extra: Any = None) -> str | None:
    """Equal fingerprints mean equal runs. `None` if the run calls Python code, which is not seen.

    Another version of JAX, another device or a rewrite may change it while the run stays the same.
    `extra` holds any other arrays on which the result depends.
    """
    arguments = SupervisedRule(task), with_rate(optimizer, 1.0), task.network.parameters
    traced = eqx.filter_make_jaxpr(_first_step)(*arguments, np.zeros((), np.int32))[0]
    text = re.sub(r"\b0x[0-9a-f]+", "", str(traced))
    if re.search(r"\b(pure|io)_callback\b", text):
        return None
    digest = hashlib.sha256(text.encode())
    for leaf in filter(
        eqx.is_array, jax.tree.leaves((arguments, list(_constants(traced)), extra, task.y_test))
    ):
        is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(leaf) if is_key else leaf).tobytes())
    return digest.hexdigest()


# Equinox's own `jit`, since its traces are what the stored fingerprints digest.
@eqx.filter_jit
def _first_step(rule: Rule, optimizer: Optimizer, parameters: PyTree, number: Any) -> PyTree:
    with blaming_optimizer():
        state = jax.tree.map(jnp.asarray, optimizer.init(parameters))
    step = rule(parameters, None, number)
    return take_step(optimizer, step, parameters, state), step.record


def _constants(item: Any) -> Iterator[Any]:
    """The values inside a traced program, which its text leaves out or rounds."""
    if isinstance(item, core.ClosedJaxpr):
        yield from (
            each if isinstance(each, jax.Array) else np.asarray(each) for each in item.consts
        )
        item = item.jaxpr
    if isinstance(item, core.Jaxpr):
        atoms = [*item.outvars, *(atom for equation in item.eqns for atom in equation.invars)]
        yield from (np.asarray(atom.val) for atom in atoms if isinstance(atom, core.Literal))
        item = [list(parameters_of(equation).values()) for equation in item.eqns]
    if isinstance(item, list | tuple):
        for each in item:
            yield from _constants(each)
