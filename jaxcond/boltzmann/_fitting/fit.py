import itertools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Float, PRNGKeyArray, Shaped

from ..._device.precision import float64_scope, on_device, to_float64, to_numpy
from ..._errors import InputError
from ..._input.validation import count, key_or_default, one_of, positive
from ..._jaxpr.compiling import repeated
from ..._training.loop import run_chunks
from ..._training.optimizers import Optimizer, checked_optimizer
from .._machines.limits import MOST_STEPS, require_chains, sweep_work
from .._machines.machine import AbstractMachine, Machine, checked_machine, in_one_dtype
from .._machines.patterns import Patterns
from .._machines.penalty import pull
from .._sampling.gibbs import find_colouring
from .._summed.exact import clamped_phase, free_phase, require_clamped, require_exact
from .._summed.minimize import CONVERGED, EVALUATIONS, Point, minimize
from .centred import CentredAdam, with_matched_biases
from .contrastive import Contrast, bounds_of, first_chains
from .matching import match_moments, rounds_for

Visit = Callable[[int, Point], None]

DEFAULT_STEPS = {"exact": 10_000, "em": 1000, "cd": 3000, "pcd": 3000}
_NUDGES, _NUDGE = 3, 0.5
_REPORTS = 50
_BATCH_SIZES, _BATCH_WORK = (100, 1000), 10**7


@repeated()
def fit(
    model: Machine,
    data: Shaped[ArrayLike, "rows visible"],
    *,
    method: str = "exact",
    key: PRNGKeyArray | None = None,
    weights: Float[ArrayLike, " rows"] | None = None,
    penalty: float = 0,
    steps: int | None = None,
    optimizer: Optimizer | None = None,
    batch_size: int | None = None,
    sweeps: int = 1,
    callback: Callable[[int, Machine], None] | None = None,
) -> Machine:
    """Fits a machine's weights and biases to rows of 0 and 1.

    There are four methods. The first two sum over every state, so they need a small model.

    - `"exact"` maximises the likelihood until the moments match to 1e-8, and warns if `steps` runs
      out first. With hidden units the optimum is a local one, and an idle hidden unit is nudged off
      its saddle point.
    - `"em"` alternates `data_projection` and `model_projection`. Without a penalty, that never
      raises the KL.
    - `"cd"`, contrastive divergence, takes the model's moments from Gibbs chains that start at each
      batch of rows. It is biased.
    - `"pcd"`, persistent contrastive divergence, keeps its chains from step to step.

    With no hidden units and the default optimizer, `"pcd"` matches the moments of all rows at once.
    Unless `steps` is given, it goes on until the model's moments agree with them to within their
    sampling error, for at most 30,000 steps. Its chains start from the data, so `check` the result
    for other modes.

    **Arguments:**

    - `model`: the `BoltzmannMachine` or `RBM` to start from.
    - `data`: rows of 0 and 1, of shape (rows, visible units).
    - `method`: one of the four above, `"exact"` by default.
    - `key`: the chains' random key. By default a fixed one.
    - `weights`: the count or the probability of each row, of shape (rows,). By default each row
      counts once.
    - `penalty`: the L2 penalty λ, 0 by default. (λ/2)·Σ w_ij² is taken from the log-likelihood of
      all rows. Biases are not penalised.
    - `steps`: by default at most 10,000 for `"exact"`, at most 1000 for `"em"`, and 3000 for the
      others.
    - `optimizer`: any of optax's, for `"cd"` and `"pcd"`. The default is Adam with a cosine decay,
      which centres each unit on its mean and takes larger steps for rare units. If the biases are
      all 0, the default starts them from the data's rates.
    - `batch_size`: the number of chains, and of rows in a batch. By default 1000, and down to 100
      for a large model. With your own `optimizer` the default is 100.
    - `sweeps`: the Gibbs sweeps before each step, 1 by default.
    - `callback`: `callback(step, model)` is called at the start and along the way.

    **Returns:** the fitted machine, of the same kind as `model`.

    **Example:**

    ```python
    import jax
    from jaxcond import boltzmann

    rows, counts = [[0, 0], [0, 1], [1, 0], [1, 1]], [40, 10, 10, 40]
    start = boltzmann.BoltzmannMachine.random(2, key=jax.random.key(0))
    model = boltzmann.fit(start, rows, weights=counts)
    print(f"{model.weights[0, 1]:.2f}")  # 2.77
    ```
    """
    method = one_of("method", method, DEFAULT_STEPS)
    patterns, rows = Patterns.counted(data, weights, checked_machine(model).visible)
    decay, is_open_ended = positive("penalty", penalty, or_zero=True) / rows, steps is None
    steps = DEFAULT_STEPS[method] if steps is None else count("steps", steps, most=MOST_STEPS)
    key = key_or_default(key)

    def visit(step: int, vector: Point) -> None:
        if callback is not None:
            callback(step, model.with_vector(np.array(vector)))

    visit(0, np.asarray(model.to_vector()))
    if method in ("cd", "pcd"):
        if batch_size is None:
            batch_size = default_batch_size(model) if optimizer is None else _BATCH_SIZES[0]
        sizes = count("batch_size", batch_size), count("sweeps", sweeps)
        require_chains(
            model, sizes[0], steps * sizes[1], "Use fewer units, `steps`, `batch_size` or `sweeps`."
        )
        if optimizer is None:
            model = with_matched_biases(model, patterns)
            if method == "pcd" and not model.hidden:
                rounds = rounds_for(model, *sizes) if is_open_ended else (steps,)
                return model.with_vector(
                    match_moments(model, patterns, rows, decay, rounds, *sizes, key, visit)
                )
            optimizer = on_device(CentredAdam(in_one_dtype(model), patterns, steps, decay=decay))
        vector = _contrast(
            model,
            patterns,
            decay,
            method == "pcd",
            checked_optimizer(optimizer),
            steps,
            *sizes,
            key,
            visit,
        )
    elif optimizer is not None:
        raise InputError(f'`optimizer` is for the methods "cd" and "pcd", not {method!r}.')
    else:
        with float64_scope(), repeated(EVALUATIONS * (10 if model.hidden else 1)):
            precise = require_exact(to_float64(model))
            require_clamped(model, patterns)
            vector = (_maximise if method == "exact" else _alternate)(
                precise, patterns, decay, steps, visit
            )
    return model.with_vector(vector)


