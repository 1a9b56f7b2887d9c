import contextlib
from pathlib import Path
from typing import Annotated, Any

import typer

from .._errors import InputError
from . import _options as options
from ._show import progress_bar


def ntk(
    file: options.ExamplesFile = None,
    target: options.Target = None,
    widths: Annotated[
        str | None,
        typer.Option(
            help="The widths to try, with commas. [default: 32,64,…,1024; without a file, "
            "32,128,512,2048]"
        ),
    ] = None,
    depth: Annotated[
        int | None, typer.Option(min=1, help="The MLP's hidden layers. [default: 2]")
    ] = None,
    activation: Annotated[
        str | None, typer.Option(help="The MLP's: relu, erf, gelu, tanh, … [default: relu]")
    ] = None,
    parameterization: Annotated[
        str | None, typer.Option(help="How the MLP scales: ntk, standard or mup. [default: ntk]")
    ] = None,
    model: options.Model = None,
    against: Annotated[
        str | None,
        typer.Option(
            help="What to compare training with: infinite_width, the limit's kernel; sampled, the "
            "mean kernel of wider networks; or linearized, each network's own expansion. "
            "[default: the first that applies]"
        ),
    ] = None,
    axis: Annotated[
        str | None, typer.Option("--map", help="Also vary one of learning-rate, depth or scale.")
    ] = None,
    seeds: Annotated[
        int | None, typer.Option(min=1, help="Runs at each width. [default: 8; 3 for a map]")
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(min=1, help="Steps per run. [default: enough to learn, 100 to 5000]"),
    ] = None,
    optimizer: Annotated[str, typer.Option(help="sgd, momentum, adam or adamw.")] = "sgd",
    learning_rate: Annotated[
        float | None,
        typer.Option(
            help="The optimizer's rate. [default: 0.1 over the kernel's largest eigenvalue; "
            "for adam and adamw, 0.3/width]"
        ),
    ] = None,
    loss: options.Loss = "squared",
    batch_size: options.BatchSize = None,
    examples: options.Examples = 128,
    holdout: Annotated[
        int | None,
        typer.Option(
            min=0, help="Rows to test on. [default: --examples, up to a fifth of the file]"
        ),
    ] = None,
    standardize: options.Standardize = True,
    resume: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Store each run here, and go on from it.")
    ] = None,
    distributed: Annotated[
        bool, typer.Option("--distributed", help="Share the runs among a job's processes.")
    ] = False,
    coordinator: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Process 0's address, without Slurm.")
    ] = None,
    processes: Annotated[
        int | None, typer.Option(min=1, help="The number of processes, without Slurm.")
    ] = None,
    process_id: Annotated[
        int | None, typer.Option(min=0, help="This process's number, from 0.")
    ] = None,
    classes: options.Classes = None,
    decimal: options.Decimal = None,
    header: options.Header = None,
    ignore: options.Ignore = None,
    tolerance: options.Tolerance = 0.05,
    seed: options.Seed = 0,
) -> "options.Result | None":
    """At which width does the infinite-width kernel predict training, and why not before?

    It trains networks of several widths beside the prediction: an MLP, or your own --model. The
    verdict is on the widest, and the report names the width that is needed. For example:
    jaxcond ntk data.csv --target price --out report.html
    """
    if widths is None:
        widths = "32,64,128,256,512,1024" if file else "32,128,512,2048"
        widths = "16,64,256" if axis else widths
    listed = options.parse_widths(widths)
    given = {"depth": depth, "activation": activation, "parameterization": parameterization}
    architecture = {name: value for name, value in given.items() if value is not None}
    if model and architecture:
        raise InputError(f"--{next(iter(architecture))} shapes the built-in MLP, not your --model.")

    import jax

    from .. import ntk as topic
    from .._input.validation import one_of, positive
    from .._jaxpr.compiling import ONLY_CALL, repeated
    from .._training.directory import Directory
    from ..ntk.examples import smooth_regression
    from ._cluster import joined
    from ._examples import load_examples, prepare
    from ._models import built_in_mlp, import_maker, one_model
    from ._training import named_loss, named_optimizer

    axis = axis and one_of(
        "--map", axis.lower().replace("_", "-"), ("learning-rate", "depth", "scale")
    )
    if axis and {"learning-rate": learning_rate, "depth": depth}.get(axis) is not None:
        raise InputError(f"--map {axis} varies it, so leave out --{axis}.")
    if axis == "learning-rate" and optimizer.lower() != "sgd":
        raise InputError("--map learning-rate is for plain descent, so leave out --optimizer.")
    cluster = coordinator, processes, process_id
    distributed = distributed or cluster != (None,) * 3
    if axis and (resume or distributed):
        raise InputError("--resume and --distributed are for a sweep, not for --map.")
    rate = None if learning_rate is None else positive("--learning-rate", learning_rate)
    by_depth = axis == "depth"
    # JAX can join a job only before its first array, and --model may make one as it is imported.
    with joined(*cluster) if distributed else contextlib.nullcontext(True) as is_first:
        own = import_maker(model, by_depth) if model else None
        narrowest = one_model(own[0], min(listed), by_depth) if own and file else None
        data = load_examples(
            file,
            target,
            classes,
            decimal,
            smooth_regression,
            narrowest,
            header=header,
            ignore=ignore,
        )
        if holdout is None and resume and resume.is_dir():
            # A sweep that was begun without held-out rows goes on without them.
            settings = Directory(resume).settings
            holdout = 0 if settings and settings.get("x_test") is None else None
        x, y, x_test, y_test, notes = prepare(
            data, examples, holdout, seed, standardize=standardize, flatten=not model
        )
        make_model, note = own or built_in_mlp(x, y, by_depth, **architecture)
        shared: dict[str, Any] = {
            "widths": listed,
            "steps": steps,
            "tolerance": tolerance,
            "optimizer": named_optimizer(optimizer, rate),
            "loss": named_loss(loss, data.classes is not None),
            "batch_size": batch_size,
            "x_test": x_test,
            "y_test": y_test,
        }
        if against is not None:
            shared["against"] = against.lower().replace("-", "_")
        with progress_bar("Training") as progress, repeated(ONLY_CALL):
            shared |= {
                "key": jax.random.key(seed),
                "seeds": seeds or (3 if axis else 8),
                "progress": progress,
            }
            if axis:
                report = getattr(topic, f"map_{axis.replace('-', '_')}")(make_model, x, y, **shared)
            else:
                shared |= {"directory": resume, "distributed": distributed}
                report = topic.sweep(make_model, x, y, **shared)
    return report.with_notes([*notes, note]) if is_first else None
