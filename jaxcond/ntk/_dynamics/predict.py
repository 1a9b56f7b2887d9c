from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from ..._device.memory import require_memory
from ..._device.precision import epsilon, full_products, is_concrete, working_dtype
from ..._errors import InputError
from ..._input.validation import examples, positive, real_array
from ..._jaxpr.compiling import jit
from .accuracy import barely_resolved, doubt_of, if_accurate
from .spectrum import AbstractClock, Descent, Flow, Spectrum


@final
class Prediction(eqx.Module):
    """The outputs that `predict` gives for training under a frozen kernel.

    **Attributes:**

    - `train`: the outputs on the training examples, of shape `(times, examples, *outputs)`.
    - `test`: those on the test examples, of shape `(times, tests, *outputs)`. It is `None` without
      a `test_kernel`.
    - `condition_number`: the kernel's largest eigenvalue over its smallest. It is ∞ if the kernel
      is singular to within rounding.
    - `unlearnable`: the share of ‖y − f(0)‖² that lies in the kernel's null space. Training never
      removes that part.

    **Example:**

    ```python
    import numpy as np
    from jaxcond import ntk

    # This kernel cannot move the second example.
    prediction = ntk.predict(np.diag([1.0, 0.0]), np.ones(2), 0)
    print(prediction.train, prediction.unlearnable)  # [[1. 0.]] 0.5
    ```
    """

    train: Float[Array, "times examples *outputs"]
    test: Float[Array, "times tests *outputs"] | None
    condition_number: Float[Array, ""]
    unlearnable: Float[Array, ""]


def predict(
    kernel: Float[ArrayLike, "rows rows"],
    y: Float[ArrayLike, "examples *outputs"],
    f0: Float[ArrayLike, "examples *outputs"],
    *,
    times: Any = None,
    steps: Any = None,
    learning_rate: Any = None,
    test_kernel: Float[ArrayLike, "test_rows rows"] | None = None,
    test_f0: Float[ArrayLike, "tests *outputs"] | None = None,
) -> Prediction:
    """Predicts the outputs during training from a frozen kernel, without training a network.

    Gradient flow on ½·Σ(f − y)² under the kernel Θ gives f(t) = y + exp(−Θt)(f(0) − y) (Jacot et
    al. 2018). Gradient descent has (I − learning_rate·Θ)^steps in place of the exponential.

    If rounding of the kernel may change the result by over 1%, it raises an `InputError`. Under
    `jit`, `vmap` or `grad` the result is then NaN.

    **Arguments:**

    - `kernel`: the kernel on the N training examples. With O outputs, its shape is `(N, N)` if all
      outputs share it, or `(N·O, N·O)` in the order of `y.reshape(-1)`.
    - `y`: the targets, of shape `(N, *outputs)`.
    - `f0`: the network's initial outputs, of the same shape, or one number for all.
    - `times`: one time or a vector of times of the gradient flow. Time is the learning rate times
      the number of steps. The default is ∞, the end of training.
    - `steps`, `learning_rate`: give both, in place of `times`, for exact gradient descent. `steps`
      is one count or a vector of counts.
    - `test_kernel`: the kernel between the test examples, in its rows, and the training examples,
      in its columns. By default there are no test examples.
    - `test_f0`: the initial outputs on the test examples, or one number for all. A `test_kernel`
      needs it, unless `f0` is 0.

    **Returns:** a `Prediction`. Its outputs have a leading axis of times, even for one time.

    **Example:**

    ```python
    import jax
    from jaxcond import nn, ntk

    x, y = ntk.examples.smooth_regression(16)
    model = nn.MLP(6, 1, width=16, depth=1, activation="erf", key=jax.random.key(0))
    kernel, f0 = ntk.empirical(model, x), jax.vmap(model)(x)
    prediction = ntk.predict(kernel, y, f0, steps=[0, 100], learning_rate=0.01)
    before, after = ((prediction.train - y[None]) ** 2).sum(axis=(1, 2))
    print(prediction.train.shape, after < before)  # (2, 16, 1) True
    ```
    """
    kernel, y = real_array("kernel", kernel), examples("y", y)
    f0 = _like("f0", f0, y.shape)
    if kernel.shape not in ((len(y),) * 2, (y.size,) * 2):
        raise InputError(
            f"For `y` of shape {y.shape}, `kernel` must be square with side N = {len(y)} or "
            f"N·O = {y.size}, but its shape is {kernel.shape}."
        )
    test_kernel, test_f0 = _test_points(test_kernel, test_f0, kernel, y, f0)
    clock = clock_of(times, steps, learning_rate)
    require_memory(
        4 * kernel.dtype.itemsize * (kernel.size + len(jax.tree.leaves(clock)[0]) * y.size),
        "The prediction",
        "Use fewer examples or times, or the (N, N) kernel.",
    )
    prediction, flaw, doubt = _predict(kernel, y, f0, clock, test_kernel, test_f0)
    require_semidefinite("kernel", flaw)
    return if_accurate(prediction, doubt, working_dtype(kernel))