def default_batch_size(model: AbstractMachine) -> int:
    return int(np.clip(_BATCH_WORK // sweep_work(model, 1), *_BATCH_SIZES))


def _maximise(model: Any, data: Patterns, decay: float, steps: int, visit: Visit) -> Point:
    target = on_device(data) if model.hidden else np.asarray(clamped_phase(model, data)[1])
    counter = itertools.count(1)
    best = minimize(
        model, target, steps, visit=lambda point: visit(next(counter), point), decay=decay
    )
    # An idle hidden unit is a stationary point too, and so flat that it holds a search.
    generator = np.random.default_rng(0)
    for _ in range(_NUDGES if model.hidden and best[2] <= CONVERGED else 0):
        if not _has_idle_unit(model.with_vector(best[0])):
            break
        nudged = best[0] + _NUDGE * generator.normal(size=best[0].shape)
        trial = minimize(model.with_vector(nudged), target, steps, decay=decay)
        if trial[1] < best[1] - 1e-6:
            best = trial
    visit(next(counter), best[0])
    if not best[2] <= CONVERGED:
        message = f"The fit stopped with the moments {best[2]:.2g} apart. Raise `steps`."
        warnings.warn(message, stacklevel=3)
    return best[0]


def _has_idle_unit(model: Any) -> bool:
    """Whether some hidden unit is barely coupled, or is always on or always off."""
    strongest = np.abs(model.couplings()[0][model.visible :]).max(axis=1)
    means = np.asarray(free_phase(model)[1])[-model.hidden :]
    return bool(np.any((strongest < 1) | (np.minimum(means, 1 - means) < 1e-3)))


def _alternate(model: Any, data: Patterns, decay: float, steps: int, visit: Visit) -> Point:
    for step in range(1, steps + 1):
        clamped = np.asarray(clamped_phase(model, data)[1])
        free = np.asarray(free_phase(model)[1]) + pull(model, model.to_vector(), decay)
        gap = float(np.abs(clamped - free).max())
        if gap <= CONVERGED:
            break
        # The target is about to move, so a close match to it is wasted.
        goal = max(CONVERGED / 4, gap / 100 if model.hidden else 0)
        model = model.with_vector(minimize(model, clamped, goal=goal, decay=decay)[0])
        visit(step, model.to_vector())
    return model.to_vector()


def _contrast(
    model: Any,
    data: Patterns,
    decay: float,
    is_persistent: bool,
    optimizer: Optimizer,
    steps: int,
    batch_size: int,
    sweeps: int,
    key: PRNGKeyArray,
    visit: Visit,
) -> Point:
    colouring, model = find_colouring(model, is_fixed=False), in_one_dtype(model)
    start_key, key = jax.random.split(key)
    rows, bounds = on_device((data.rows, bounds_of(data.shares)))
    strength = jnp.asarray(decay, model.weights.dtype) if decay else None
    rule = Contrast(colouring, rows, bounds, batch_size, sweeps, key, strength)
    chains = first_chains(model, batch_size, start_key) if is_persistent else None
    for chunk in run_chunks(
        rule, model, optimizer, steps, state=chains, length=-(-steps // _REPORTS)
    ):
        model = to_numpy(chunk.parameters)
        visit(min(int(chunk.steps[-1]) + 1, steps), model.to_vector())
    return model.to_vector()
