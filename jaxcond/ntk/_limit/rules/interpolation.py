"""A costly function at many points, from its values on a few grids.

The box around the points gets a Chebyshev grid. If the last coefficients along every axis are
negligible, the polynomial stands in for the function. Otherwise the box is halved along its worst
axis. Boxes with too few points to repay a grid are left to the caller.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ...._device.precision import MATMUL_PRECISION
from ...._device.tiles import by_device
from .base import reciprocal

# From nodes, and the mask of the points that they serve, to values and the sizes of those values.
Sampler = Callable[[Float[Array, "3 nodes"], Bool[Array, " points"]], tuple[Array, Array]]

_DONE, _LEFT = -1, -2


class _Work(NamedTuple):
    """Each point's box is a place on a stack, or `_DONE` or `_LEFT`."""

    boxes: Int[Array, " points"]
    values: Float[Array, "parts points"]
    grids_left: Int[Array, ""]


def least_points(orders: tuple[int, ...]) -> int:
    return 2 * math.prod(orders)


def interpolate(
    sample: Sampler,
    points: Float[Array, "3 points"],
    groups: Int[Array, " points"],
    values: Float[Array, "parts points"],
    orders: tuple[int, int, int],
    tolerance: float,
) -> tuple[Float[Array, "parts points"], Bool[Array, " points"]]:
    """`values` with those found put in, and the points that are left.

    Points of different groups never share a box, and those of group -1 are not wanted.
    """
    nodes = [np.cos(np.linspace(0, np.pi, order)) for order in orders]
    grid = np.stack(np.meshgrid(*nodes, indexing="ij")).reshape(3, -1).astype(points.dtype)

    def on_grid(work: _Work, inside: Array) -> _Work:
        low = jnp.min(points, 1, where=inside[None], initial=jnp.inf, keepdims=True)
        high = jnp.max(points, 1, where=inside[None], initial=-jnp.inf, keepdims=True)
        middle, half = (low + high) / 2, (high - low) / 2
        table, sizes = (part.reshape(-1, *orders) for part in sample(middle + half * grid, inside))
        errors = jnp.stack([_error(table, sizes, axis) for axis in (1, 2, 3)])
        scaled = jnp.clip((points - middle) * reciprocal(half), -1, 1)
        boxes, values = jax.lax.cond(
            errors.max() <= tolerance,
            lambda: (
                jnp.where(inside, _DONE, work.boxes),
                jnp.where(inside[None], _polynomial(table, scaled), work.values),
            ),
            lambda: (
                jnp.where(inside & (scaled[errors.argmax()] > 0), work.boxes + 1, work.boxes),
                work.values,
            ),
        )
        return _Work(boxes, values, work.grids_left - 1)

    def top_box(work: _Work) -> _Work:
        inside = work.boxes == work.boxes.max()
        return jax.lax.cond(
            (inside.sum() >= least_points(orders)) & (work.grids_left > 0),
            lambda: on_grid(work, inside),
            lambda: work._replace(boxes=jnp.where(inside, _LEFT, work.boxes)),
        )

    # Even if every grid fails, they cost only half as much as the points themselves.
    start = _Work(groups, values, (groups >= 0).sum() // least_points(orders))
    work = jax.lax.while_loop(lambda work: work.boxes.max() >= 0, top_box, start)
    return work.values, work.boxes == _LEFT


def _coefficients(table: Array, axis: int) -> Array:
    """The Chebyshev coefficients along one axis."""
    order = table.shape[axis]
    basis = np.polynomial.chebyshev.chebvander(np.cos(np.linspace(0, np.pi, order)), order - 1)
    inverse = np.linalg.inv(basis).astype(table.dtype)
    return jnp.moveaxis(
        jnp.tensordot(inverse, table, (1, axis), precision=MATMUL_PRECISION), 0, axis
    )


def _error(table: Array, sizes: Array, axis: int) -> Float[Array, ""]:
    """The last two coefficients, since an even or odd function lacks every other one."""
    last = jnp.moveaxis(_coefficients(table - table.mean(axis, keepdims=True), axis), axis, 0)[-2:]
    return jnp.max(jnp.abs(last).max(axis=0) / (sizes.min(axis) + jnp.finfo(table.dtype).tiny))


def _polynomial(table: Array, scaled: Float[Array, "3 points"]) -> Float[Array, "parts points"]:
    # Without the mean, rounding is relative to the variation within the box.
    mean = table.mean(axis=(1, 2, 3), keepdims=True)
    series = table - mean
    for axis in (1, 2, 3):
        series = _coefficients(series, axis)

    def at(batch: Float[Array, "3 points"]) -> Array:
        def following(pair: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
            return (pair[1], 2 * batch * pair[1] - pair[0]), pair[0]

        basis = jax.lax.scan(following, (jnp.ones_like(batch), batch), length=max(table.shape))[1]
        first, second, third = (basis[:order, axis] for axis, order in enumerate(table.shape[1:]))
        summed = jnp.tensordot(series, third, 1, precision=MATMUL_PRECISION)
        return (summed * (first[:, None] * second[None])[None]).sum((1, 2))

    size = scaled.shape[1]
    at_once = min(size, by_device(cpu=1024, accelerator=2**18))
    batches = jnp.pad(scaled, [(0, 0), (0, -size % at_once)])
    found = jax.lax.map(at, batches.reshape(3, -1, at_once).swapaxes(0, 1))
    return mean.reshape(-1, 1) + found.swapaxes(0, 1).reshape(len(table), -1)[:, :size]
