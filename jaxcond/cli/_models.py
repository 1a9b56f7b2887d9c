"""The function that makes a model of a given width, and a sentence that describes it."""

import keyword
import pkgutil
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .. import nn
from .._errors import InputError
from .._network.task import TaskOptions
from .._training.networks import Networks

Maker = tuple[Callable[..., Any], str]

_STOCK_DEPTH = 3


def built_in_mlp(
    x: np.ndarray,
    y: np.ndarray,
    by_depth: bool,
    depth: int = 2,
    activation: str = "relu",
    parameterization: str = "ntk",
) -> Maker:
    options = {"activation": activation.lower(), "parameterization": parameterization.lower()}

    def make_model(width: int, depth: int, key: Any) -> nn.MLP:
        return nn.MLP(x.shape[1], y.shape[1], width, depth, key=key, **options)  # pyright: ignore[reportArgumentType]

    maker = make_model if by_depth else lambda width, key: make_model(width, depth, key)
    layers = "varying" if by_depth else depth
    return maker, (
        f"The model is an MLP ({activation}, depth {layers}) in the {parameterization} "
        f"parameterization: {x.shape[1]} in, {y.shape[1]} out."
    )


def stock_mlp(x: np.ndarray, y: np.ndarray) -> tuple[Maker, list[str]]:
    """Equinox's own MLP, which is not scaled for width, and the lines that define it."""
    inputs, outputs = x.shape[1], y.shape[1]

    def make_model(width: int, key: Any) -> eqx.nn.MLP:
        return eqx.nn.MLP(inputs, outputs, width, _STOCK_DEPTH, key=key)

    call = f"eqx.nn.MLP({inputs}, {outputs}, width, {_STOCK_DEPTH}, key=key)"
    lines = ["import equinox as eqx", f"make_model = lambda width, key: {call}"]
    return (make_model, f"The model is {call}. Give your own with --model."), lines


def one_model(make_model: Callable[..., Any], width: int, by_depth: bool) -> Any:
    """A model to look at, unless it would not fit."""

    def make(width: int, key: Any) -> Any:
        return make_model(width, 1, key) if by_depth else make_model(width, key)

    key = jax.random.key(0)
    Networks(make, None, None, TaskOptions(), key).require_room(width)
    return make(width, key)


def import_maker(name: str, by_depth: bool) -> Maker:
    """`name` is `module:function`, or `path/to/file.py:function`."""
    source, _, attribute = name.rpartition(":")
    if not source or not attribute:
        raise InputError(f"--model must look like module:function, not {name!r}.")
    is_file = source.endswith(".py")
    sys.path.insert(0, str(Path(source).resolve().parent if is_file else Path.cwd()))
    try:
        function = runpy.run_path(source)[attribute] if is_file else pkgutil.resolve_name(name)
    except Exception as error:
        raise InputError(f"Cannot load --model {name}: {type(error).__name__}: {error}") from error

    signature = "(width, depth, key)" if by_depth else "(width, key)"

    def make_model(width: int, *others: Any) -> Any:
        try:
            return function(width, *others)
        except jax.errors.JAXTypeError:
            # A sweep first asks for shapes alone, and copes with a function that cannot tell.
            raise
        except Exception as error:
            raise InputError(
                f"--model {name} must be a function of {signature}, but at width {width} it "
                f"raised {type(error).__name__}: {error}"
            ) from error

    return make_model, f"The model comes from {name}."


def lines_that_import(name: str) -> list[str]:
    """Code that gives the name `make_model` to what `import_maker` loads."""
    source, _, attribute = name.rpartition(":")
    path, is_file = Path(source), source.endswith(".py")
    module = path.stem if is_file else source
    if is_file and (
        path.resolve().parent != Path.cwd()
        or not module.isidentifier()
        or keyword.iskeyword(module)
    ):
        return [
            "import runpy, sys",
            f"sys.path.insert(0, {str(path.resolve().parent)!r})",
            f"make_model = runpy.run_path({str(path.resolve())!r})[{attribute!r}]",
        ]
    if "." in attribute:
        return [f"import {module}", f"make_model = {module}.{attribute}"]
    renamed = "" if attribute == "make_model" else " as make_model"
    return [f"from {module} import {attribute}{renamed}"]
