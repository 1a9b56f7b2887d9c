"""One network with its data, validated, and its kernels in float64."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from .._errors import InputError
from .._memory import require_memory
from .._precision import (
    epsilon,
    float64_scope,
    full_products,
    on_device,
    to_float64,
    to_numpy,
)
from .._validation import examples, one_of, random_key
from ._analytic import analytic, missing_rule
from ._empirical import kernel_of
from ._network import Apply, Network
from ._objective import Loss, Objective
from ._spectrum import Spectrum

# The kernel, its eigenvectors, the solver's workspace, and the kernel after training.
_KERNEL_COPIES = 6


@final
class Frozen(eqx.Module):
    """A kernel on the training inputs, its rows for the test inputs, and its eigenpairs."""

    train: Float[Array, "rows rows"]
    test: Float[Array, "test_rows rows"]
    spectrum: Spectrum


_decompose = jax.jit(Spectrum.of)


def _frozen(kernel: Callable[[Any, Any], Any], x: Any, x_test: Any) -> Frozen:
    train = kernel(x, None)
    test = np.zeros((0, len(train))) if x_test is None else kernel(x_test, x)
    if not np.isfinite(train).all():
        raise InputError(
            "The kernel is not finite: the model's gradient is NaN or infinite on some example."
        )
    with float64_scope():
        return Frozen(jax.device_put(train), jax.device_put(test), _decompose(train))


def widened(network: Network, x: Any) -> Callable[..., Any]:
    """A way to call functions of this network in float64, or in its own dtype if it insists."""

    def in_float64(function: Callable[..., Any], *arguments: Any) -> Any:
        with float64_scope():
            return to_numpy(function(*to_float64(arguments)))

    def in_own_dtype(function: Callable[..., Any], *arguments: Any) -> Any:
        with full_products():
            return to_float64(function(*on_device(arguments)))

    try:
        with float64_scope():
            to_float64(network).output_shape("x", to_float64(x))
    except InputError:
        # For example, a recurrent state that is declared as float32.
        return in_own_dtype
    return in_float64


@eqx.filter_jit
def _outputs(network: Network, x: Array) -> Array:
    return jax.vmap(network)(x)


def input_dtype(network: Network) -> Any:
    return min((leaf.dtype for leaf in jax.tree.leaves(network.parameters)), key=epsilon)


def require_room(network: Network, rows: int, test_rows: int = 0) -> None:
    require_memory(
        8 * rows * (_KERNEL_COPIES * rows + 2 * test_rows),
        f"Comparing kernels with {rows:,} rows (examples × outputs)",
        "Use fewer examples (`--examples` in the command).",
        on_host=True,
    )
    require_model_room(network)


def require_model_room(model: PyTree) -> None:
    """`model` may hold shapes in place of its arrays."""
    size = sum(math.prod(getattr(leaf, "shape", (0,))) for leaf in jax.tree.leaves(model))
    require_memory(
        48 * size,
        f"Checking a model of {size:,} parameters",
        "Use a narrower one (`--widths` in the command).",
    )


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """The network, inputs and objective are as the real run has them. The rest is float64.

    `no_rule` says why the model has no infinite-width kernel, and is `None` if it has one.
    """

    network: Network
    x: Array
    x_test: Array | None
    objective: Objective
    against: str
    no_rule: str | None
    trainable: PyTree | None
    shown_shape: tuple[int, ...]

    @staticmethod
    def of(
        model: PyTree,
        x: Any,
        y: Any,
        *,
        against: str,
        loss: Loss | None,
        batch_size: int | None,
        x_test: Any,
        key: PRNGKeyArray | None,
        trainable: PyTree | None,
        apply: Apply | None,
    ) -> "Problem":
        one_of("against", against, ("auto", "infinite_width", "linearized"))
        network = on_device(Network.of(model, trainable, apply))
        dtype = input_dtype(network)
        x, y = on_device(examples("x", x), dtype), examples("y", y)
        shape = network.output_shape("x", x)
        if x_test is not None:
            x_test = on_device(examples("x_test", x_test), dtype)
            if x_test.shape[1:] != x.shape[1:]:
                raise InputError(
                    f"An example of `x_test` has shape {x_test.shape[1:]}, "
                    f"but one of `x` has shape {x.shape[1:]}."
                )
        outputs = jax.ShapeDtypeStruct((len(x), *shape), dtype)
        tests = 0 if x_test is None else len(x_test)
        require_room(network, outputs.size, tests * math.prod(shape))
        key = jax.random.key(0) if key is None else random_key(key)
        targets = on_device(y, jnp.promote_types(dtype, jnp.float32))
        objective = Objective.of(loss, targets, outputs, batch_size, key)

        no_rule = "`apply` may change what it computes." if apply else missing_rule(model, x)
        if against == "infinite_width" and no_rule:
            raise InputError(
                f"The model has no infinite-width kernel: {no_rule} "
                'Use `against="linearized"` to compare it with its own linearisation.'
            )
        if against == "auto":
            against = "linearized" if no_rule else "infinite_width"
        shown = y.shape[1:] if y.size == outputs.size else shape
        return Problem(network, x, x_test, objective, against, no_rule, trainable, shown)

    @functools.cached_property
    def precisely(self) -> Callable[..., Any]:
        return widened(self.network, self.x)

    @functools.cached_property
    def f0(self) -> Float[np.ndarray, "examples *outputs"]:
        return self._start_at("x", self.x)

    @functools.cached_property
    def start(self) -> Float[np.ndarray, " rows"]:
        """The initial outputs on the training inputs and then on the test inputs."""
        if self.x_test is None:
            return self.f0.ravel()
        return np.concatenate([self.f0, self._start_at("x_test", self.x_test)], axis=None)

    def _start_at(self, name: str, x: Array) -> np.ndarray:
        outputs = to_float64(self.precisely(_outputs, self.network, x))
        if not np.isfinite(outputs).all():
            example = np.argwhere(~np.isfinite(outputs))[0, 0]
            raise InputError(
                f"Before training, the model's output on `{name}[{example}]` is not finite. "
                "Look for NaN in its parameters, or scale the inputs."
            )
        return outputs

    @functools.cached_property
    def precise_objective(self) -> Objective:
        with float64_scope():
            return on_device(to_float64(self.objective))

    def kernel_at(self, parameters: PyTree, x1: Any, x2: Any = None) -> np.ndarray:
        return to_float64(self.precisely(kernel_of, self.network.at(parameters), x1, x2))

    @functools.cached_property
    def own(self) -> Frozen:
        kernel = functools.partial(self.kernel_at, self.network.parameters)
        return _frozen(kernel, self.x, self.x_test)

    @functools.cached_property
    def reference(self) -> Frozen:
        """The kernel from which the prediction is made."""
        if self.against == "linearized":
            return self.own
        model = eqx.combine(self.network.parameters, self.network.rest)

        def kernel(x1: Any, x2: Any) -> np.ndarray:
            with float64_scope():
                return np.asarray(
                    analytic(model, *to_float64((x1, x2)), trainable=self.trainable).ntk
                )

        return _frozen(kernel, self.x, self.x_test)
