"""The tangent kernel, split by the layer that holds the parameters."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree

from ..._device.precision import full_products
from ..._jaxpr.compiling import filter_jit
from ..._network.network import Network
from ..._network.parameters import is_nnx
from .contraction import contract
from .position_sums import PositionFactor
from .structure import Factor, Factors, Structure

_FACTOR_BYTES = 500_000_000


def layer_kernels(network: Network, x: ArrayLike) -> dict[str, Float[Array, "n n"]]:
    """Each layer's share of the `outputs="mean"` kernel, in the model's order.

    The kernels are those of as many of the first examples as fit in about 500 MB, and at least one.
    """
    # Outside `jit`, which would sort the names.
    return dict(zip(layers_of(network.parameters), _kernels(network, x), strict=True))


def layers_of(parameters: PyTree) -> dict[str, list[int]]:
    """The positions of the leaves under each parent. A top-level leaf is a layer by itself."""
    layers: dict[str, list[int]] = {}
    # A flax variable wraps its array, and is a parameter, not a layer.
    nodes = jax.tree.leaves_with_path(parameters, is_leaf=lambda node: is_nnx(node, "Variable"))
    for index, path in enumerate(path for path, node in nodes for _ in jax.tree.leaves(node)):
        name = jax.tree_util.keystr(path[:-1] or path).removeprefix(".")
        layers.setdefault(name or "model", []).append(index)
    return layers


@filter_jit
def _kernels(network: Network, x: ArrayLike) -> list[Array]:
    x = jnp.asarray(x)
    network.output_shape("x", x)
    with full_products():
        structure = Structure(network, jax.ShapeDtypeStruct(x.shape[1:], x.dtype))
        fitting = _FACTOR_BYTES // (structure.numbers_per_example() * structure.dtype.itemsize)
        factors = jax.vmap(structure.factors)(x[: max(fitting, 1)])
        parts = [_restrict(factors, leaves) for leaves in layers_of(network.parameters).values()]
        return [contract(part, part, rows=1) for part in parts]


def _restrict(factors: Factors, leaves: list[int]) -> Factors:
    def own(arrays: dict[int, Array]) -> dict[int, Array]:
        return {index: arrays[index] for index in leaves if index in arrays}

    # Layers whose outputs are added share a factor, and so do layers that read the same positions.
    single = [Factor(factor.cotangents, own(factor.inputs)) for factor in factors.single]
    repeated = [
        PositionFactor(factor.inputs, own(factor.cotangents), factor.input_size)
        for factor in factors.repeated
    ]
    return Factors(
        [factor for factor in single if factor.inputs],
        [factor for factor in repeated if factor.cotangents],
    )
