"""The L2 penalty: `penalty`/2 times the squared weights, against the log-likelihood of all rows."""

from typing import Any

import numpy as np
from jaxtyping import Float

from .machine import AbstractMachine


def pull(model: AbstractMachine, vector: Any, decay: float) -> Float[np.ndarray, " parameters"]:
    """The penalty's gradient for one row, where `decay` is `penalty` over the number of rows."""
    return decay * np.pad(np.asarray(vector)[: -model.units], (0, model.units))
