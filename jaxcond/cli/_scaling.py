import functools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .._errors import InputError
from . import _options as options
from ._show import progress_bar, publish

if TYPE_CHECKING:
    from ..files import Examples


def scaling(
    file: options.ExamplesFile = None,
    target: options.Target = None,
    model: options.Model = None,
    optimizer: Annotated[str, typer.Option(help="sgd, momentum, adam, adamw or lion.")] = "adam",
    learning_rate: Annotated[
        float | None,
        typer.Option(
            help="The learning rate, at every width. [default: one that suits a narrow network]"
        ),
    ] = None,
    expect: Annotated[
        str,
        typer.Option(
            help="How a wide network should train: feature-learning (muP), where every layer "
            "keeps learning, or kernel, where the hidden layers freeze."
        ),
    ] = "feature-learning",
    fix: Annotated[
        bool | None,
        typer.Option(
            "--fix/--no-fix",
            help="Rescale the model and the optimizer for --expect, check again, and print the "
            "lines to paste. "
            "[default: only without FILE and --model]",
        ),
    ] = None,
    widths: Annotated[
        str,
        typer.Option(
            help="At least three widths, with commas. --fix leaves the narrowest as it is."
        ),
    ] = "64,128,256,512",
    seeds: Annotated[int, typer.Option(min=1, help="Runs at each width.")] = 6,
    steps: Annotated[int, typer.Option(min=2, max=200, help="Steps per run.")] = 4,
    loss: options.Loss = "squared",
    batch_size: options.BatchSize = None,
    examples: options.Examples = 64,
    standardize: options.Standardize = True,
    classes: options.Classes = None,
    decimal: options.Decimal = None,
    header: options.Header = None,
    ignore: options.Ignore = None,
    seed: options.Seed = 0,
    verbose: options.Verbose = False,
    as_json: options.Json = False,
    out: options.Out = None,
    strict: options.Strict = False,
) -> "options.Result | None":
    """Will a wide network train as a narrow one does, and if not, which layer is scaled wrongly?

    It takes a few steps at each width, and measures how each layer's update grows with the width.
    Without a FILE, it checks a stock MLP on built-in data, and mends it.

    With --fix, the JSON is a list of the reports before and after, and --strict follows the last.
    """
    listed = options.parse_widths(widths)

    import jax

    from .. import scaling as topic
    from .._input.validation import one_of, positive
    from .._jaxpr.compiling import ONLY_CALL, repeated
    from ._examples import prepare
    from ._inputs import runs_on
    from ._mend import Subject, mend
    from ._models import import_maker, lines_that_import, one_model, stock_mlp
    from ._training import FixedOptimizer, named_loss

    expect = one_of("--expect", expect.lower().replace("_", "-"), ("feature-learning", "kernel"))
    limit = expect.replace("-", "_")
    rate = None if learning_rate is None else positive("--learning-rate", learning_rate)
    own = import_maker(model, by_depth=False) if model else None
    narrowest = one_model(own[0], min(listed), by_depth=False) if own else None
    data = _load(file, target, classes, decimal, narrowest, header=header, ignore=ignore)
    x, y, _, _, notes = prepare(data, examples, 0, seed, standardize=standardize, flatten=not model)
    (make_model, note), definition = (
        (own, lines_that_import(model)) if own and model else stock_mlp(x, y)
    )
    loss_function = named_loss(loss, data.classes is not None)
    fixed = FixedOptimizer.named(optimizer, rate, 1 if loss_function else batch_size or len(x))

    def check(description: str, make_model: Any, optimizer: Any) -> "options.Result":
        with progress_bar(description) as progress, repeated(ONLY_CALL):
            return topic.check(
                make_model,
                x,
                y,
                widths=listed,
                optimizer=optimizer,
                expect=limit,
                loss=loss_function,
                seeds=seeds,
                steps=steps,
                batch_size=batch_size,
                key=jax.random.key(seed),
                progress=progress,
            )

    notes += [note, f"The optimizer is {fixed.source()} at every width."]
    try:
        before = check("Checking", make_model, fixed.build()).with_notes(notes)
    except InputError as error:
        if file is None and model and not runs_on(narrowest, x):
            raise InputError(
                f"{error} These are the built-in examples. Give a FILE of your own."
            ) from error
        raise
    if fix is None:
        fix = file is None and model is None
    if not fix:
        return before
    subject = Subject(make_model, definition, x[0], fixed, listed, limit)
    check_again = functools.partial(check, "Checking the mend")
    reports, text = mend(subject, before, check_again, verbose=verbose)
    publish(reports, text, as_json=as_json, out=out)
    *_, last = reports.reports.values()
    if strict and last.verdict != "holds":
        raise typer.Exit(1)
    return None


def _load(
    file: Path | None,
    target: list[str] | None,
    classes: bool | None,
    decimal: str | None,
    model: Any,
    **reading: Any,
) -> "Examples":
    """Without a file, the built-in example is one of tokens if the user's `model` takes those."""
    import dataclasses

    import numpy as np

    from ..scaling.examples import VOCABULARY, regression, sequences
    from ._examples import load_examples
    from ._inputs import takes_tokens

    if file is not None or model is None or not takes_tokens(model, sequences()[0]):
        return load_examples(file, target, classes, decimal, regression, model, **reading)
    data = load_examples(None, target, classes, decimal, sequences, **reading)
    names = tuple(map(str, range(VOCABULARY)))
    return dataclasses.replace(data, y=np.eye(VOCABULARY)[data.y], classes=names)
