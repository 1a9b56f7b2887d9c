"""The exact flow of two layers from a start that is balanced but not aligned."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._device.memory import require_memory
from .._device.precision import coarsest_dtype, epsilon, full_products, is_concrete, working_dtype
from .._errors import InputError
from .._input.validation import real_array
from .._jaxpr.compiling import jit
from ._data import paired_rows, require_sizes, span_and_whiteness
from ._model import DeepLinear

Matrix = Float[Array, "rows columns"]

# The derivative follows the flow in this many exact steps, each of at most this much ‖F‖·t.
_STEPS, _REACH = 256, 3.0


def exact_two_layer(
    model: DeepLinear,
    x: Float[ArrayLike, "examples inputs"],
    y: Float[ArrayLike, "examples outputs"],
    times: Float[ArrayLike, " times"],
) -> Float[Array, "times outputs inputs"]:
    """Predicts the whole product W₂W₁ of a two-layer network, from a start that is not aligned.

    It is the exact gradient flow on ½·mean‖y − W₂W₁x‖². The inputs must be whitened, and the start
    must be λ-balanced: W₂ᵀW₂ − W₁W₁ᵀ = λI. Anything else raises `InputError`, as does a first layer
    that reaches outside the inputs' span. Traced arrays cannot be checked for that.

    With Q = [W₁ᵀ; W₂], Σ = E[yxᵀ], F = [[−λI/2, Σᵀ], [Σ, λI/2]] and φ(f) = (e^{2ft} − 1)/(2f), the
    flow is `QQᵀ(t) = e^{Ft}Q₀[I + Q₀ᵀφ(F)Q₀]⁻¹Q₀ᵀe^{Ft}` (after Fukumizu 1998, Braun et al. 2022,
    Dominé et al. 2024). It is evaluated so that no time overflows. Derivatives are exact up to
    ‖F‖·t = 768. Later they exist if the flow has settled by then, and are NaN otherwise.

    **Arguments:**

    - `model`: a `DeepLinear` of two layers at its start, such as `DeepLinear.balanced` draws.
    - `x`: the whitened inputs, shape (examples, inputs).
    - `y`: the targets, shape (examples, outputs).
    - `times`: learning rate × steps, shape (times,). Each is at least 0, and may be infinite.

    **Returns:**

    W₂W₁ at each time, shape (times, outputs, inputs).

    **Example:**

    ```python
    import jax
    import numpy as np
    from jaxcond import deep_linear

    x, y = deep_linear.examples.hierarchy(levels=1)
    model = deep_linear.DeepLinear.balanced([2, 2, 3], scale=0.1, key=jax.random.key(0))
    products = deep_linear.exact_two_layer(model, x, y, [0.0, 1.0, np.inf])
    print(np.allclose(products[-1], y.T @ x / len(x), atol=1e-3))  # True
    ```
    """
    if not isinstance(model, DeepLinear) or model.layers != 2:
        raise InputError("`model` must be a DeepLinear of two layers.")
    inputs, targets = paired_rows(x, y)
    require_sizes(model.sizes, inputs.shape[1], targets.shape[1])
    moments = real_array("times", times, finite=False)
    if moments.ndim > 1 or (is_concrete(moments) and not np.all(np.asarray(moments) >= 0)):
        raise InputError(f"`times` must be a vector of numbers of at least 0, not {times!r}.")
    size = model.sizes[0] + model.sizes[2]
    require_memory(
        32 * (moments.size + 1) * size**2,
        f"The flow of {size:,} inputs and outputs at {moments.size:,} times",
        "Ask for fewer `times` at once.",
    )
    if is_concrete(model):
        _require_balance(model)
    if is_concrete(inputs):
        _require_whiteness(model, np.asarray(inputs))
    return _product(model.weights, inputs, targets, moments.reshape(-1))


def _allowance(*arrays: object) -> float:
    return epsilon(coarsest_dtype(arrays)) ** (2 / 3)


def _require_balance(model: DeepLinear) -> None:
    first, second = (np.asarray(weight, np.float64) for weight in model.weights)
    grams = second.T @ second, first @ first.T
    spread = np.ptp(np.linalg.eigvalsh(grams[0] - grams[1]))
    if spread > _allowance(model) * max(map(np.linalg.norm, grams)):
        raise InputError(
            f"The start is not λ-balanced: the eigenvalues of W₂ᵀW₂ − W₁W₁ᵀ differ by "
            f"{spread:.3g}, where they must be equal. Use `DeepLinear.balanced`."
        )


def _require_whiteness(model: DeepLinear, x: np.ndarray) -> None:
    allowance, values = _allowance(model, x), x.astype(np.float64)
    span, distance = span_and_whiteness(values.T @ values / len(x), allowance)
    if distance > allowance:
        raise InputError(
            f"`x` is not whitened: an eigenvalue of E[xxᵀ] is {distance:.3g} away from 1. "
            "Use `deep_linear.whiten(x)`."
        )
    if is_concrete(model):
        first = np.asarray(model.weights[0], np.float64)
        if np.linalg.norm(first - first @ span) > allowance * np.linalg.norm(first):
            raise InputError(
                f"`x` is whitened only on a span of {np.trace(span):.0f} of its {len(span)} "
                "dimensions, and the first layer reaches outside it. Drop the dependent columns."
            )


@jit
def _product(weights: tuple[Matrix, Matrix], x: Matrix, y: Matrix, times: Array) -> Array:
    dtype = working_dtype(*weights, x, y)
    (first, second), x, y, times = jax.tree.map(lambda a: a.astype(dtype), (weights, x, y, times))
    (hidden, inputs), outputs = first.shape, len(second)
    with full_products():
        cross = y.T @ x / len(x)
        shift = (jnp.sum(second**2) - jnp.sum(first**2)) / hidden / 2
        generator = jnp.block(
            [
                [-shift * jnp.eye(inputs, dtype=dtype), cross.T],
                [cross, shift * jnp.eye(outputs, dtype=dtype)],
            ]
        )
        factors = _factors(generator, jnp.vstack([first.T, second]), times)
    return factors[:, inputs:, :inputs]


@jax.custom_jvp
def _factors(generator: Matrix, start: Matrix, times: Array) -> Float[Array, "times size size"]:
    """QQᵀ. In F's eigenbasis it is a block of the projector on the columns of [√φ·Q₀; I]."""
    info = jnp.finfo(start.dtype)
    rates, basis = jnp.linalg.eigh(generator)
    size = jnp.abs(rates).max()
    # A rate that is rounding would start a mode of its own, given long enough.
    rates = jnp.where(jnp.abs(rates) > 8 * info.eps * size, rates, 0)
    rows = basis.T @ start
    # In echelon form, with the fastest rows first, each column is ruled by a row of its own. Its
    # growth can then be divided out without making the columns parallel.
    order = jnp.argsort(jnp.where(jnp.any(rows != 0, axis=1), -rates, jnp.inf))
    rates, basis = rates[order], basis[:, order]
    echelon = jnp.linalg.qr(rows[order].T, mode="r").T
    speeds = jnp.where(rates == 0, 1, 2 * jnp.abs(rates))

    def at(t: Array) -> Array:
        t = jnp.clip(t, info.tiny**0.5, 1 / info.eps**2 / jnp.maximum(size, info.tiny**0.25))
        settled = jnp.log(jnp.where(rates == 0, t, -jnp.expm1(-speeds * t) / speeds)) / 2
        growth, rest = jnp.maximum(rates, 0), settled[:, None] + jnp.log(jnp.abs(echelon))
        ruler = jnp.argmax(growth[:, None] * t + rest, axis=0)
        top_growth, top_rest = growth[ruler], jnp.take_along_axis(rest, ruler[None], axis=0)[0]
        is_grown = top_growth * t + top_rest > 0
        top_growth, top_rest = jnp.where(is_grown, top_growth, 0), jnp.where(is_grown, top_rest, 0)
        # Rates are subtracted before they meet a huge time, so that equal ones cancel exactly.
        logs = (growth[:, None] - top_growth[None]) * t + (rest - top_rest[None])
        columns = jnp.vstack(
            [jnp.sign(echelon) * jnp.exp(logs), jnp.diag(jnp.exp(-top_growth * t - top_rest))]
        )
        triangle = jnp.linalg.qr(columns, mode="r")
        block = jax.scipy.linalg.solve_triangular(triangle, columns[: len(rates)].T, trans="T").T
        factor = basis @ (jnp.exp(jnp.minimum(rates, 0) * t - settled)[:, None] * block)
        return factor @ factor.T

    return jax.vmap(at)(times)


