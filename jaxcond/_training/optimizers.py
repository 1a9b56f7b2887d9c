"""Users' optimizers, and ours."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Float, PyTree

from .._errors import InputError

# An optax transformation, or a module with its `init` and `update`.
Optimizer = Any


@final
class PlainDescent(eqx.Module):
    """`optax.sgd` with its rate as data, so that another rate needs no new compilation."""

    learning_rate: Float[np.ndarray, ""]

    def __init__(self, learning_rate: float):
        self.learning_rate = np.asarray(learning_rate, np.float64)

    def init(self, parameters: PyTree) -> tuple[()]:
        return ()

    def update(
        self, gradient: PyTree, state: tuple[()], parameters: PyTree = None, **extra: Any
    ) -> tuple[PyTree, tuple[()]]:
        rate = jnp.asarray(self.learning_rate)
        return jax.tree.map(lambda leaf: -rate.astype(leaf.dtype) * leaf, gradient), state


def checked_optimizer(optimizer: Optimizer) -> Optimizer:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise InputError(
            f"`optimizer` must be an optax optimizer, such as `optax.sgd(0.01)`, not {optimizer!r}."
        )
    return optimizer


@contextlib.contextmanager
def blaming_optimizer() -> Iterator[None]:
    """Around an optimizer's own code, whose errors do not say what it lacks."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise InputError(
            f"`optimizer` cannot train this model ({type(error).__name__}: {cause}). It gets the "
            "model's parameters, their gradient, and the keywords `value`, `grad` and `value_fn`. "
            "One that needs more, as `optax.lookahead` needs a second copy of the parameters, "
            "cannot be used."
        ) from error


def accepting_extras(optimizer: Optimizer) -> Optimizer:
    is_optax = isinstance(optimizer, optax.GradientTransformation)
    return optax.with_extra_args_support(optimizer) if is_optax else optimizer


class AutomaticRate(NamedTuple):
    """An optimizer as a function of its learning rate, which is then chosen from the kernel."""

    make: Callable[[float], Optimizer]


def with_rate(optimizer: Optimizer | None, rate: float) -> Optimizer:
    """A user's optimizer stays as it is. Without one, it is plain descent at this rate."""
    if isinstance(optimizer, AutomaticRate):
        return optimizer.make(rate)
    return PlainDescent(rate) if optimizer is None else checked_optimizer(optimizer)


def is_from_optax(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("optax")


def at_width(optimizer: Any, width: int) -> Optimizer | None:
    """In a grid, `optimizer` may be a function of the width."""
    if not callable(optimizer) or hasattr(optimizer, "init"):
        return optimizer
    if is_from_optax(optimizer):
        # `optax.adam` itself would take the width for its rate.
        return checked_optimizer(optimizer)
    with blaming_optimizer():
        made = optimizer(width)
    return checked_optimizer(made)
