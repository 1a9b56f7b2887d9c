"""Reading a model as infinite-width rules, and refusing an order for which they are not valid."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from .. import nn
from .._errors import InputError
from .._precision import is_floating
from .._validation import one_of
from ._activations import CLOSED_FORMS
from ._chain import ResidualRule
from ._conv_rule import ConvRule, Window
from ._functions import only_reshapes, require_elementwise
from ._initial_law import STOCK_CONVS, law_of
from ._kinks import find_kinks
from ._positions import Segment
from ._quadrature import NumericalRule
from ._registry import REGISTERED, KernelMap, Registered, UserRule
from ._rules import AbstractRule, DenseRule, LayerNormRule


class Architecture(NamedTuple):
    """The rules of the layers with positions, if any, and of those after them.

    `caveat` says why their kernel is not the limit of one network's kernel for each output.
    """

    segments: list[Segment]
    head: list[AbstractRule]
    caveat: str | None


class _Signal(NamedTuple):
    """What flows between two layers."""

    shape: tuple[int, ...]
    gaussian: bool = False
    # It has passed through weights, so its channels can be made many.
    wide: bool = False
    # It has passed through weights since the residual block began.
    fresh: bool = False
    # Positions that were flattened into the channels, and differ in variance.
    mixed: bool = False
    # The last layer that was not linear, unless weights followed it.
    bent_by: str | None = None


class _Merge(NamedTuple):
    """Pooling over a window, or flattening if there is none."""

    window: tuple[int, ...] | None


class _Refusal(InputError):
    """A message that already names its layer."""


_Read = tuple[list[AbstractRule | _Merge], _Signal]
_PAD_MODES = {"ZEROS": "constant", "CIRCULAR": "wrap", "REFLECT": "reflect", "REPLICATE": "edge"}


def _weighted(shape: tuple[int, ...]) -> _Signal:
    return _Signal(shape, gaussian=True, wide=True, fresh=True)


def _require_gaussian(signal: _Signal) -> None:
    if signal.mixed:
        raise InputError("needs units of one variance, so it must come before the flattening")
    if not signal.gaussian:
        raise InputError("needs a Gaussian input, so it must come after a Dense or Conv layer")


def _dense_rule(layer: Any, trained: Any, axes: int) -> DenseRule:
    if layer.weight.ndim != axes:
        raise InputError("holds a stack of weights; use `jax.vmap` over the models")
    if not is_floating(layer.weight):
        raise InputError(f"has weights of dtype {layer.weight.dtype}")
    scaling = law_of(layer)
    weight_rate = scaling.weight_gain**2 * math.prod(layer.weight.shape[1:])
    bias_rate = 0.0 if layer.bias is None else scaling.bias_gain**2
    return DenseRule(
        weight_variance=weight_rate * scaling.weight_deviation**2,
        bias_variance=bias_rate * scaling.bias_deviation**2,
        weight_rate=0.0 if trained.weight is None else weight_rate,
        bias_rate=0.0 if trained.bias is None else bias_rate,
    )


def _dense(layer: nn.Dense | eqx.nn.Linear, trained: Any, signal: _Signal) -> _Read:
    rule = _dense_rule(layer, trained, 2)
    sizes = layer.weight.shape
    if isinstance(layer, eqx.nn.Linear):
        sizes = layer.out_features, layer.in_features
    gives, takes = (() if size == "scalar" else (size,) for size in sizes)
    if signal.shape != takes:
        remedy = "; put `Flatten` or `GlobalAvgPool` before it" if len(signal.shape) > 1 else ""
        raise InputError(f"takes examples of shape {takes}, but gets {signal.shape}{remedy}")
    return [rule], _weighted(gives)


def _conv(layer: nn.Conv | eqx.nn.Conv, trained: Any, signal: _Signal) -> _Read:
    sizes, lengths = layer.kernel_size, signal.shape[1:]
    rule = _dense_rule(layer, trained, 2 + len(sizes))
    if isinstance(layer, nn.Conv):
        dilations = (1,) * len(sizes)
        padding = "VALID" if layer.padding == "valid" else "SAME"
        mode = "wrap" if layer.padding == "circular" else "constant"
    elif layer.groups != 1:
        raise InputError("has `groups` above 1")
    else:
        dilations, padding, mode = layer.dilation, layer.padding, _PAD_MODES[layer.padding_mode]
    if len(lengths) != len(sizes) or signal.shape[0] != layer.in_channels:
        raise InputError(
            f"takes {layer.in_channels} channels first and then {len(sizes)} spatial axes, "
            f"but gets {signal.shape}"
        )
    if isinstance(padding, str):
        reaches = [step * (size - 1) + 1 for size, step in zip(sizes, dilations, strict=True)]
        padding = jax.lax.padtype_to_pads(lengths, reaches, layer.stride, padding)
    pads = [(int(before), int(after)) for before, after in padding]
    if min(map(min, pads)) < 0:
        raise InputError("has negative padding")
    axes = zip(lengths, sizes, layer.stride, dilations, pads, strict=True)
    windows = tuple(Window(*axis, mode) for axis in axes)
    outputs = [window.outputs for window in windows]
    if min(outputs) < 1:
        raise InputError(f"has a window {sizes} that does not fit into {lengths} positions")
    return [ConvRule(rule, windows)], _weighted((layer.out_channels, *outputs))


def _activation(layer: nn.Activation, _: Any, signal: _Signal) -> _Read:
    if layer.name == "identity":
        return [], signal
    rule = CLOSED_FORMS.get(layer.name)
    if rule is None:
        if any(map(eqx.is_array, jax.tree.leaves(layer.function))):
            raise InputError("is an activation that holds arrays")
        if (shape := only_reshapes(layer.function, signal.shape)) == signal.shape:
            return [], signal
        if shape is not None and len(shape) == 1:
            return _flatten(None, None, signal)
        rule = NumericalRule(layer.function, find_kinks(layer.function))
        require_elementwise(layer.function, signal.shape)
    _require_gaussian(signal)
    return [rule], signal._replace(gaussian=False, bent_by="an activation")


def _lambda(layer: eqx.nn.Lambda, _: Any, signal: _Signal) -> _Read:
    function: Any = layer.fn
    activation = function if isinstance(function, nn.Activation) else nn.Activation(function)
    return _activation(activation, None, signal)


def _layer_norm(_layer: Any, _: Any, signal: _Signal) -> _Read:
    _require_gaussian(signal)
    if math.prod(signal.shape[:1]) == 1:
        raise InputError("gets one channel, which it always turns into 0")
    return [LayerNormRule()], signal._replace(bent_by="a LayerNorm")


def _avg_pool(layer: nn.AvgPool, _: Any, signal: _Signal) -> _Read:
    lengths = signal.shape[1:]
    outputs = [length // size for length, size in zip(lengths, layer.size, strict=False)]
    if len(lengths) != len(layer.size) or min(outputs) < 1:
        raise InputError(f"has a window {layer.size} that does not fit into {lengths} positions")
    return [_Merge(layer.size)], signal._replace(shape=(signal.shape[0], *outputs))


def _global_pool(_layer: Any, _: Any, signal: _Signal) -> _Read:
    if len(signal.shape) < 2:
        return [], signal
    return [_Merge(signal.shape[1:]), _Merge(None)], signal._replace(shape=signal.shape[:1])


def _flatten(_layer: Any, _: Any, signal: _Signal) -> _Read:
    flat = signal._replace(shape=(math.prod(signal.shape),))
    if len(signal.shape) < 2:
        return [], flat
    return [_Merge(None)], flat._replace(mixed=signal.wide and math.prod(signal.shape[1:]) > 1)


def _residual(block: Callable[[_Signal], _Read], signal: _Signal) -> _Read:
    if not signal.wide:
        raise InputError("adds to the input, which cannot be wide; put Dense or Conv before it")
    steps, result = block(signal._replace(fresh=False))
    rules = [step for step in steps if isinstance(step, AbstractRule)]
    if result.shape != signal.shape:
        raise InputError(f"has a block that turns shape {signal.shape} into {result.shape}")
    if len(rules) != len(steps):
        raise InputError("has a block that pools or flattens")
    # Weights make the two independent, and then one mean of 0 makes them uncorrelated.
    if not (result.fresh and (result.gaussian or signal.gaussian)):
        raise InputError("adds two correlated signals; end its block with a Dense or Conv layer")
    return [ResidualRule(rules)], signal._replace(
        gaussian=signal.gaussian and result.gaussian, bent_by=signal.bent_by or result.bent_by
    )


def _registered(layer: Any, trained: Any, signal: _Signal) -> _Read:
    kernel_map, kind = REGISTERED[type(layer)]
    if kind == "nonlinear" or signal.mixed and kind != "weights":
        _require_gaussian(signal)
    parameters = [sum(map(is_floating, jax.tree.leaves(tree))) for tree in (layer, trained)]
    if parameters[0] != parameters[1]:
        raise InputError("has frozen parameters, which a registered rule cannot know of")
    shape = eqx.filter_eval_shape(layer, jax.ShapeDtypeStruct(signal.shape, jnp.float32)).shape
    if shape[1:] != signal.shape[1:]:
        raise InputError(f"turns shape {signal.shape} into {shape}, and must keep the positions")
    signal = signal._replace(shape=shape)
    after = {
        "linear": signal,
        "nonlinear": signal._replace(gaussian=False, bent_by="an activation"),
        "weights": _weighted(shape),
    }
    return [UserRule(*eqx.partition(layer, eqx.is_array), kernel_map)], after[kind]


# By exact type: a subclass may compute something else. A reader's `InputError` completes "it …".
_READERS: dict[type, Callable[[Any, Any, _Signal], _Read]] = {
    nn.Dense: _dense,
    nn.Conv: _conv,
    nn.Activation: _activation,
    nn.LayerNorm: _layer_norm,
    nn.AvgPool: _avg_pool,
    nn.GlobalAvgPool: _global_pool,
    nn.Flatten: _flatten,
    eqx.nn.Linear: _dense,
    eqx.nn.Lambda: _lambda,
    eqx.nn.Identity: lambda _layer, _, signal: ([], signal),
    **dict.fromkeys(STOCK_CONVS, _conv),
}
_CHAINS = (nn.MLP, eqx.nn.Sequential)


def register_rule(layer_type: type, rule: KernelMap, *, kind: str = "nonlinear") -> None:
    """Teach `analytic` a layer of your own, which treats each position alone and alike.

    `rule(layer, k11, k12, k22, ntk)` gets the two examples' variances, their covariance and their
    tangent kernel before the layer, as arrays of one shape. It returns `(k12, ntk)` after the
    layer, entry by entry. `kind` decides which orders of layers are valid: a `"nonlinear"` layer
    needs a Gaussian input, a `"linear"` one only rescales its input, and `"weights"` mixes the
    channels with its own random weights of mean 0, which makes its output Gaussian.
    """
    built_in = (*_READERS, *_CHAINS, nn.Residual, eqx.nn.MLP)
    if not isinstance(layer_type, type) or layer_type in built_in:
        raise InputError(f"`layer_type` must be a class with no built-in rule, not {layer_type!r}.")
    if not callable(rule):
        raise InputError(f"`rule` must be a function of (layer, k11, k12, k22, ntk), not {rule!r}.")
    REGISTERED[layer_type] = Registered(
        rule, one_of("kind", kind, ("nonlinear", "linear", "weights"))
    )


def _layers(model: Any, trained: Any, path: str) -> Iterator[tuple[Any, Any, str]]:
    if type(model) in _CHAINS:
        for index, (layer, part) in enumerate(zip(model.layers, trained.layers, strict=True)):
            yield from _layers(layer, part, f"{path}.layers[{index}]")
    elif type(model) is eqx.nn.MLP:
        yield from _stock_layers(model, trained, path)
    else:
        yield model, trained, path


def _stock_layers(model: Any, trained: Any, path: str) -> Iterator[tuple[Any, Any, str]]:
    for index, pair in enumerate(zip(model.layers, trained.layers, strict=True)):
        pairs = [pair]
        if model.scan and index == 1:
            pairs = [jax.tree.map(lambda a, n=n: a[n], pair) for n in range(model.depth - 1)]
        for layer, part in pairs:
            if index:
                yield eqx.nn.Lambda(model.activation), None, f"{path}.activation"
            yield layer, part, f"{path}.layers[{index}]"
    # Without hidden layers, equinox does not apply it.
    if model.depth:
        yield eqx.nn.Lambda(model.final_activation), None, f"{path}.final_activation"


def _read(model: Any, trained: Any, root: str, owners: dict[int, Any], signal: _Signal) -> _Read:
    steps = []
    for layer, part, path in _layers(model, trained, root):
        kind = type(layer)
        try:
            for weight in filter(eqx.is_array, [getattr(layer, "weight", None)]):
                # Holding the weight keeps its id from being used again.
                if (owner := owners.setdefault(id(weight), (path, weight))[0]) != path:
                    raise InputError(f"shares its weights with `{owner}`")
            if kind is nn.Residual:
                block = functools.partial(_read, layer.block, part.block, f"{path}.block", owners)
                new_steps, signal = _residual(block, signal)
            elif kind in _READERS or kind in REGISTERED:
                new_steps, signal = _READERS.get(kind, _registered)(layer, part, signal)
            else:
                raise InputError(
                    "is no layer of jaxcond.nn, nor equinox's MLP, Sequential, Linear, Conv or "
                    "Lambda; `ntk.register_rule` adds a rule, and `ntk.empirical` takes any model"
                )
        except _Refusal:
            raise
        except InputError as error:
            name = f"{kind.__module__.partition('.')[0]}'s {kind.__name__}"
            raise _Refusal(
                f"There is no infinite-width rule for `{path}` ({name}): it {error}."
            ) from error
        steps += new_steps
    return steps, signal


def read_architecture(model: PyTree, trained: PyTree, shape: tuple[int, ...]) -> Architecture:
    """The rules for examples of `shape`. `trained` is the model with `None` at frozen leaves."""
    steps, signal = _read(model, trained, "model", {}, _Signal(shape))
    if not signal.wide:
        raise InputError(
            "There is no infinite-width rule for a model without Dense or Conv layers."
        )
    segments, rules = [], []
    for step in [*steps, *[_Merge(None)] * (len(signal.shape) > 1)]:
        if isinstance(step, AbstractRule):
            rules.append(step)
        elif step.window or rules or segments:
            segments.append(Segment(rules, step.window))
            rules = []
    caveat = None
    if signal.bent_by:
        caveat = f"It ends in {signal.bent_by}, so one network's kernel stays random at any width."
    elif signal.mixed or math.prod(signal.shape[1:]) > 1:
        caveat = "Its output still has spatial axes, and each position has a kernel of its own."
    return Architecture(segments, rules, caveat)
