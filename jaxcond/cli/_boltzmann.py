import dataclasses
from pathlib import Path
from typing import Annotated, Any

import typer

from . import _options as options
from ._show import progress_bar, show

# Sums that are quick enough to repeat thousands of times.
_EXACT_EFFORT = 24


def boltzmann(
    file: Annotated[Path | None, typer.Argument(help="A table of 0/1 rows.")] = None,
    hidden: Annotated[int, typer.Option(min=0, help="Hidden units.")] = 0,
    restricted: Annotated[bool, typer.Option("--restricted", help="Fit an RBM.")] = False,
    method: Annotated[
        str | None, typer.Option(help="exact, em, cd or pcd. [default: exact if quick, else pcd]")
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="[default: by method]")] = None,
    spins: Annotated[bool, typer.Option("--spins", help="The file holds −1 and 1.")] = False,
    threshold: Annotated[float | None, typer.Option(help="Read values above this as 1.")] = None,
    weights: Annotated[str | None, typer.Option(help="The column of the rows' counts.")] = None,
    ignore: Annotated[list[str] | None, typer.Option(help="Columns to leave out.")] = None,
    decimal: options.Decimal = None,
    tolerance: Annotated[float, typer.Option(help="The largest gap between moments.")] = 0.01,
    seed: options.Seed = 0,
    as_json: options.Json = False,
    out: options.Out = None,
    strict: options.Strict = False,
) -> None:
    """Fit a Boltzmann machine, and check that it is the projection of the data."""
    import jax
    import numpy as np

    from .. import boltzmann as topic
    from .._validation import one_of
    from ..boltzmann._exact import effort
    from ..boltzmann._fit import DEFAULT_STEPS
    from ..files import BinaryRows, read_binary

    if file is None:
        note = "No file was given, so the data are 3×3 bars and stripes."
        data = BinaryRows(topic.examples.bars_and_stripes(), None, (), (note,))
    else:
        reading: dict[str, Any] = {"spins": spins, "threshold": threshold, "decimal": decimal}
        data = read_binary(file, weights=weights, ignore=ignore or (), **reading)
    keys = jax.random.split(jax.random.key(seed), 3)
    kind, visible = topic.RBM if restricted else topic.BoltzmannMachine, data.rows.shape[1]
    # Hidden units need a push away from symmetry, and large models a gentle one.
    start = kind.random(
        visible, hidden, scale=min(0.5, 2 / (visible + hidden) ** 0.5) if hidden else 0, key=keys[0]
    )
    is_quick = effort(start) <= _EXACT_EFFORT
    method = one_of("--method", (method or ("exact" if is_quick else "pcd")).lower(), DEFAULT_STEPS)
    history: dict[int, float] = {}
    with progress_bar("Fitting") as progress:

        def watch(step: int, model: Any) -> None:
            progress(step, steps or DEFAULT_STEPS[method])
            if is_quick and step >= 1.1 * max(history, default=-1):
                history[step] = topic.kl(model, data.rows, weights=data.weights)

        model = topic.fit(
            start,
            data.rows,
            method=method,
            key=keys[1],
            weights=data.weights,
            steps=steps,
            callback=watch,
        )
    report = topic.check(model, data.rows, key=keys[2], weights=data.weights, tolerance=tolerance)
    if history:
        details = dataclasses.replace(report.details, history=np.array(list(history.items())).T)
        report = dataclasses.replace(report, details=details)
    note = (
        f"Fitted {'an RBM' if restricted else 'a full machine'} of {visible} visible and "
        f"{hidden} hidden units to {len(data.rows)} rows ({method}). Units count from 0."
    )
    show(report.with_notes([*data.notes, note]), as_json=as_json, out=out, strict=strict)
