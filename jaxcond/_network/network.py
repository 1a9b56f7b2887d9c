"""A user's model as a function of its trainable parameters and one example."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.core import primitives
from jaxtyping import Array, PyTree

from .._errors import InputError
from .._jaxpr.closures import Detached
from .._jaxpr.compiling import filter_jit
from .._jaxpr.walks import equations, opened, reached_from
from .inputs import InputTable
from .parameters import flax_statistics, join_parameters, parameter_mask, split_parameters

Apply = Callable[[Any, Array], Array]

_DROPOUT_REMEDY = (
    "Its Dropout needs a key, unless you train `eqx.nn.inference_mode(model)`. Pass one through "
    "`apply`, as in `lambda model, x: model(x, key=key)`, or give each example its own in a "
    "structured input."
)
_BATCH_NORM_REMEDY = (
    "Its BatchNorm needs a whole batch, and state. Pass `batched=True` and `apply=lambda model, "
    'batch: jax.vmap(model, (0, None), (0, None), axis_name="batch")(batch, state)[0]`.'
)
_APPLY_REMEDY = (
    "Say how to call it with `apply(model, x)`. For flax linen, the model is the variables, and "
    "`apply=module.apply`."
)
_STATE_REMEDY = "Its SpectralNorm keeps state. Pass `apply=lambda model, x: model(x, state)[0]`."


@final
class Network(eqx.Module):
    """With a `table`, an example is a row number in it.

    One that `is_narrow` is traced with JAX's 32-bit defaults, even inside a float64 scope.
    """

    parameters: PyTree
    rest: PyTree
    apply: Apply | None
    table: InputTable | None = None
    is_narrow: bool = eqx.field(default=False, static=True)

    @staticmethod
    def of(
        model: PyTree,
        trainable: PyTree | None,
        apply: Apply | None,
        table: InputTable | None = None,
    ) -> "Network":
        return Network(*split_parameters(model, trainable), apply, table)

    def at(self, parameters: PyTree) -> "Network":
        return Network(parameters, self.rest, self.apply, self.table, self.is_narrow)

    def model(self) -> PyTree:
        return join_parameters(self.parameters, self.rest)

    @property
    def is_batched(self) -> bool:
        return self.table is not None and self.table.is_batched

    def _run(self, inputs: PyTree) -> Array:
        model = self.model()
        with jax.enable_x64(False) if self.is_narrow else contextlib.nullcontext():
            if self.apply is None:
                return Detached(model)(inputs)
            return Detached(self.apply)(model, inputs)

    def _run_batch(self, batch: PyTree) -> Array:
        outputs, size = self._run(batch), len(jax.tree.leaves(batch)[0])
        if getattr(outputs, "shape", ())[:1] != (size,):
            raise InputError(
                f"with `batched=True` it must return one array with a row for each of the {size} "
                f"examples, not {eqx.tree_pformat(outputs)}"
            )
        return outputs

    def __call__(self, example: Array) -> Array:
        if self.table is None:
            return self._run(example)
        if self.table.is_batched:
            # Under `vmap` these do not depend on the example, and so are computed once.
            return jnp.concatenate([self._run_batch(each) for each in self.table.sets()])[example]
        return self._run(self.table.take(example))

    def on_batch(self, x: Any) -> Array:
        """The outputs when these examples are one batch, as they are in a training step."""
        if self.table is not None and self.table.is_batched:
            return self._run_batch(self.table.take(x))
        return jax.vmap(self)(x)

    def output_shape(self, name: str, x: Any) -> tuple[int, ...]:
        """The shape of one example's outputs, or an error that says why the model cannot run."""
        example = jax.ShapeDtypeStruct(x.shape[1:], jax.dtypes.canonicalize_dtype(x.dtype))
        try:
            # Through `jit`, whose cache keeps a second call from tracing the model again.
            output = eqx.filter_eval_shape(_call, self, example)
        except Exception as error:
            # The hint would mislead where the cause is only a shape.
            hint = "" if isinstance(error, InputError) else f" {self._likely_remedy()}"
            given = f"the batch `{name}`" if self.is_batched else f"one example of `{name}`"
            given += "" if self.table else f", of shape {example.shape}"
            raise InputError(
                f"The model cannot run on {given}: {str(error).rstrip('.')}.{hint}"
            ) from error
        if not isinstance(output, jax.ShapeDtypeStruct) or not jnp.issubdtype(
            output.dtype, jnp.floating
        ):
            raise InputError(
                f"The model must return one array of real numbers, not {output}. "
                "Pick the outputs with `apply`, as in `apply=lambda model, x: model(x)[0]`."
            )
        if not self.is_batched and self._ignores_statistics(example):
            raise InputError(
                "The model's batch norm is in training mode, and would normalise each example of "
                f"`{name}` by itself. Pass `batched=True`, so that it is given the whole batch."
            )
        return output.shape

    def _ignores_statistics(self, example: Any) -> bool:
        """Whether it has flax's running statistics, and its outputs depend on none of them."""
        is_statistic = flax_statistics(self.rest)
        if not any(is_statistic):
            return False
        leaves, structure = jax.tree.flatten(self.rest)

        def run(statistics: list[Array], example: Array) -> Array:
            given, pairs = iter(statistics), zip(leaves, is_statistic, strict=True)
            rest = structure.unflatten([next(given) if chosen else leaf for leaf, chosen in pairs])
            return dataclasses.replace(self, rest=rest)(example)

        jaxpr = jax.make_jaxpr(run)(list(itertools.compress(leaves, is_statistic)), example).jaxpr
        reached = reached_from(jaxpr, jaxpr.invars[:-1])
        return not any(isinstance(atom, core.Var) and atom in reached for atom in jaxpr.outvars)

    def kernel_rows(self, name: str, x: Any) -> int:
        return len(x) * math.prod(self.output_shape(name, x))

    def traced(self, x: Any) -> core.Jaxpr:
        """The program for one example of `x`, which takes the network's arrays and then that."""
        example = jax.ShapeDtypeStruct(x.shape[1:], x.dtype)
        call = eqx.filter_make_jaxpr(_call)(self, cast(Array, example))[0].jaxpr.eqns[-1]
        return opened(call.params["jaxpr"])[0]

    def draws_random_numbers(self, x: Any) -> bool:
        steps = equations(self.traced(x).eqns)
        return any(step.primitive is primitives.random_bits_p for step in steps)

    def _likely_remedy(self) -> str:
        if self.apply is None and not callable(self.model()):
            return _APPLY_REMEDY
        kinds = (eqx.nn.Dropout, eqx.nn.BatchNorm, eqx.nn.SpectralNorm)
        nodes = jax.tree.leaves(self.rest, is_leaf=lambda node: isinstance(node, kinds))
        for node in nodes:
            if isinstance(node, eqx.nn.Dropout) and not node.inference:
                return _DROPOUT_REMEDY
            if isinstance(node, eqx.nn.BatchNorm | eqx.nn.SpectralNorm):
                return _BATCH_NORM_REMEDY if isinstance(node, eqx.nn.BatchNorm) else _STATE_REMEDY
        takes = "a batch" if self.is_batched else "one example"
        return f"It must map {takes} to its outputs; pass any other arguments through `apply`."


class Form(NamedTuple):
    """All that `Network.of` takes, but the arrays. `chosen` is `trainable`, leaf by leaf."""

    structure: Any
    others: tuple
    chosen: tuple[bool, ...] | None

    def network(self, arrays: list, table: InputTable | None) -> Network:
        model, apply = self.structure.unflatten(eqx.combine(arrays, list(self.others)))
        trainable = self.chosen and jax.tree.unflatten(jax.tree.structure(model), self.chosen)
        return Network.of(model, trainable, apply, table)


def flatten_network(
    model: PyTree, trainable: PyTree | None, apply: Apply | None
) -> tuple[list, Form]:
    """In one pass over the model: filtering it takes longer than a small kernel does."""
    leaves, structure = jax.tree.flatten((model, apply))
    arrays = [leaf if eqx.is_array(leaf) else None for leaf in leaves]
    others = tuple(
        leaf if array is None else None for leaf, array in zip(leaves, arrays, strict=True)
    )
    chosen = None if trainable is None else tuple(jax.tree.leaves(parameter_mask(model, trainable)))
    return arrays, Form(structure, others, chosen)


@filter_jit
def _call(network: Network, example: Array) -> Array:
    return network(example)
