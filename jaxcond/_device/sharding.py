"""Spreading work over this host's devices, with JAX's own sharding."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from .precision import Tree, is_concrete

_AXIS = "jaxcond_devices"


def device_count() -> int:
    """One where the user, or a formula that needs the CPU, has chosen a device."""
    return 1 if jax.config.jax_default_device is not None else jax.local_device_count()  # pyright: ignore[reportAttributeAccessIssue]


def _mesh() -> Mesh:
    return Mesh(np.array(jax.local_devices()), (_AXIS,), axis_types=(AxisType.Auto,))


def _is_placed(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and is_concrete(leaf) and leaf.committed


@contextlib.contextmanager
def on_all_devices(*inputs: Any) -> Iterator[None]:
    """Turns `spread` on, unless the caller traces the inputs or has placed them."""
    with contextlib.ExitStack() as stack:
        if (
            device_count() > 1
            and jax.sharding.get_abstract_mesh().empty
            and not any(map(_is_placed, jax.tree.leaves(inputs)))
        ):
            # JAX refuses to change the mesh inside a transformation.
            with contextlib.suppress(ValueError):
                stack.enter_context(jax.set_mesh(_mesh()))
        yield


def spread(tree: Tree, axis: int = 0) -> Tree:
    """Inside a compiled function: splits this axis of every array over the devices."""
    if _AXIS not in jax.sharding.get_abstract_mesh().axis_names:
        return tree
    return jax.tree.map(
        lambda leaf: jax.lax.with_sharding_constraint(
            leaf, PartitionSpec(*[None] * (axis % leaf.ndim), _AXIS)
        ),
        tree,
    )


def place(tree: Tree) -> Tree:
    """Outside one: the same for the first axis, whose length the devices must divide."""
    if device_count() == 1:
        return tree
    sharding = NamedSharding(_mesh(), PartitionSpec(_AXIS))
    return jax.tree.map(
        lambda leaf: (
            jax.device_put(leaf, sharding) if isinstance(leaf, jax.Array | np.ndarray) else leaf
        ),
        tree,
    )


def parked(tree: Tree) -> Tree:
    """On the host if there are several devices, or the first would hold the arrays of every run."""
    if device_count() == 1:
        return tree
    return jax.tree.map(lambda leaf: np.array(leaf) if _can_park(leaf) else leaf, tree)


def _can_park(leaf: Any) -> bool:
    """NumPy has neither keys nor weak types."""
    return isinstance(leaf, jax.Array) and not _is_key(leaf) and not jax.typeof(leaf).weak_type


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def stacked(arrays: Sequence[Any]) -> Any:
    """Along a new first axis, which `place` can split without one device ever holding all of it."""
    return jnp.stack(arrays) if device_count() == 1 or _is_key(arrays[0]) else np.stack(arrays)
