"""An MDP and a policy for the command: built in, from gymnasium, or from a file."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from .._errors import InputError
from ..files import read_arrays
from ..policy import MDP, TabularPolicy, examples


def load_problem(name: str, discount: float | None, key: Any) -> tuple[MDP, Any, str]:
    """Also a sentence that says what was loaded."""
    built_in = {
        "not-a-gradient": examples.not_a_gradient,
        "wrong-direction": examples.wrong_direction,
        "short-corridor": examples.short_corridor,
        "gridworld": examples.gridworld,
        "random": functools.partial(examples.random_mdp, key=key),
    }
    if make := built_in.get(name.lower().replace("_", "-")):
        mdp, policy = make() if discount is None else make(discount)
        source = f"The built-in example {name}"
    elif Path(name).suffix or Path(name).is_file():
        mdp, policy = _from_file(name, discount)
        source = name
    else:
        mdp = _from_gymnasium(name, 0.99 if discount is None else discount, list(built_in))
        policy = TabularPolicy(np.zeros((mdp.states, mdp.actions)))
        source = f"{name}, without its step limit (--horizon) and from the uniform policy,"
    sizes = f"{mdp.states} states and {mdp.actions} actions"
    return mdp, policy, f"{source} has {sizes}; γ = {float(mdp.discount):g}."


def _from_file(path: str, discount: float | None) -> tuple[MDP, TabularPolicy]:
    optional = ("terminal", "discount", "horizon", "logits")
    arrays: dict[str, Any] = read_arrays(path, ("transitions", "rewards", "start"), optional)
    logits = arrays.pop("logits", None)
    if discount is not None:
        arrays["discount"] = discount
    if "discount" not in arrays:
        raise InputError(f"{path} holds no `discount`. Give one with --discount.")
    mdp = MDP(**arrays)
    return mdp, TabularPolicy(np.zeros((mdp.states, mdp.actions)) if logits is None else logits)


def _from_gymnasium(name: str, discount: float, built_in: list[str]) -> MDP:
    others = f"The built-in examples are {', '.join(built_in)}."
    try:
        import gymnasium
    except ImportError:
        raise InputError(f"For an environment, run `pip install gymnasium`. {others}") from None
    known = {identifier.lower(): identifier for identifier in gymnasium.registry}
    try:
        env = gymnasium.make(known.get(name.lower(), name))
    except (gymnasium.error.Error, ImportError) as error:
        raise InputError(f"gymnasium cannot make {name!r}: {error} {others}") from None
    return MDP.from_gymnasium(env, discount)
