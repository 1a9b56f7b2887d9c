"""The distribution of an infinitely wide network's outputs over its initialisations."""

from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from ..._device.memory import require_memory
from ..._device.precision import full_products, is_concrete, working_dtype
from ..._errors import InputError
from ..._input.validation import count, examples, positive, real_array
from ..._jaxpr.compiling import jit
from .accuracy import barely_resolved, doubt_of, if_accurate
from .predict import clock_of, flaw_of, require_semidefinite, respond
from .spectrum import AbstractClock, Flow, Spectrum


@final
class Gaussian(eqx.Module):
    """A normal distribution of the outputs on a set of examples, as found in an `Ensemble`.

    A model's different outputs are independent of each other. They share one covariance between the
    examples. The shapes below are those from `ensemble`. Those from `posterior` have no axis of
    times.

    **Attributes:**

    - `mean`: of shape `(times, examples, *outputs)`.
    - `covariance`: of shape `(times, examples, examples)`.
    - `variance`: the diagonal of the covariance, of shape `(times, examples)`. It is never
      negative.

    **Example:**

    ```python
    import jax
    from jaxcond import nn, ntk

    x, y = ntk.examples.smooth_regression(16)
    model = nn.MLP(6, 1, width=16, depth=1, activation="erf", key=jax.random.key(0))
    kernels = ntk.analytic(model, x)
    result = ntk.ensemble(kernels, y[:12], tests=4, times=[0.0, 1.0])
    print(result.test.mean.shape, result.test.variance.shape)  # (2, 4, 1) (2, 4)
    ```
    """

    mean: Float[Array, "*times_examples_outputs"]
    covariance: Float[Array, "*times examples examples"]

    @property
    def variance(self) -> Float[Array, "*times examples"]:
        return jnp.diagonal(self.covariance, axis1=-2, axis2=-1)


@final
class Ensemble(eqx.Module):
    """The distribution of the outputs that `ensemble` or `posterior` gives.

    **Attributes:**

    - `train`: a `Gaussian` for the training examples.
    - `test`: a `Gaussian` for the test examples, or `None` if there are none.
    - `condition_number`: the largest eigenvalue of the training kernel plus the ridge, over its
      smallest. It is ∞ for a singular kernel, such as that of repeated examples. The null
      directions are then not learned.

    **Example:**

    ```python
    import jax
    from jaxcond import nn, ntk

    x, y = ntk.examples.smooth_regression(16)
    model = nn.MLP(6, 1, width=16, depth=1, activation="erf", key=jax.random.key(0))
    kernels = ntk.analytic(model, x)
    result = ntk.ensemble(kernels, y[:12], tests=4, times=[0.0, 1.0])
    print(result.train.covariance.shape, result.test.covariance.shape)  # (2, 12, 12) (2, 4, 4)
    ```
    """

    train: Gaussian
    test: Gaussian | None
    condition_number: Float[Array, ""]


def ensemble(
    kernels: Any,
    y: Float[ArrayLike, "examples *outputs"],
    *,
    tests: int = 0,
    times: Any = None,
    steps: Any = None,
    learning_rate: Any = None,
    ridge: Any = 0.0,
) -> Ensemble:
    """Gives the mean and covariance of a trained, infinitely wide network over its initialisations.

    The initial outputs f(0) are normal, with mean 0 and the NNGP kernel as their covariance.
    Training on the examples X moves them to f(t) = f(0) + Θ(·, X)·H⁻¹·(I − exp(−Ht))·(y − f(0, X)).
    Here Θ is the tangent kernel, and H = Θ(X, X) + ridge·I (Lee et al. 2019, "Wide neural networks
    of any depth evolve as linear models under gradient descent").

    If rounding of the kernel may change the result by over 1%, it raises an `InputError`. Under
    `jit`, `vmap` or `grad` the result is then NaN.

    **Arguments:**

    - `kernels`: the result of `analytic` or `monte_carlo`, or anything with `.ntk` and `.nngp`.
      Compute it on the N training examples followed by the test examples, so that each matrix has
      `N + tests` rows and columns.
    - `y`: the training targets, of shape `(N, *outputs)`.
    - `tests`: the number of test examples, by default 0.
    - `times`: one time or a vector of times of the gradient flow. Time is the learning rate times
      the number of steps. The default is ∞, the end of training.
    - `steps`, `learning_rate`: give both, in place of `times`, for exact gradient descent. `steps`
      is one count or a vector of counts.
    - `ridge`: adds ½·ridge·‖θ − θ₀‖² to the loss ½·Σ(f − y)², which pulls the parameters θ towards
      their initial values. The default is 0.

    **Returns:** an `Ensemble`. Its means and covariances have a leading axis of times, even for one
    time.

    **Example:**

    ```python
    import jax
    from jaxcond import nn, ntk

    x, y = ntk.examples.smooth_regression(16)
    model = nn.MLP(6, 1, width=16, depth=1, activation="erf", key=jax.random.key(0))
    kernels = ntk.analytic(model, x)
    result = ntk.ensemble(kernels, y[:12], tests=4, times=[0.0, 1.0])
    before, after = result.test.variance.mean(axis=1)
    print(result.test.mean.shape, after < before)  # (2, 4, 1) True
    ```
    """
    if not (hasattr(kernels, "ntk") and hasattr(kernels, "nngp")):
        raise InputError(
            "`kernels` must have `.ntk` and `.nngp`. Pass the result of `analytic` or "
            "`monte_carlo`, or `Kernels(ntk, nngp)`."
        )
    named = ("kernels.ntk", kernels.ntk), ("kernels.nngp", kernels.nngp)
    return _solve(named, y, tests, clock_of(times, steps, learning_rate), ridge, is_noise=False)


