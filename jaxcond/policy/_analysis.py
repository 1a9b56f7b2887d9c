"""The exact quantities that a check needs at one policy, in float64."""

import dataclasses
import functools
import math
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from .. import probes
from .._parameters import split_parameters
from .._precision import float64_scope, to_float64, to_numpy
from ..report import Report
from ._chain import Chain
from ._exact import Flag, describe_endless, evaluate, expected_update
from ._mdp import MDP, checked_mdp
from ._policies import Policy, action_probabilities, require_defined

Vector = Float[np.ndarray, " size"]


def flat(tree: PyTree) -> Vector:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)], dtype=np.float64)


@final
class Field(eqx.Module):
    """The expected update at a displacement from the parameters, some of which may be −∞."""

    mdp: MDP
    parameters: PyTree
    rest: PyTree
    gamma_t: Flag

    def __call__(self, displacement: PyTree) -> PyTree:
        moved = jax.tree.map(jnp.add, self.parameters, displacement)
        return expected_update(self.mdp, moved, self.rest, self.gamma_t)[0]


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Analysis:
    """`gradient` is autodiff's, and so independent of `update`. Below `resolution` it is rounding.

    `endless` says why J is not finite.
    """

    mdp: MDP
    parameters: PyTree
    rest: PyTree
    objective: float
    gradient: Vector
    values: Float[np.ndarray, " states"]
    least_probability: float
    resolution: float
    endless: str | None

    @staticmethod
    def of(mdp: MDP, policy: Policy, trainable: PyTree | None) -> "Analysis":
        parameters, rest = to_float64(split_parameters(policy, trainable))
        mdp, policy = to_float64(checked_mdp(mdp)), eqx.combine(parameters, rest)
        with float64_scope():
            (total, (values, faults)), gradient = to_numpy(_differentiate(parameters, rest, mdp))
            least, size = map(float, _extremes(mdp, policy, values))
        require_defined(faults.undefined)
        endless = describe_endless(faults)
        return Analysis(
            mdp,
            parameters,
            rest,
            float(total),
            flat(gradient),
            values,
            least,
            1e-12 * size,
            endless,
        )

    def update(self, gamma_t: bool, steps: int | None = None) -> tuple[Vector, str | None]:
        """The expected update on episodes cut at `steps`, and why it is infinite if it is."""
        field = self.field(gamma_t, steps)
        with float64_scope():
            found = expected_update(field.mdp, self.parameters, self.rest, field.gamma_t)
        update, faults = to_numpy(found)
        return flat(update), describe_endless(faults)

    def field(self, gamma_t: bool, steps: int | None = None) -> Field:
        mdp = self.mdp if steps is None else self.mdp.cut_at(steps)
        return Field(mdp, self.parameters, self.rest, np.bool_(gamma_t))

    def symmetry(self, gamma_t: bool, steps: int | None) -> Report:
        zero = jax.tree.map(np.zeros_like, self.parameters)
        # A user's module may close over float32 constants, which do not bear on the symmetry.
        return probes.conservative(self.field(gamma_t, steps), zero, tolerance=1e-5)

    def as_tree(self, vector: Vector) -> PyTree:
        leaves, structure = jax.tree.flatten(self.parameters)
        parts = np.split(vector, np.cumsum([leaf.size for leaf in leaves])[:-1])
        shaped = [part.reshape(leaf.shape) for part, leaf in zip(parts, leaves, strict=True)]
        return jax.tree.unflatten(structure, shaped)


@eqx.filter_jit
@functools.partial(eqx.filter_value_and_grad, has_aux=True)
def _differentiate(parameters: PyTree, rest: PyTree, mdp: MDP) -> tuple[Array, tuple]:
    total, *others = evaluate(mdp, eqx.combine(parameters, rest))
    return total, tuple(others)


@eqx.filter_jit
def _extremes(mdp: MDP, policy: Policy, values: Any) -> tuple[Array, Array]:
    """Over the visited states: the least probability of an action, and the largest value."""
    chain = Chain.of(mdp, action_probabilities(mdp, policy))
    is_visited = chain.reached()
    least = jnp.min(chain.policy, where=is_visited[:, None], initial=1)
    return least, jnp.max(jnp.abs(values), where=is_visited, initial=0)


def relative_gap(vector: Vector, target: Vector, scale: float) -> float:
    """‖vector − target‖/scale: infinite for an infinite update, or any gap on a scale of 0."""
    if not (np.isfinite(vector).all() and np.isfinite(target).all()):
        return math.inf
    gap = float(np.linalg.norm(vector - target))
    return gap / scale if scale else math.inf if gap else 0.0


def cosine(first: Vector, second: Vector) -> float | None:
    lengths = float(np.linalg.norm(first)) * float(np.linalg.norm(second))
    return float(np.clip(first @ second / lengths, -1, 1)) if 0 < lengths < math.inf else None
