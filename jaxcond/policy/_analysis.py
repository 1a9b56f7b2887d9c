"""The exact quantities that a check needs at one policy, in float64."""

import dataclasses
import functools
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from .._device.precision import epsilon, float64_scope, to_float64, to_numpy
from .._jaxpr.compiling import filter_jit
from .._network.parameters import join_parameters, split_parameters
from .._stats.norms import Vector
from ..probes._conservative import judge_symmetry
from ..probes._samples import Layout
from ..report import Report
from ._chain import Chain, weighing_searches
from ._exact import Flag, describe_endless, evaluate, expected_update
from ._mdp import MDP, checked_mdp
from ._parts import PerAction, Update, flat, uncancelled, without_rules
from ._policies import Policy, action_probabilities, require_defined

# What a solve or a recursion loses of the returns that go through it.
_ROUNDING = 1e-12
# An asymmetry this far beyond that rounding needs no closer estimate of it.
_SPARE = 100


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
    """`autodiff` is the gradient of J, and so independent of `update`.

    `roundings` is that of each state's return. `endless` says why J is not finite.
    """

    mdp: MDP
    parameters: PyTree
    rest: PyTree
    objective: float
    autodiff: Vector
    values: Float[np.ndarray, " states"]
    probabilities: PerAction
    least_probability: float
    roundings: Float[np.ndarray, " states"]
    endless: str | None
    _updates: dict[tuple[bool, int | None], Update] = dataclasses.field(default_factory=dict)

    @staticmethod
    def of(mdp: MDP, policy: Policy, trainable: PyTree | None) -> "Analysis":
        parameters, rest = to_float64(split_parameters(policy, trainable))
        mdp = to_float64(checked_mdp(mdp))
        with float64_scope(), weighing_searches(mdp):
            found, gradient = to_numpy(_differentiate(parameters, rest, mdp))
            total, (values, faults, probabilities, least) = found
            returns = np.abs(values)
            if mdp.rewards.min() < 0 < mdp.rewards.max():
                # Rewards that cancel still round.
                paid = np.abs(mdp.rewards)[:, :, None] + np.zeros_like(mdp.outcomes.rewards)
                unsigned = eqx.tree_at(lambda mdp: mdp.outcomes.rewards, mdp, paid)
                returns = np.asarray(_differentiate(parameters, rest, unsigned)[0][1][0])
        require_defined(faults.undefined)
        share = max(_ROUNDING, 64 * epsilon(probabilities.dtype))
        return Analysis(
            mdp,
            parameters,
            rest,
            float(total),
            flat(gradient),
            values,
            np.asarray(probabilities),
            float(least),
            share * np.nan_to_num(returns, posinf=0),
            describe_endless(faults),
        )

    @functools.cached_property
    def gradient(self) -> Update:
        vector = self.autodiff
        if self.own_rule is not None:
            vector = np.where(np.isfinite(self.own_rule[1]), self.own_rule[1], vector)
        update = self.update(True)
        return Update(vector, np.maximum(np.abs(vector), update.sizes), update.rounding)

    @functools.cached_property
    def own_rule(self) -> tuple[str, Vector] | None:
        """A derivative rule in the policy, and ∇J without it: NaN where only the rule gives one."""
        with float64_scope(), weighing_searches(self.mdp):
            credits = to_numpy(expected_update(self.mdp, self.parameters, self.rest, np.True_)[2])
        return without_rules(self.parameters, self.rest, self.probabilities * credits.actions)

    def update(self, gamma_t: bool, steps: int | None = None) -> Update:
        """The expected update on episodes cut at `steps`."""
        if (gamma_t, steps) not in self._updates:
            self._updates[gamma_t, steps] = self._computed(gamma_t, steps)
        return self._updates[gamma_t, steps]

    def _computed(self, gamma_t: bool, steps: int | None) -> Update:
        mdp = self._cut(steps)
        with float64_scope(), weighing_searches(mdp):
            found = expected_update(mdp, self.parameters, self.rest, np.bool_(gamma_t))
        update, faults, credits = to_numpy(found)
        vector, parts = flat(update), (self.parameters, self.rest)
        if infinite := describe_endless(faults):
            return Update(vector, vector, np.zeros_like(vector), infinite)
        sizes = uncancelled(*parts, self.probabilities * credits.actions, by_action=False)
        lost = (np.asarray(credits.visits) * self.roundings)[:, None] * (self.probabilities > 0)
        rounding = uncancelled(*parts, lost, by_action=True)
        return Update(vector, np.maximum(np.abs(vector), sizes), rounding)

    def field(self, gamma_t: bool, steps: int | None = None) -> Field:
        return Field(self._cut(steps), self.parameters, self.rest, bool(gamma_t))

    def _cut(self, steps: int | None) -> MDP:
        return self.mdp if steps is None else self.mdp.cut_at(steps)

    def symmetry(self, gamma_t: bool, steps: int | None) -> Report:
        field, zero = self.field(gamma_t, steps), jax.tree.map(np.zeros_like, self.parameters)
        # An entry of the Jacobian rounds as the update does, times a derivative of the logits.
        slopes = uncancelled(self.parameters, self.rest, self.probabilities > 0, by_action=True)
        most = _SPARE * self.update(gamma_t, steps).rounding.max() * slopes.max()
        # A user's module may close over float32 constants, which do not bear on the symmetry.
        with weighing_searches(field.mdp):
            return judge_symmetry(field, zero, 1e-5, most_rounding=most or np.inf)

    @functools.cached_property
    def layout(self) -> Layout:
        return Layout.of("∇J", self.parameters)


@filter_jit
@functools.partial(eqx.filter_value_and_grad, has_aux=True)
def _differentiate(parameters: PyTree, rest: PyTree, mdp: MDP) -> tuple[Array, tuple]:
    policy = join_parameters(parameters, rest)
    total, values, faults = evaluate(mdp, policy)
    return total, (values, faults, *_choices(mdp, jax.lax.stop_gradient(parameters), rest))


def _choices(mdp: MDP, parameters: PyTree, rest: PyTree) -> tuple[Array, Array]:
    """The probabilities of the actions, and the least of them in a visited state."""
    chain = Chain.of(mdp, action_probabilities(mdp, join_parameters(parameters, rest)))
    return chain.policy, jnp.min(chain.policy, where=chain.reached()[:, None], initial=1)
