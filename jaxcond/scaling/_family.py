"""What a `make_model` must be for its widths to be compared."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import equinox as eqx
import jax
from jaxtyping import PyTree

from .._errors import InputError
from .._input.validation import one_of, sorted_counts
from .._network.network import Network
from .._training.networks import Networks

Limit = Literal["feature_learning", "kernel"]
LIMITS: tuple[Limit, ...] = ("feature_learning", "kernel")
# For each parameter's path, its shape.
Shapes = dict[str, tuple[int, ...]]


def checked_limit(name: str, limit: str) -> Limit:
    return LIMITS[LIMITS.index(one_of(name, limit, LIMITS))]  # pyright: ignore[reportArgumentType]


def checked_widths(widths: Iterable[int]) -> list[int]:
    widths = sorted_counts("widths", widths)
    if len(widths) < 3:
        raise InputError(
            f"`widths` needs at least three different widths to show a trend, not {widths}. "
            "Try 64, 128, 256 and 512."
        )
    return widths


def shapes_of(network: Network) -> Shapes:
    """In the order of the parameters' numbers."""
    leaves = jax.tree.leaves_with_path(network.parameters)
    return {jax.tree_util.keystr(path).removeprefix("."): leaf.shape for path, leaf in leaves}


def require_one_family(shapes: Mapping[int, Shapes]) -> None:
    """`shapes` are by width. Static fields may differ, so models are compared path by path."""
    (first_width, first), *others = sorted(shapes.items())
    for width, other in others:
        if odd := sorted(first.keys() ^ other.keys()):
            has, lacks = (first_width, width) if odd[0] in first else (width, first_width)
            raise InputError(
                f"The parameters' paths change with the width: `make_model` gives `{odd[0]}` at "
                f"width {has} and not at {lacks}. Keep the layers, and change only their sizes."
            )
        if other == first:
            raise InputError(
                f"No parameter's shape changes between widths {first_width} and {width}. "
                "`make_model(width, key)` must use `width` for its hidden layers."
            )


def require_family(networks: Networks, widths: Sequence[int]) -> None:
    """Before any network is trained, and without building one if `make_model` can be traced."""

    def parameters(model: PyTree) -> PyTree:
        return Network.of(model, networks.options.trainable, None).parameters

    def shapes(width: int) -> Shapes:
        if (abstract := networks.require_room(width)) is None:
            found = parameters(networks.make_model(width, networks.key))
        else:
            found = eqx.filter_eval_shape(parameters, abstract)
        return shapes_of(Network(found, None, None))

    require_one_family({width: shapes(width) for width in sorted(widths, reverse=True)})
