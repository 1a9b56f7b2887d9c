from typing import Annotated

import typer

from . import _options as options
from ._show import progress_bar


def policy(
    problem: Annotated[
        str,
        typer.Argument(
            help="A built-in example (not-a-gradient, wrong-direction, short-corridor, gridworld "
            "or random), a gymnasium id such as FrozenLake-v1, or an .npz of transitions, rewards "
            "and start."
        ),
    ] = "not-a-gradient",
    discount: Annotated[
        float | None,
        typer.Option(help="The discount γ. [default: the problem's own; 0.99 for gymnasium]"),
    ] = None,
    horizon: Annotated[
        int | None,
        typer.Option(min=1, help="The return counts only this many steps. [default: all]"),
    ] = None,
    gamma_t: Annotated[
        bool, typer.Option(help="Give the verdict on the update with γ^t, or without it.")
    ] = True,
    episodes: Annotated[
        int | None,
        typer.Option(
            min=2, help="Episodes to sample beside the exact answer. [default: up to 20,000]"
        ),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(
            min=1, help="Cut episodes here, but not the return, to see the bias of a step limit."
        ),
    ] = None,
    training_steps: Annotated[
        int, typer.Option(min=1, help="How long to train under each update.")
    ] = 300,
    learning_rate: Annotated[
        float | None, typer.Option(help="For that training. [default: a first step of at most 0.1]")
    ] = None,
    tolerance: options.Tolerance = 0.05,
    seed: options.Seed = 0,
) -> options.Result:
    """Is the policy-gradient update the gradient of the return, with and without γ^t?

    REINFORCE weights step t of an episode by γ^t, and most implementations drop that factor. This
    computes both expected updates exactly, and trains under each.
    """
    import jax

    from ..policy import compare
    from ._problems import load_problem

    key = jax.random.key(seed)
    mdp, start, note = load_problem(problem, discount, key)
    with progress_bar("Sampling") as progress:
        report = compare(
            mdp if horizon is None else mdp.cut_at(horizon),
            start,
            gamma_t=gamma_t,
            training_steps=training_steps,
            learning_rate=learning_rate,
            key=key,
            episodes=episodes,
            steps=steps,
            tolerance=tolerance,
            progress=progress,
        )
    return report.with_notes([note])
