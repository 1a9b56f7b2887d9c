import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, Shaped

from ..._device.precision import full_products, is_concrete
from ..._device.random import uniform
from ..._device.sharding import on_all_devices, spread
from ..._errors import InputError
from ..._input.validation import count, random_key, real_array
from ..._jaxpr.compiling import filter_jit
from .._machines.limits import require_chains
from .._machines.machine import AbstractMachine, checked_machine, in_one_dtype
from .._machines.patterns import binary
from .gibbs import (
    AbstractSweeper,
    Colouring,
    Heat,
    Held,
    States,
    coin_flips,
    find_colouring,
    sweeper_for,
)


def sample(
    model: AbstractMachine,
    *,
    chains: int,
    sweeps: int,
    key: PRNGKeyArray,
    start: Shaped[ArrayLike, "*chains units"] | None = None,
    clamp: Bool[ArrayLike, " units"] | None = None,
    betas: Float[ArrayLike, " replicas"] | None = None,
) -> Float[Array, "chains units"]:
    """Draws states from the model, by running independent Gibbs chains.

    **Arguments:**

    - `model`: a `BoltzmannMachine` or an `RBM`.
    - `chains`: the number of chains. Each gives one state.
    - `sweeps`: how often each chain updates all its units. With too few, the states still depend on
      the start.
    - `key`: a JAX random key.
    - `start`: the first states, of shape (units,) or (chains, units). By default they are random.
    - `clamp`: booleans of shape (units,) that mark the units which keep their values from `start`.
    - `betas`: inverse temperatures that fall from 1, such as `[1, 0.5, 0.25]`. They turn on
      parallel tempering, which helps chains to move between modes. Each chain gets a replica at
      every temperature, and neighbours may swap after each sweep.

    **Returns:** the last states as 0 and 1 in the model's dtype, of shape (chains, units).

    **Example:**

    ```python
    import jax
    from jaxcond import boltzmann

    pair = boltzmann.BoltzmannMachine([[0, 1], [1, 0]], [0, 0])
    states = boltzmann.sample(pair, chains=100, sweeps=20, key=jax.random.key(0))
    print(states.shape)  # (100, 2)
    ```
    """
    units, chains = checked_machine(model).units, count("chains", chains)
    if start is not None:
        start = binary("start", start)
        if start.shape not in ((units,), (chains, units)):
            raise InputError(
                f"`start` must have shape ({units},) or ({chains}, {units}), not {start.shape}."
            )
    if clamp is not None:
        clamp = binary("clamp", clamp)
        if start is None or clamp.shape != (units,):
            raise InputError(
                f"`clamp` must be a mask of {units} units, whose values are in `start`."
            )
    ladder = None if betas is None else _checked_betas(betas)
    replicas = 1 if ladder is None else len(ladder)
    sweeps = count("sweeps", sweeps, least=0)
    require_chains(model, chains * replicas, sweeps, "Use fewer `chains` or `sweeps`.")
    arguments = random_key(key), start, clamp, ladder
    with on_all_devices(model, arguments):
        return _sample(model, find_colouring(model), chains, np.int32(sweeps), *arguments)


def _checked_betas(betas: Any) -> Any:
    ladder = real_array("betas", betas)
    if ladder.ndim != 1 or len(ladder) < 2:
        raise InputError(f"`betas` must list at least two inverse temperatures, not {betas!r}.")
    if is_concrete(ladder):
        host = np.asarray(ladder)
        if host[0] != 1 or host[-1] < 0 or np.any(np.diff(host) >= 0):
            raise InputError(f"`betas` must start at 1 and fall, to no less than 0, not {betas!r}.")
    return ladder


@filter_jit
def _sample(
    model: AbstractMachine,
    colouring: Colouring | None,
    chains: int,
    sweeps: np.int32,
    key: PRNGKeyArray,
    start: Any,
    clamp: Any,
    betas: Any,
) -> Array:
    model = jax.lax.stop_gradient(in_one_dtype(model))
    dtype, replicas = jax.tree.leaves(model)[0].dtype, 1 if betas is None else len(betas)
    start_key, key = jax.random.split(key)
    if start is None:
        states = coin_flips(start_key, (model.units, replicas * chains), dtype)
    else:
        states = jnp.tile(
            jnp.broadcast_to(start, (chains, model.units)).T.astype(dtype), (1, replicas)
        )
    states = spread(states, 1)
    sweeper, held = sweeper_for(model, colouring), None if clamp is None else clamp != 0
    with full_products():
        if betas is None:
            return spread(sweeper.run(states, key, sweeps, held).T)
        return _temper(sweeper, states, key, sweeps, betas.astype(dtype), held)[:, :chains].T


def _temper(
    sweeper: AbstractSweeper,
    states: States,
    key: PRNGKeyArray,
    sweeps: Any,
    betas: Array,
    held: Held,
) -> States:
    replicas, units = len(betas), len(states)
    rungs, beta = jnp.arange(replicas), jnp.repeat(betas, states.shape[1] // replicas)

    def advance(index: Array, states: States) -> States:
        sweep_key, swap_key = jax.random.split(jax.random.fold_in(key, index))
        noise = functools.partial(uniform, sweep_key)
        states = sweeper.sweep(states, noise, Heat(beta), held)
        scores = sweeper.scores(states).reshape(replicas, -1)
        # Even and odd pairs take turns, and the two partners of a pair share one draw.
        partners = jnp.clip(rungs + jnp.where((rungs + index) % 2, -1, 1), 0, replicas - 1)
        gain = (betas - betas[partners])[:, None] * (scores[partners] - scores)
        swaps = uniform(swap_key, scores.shape)[jnp.minimum(rungs, partners)] < jnp.exp(gain)
        ladder = states.reshape(units, replicas, -1)
        return jnp.where(swaps[None], ladder[:, partners], ladder).reshape(states.shape)

    return jax.lax.fori_loop(jnp.int32(0), sweeps, advance, states)
