"""Whether attention with a fixed number of heads stays random as the network widens.

That puts a floor beneath the kernel's scatter, which the other layers' scatter can hide at every
width that is run. So it is measured apart.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import primitives
from jaxtyping import Array, Float

from ..._jaxpr.compiling import filter_jit
from ..._jaxpr.program import Program, Slot, Step, plain_softmax
from ..._network.network import Network
from ..._stats.estimate import Estimate
from ..._training.networks import Networks
from .._dynamics.sampled import exponent_between

_EXAMPLES, _PAIRS = 8, 8
# A mask sets a logit far below this.
_LEAST_LOGIT = -1e4
# A change of the gradients that only rounding makes.
_NO_EFFECT = 1e-4
# The steps that lie between a product of queries and keys and the `exp` of its softmax.
_BEFORE_SOFTMAX = frozenset(
    {
        primitives.add_p,
        primitives.sub_p,
        primitives.mul_p,
        primitives.div_p,
        primitives.select_n_p,
        primitives.tanh_p,
        primitives.convert_element_type_p,
        primitives.copy_p,
        primitives.reshape_p,
        primitives.transpose_p,
        primitives.squeeze_p,
        primitives.broadcast_in_dim_p,
    }
)


@final
@dataclasses.dataclass(frozen=True)
class FixedHeads:
    """Each exponent is p in size ∝ width^p.

    `logits_exponent` is for the distance between two seeds' logits. `effect` is the share by which
    a wide network's gradients change when it is given another seed's logits.
    """

    logits_exponent: Estimate
    effect: float
    effect_exponent: Estimate

    @staticmethod
    def measure(networks: Networks, narrow: int, wide: int) -> "FixedHeads | None":
        """`None` unless the model has such attention, and its logits matter."""
        tasks = [networks.task(width, 0) for width in (narrow, wide)]
        before, after = (_read(task.network, task.x[0])[1] for task in tasks)
        if len(before) != len(after):
            return None
        chosen = tuple(
            one.logits.size == other.logits.size and one.head_size < other.head_size
            for one, other in zip(before, after, strict=True)
        )
        if not any(chosen):
            return None
        distances, effects = np.stack([_of_pairs(networks, w, chosen) for w in (narrow, wide)], 1)
        if not (distances.mean(axis=1).min() > 0 and effects.mean(axis=1).min() > _NO_EFFECT):
            return None
        return FixedHeads(
            exponent_between(distances[0], distances[1], wide / narrow),
            float(effects[1].mean()),
            exponent_between(effects[0], effects[1], wide / narrow),
        )


class _Softmax(NamedTuple):
    """`step` is its `exp`. `head_size` numbers are summed in each logit."""

    step: Step
    head_size: int

    @property
    def logits(self) -> Slot:
        return self.step.inputs[0]


def _of_pairs(
    networks: Networks, width: int, chosen: tuple[bool, ...]
) -> Float[np.ndarray, "2 pairs"]:
    found = []
    for pair in range(_PAIRS):
        own, other = (networks.task(width, 2 * pair + index) for index in (0, 1))
        found.append(np.asarray(_exchange(own.network, other.network, own.x[:_EXAMPLES], chosen)))
    return np.array(found, np.float64).T


@filter_jit
def _exchange(
    own: Network, other: Network, x: Array, chosen: tuple[bool, ...]
) -> Float[Array, " 2"]:
    """The distance between the `chosen` logits, and the effect on `own` of taking the other's."""

    def logits_of(network: Network, example: Array) -> list[Array]:
        program, found = _read(network, example)
        values = program.run([*jax.tree.leaves(network.parameters), example], {})
        return [values[softmax.logits] for softmax in found]

    def of_example(example: Array) -> Array:
        (program, found), others = _read(own, example), logits_of(other, example)
        given = {
            softmax.logits: logits
            for softmax, logits, is_chosen in zip(found, others, chosen, strict=True)
            if is_chosen
        }

        def total(leaves: list[Array], share: float) -> tuple[Array, Array]:
            squares = []

            def function_of(step: Step) -> Callable[..., Any]:
                if step.primitive is not primitives.exp_p or step.inputs[0] not in given:
                    return step.apply

                def with_other_logits(logits: Array) -> Array:
                    wanted = given[step.inputs[0]]
                    is_open = jnp.minimum(logits, wanted) > _LEAST_LOGIT
                    gap = jax.lax.stop_gradient(jnp.where(is_open, wanted - logits, 0))
                    squares.append(jnp.sum(gap**2))
                    return step.apply(logits + share * gap)

                return with_other_logits

            outputs = program.run([*leaves, example], {}, function_of)[program.output]
            # One output, since a sum of several may be constant.
            return outputs.ravel()[-1], sum(squares[1:], squares[0])

        leaves, gradient = jax.tree.leaves(own.parameters), jax.grad(total, has_aux=True)
        (before, square), (after, _) = gradient(leaves, 0.0), gradient(leaves, 1.0)
        change = optax.tree.norm(optax.tree.sub(after, before)) / optax.tree.norm(before)
        return jnp.stack([jnp.sqrt(square), jnp.nan_to_num(change)])

    return jax.lax.map(of_example, x).mean(axis=0)


def _read(network: Network, example: Array) -> tuple[Program, list[_Softmax]]:
    """The program of the parameters and an example, and each `exp` of a product of its features."""
    leaves, structure = jax.tree.flatten(network.parameters)

    def run(*arguments: Array) -> Array:
        return network.at(structure.unflatten(arguments[:-1]))(arguments[-1])

    with plain_softmax():
        program = Program(jax.make_jaxpr(run)(*leaves, example))
    trained, from_input = set(program.arguments[:-1]), {program.arguments[-1]}
    head_sizes: dict[Slot, int] = {}
    found = []
    for step in program.steps:
        logits = [head_sizes[slot] for slot in step.inputs if slot in head_sizes]
        are_features = all(slot in trained and slot in from_input for slot in step.inputs)
        if step.primitive is primitives.dot_general_p and are_features:
            (summed, _), _ = step.equation.params["dimension_numbers"]
            shape = step.inputs[0].aval.shape
            head_sizes[step.outputs[0]] = math.prod(shape[axis] for axis in summed)
        elif logits and step.primitive in _BEFORE_SOFTMAX:
            head_sizes[step.outputs[0]] = logits[0]
        elif logits and step.primitive is primitives.exp_p:
            found.append(_Softmax(step, logits[0]))
        for reached in (trained, from_input):
            if not reached.isdisjoint(step.inputs):
                reached.update(step.outputs)
    return program, found
