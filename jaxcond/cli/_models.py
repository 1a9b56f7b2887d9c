"""The function that makes a model of a given width, and a sentence that describes it."""

import pkgutil
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from .. import nn
from .._errors import InputError
from .._network.task import TaskOptions
from .._training.networks import Networks

Maker = tuple[Callable[..., Any], str]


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
        f"The model is an MLP with {x.shape[1]} inputs, {layers} hidden {activation} layer(s) and "
        f"{y.shape[1]} output(s), in the {parameterization} parameterization."
    )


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
