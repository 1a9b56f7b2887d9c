"""The optimizer and the loss that a command's options name."""

from typing import Any, NamedTuple

import optax
from jaxtyping import Array

from .._errors import InputError
from .._input.validation import one_of
from .._network.objective import Loss
from .._training.optimizers import AutomaticRate, PlainDescent

_MOMENTUM = 0.9
# Adam moves every weight by about its rate, so that the outputs move as the rate times the width.
_ADAM_RATE_TIMES_WIDTH = 0.3
# Rates that suit a narrow network. Those of descent are for a loss that is a mean.
_FIXED_RATES = {"sgd": 0.03, "momentum": 0.01, "adam": 1e-3, "adamw": 1e-3, "lion": 3e-4}


def named_optimizer(name: str, rate: float | None) -> Any:
    """Without a `rate`, the sweep chooses one for each width."""
    name = one_of("--optimizer", name.lower(), ("sgd", "momentum", "adam", "adamw"))
    if name == "sgd":
        return rate and PlainDescent(rate)
    if name == "momentum":
        return (
            optax.sgd(rate, _MOMENTUM) if rate else AutomaticRate(lambda r: optax.sgd(r, _MOMENTUM))
        )
    adam = getattr(optax, name)
    return adam(rate) if rate else lambda width: adam(_ADAM_RATE_TIMES_WIDTH / width)


class FixedOptimizer(NamedTuple):
    """A function of optax and its arguments, which are the same at every width."""

    function: str
    arguments: dict[str, float]

    @staticmethod
    def named(name: str, rate: float | None, summed_examples: int) -> "FixedOptimizer":
        """`summed_examples` is how many the loss adds up, or 1 if it takes their mean."""
        name = one_of("--optimizer", name.lower(), tuple(_FIXED_RATES))
        is_descent = name in ("sgd", "momentum")
        if rate is None:
            rate = float(f"{_FIXED_RATES[name] / (summed_examples if is_descent else 1):.1g}")
        momentum = {"momentum": _MOMENTUM} if name == "momentum" else {}
        return FixedOptimizer("sgd" if is_descent else name, {"learning_rate": rate, **momentum})

    def build(self) -> optax.GradientTransformation:
        return getattr(optax, self.function)(**self.arguments)

    def source(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.arguments.items())
        return f"optax.{self.function}({arguments})"


def named_loss(name: str, has_classes: bool) -> Loss | None:
    if one_of("--loss", name.lower().replace("_", "-"), ("squared", "cross-entropy")) == "squared":
        return None
    if not has_classes:
        raise InputError("--loss cross-entropy needs a target of class labels (--classes).")
    return _cross_entropy


def _cross_entropy(logits: Array, one_hot: Array) -> Any:
    return optax.softmax_cross_entropy(logits, one_hot).mean()
