"""Whether an optimizer moves each entry by that entry's own gradients and value alone."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.core import primitives
from jaxtyping import PyTree

from .._device.precision import is_concrete
from .._errors import InputError
from .._jaxpr.compiling import jit
from .._jaxpr.walks import equations
from .._network.parameters import is_key
from .._training.optimizers import Optimizer, accepting_extras

# An update that is made of these alone needs no trial, and so no compilation.
_ENTRYWISE = {
    primitives.add_p,
    primitives.sub_p,
    primitives.mul_p,
    primitives.div_p,
    primitives.neg_p,
    primitives.abs_p,
    primitives.sign_p,
    primitives.max_p,
    primitives.min_p,
    primitives.clamp_p,
    primitives.select_n_p,
    primitives.sqrt_p,
    primitives.rsqrt_p,
    primitives.square_p,
    primitives.pow_p,
    primitives.integer_pow_p,
    primitives.exp_p,
    primitives.log_p,
    primitives.tanh_p,
    primitives.copy_p,
    primitives.eq_p,
    primitives.ne_p,
    primitives.lt_p,
    primitives.le_p,
    primitives.gt_p,
    primitives.ge_p,
    primitives.and_p,
    primitives.or_p,
    primitives.not_p,
    primitives.is_finite_p,
    primitives.convert_element_type_p,
    primitives.stop_gradient_p,
    primitives.jit_p,
    primitives.cond_p,
    primitives.custom_jvp_call_p,
}
# A trial ends after so many steps that move, or so many in all, as a warm-up may need.
_MOVING_STEPS, _MOST_STEPS = 3, 256
_SMALL, _LARGE = 1e-3, 1e6

# Digests of the programs that have passed a trial.
_passed: set[str] = set()


def require_entrywise(
    optimizer: Optimizer, parameters: PyTree, extra: Mapping[str, Any], *, decay_fades: bool
) -> None:
    """Only the shapes of the `parameters` count. `extra` are the keywords of an update."""
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, jnp.float32), parameters)
    start, state = jax.make_jaxpr(lambda at: optimizer.init(at), return_shape=True)(shapes)
    if decay_fades and _reads_arguments(start.jaxpr):
        raise InputError(
            "The optimizer's state starts from the parameters' values, as a schedule-free one's "
            "does. The kernel limit shrinks the values that it sees, to fade weight decay, and the "
            "two would disagree. Use an optimizer that keeps no copy, such as SGD or AdamW."
        )

    def update(gradient: PyTree, at: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
        keywords = {**extra, "grad": gradient} if "grad" in extra else extra
        return accepting_extras(optimizer).update(gradient, state, at, **keywords)

    step = jax.make_jaxpr(update)(shapes, shapes, state)
    if not any(map(_may_mix_entries, equations(step.jaxpr.eqns))):
        return
    programs = _with_stand_ins(start), _with_stand_ins(step)
    if (digest := _digest(programs)) not in _passed:
        with jax.core.eval_context():
            start, step = (jit(core.jaxpr_as_fun(program)) for program in programs)
            _try(start, step, jax.tree.leaves_with_path(shapes))
        _passed.add(digest)


def _digest(programs: Sequence[core.ClosedJaxpr]) -> str:
    digest = hashlib.sha256()
    for program in programs:
        digest.update(re.sub(r"\b0x[0-9a-f]+", "", str(program)).encode())
        for constant in program.consts:
            digest.update(b"key" if is_key(constant) else np.asarray(constant).tobytes())
    return digest.hexdigest()


def _reads_arguments(jaxpr: core.Jaxpr) -> bool:
    atoms = [*jaxpr.outvars, *(atom for equation in jaxpr.eqns for atom in equation.invars)]
    return not {atom for atom in atoms if isinstance(atom, core.Var)}.isdisjoint(jaxpr.invars)


def _may_mix_entries(equation: core.JaxprEqn) -> bool:
    takes_array = any(getattr(atom.aval, "size", 1) > 1 for atom in equation.invars)
    return takes_array and equation.primitive not in _ENTRYWISE


def _with_stand_ins(traced: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """A number replaces each setting that is being traced, such as a swept rate."""

    def known(value: Any) -> Any:
        if is_concrete(value):
            return value
        return np.full(value.shape, 0.5 if value.dtype.kind == "f" else 1, value.dtype)

    return core.ClosedJaxpr(traced.jaxpr, [known(value) for value in traced.consts])


def _try(start: Any, step: Any, leaves: list[tuple[Any, Any]]) -> None:
    """Two runs agree on every other entry, and differ widely on the rest."""
    generator, count = np.random.default_rng(0), len(leaves)
    shared = [(np.arange(leaf.size) % 2 == 0).reshape(leaf.shape) for _, leaf in leaves]

    def pair(scale: float) -> list[list[np.ndarray]]:
        plain = [_SMALL * generator.normal(size=mask.shape) for mask in shared]
        changed = [np.where(m, each, scale * each) for m, each in zip(shared, plain, strict=True)]
        return [[np.asarray(each, np.float32) for each in run] for run in (plain, changed)]

    points = pair(1 / _SMALL)
    states, moves = [start(*point) for point in points], 0
    for number in range(_MOST_STEPS):
        gradients = pair(_LARGE / _SMALL / (1 + number % 3))
        results = [step(*g, *p, *s) for g, p, s in zip(gradients, points, states, strict=True)]
        states = [result[count:] for result in results]
        for (path, _), mask, *both in zip(leaves, shared, *results, strict=False):
            if not np.array_equal(*(np.asarray(each)[mask] for each in both), equal_nan=True):
                raise InputError(
                    "The optimizer is not entrywise: its update of one entry of "
                    f"`{jax.tree_util.keystr(path).removeprefix('.')}` changed with other entries, "
                    "as under LAMB, Adafactor or clipping by a norm. Norms grow with the width in "
                    "their own way. Use SGD, Adam, AdamW or Lion, and clip with `optax.clip`."
                )
        moves += any(np.asarray(update).any() for update in results[0][:count])
        if moves == _MOVING_STEPS:
            return
    raise InputError(
        f"The optimizer combines entries, and hardly moved in {_MOST_STEPS} trial steps, so it "
        "could not be shown to be entrywise. Scale a plain optimizer, and wrap the result."
    )