def posterior(
    nngp: Float[ArrayLike, "points points"],
    y: Float[ArrayLike, "examples *outputs"],
    *,
    tests: int = 0,
    ridge: Any = 0.0,
) -> Ensemble:
    """Gives the Bayesian posterior of an infinitely wide network's outputs (Lee et al. 2018).

    The prior of the outputs f is normal, with mean 0 and covariance K. The targets on the training
    examples X are f plus normal noise. With G = (K(X, X) + ridge·I)⁻¹, the posterior has mean
    K(·, X)·G·y and covariance K − K(·, X)·G·K(X, ·).

    If rounding of the kernel may change the result by over 1%, it raises an `InputError`. Under
    `jit`, `vmap` or `grad` the result is then NaN.

    **Arguments:**

    - `nngp`: the matrix K, such as `analytic(model, x).nngp`. Compute it on the N training examples
      followed by the test examples, so that it has `N + tests` rows and columns.
    - `y`: the training targets, of shape `(N, *outputs)`.
    - `tests`: the number of test examples, by default 0.
    - `ridge`: the variance of the noise, by default 0.

    **Returns:** an `Ensemble` with no axis of times. Its variance is that of f. Add `ridge` for
    that of a new noisy target.

    **Example:**

    ```python
    import jax
    from jaxcond import nn, ntk

    x, y = ntk.examples.smooth_regression(16)
    model = nn.MLP(6, 1, width=16, depth=1, activation="erf", key=jax.random.key(0))
    kernels = ntk.analytic(model, x)
    belief = ntk.posterior(kernels.nngp, y[:12], tests=4, ridge=0.01)
    print(belief.test.mean.shape, belief.test.variance.shape)  # (4, 1) (4,)
    ```
    """
    forever = Flow(np.full(1, np.inf))
    result = _solve((("nngp", nngp),) * 2, y, tests, forever, ridge, is_noise=True)
    train, test = jax.tree.map(lambda leaf: leaf[0], (result.train, result.test))
    return Ensemble(train, test, result.condition_number)


def _solve(
    named: tuple[tuple[str, Any], ...],
    y: Any,
    tests: int,
    clock: AbstractClock,
    ridge: Any,
    *,
    is_noise: bool,
) -> Ensemble:
    y = examples("y", y)
    points = len(y) + count("tests", tests, least=0)
    ntk, nngp = (_joint_kernel(name, kernel, len(y), points) for name, kernel in named)
    if is_concrete(ridge):
        ridge = positive("ridge", ridge, or_zero=True)
    times = len(jax.tree.leaves(clock)[0])
    require_memory(
        (6 * times + 4) * points**2 * max(ntk.dtype.itemsize, 4),
        f"The covariance of {points:,} points at {times:,} time(s)",
        "Use fewer points or times, or `predict` for the mean alone.",
    )
    result, flaws, doubt = _moments(ntk, nngp, y, clock, ridge, ridge if is_noise else 0.0)
    for (name, _), flaw in zip(named, flaws, strict=True):
        require_semidefinite(name, flaw)
    return if_accurate(result, doubt, working_dtype(ntk))


def _joint_kernel(name: str, kernel: Any, train: int, points: int) -> Array | np.ndarray:
    kernel = real_array(name, kernel)
    if kernel.shape != (points, points):
        raise InputError(
            f"For {train} targets and `tests={points - train}`, `{name}` must have shape "
            f"{(points, points)}, not {kernel.shape}. Compute it on the training examples "
            "followed by the test examples, and give the number of those as `tests`."
        )
    return kernel


@jit
def _moments(
    ntk: Array, nngp: Array, y: Array, clock: AbstractClock, ridge: Array, noise: Array
) -> tuple[Ensemble, tuple[Array, Array], Array]:
    dtype, kernel_dtype = working_dtype(ntk, nngp, y), working_dtype(ntk)
    ntk, nngp, y, clock, ridge, noise = jax.tree.map(
        lambda leaf: leaf.astype(dtype), (ntk, nngp, y, clock, ridge, noise)
    )
    n, identity = len(y), jnp.eye(len(y), dtype=dtype)
    with full_products():
        rows = ntk[:, :n] + ridge * jnp.eye(len(ntk), n, dtype=dtype)
        (learned, dual), spectrum = respond((rows[:n], identity, clock))
        # Once every direction is learned, what is left of f(0) is 0 and not rounding.
        is_settled = jnp.all(clock.learned(spectrum.values) == 1, axis=1)[:, None, None]
        left = jnp.where(is_settled, 0, identity[None] - learned) + ridge * dual

        def gaussian(gain: Array, from_start: Array) -> Gaussian:
            covariance = from_start + noise * gain @ gain.mT
            covariance = (covariance + covariance.mT) / 2
            on_diagonal = jnp.eye(gain.shape[1], dtype=bool)[None]
            covariance = jnp.where(on_diagonal & (covariance < 0), 0, covariance)
            return Gaussian(jnp.tensordot(gain, y, 1), covariance)

        train = gaussian(learned - ridge * dual, left @ nngp[:n, :n] @ left.mT)
        test = None
        if len(ntk) > n:
            gain = ntk[n:, :n] @ dual
            with_start = nngp[None, n:] - gain @ nngp[:n]
            test = gaussian(gain, with_start[..., n:] - with_start[..., :n] @ gain.mT)
        prior = Spectrum.of(jax.lax.stop_gradient(nngp))
        hides_modes = (ridge > 0) | (barely_resolved(spectrum) > 0)
        doubt = doubt_of(rows, spectrum, y, clock, kernel_dtype, hides_modes)
    flaws = flaw_of(ntk, spectrum), flaw_of(nngp, prior)
    return Ensemble(train, test, spectrum.condition_number()), flaws, doubt