@_factors.defjvp
def _factors_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # Neither eigenvectors nor an echelon form have derivatives where rates repeat or Q₀ lacks rank.
    # This rule is traced after the caller's own `full_products` has ended.
    with full_products():
        value = _factors(*primals)
        stepped, change = jax.jvp(jax.vmap(_stepped, (None, None, 0)), primals, tangents)
    gap, scale = (
        jnp.abs(part).max(axis=(1, 2), keepdims=True) for part in (stepped - value, value)
    )
    return value, change * jnp.where(gap <= epsilon(value.dtype) ** 0.25 * scale, 1, jnp.nan)


def _stepped(generator: Matrix, start: Matrix, t: Array) -> Matrix:
    size = len(generator)
    norm = jax.lax.stop_gradient(jnp.abs(jnp.linalg.eigvalsh(generator)).max())
    step = jnp.minimum(t / _STEPS, _REACH / jnp.maximum(norm, math.sqrt(epsilon(t.dtype))))
    identity = jnp.eye(size, dtype=start.dtype)
    # Van Loan's block exponential gives e^{Fh} and e^{−Fh}·φ(F) together.
    blocks = jax.scipy.linalg.expm(
        step * jnp.block([[-generator, identity], [jnp.zeros_like(identity), generator]])
    )
    growth = blocks[size:, size:]
    integral = growth @ blocks[:size, size:]

    def advance(factor: Matrix, _: None) -> tuple[Matrix, None]:
        damping = jnp.eye(factor.shape[1], dtype=factor.dtype) + factor.T @ integral @ factor
        root = jnp.linalg.cholesky(damping)
        return jax.scipy.linalg.solve_triangular(root, (growth @ factor).T, lower=True).T, None

    factor = jax.lax.scan(advance, start, length=_STEPS)[0]
    return factor @ factor.T
