"""Rules on plain covariances: weights, sums and products."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .base import Block, DenseRule, Pairs, PerExample, reciprocal, root


def dense_block(rule: DenseRule, block: Block) -> Block:
    return Block(
        rule.weight_variance * block.covariance + rule.bias_variance,
        rule.weight_variance * block.ntk + rule.weight_rate * block.covariance + rule.bias_rate,
    )


def product_block(first: Block, second: Block) -> Block:
    """Of two independent factors."""
    ntk = first.ntk * second.covariance + first.covariance * second.ntk
    return Block(first.covariance * second.covariance, ntk)


def with_gaussian(std: Array, product: Array, slope: Array, block: Block) -> Block:
    """Between φ(u) and a Gaussian, from the `block` between u and it, E[u·φ(u)] and E[φ′(u)].

    Stein's lemma makes the two factors equal, but not if φ jumps or has a derivative rule.
    """
    return Block(product * reciprocal(std**2) * block.covariance, slope * block.ntk)


def outer_block(one: Array, two: Array) -> Block:
    """Of two independent signals, from their means."""
    return Block(one * two, jnp.zeros(()))


def variance_block(std: Array, *, as_gap: bool) -> Block | Pairs:
    """Of a signal with itself, in one example and at one position. Θ is never needed there."""
    return Pairs(jnp.zeros(()), jnp.zeros(())) if as_gap else Block(std**2, jnp.zeros(()))


def zero_block() -> Block:
    return Block(jnp.zeros(()), jnp.zeros(()))


def total(*terms: Any) -> Any:
    """Of arrays or of blocks."""
    return jax.tree.map(lambda *each: functools.reduce(operator.add, each), *terms)


def times(coefficient: Array, term: Any) -> Any:
    return jax.tree.map(lambda array: jnp.broadcast_to(coefficient, array.shape) * array, term)


def filled(number: Array, index: Array, *, shape: tuple[int, ...]) -> Array:
    """The same numbers for every example."""
    return jnp.broadcast_to(number[..., None], (*shape, index.shape[-1]))


def own_products(block: Block) -> Array:
    """From a block that pairs each example with itself, with its first two axes as one."""
    return block.covariance.reshape(-1, block.covariance.shape[-1])


def own_std(block: Block) -> PerExample:
    return root(own_products(block))
