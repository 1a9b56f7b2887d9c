"""Sums over all states of 0/1 units."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import logsumexp
from jaxtyping import Array, Float, Int

from ..._device.precision import AnyArray
from ..._device.tiles import by_device

# Up to here, listing every state is cheaper than splitting.
FEW_UNITS = 10
_BRANCH_UNITS = 6


def _block_numbers() -> int:
    return by_device(cpu=2**19, accelerator=2**26)


def all_states(units: int) -> Int[np.ndarray, "states units"]:
    return (np.arange(2**units)[:, None] >> np.arange(units)[None]) & 1


def _states(units: int, dtype: Any) -> Float[Array, "states units"]:
    """`all_states` on the device, so that a program need not hold them as a constant."""
    return ((jnp.arange(2**units)[:, None] >> jnp.arange(units)[None]) & 1).astype(dtype)


def scores(
    weights: Float[AnyArray, "units units"],
    biases: Float[AnyArray, " units"],
    states: Float[Array, "states units"],
) -> Float[Array, " states"]:
    """Σ_{i<j} w_ij·s_i·s_j + Σ b_i·s_i, the logarithm of an unnormalised probability."""
    return jnp.sum(states * (states @ weights / 2 + biases[None]), axis=1)


def dense_log_sum(
    weights: Float[Array, "units units"], biases: Float[Array, " units"]
) -> Float[Array, ""]:
    """log Z. With the units in three groups, Z is the trace of a product of three matrices."""
    units, dtype = len(biases), biases.dtype
    if units <= FEW_UNITS:
        return logsumexp(scores(weights, biases, _states(units, dtype)))
    # About s = ½, couplings and biases no longer cancel, which keeps each matrix's range small.
    offset = weights.sum() / 8 + biases.sum() / 2
    biases = biases + weights.sum(axis=1) / 2
    groups = [slice(units * k // 3, units * (k + 1) // 3) for k in range(3)]
    spins = [_states(g.stop - g.start, dtype) - 0.5 for g in groups]
    halves = [scores(weights[g, g], biases[g], s) / 2 for g, s in zip(groups, spins, strict=True)]
    logs = [
        spins[i] @ weights[groups[i], groups[j]] @ spins[j].T + halves[i][:, None] + halves[j][None]
        for i, j in ((0, 1), (1, 2), (0, 2))
    ]
    peaks = [jax.lax.stop_gradient(part.max()) for part in logs]
    first, second, third = (jnp.exp(part - peak) for part, peak in zip(logs, peaks, strict=True))
    total = jnp.sum(first @ second * third)
    # Each term that underflowed is below the smallest number, so above this they cannot matter.
    info = jnp.finfo(dtype)
    is_safe = total > 2.0**units * float(info.tiny) / float(info.eps)
    quick = jnp.log(jnp.where(is_safe, total, 1)) + sum(peaks)
    return offset + jax.lax.cond(is_safe, lambda *_: quick, _frustrated_log_sum, *logs)


@jax.checkpoint
def _frustrated_log_sum(first: Array, second: Array, third: Array) -> Array:
    """The same sum in logarithms, for when the three matrices peak at states that disagree."""

    @jax.checkpoint
    def given_first_group(rows: tuple[Array, Array]) -> Array:
        return logsumexp(rows[0][:, None] + second + rows[1][None])

    at_once = min(len(first), _block_numbers() // second.size) or None
    return logsumexp(jax.lax.map(given_first_group, (first, third), batch_size=at_once))


def over_blocks(
    function: Callable[[Float[Array, "states units"]], Array],
    weights: Float[Array, "units other"],
    *,
    summed: bool = False,
) -> Array:
    """The log-sum-exp, or the sum, of `function` over all states of an RBM's layer, in blocks.

    The blocks form a tree. Added one by one, a million of them would lose most of float32's
    digits, and so would the gradient. No state is numbered, since 33 units overflow an integer.
    """
    (units, cost), dtype = weights.shape, weights.dtype
    inner = min(units, max(0, int(math.log2(_block_numbers() / cost))))

    @jax.checkpoint
    def block(fixed: Float[Array, " outer"]) -> Array:
        varied = _states(inner, dtype)
        return function(jnp.hstack([varied, jnp.broadcast_to(fixed, (2**inner, len(fixed)))]))

    def below(fixed: Float[Array, " outer"]) -> Array:
        more = min(units - inner - len(fixed), _BRANCH_UNITS)
        if not more:
            return block(fixed)
        branches = jnp.hstack([_states(more, dtype), jnp.tile(fixed[None], (2**more, 1))])
        if not summed:
            return logsumexp(jax.lax.map(below, branches))
        zero = jnp.zeros(jax.eval_shape(below, branches[0]).shape, dtype)
        return jax.lax.scan(lambda total, branch: (total + below(branch), None), zero, branches)[0]

    return below(jnp.zeros(0, dtype))


def layer_scores(
    states: Float[Array, "states own"],
    weights: Float[Array, "own other"],
    own_biases: Float[Array, " own"],
    other_biases: Float[Array, " other"],
) -> Float[Array, " states"]:
    """An RBM's scores for one layer, with the other summed out."""
    return states @ own_biases + jax.nn.softplus(states @ weights + other_biases[None]).sum(axis=1)
