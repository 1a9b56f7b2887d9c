from typing import Annotated, Any

import typer

from .._errors import InputError
from . import _options as options
from ._show import progress_bar, show


def ntk(
    file: options.ExamplesFile = None,
    target: options.Target = None,
    widths: Annotated[
        str | None,
        typer.Option(help="With commas. [default: 32,64,…,1024; without a file, 32,128,512,2048]"),
    ] = None,
    depth: Annotated[int | None, typer.Option(min=1, help="Hidden layers. [default: 2]")] = None,
    activation: Annotated[
        str | None, typer.Option(help="relu, erf, gelu, tanh, … [default: relu]")
    ] = None,
    parameterization: Annotated[
        str | None, typer.Option(help="ntk, standard or mup. [default: ntk]")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="MODULE:FUNCTION", help="Your own make_model(width, key)."),
    ] = None,
    against: Annotated[str | None, typer.Option(help="infinite_width, linearized or auto.")] = None,
    axis: Annotated[
        str | None, typer.Option("--map", help="Map width against learning-rate, depth or scale.")
    ] = None,
    seeds: Annotated[
        int | None, typer.Option(min=1, help="Runs at each width. [default: 8; 3 for a map]")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, help="Steps per run. [default: from the spectrum]")
    ] = None,
    learning_rate: Annotated[
        float | None, typer.Option(help="For the loss ½·Σ(f − y)². [default: 0.1/λmax]")
    ] = None,
    examples: Annotated[int, typer.Option(min=1, help="Use at most this many rows.")] = 128,
    standardize: Annotated[
        bool, typer.Option(help="Give inputs and numeric targets mean 0 and variance 1.")
    ] = True,
    classes: options.Classes = None,
    decimal: options.Decimal = None,
    tolerance: options.Tolerance = 0.05,
    seed: options.Seed = 0,
    as_json: options.Json = False,
    out: options.Out = None,
    strict: options.Strict = False,
) -> None:
    """At which width does the infinite-width kernel predict training, and why not before?"""
    if widths is None:
        widths = "32,64,128,256,512,1024" if file else "32,128,512,2048"
        widths = "16,64,256" if axis else widths
    listed = _parse_widths(widths)
    given = {"depth": depth, "activation": activation, "parameterization": parameterization}
    architecture = {name: value for name, value in given.items() if value is not None}
    if model and architecture:
        raise InputError(f"--{next(iter(architecture))} shapes the built-in MLP, not your --model.")

    import jax

    from .. import ntk as topic
    from .._training import PlainDescent
    from .._validation import one_of, positive
    from ..ntk.examples import smooth_regression
    from ._examples import load_examples, prepare
    from ._models import built_in_mlp, import_maker

    axis = axis and one_of(
        "--map", axis.lower().replace("_", "-"), ("learning-rate", "depth", "scale")
    )
    if axis and {"learning-rate": learning_rate, "depth": depth}.get(axis) is not None:
        raise InputError(f"--map {axis} varies it, so leave out --{axis}.")
    rate = None if learning_rate is None else positive("--learning-rate", learning_rate)
    data = load_examples(file, target, classes, decimal, smooth_regression)
    x, y, notes = prepare(data, examples, seed, standardize=standardize, flatten=not model)
    by_depth = axis == "depth"
    make_model, note = (
        import_maker(model, by_depth) if model else built_in_mlp(x, y, by_depth, **architecture)
    )
    shared: dict[str, Any] = {
        "widths": listed,
        "steps": steps,
        "key": jax.random.key(seed),
        "tolerance": tolerance,
    }
    if against is not None:
        shared["against"] = against.lower().replace("-", "_")
    with progress_bar("Training") as progress:
        if axis:
            run = getattr(topic, f"map_{axis.replace('-', '_')}")
            report = run(
                make_model, x, y, seeds=seeds or 3, learning_rate=rate, progress=progress, **shared
            )
        else:
            optimizer = None if rate is None else PlainDescent(rate)
            report = topic.sweep(
                make_model, x, y, seeds=seeds or 8, optimizer=optimizer, progress=progress, **shared
            )
    show(report.with_notes([*notes, note]), as_json=as_json, out=out, strict=strict)


def _parse_widths(text: str) -> list[int]:
    parts = text.replace(",", " ").split()
    if not parts or not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise InputError(f"--widths must be positive whole numbers, as in 32,64,128, not {text!r}.")
    return [int(part) for part in parts]
