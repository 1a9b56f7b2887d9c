"""The two numerical regimes: formulas in float64, and real runs in the model's own dtype."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np

Tree = TypeVar("Tree")
# A compiled function takes either, and only NumPy keeps float64 outside the scope.
AnyArray = jax.Array | np.ndarray

MATMUL_PRECISION = "highest"
# The host is done with a smaller array before a program for it has compiled.
WORTH_A_COMPILATION = 2**22
_HAVE_FLOAT64 = ("cpu", "gpu")


@contextlib.contextmanager
def full_products() -> Iterator[None]:
    """GPUs and TPUs otherwise round float32 products to about three digits."""
    with jax.default_matmul_precision(MATMUL_PRECISION):
        yield


def current_device() -> Any:
    """Where a new array goes: the device that `jax.default_device` names, or else the first."""
    chosen = jax.config.jax_default_device  # pyright: ignore[reportAttributeAccessIssue]
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)[0]
    return chosen


def device_has_float64() -> bool:
    return current_device().platform in _HAVE_FLOAT64


@contextlib.contextmanager
def float64_scope() -> Iterator[None]:
    """Where formulas run. Bring arrays in with `to_float64` and out with `to_numpy`."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.enable_x64(True))
        stack.enter_context(full_products())
        if not device_has_float64():
            stack.enter_context(jax.default_device(jax.local_devices(backend="cpu")[0]))
        yield


def is_floating(leaf: Any) -> bool:
    return eqx.is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)


def to_float64(tree: Tree) -> Tree:
    """Floating leaves as NumPy float64, which no device or scope can narrow."""
    # A view is a new object. JAX remembers an array that a compiled function closed over as
    # float32.
    return jax.tree.map(
        lambda leaf: np.asarray(leaf, np.float64).view() if is_floating(leaf) else leaf, tree
    )


def to_numpy(tree: Tree) -> Tree:
    return jax.tree.map(
        lambda leaf: np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf, tree
    )


def coarsest_dtype(*trees: Any) -> np.dtype:
    """The least precise floating dtype among the leaves, or float64 if there is none."""
    dtypes = {leaf.dtype for leaf in jax.tree.leaves(trees) if is_floating(leaf)}
    return max(dtypes, key=epsilon, default=np.dtype(np.float64))


def working_dtype(*values: Any) -> np.dtype:
    """The floating dtype that JAX's rules give these arrays or dtypes, but at least float32."""
    return np.dtype(jnp.promote_types(jnp.result_type(*values, float), jnp.float32))


def epsilon(dtype: Any) -> float:
    return float(jnp.finfo(dtype).eps)


def on_device(tree: Tree, dtype: Any = None) -> Tree:
    """Arrays in the dtypes that a real run has; floating ones in `dtype` if it is given."""

    def move(leaf: Any) -> Any:
        if not eqx.is_array(leaf) or jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return leaf
        wanted = dtype if dtype is not None and is_floating(leaf) else leaf.dtype
        wanted = jax.dtypes.canonicalize_dtype(wanted)
        # The array may lie on the accelerator even while the current device is the CPU.
        converts_in_place = jax.default_backend() in _HAVE_FLOAT64
        if isinstance(leaf, jax.Array) and leaf.size > WORTH_A_COMPILATION and converts_in_place:
            return leaf.astype(wanted)
        is_ready = isinstance(leaf, jax.Array) and leaf.dtype == wanted
        return leaf if is_ready else jax.device_put(np.asarray(leaf, wanted).view())

    return jax.tree.map(move, tree)


def is_concrete(*values: Any) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))
