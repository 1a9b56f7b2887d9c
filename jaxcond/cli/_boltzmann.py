from pathlib import Path
from typing import Annotated, Any

import typer

from .._errors import InputError
from .._output import write_whole
from . import _options as options
from ._show import progress_bar, say


def boltzmann(
    file: Annotated[
        Path | None,
        typer.Argument(
            help="A table of 0 and 1, with a column for each unit. [default: bars and stripes]"
        ),
    ] = None,
    hidden: Annotated[int, typer.Option(min=0, help="The number of hidden units.")] = 0,
    restricted: Annotated[
        bool, typer.Option("--restricted", help="Fit an RBM: join only visible to hidden units.")
    ] = False,
    method: Annotated[
        str | None,
        typer.Option(
            help="How to fit. exact and em sum over all states, and cd and pcd sample them. "
            "[default: exact up to 24 units, else pcd]"
        ),
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, help="The steps of the fit. [default: by method]")
    ] = None,
    penalty: Annotated[float, typer.Option(help="An L2 penalty on the weights, such as 1.")] = 0,
    couplings: Annotated[Path | None, typer.Option(help="Save the fitted machine as .csv.")] = None,
    spins: Annotated[bool, typer.Option("--spins", help="The file holds −1 and 1.")] = False,
    threshold: Annotated[float | None, typer.Option(help="Read values above this as 1.")] = None,
    weights: Annotated[
        str | None, typer.Option(help="The column that says how often each row was seen.")
    ] = None,
    ignore: options.Ignore = None,
    decimal: options.Decimal = None,
    header: options.Header = None,
    tolerance: Annotated[
        float, typer.Option(help="The largest scaled gap in the moments that still holds.")
    ] = 0.01,
    seed: options.Seed = 0,
) -> options.Result:
    """Fit a Boltzmann machine, and check that its moments match the data's."""
    import jax
    import pandas

    from .. import boltzmann as topic
    from .._input.validation import count, positive
    from ..files import BinaryRows, Couplings, read_binary
    from ..files._couplings import couplings_csv

    count("--hidden", hidden, least=0, most=100_000 if restricted else 2_000)
    if restricted and not hidden:
        raise InputError("--restricted needs hidden units. Add --hidden, as in --hidden 8.")
    positive("--penalty", penalty, or_zero=True)
    if couplings is not None:
        count("--hidden, with --couplings,", hidden, least=0, most=2_000)
    if file is None:
        note = "No file was given, so the data are 3×3 bars and stripes."
        data = BinaryRows(topic.examples.bars_and_stripes(), None, (), (note,))
    else:
        reading: dict[str, Any] = {"spins": spins, "threshold": threshold, "decimal": decimal}
        data = read_binary(file, weights=weights, ignore=ignore or (), header=header, **reading)
    rows: Any = pandas.DataFrame(data.rows, columns=list(data.names) or None)
    keys = jax.random.split(jax.random.key(seed))
    kind, visible = topic.RBM if restricted else topic.BoltzmannMachine, data.rows.shape[1]
    # Hidden units need a push away from symmetry, and large models a gentle one.
    scale = min(0.5, 2 / (visible + hidden) ** 0.5) if hidden else 0
    with progress_bar("Fitting") as progress:
        report = topic.check_fit(
            kind.random(visible, hidden, scale=scale, key=keys[0]),
            rows,
            method=method and method.lower(),
            weights=data.weights,
            penalty=penalty,
            steps=steps,
            key=keys[1],
            tolerance=tolerance,
            progress=progress,
        )
    if couplings is not None:
        matrix, biases = report.details.model.couplings()
        machine = Couplings(report.details.names, matrix, biases, hidden)
        write_whole(couplings, couplings_csv(machine))
        say(f"Saved {couplings}")
    return report.with_notes(data.notes)
