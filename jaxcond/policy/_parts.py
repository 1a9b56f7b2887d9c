"""Each parameter's own scale and own rounding, by which its share of an update is judged."""

import dataclasses
import math
from collections.abc import Callable
from typing import final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from .._device.precision import AnyArray, float64_scope
from .._jaxpr.compiling import filter_jit, jit
from .._jaxpr.rewriting import plainly, rules_in
from .._network.parameters import join_parameters
from .._stats.norms import Vector, norm
from ._policies import logits_at

PerAction = Float[np.ndarray, "states actions"]

_SIGNS = 16


def flat(tree: PyTree) -> Vector:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)], dtype=np.float64)


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Update:
    """An expected update. `infinite` says why it is not finite.

    A coordinate's entry in `sizes` is its magnitude, or that of the states' contributions to it
    where those cancel. Below its entry in `rounding` it is zero.
    """

    vector: Vector
    sizes: Vector
    rounding: Vector
    infinite: str | None = None

    @property
    def is_zero(self) -> bool:
        return bool(np.all(np.abs(self.vector) <= self.rounding))

    def gap_to(self, target: "Update") -> float:
        """As a share of the target's norm: infinite for an infinite update, or a target of 0."""
        if not (np.isfinite(self.vector).all() and np.isfinite(target.vector).all()):
            return math.inf
        if target.is_zero:
            return 0.0 if self.is_zero else math.inf
        return norm(self.vector - target.vector) / norm(target.vector)

    def factor_along(self, target: "Update") -> float | None:
        length = norm(target.vector)
        if target.is_zero or not math.isfinite(length + norm(self.vector)):
            return None
        return 0.0 if self.is_zero else float(self.vector @ (target.vector / length) / length)

    def turn_from(self, target: "Update", tolerance: float) -> tuple[float, int | None]:
        """As `bias_from`, up to a positive factor. The whole gap is the sine of the angle."""
        factor = self.factor_along(target)
        if factor is None:
            return self.bias_from(target, tolerance)
        if factor <= 0:
            return 1.0, None
        unit = norm(self.vector) / norm(target.vector)
        turned = target.vector + (self.vector - factor * target.vector) / unit
        return Update(turned, self.sizes / unit, self.rounding / unit).bias_from(target, tolerance)

    def bias_from(self, target: "Update", tolerance: float) -> tuple[float, int | None]:
        """That gap, unless it is within the tolerance and some coordinate's own gap is not.

        Then it is the largest of those, with the coordinate.
        """
        whole = self.gap_to(target)
        if whole > tolerance:
            return whole, None
        gaps, rounding = np.abs(self.vector - target.vector), self.rounding + target.rounding
        is_off = gaps > tolerance * target.sizes + rounding
        if not is_off.any():
            return whole, None
        sizes = np.where(target.sizes > target.rounding, target.sizes, gaps)
        shares = np.divide(gaps, sizes, out=np.zeros_like(gaps), where=is_off)
        return float(shares.max()), int(shares.argmax())


def _logits(rest: PyTree, states: int) -> Callable[[PyTree], Float[Array, "states actions"]]:
    return lambda part: logits_at(join_parameters(part, rest), jnp.arange(states, dtype=jnp.int32))


def uncancelled(parameters: PyTree, rest: PyTree, terms: PerAction, *, by_action: bool) -> Vector:
    """Σ `terms`·∇logits, with the states' parts (or the actions') added in quadrature."""
    shape = _SIGNS, len(terms), terms.shape[1] if by_action else 1
    signed = np.random.default_rng(0).choice([-1.0, 1.0], shape) * terms[None]
    with float64_scope():
        return flat(_in_quadrature(parameters, rest, signed)) / math.sqrt(_SIGNS)


def without_rules(parameters: PyTree, rest: PyTree, terms: PerAction) -> tuple[str, Vector] | None:
    """A derivative rule that the policy sets, and Σ `terms`·∇logits from the logits' values."""
    with float64_scope():
        traced = jax.make_jaxpr(_logits(rest, len(terms)))(parameters)
        if not (rules := rules_in(traced.jaxpr)):
            return None

        def total(leaves: list[Array]) -> Array:
            return jnp.sum(terms * jnp.where(terms == 0, 0, plainly(traced, leaves)[0]))

        try:
            vector = flat(jit(jax.grad(total))(jax.tree.leaves(parameters)))
        except (ValueError, NotImplementedError):
            # The rule stands in for what autodiff cannot do, such as a callback.
            vector = np.full_like(flat(parameters), np.nan)
    return rules[0], vector


@filter_jit
def _in_quadrature(
    parameters: PyTree, rest: PyTree, signed: Float[AnyArray, "signs states actions"]
) -> PyTree:
    logits, pull_back = jax.vjp(_logits(rest, signed.shape[1]), parameters)

    def add(total: PyTree, terms: Array) -> tuple[PyTree, None]:
        return jax.tree.map(jnp.hypot, total, pull_back(terms.astype(logits.dtype))[0]), None

    return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, parameters), jnp.asarray(signed))[0]
