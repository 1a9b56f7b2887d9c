from typing import Annotated

import typer

from . import _options as options
from ._show import progress_bar


def deep_linear(
    file: options.ExamplesFile = None,
    target: options.Target = None,
    layers: Annotated[
        int, typer.Option(min=1, help="The number of weight matrices, at most 100.")
    ] = 2,
    start: Annotated[
        str, typer.Option(help="The initial weights: aligned, as the theory assumes, or random.")
    ] = "aligned",
    a0: Annotated[
        float,
        typer.Option(help="The modes' initial strength, as a share of the largest singular value."),
    ] = 0.005,
    width: Annotated[
        int | None, typer.Option(min=1, help="Hidden units. [default: enough for every mode]")
    ] = None,
    whiten: Annotated[bool, typer.Option(help="Centre and whiten a file's inputs.")] = True,
    steps: Annotated[
        int | None,
        typer.Option(min=1, help="Training steps. [default: until the modes are learned]"),
    ] = None,
    learning_rate: Annotated[
        float | None,
        typer.Option(help="The step size, for the loss ½·mean‖y − Wx‖². [default: small]"),
    ] = None,
    classes: options.Classes = None,
    decimal: options.Decimal = None,
    header: options.Header = None,
    ignore: options.Ignore = None,
    tolerance: options.Tolerance = 0.02,
    seed: options.Seed = 0,
) -> options.Result:
    """Does each mode of a deep linear network follow its S-curve?

    A mode is one singular direction of the data. Theory says that each is learned by itself, the
    strongest first. This trains a network, and compares each mode with its predicted curve.
    """
    import jax
    import numpy as np

    from .. import deep_linear as topic
    from .._input.validation import count, one_of, positive
    from ..deep_linear._model import MOST_LAYERS, require_trainable
    from ._examples import load_examples

    start = one_of("--start", start.lower(), ("aligned", "random"))
    count("--layers", layers, most=MOST_LAYERS)
    data = load_examples(
        file, target, classes, decimal, topic.examples.hierarchy, header=header, ignore=ignore
    )
    x, y, notes = data.x.reshape(len(data.x), -1).astype(float), data.y, list(data.notes)
    if file is not None and whiten:
        x = topic.whiten(x)
        notes.append("Centred and whitened the inputs. --no-whiten leaves them as they are.")
    strength = positive("--a0", a0, or_zero=True) * float(np.linalg.norm(y.T @ x / len(x), 2))
    hidden, key = width or int(min(x.shape[1], y.shape[1])), jax.random.key(seed)
    sizes = [x.shape[1], *[hidden] * (layers - 1), y.shape[1]]
    require_trainable(sizes)
    if start == "aligned":
        model = topic.DeepLinear.aligned(x, y, layers=layers, a0=strength, width=hidden, key=key)
    else:
        # A mode's strength is a sum over width^(layers − 1) paths, of random sign.
        scale = strength ** (1 / layers) / hidden ** ((layers - 1) / (2 * layers))
        model = topic.DeepLinear.random(sizes, scale=scale, key=key)
    with progress_bar("Training") as progress:
        report = topic.check(
            model,
            x,
            y,
            learning_rate=learning_rate,
            steps=steps,
            tolerance=tolerance,
            progress=progress,
        )
    return report.with_notes(notes)