def flaw_of(kernel: Array, spectrum: Spectrum) -> Float[Array, ""]:
    """How far a kernel is from symmetric and positive semidefinite, as a share of its scale."""
    scale = jnp.maximum(jnp.abs(kernel).max(), jnp.finfo(kernel.dtype).tiny)
    return jnp.maximum(
        jnp.abs(kernel - kernel.T).max() / scale,
        -spectrum.most_negative / jnp.maximum(scale, spectrum.values[-1]),
    )


def require_semidefinite(name: str, flaw: Array) -> None:
    # Wide enough for a float32 kernel that was cast to float64.
    if is_concrete(flaw) and float(flaw) > 1e-3:
        raise InputError(
            f"`{name}` must be symmetric and positive semidefinite, but it misses by "
            f"{float(flaw):.2g} of its scale. Pass the training inputs' own kernel."
        )


def _like(name: str, value: Any, shape: tuple[int, ...]) -> Array | np.ndarray:
    array = real_array(name, value)
    if array.ndim == 0:
        return array
    if len(array) != shape[0] or array.size != np.prod(shape):
        raise InputError(f"`{name}` must have shape {shape} or be one number, not {array.shape}.")
    return array.reshape(shape)


def _test_points(test_kernel: Any, test_f0: Any, kernel: Any, y: Any, f0: Any) -> tuple[Any, Any]:
    if test_kernel is None:
        if test_f0 is not None:
            raise InputError("`test_f0` needs a `test_kernel`.")
        return None, None
    test_kernel = real_array("test_kernel", test_kernel)
    per_example = len(kernel) // len(y)
    if test_kernel.shape[1:] != kernel.shape[1:] or len(test_kernel) % per_example:
        raise InputError(
            f"`test_kernel` must have {per_example} row(s) per test example and {len(kernel)} "
            f"columns, like `kernel`, but its shape is {test_kernel.shape}."
        )
    if test_f0 is None:
        if not is_concrete(f0) or np.any(np.asarray(f0)):
            raise InputError("`test_kernel` needs `test_f0`, the initial outputs at those points.")
        test_f0 = 0
    return test_kernel, _like("test_f0", test_f0, (len(test_kernel) // per_example, *y.shape[1:]))


def clock_of(times: Any, steps: Any, learning_rate: Any) -> AbstractClock:
    if (steps is None) != (learning_rate is None) or (times is not None and steps is not None):
        raise InputError(
            "Give either `times` (learning rate × steps), or `steps` with `learning_rate`."
        )
    name, value = ("times", times) if steps is None else ("steps", steps)
    durations: Any = real_array(name, np.inf if value is None else value, finite=name == "steps")
    if durations.ndim > 1:
        raise InputError(f"`{name}` must be a number or a vector, not of shape {durations.shape}.")
    if is_concrete(durations):
        host = np.asarray(durations)
        if not np.all(host >= 0) or (name == "steps" and np.any(host % 1)):
            kind = "whole numbers" if name == "steps" else "numbers"
            raise InputError(f"`{name}` must be {kind} of at least 0, not {value!r}.")
    if steps is None:
        return Flow(durations.reshape(-1))
    if is_concrete(learning_rate):
        learning_rate = np.asarray(positive("learning_rate", learning_rate))
    return Descent(durations.reshape(-1), learning_rate)


@jit
def _predict(
    kernel: Array,
    y: Array,
    f0: Array,
    clock: AbstractClock,
    test_kernel: Array | None,
    test_f0: Array | None,
) -> tuple[Prediction, Array, Array]:
    dtype, kernel_dtype = working_dtype(kernel, y, f0), working_dtype(kernel)
    kernel, y, f0, clock = jax.tree.map(lambda leaf: leaf.astype(dtype), (kernel, y, f0, clock))
    f0 = jnp.broadcast_to(f0, y.shape)
    with full_products():
        (movement, dual), spectrum = respond((kernel, y - f0, clock))
        train = f0[None] + movement.reshape(len(movement), *y.shape)
        test = None
        if test_kernel is not None and test_f0 is not None:
            moved = jnp.einsum("sr,trc->tsc", test_kernel, dual)
            tests = len(test_kernel) * len(y) // len(kernel)
            shape = (len(dual), tests, *y.shape[1:])
            test = jnp.broadcast_to(test_f0, shape) + moved.reshape(shape)
        unlearnable = spectrum.unlearnable(y - f0)
        rows = kernel if test_kernel is None else jnp.concatenate([kernel, test_kernel])
        hides_modes = barely_resolved(spectrum) > 1
        doubt = doubt_of(rows, spectrum, y - f0, clock, kernel_dtype, hides_modes)
        # Points so close that most modes vanish at once count as repeats of one another.
        doubt = jnp.where(hides_modes | (spectrum.values[len(kernel) // 2] > 0), doubt, 0)
    flaw = flaw_of(kernel, spectrum)
    return Prediction(train, test, spectrum.condition_number(), unlearnable), flaw, doubt


def _apply(spectrum: Spectrum, residual: Array, clock: AbstractClock) -> tuple[Array, Array]:
    coordinates = spectrum.coordinates(residual)
    return (
        spectrum.combine(clock.learned(spectrum.values), coordinates),
        spectrum.combine(clock.dual(spectrum.values), coordinates),
    )


@eqx.filter_custom_jvp
def respond(problem: tuple[Array, Array, AbstractClock]) -> tuple[tuple[Array, Array], Spectrum]:
    """How far the outputs move from a residual, and the α for which that is kernel·α."""
    kernel, residual, clock = problem
    spectrum = Spectrum.of(kernel)
    return _apply(spectrum, residual, clock), spectrum


@respond.def_jvp
# A derivative rule is traced later, when the caller's precision has ended.
@full_products()
def _respond_jvp(primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    # Eigenvectors have no derivative where eigenvalues repeat, though a function of the matrix
    # does: the Daleckii–Krein formula gives it from divided differences.
    ((kernel, residual, clock),), ((d_kernel, d_residual, d_clock),) = primals, tangents
    spectrum = Spectrum.of(kernel)
    filled = jax.tree.map(
        lambda primal, tangent: jnp.zeros_like(primal) if tangent is None else tangent,
        (residual, clock),
        (d_residual, d_clock),
    )
    outputs, changes = jax.jvp(lambda *rest: _apply(spectrum, *rest), (residual, clock), filled)
    if d_kernel is not None:
        vectors, coordinates = spectrum.vectors, spectrum.coordinates(residual)
        rotated = vectors.T @ (d_kernel + d_kernel.T) @ vectors / 2
        changes = tuple(
            change
            + jnp.einsum(
                "rm,tmn,nc->trc",
                vectors,
                _divided_differences(factors, spectrum.values) * rotated[None],
                coordinates,
            )
            for change, factors in zip(changes, (clock.learned, clock.dual), strict=True)
        )
    return (outputs, spectrum), (changes, jax.tree.map(jnp.zeros_like, spectrum))


def _divided_differences(factors: Any, values: Array) -> Float[Array, "times modes modes"]:
    levels, slopes = jax.jvp(factors, (values,), (jnp.ones_like(values),))
    gaps = (values[:, None] - values[None])[None]
    close = jnp.abs(gaps) <= epsilon(values.dtype) ** (1 / 3) * values[None, None]
    return jnp.where(
        close,
        (slopes[:, :, None] + slopes[:, None]) / 2,
        (levels[:, :, None] - levels[:, None]) / jnp.where(close, 1, gaps),
    )
