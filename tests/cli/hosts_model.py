"""A model for a job. With `FATE` at "kill 3" or "raise 3", it dies once three runs are stored."""

import os
import signal
from pathlib import Path

import jax.numpy as jnp

import jaxcond

# JAX cannot join a job once this exists.
MADE_ON_IMPORT = jnp.ones(2)


def make(width, key):
    fate, _, runs = os.environ["FATE"].partition(" ")
    if fate and len(list(Path("runs").glob("run-*"))) >= int(runs):
        if fate == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise RuntimeError("The disk is on fire.")
    return jaxcond.nn.MLP(6, 1, width=width, depth=1, key=key)
