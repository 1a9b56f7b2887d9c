"""Reading a model as a list of infinite-width rules."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
from jaxtyping import PyTree

from .._errors import InputError
from ..nn import MLP, Activation, Dense
from ._activations import CLOSED_FORMS
from ._kinks import find_kinks
from ._quadrature import NumericalRule
from ._rules import AbstractRule, DenseRule


class _Signal(NamedTuple):
    """What flows between two layers: its shape, and whether it is Gaussian at infinite width."""

    shape: tuple[int, ...]
    gaussian: bool


def _dense(layer: Dense, trained: Dense, signal: _Signal) -> tuple[list[AbstractRule], _Signal]:
    if layer.weight.ndim != 2:
        raise InputError("holds a stack of weight matrices; use `jax.vmap` over the models")
    if signal.shape != (layer.in_size,):
        raise InputError(f"takes examples of shape ({layer.in_size},), but gets {signal.shape}")
    scaling = layer.scaling
    weight_rate = scaling.weight_gain**2 * layer.in_size
    bias_rate = 0.0 if layer.bias is None else scaling.bias_gain**2
    rule = DenseRule(
        weight_variance=weight_rate * scaling.weight_deviation**2,
        bias_variance=bias_rate * scaling.bias_deviation**2,
        weight_rate=0.0 if trained.weight is None else weight_rate,
        bias_rate=0.0 if trained.bias is None else bias_rate,
    )
    return [rule], _Signal((layer.out_size,), gaussian=True)


def _activation(layer: Activation, _: Any, signal: _Signal) -> tuple[list[AbstractRule], _Signal]:
    if layer.name == "identity":
        return [], signal
    if not signal.gaussian:
        raise InputError("needs a Gaussian input, so it must come after a Dense layer")
    rule = CLOSED_FORMS.get(layer.name) or NumericalRule(layer.function, find_kinks(layer.function))
    return [rule], signal._replace(gaussian=False)


# By exact type: a subclass may compute something else. A reader's `InputError` completes "it …".
_READERS: dict[type, Callable[[Any, Any, _Signal], tuple[list[AbstractRule], _Signal]]] = {
    Dense: _dense,
    Activation: _activation,
}
_CHAINS = (MLP, eqx.nn.Sequential)


def _layers(model: Any, trained: Any, path: str) -> Iterator[tuple[Any, Any, str]]:
    if type(model) not in _CHAINS:
        yield model, trained, path
        return
    for index, (layer, part) in enumerate(zip(model.layers, trained.layers, strict=True)):
        yield from _layers(layer, part, f"{path}.layers[{index}]")


def read_rules(model: PyTree, trained: PyTree, shape: tuple[int, ...]) -> list[AbstractRule]:
    """The rules for examples of `shape`. `trained` is the model with `None` at frozen leaves."""
    rules: list[AbstractRule] = []
    signal = _Signal(shape, gaussian=False)
    owners: dict[int, str] = {}
    for layer, part, path in _layers(model, trained, "model"):
        kind = type(layer)
        try:
            if kind not in _READERS:
                raise InputError(
                    "is none of jaxcond.nn's MLP, Dense and Activation, nor a Sequential of them; "
                    "`ntk.empirical` takes any model"
                )
            if hasattr(layer, "weight") and owners.setdefault(id(layer.weight), path) != path:
                raise InputError(f"shares its weights with `{owners[id(layer.weight)]}`")
            new_rules, signal = _READERS[kind](layer, part, signal)
        except InputError as error:
            name = f"{kind.__module__.partition('.')[0]}'s {kind.__name__}"
            raise InputError(
                f"There is no infinite-width rule for `{path}` ({name}): it {error}."
            ) from error
        rules += new_rules
    if not rules:
        raise InputError("There is no infinite-width rule for a model without a Dense layer.")
    return rules
