from pathlib import Path
from typing import Annotated, Any

import typer

from .._errors import InputError
from . import _options as options

_SENSITIVITY, _REFIT = ("jacobian", "weights"), ("responses", "targets")


def readout(
    file: Annotated[
        Path | None,
        typer.Argument(
            help="An .npz with the array transform. For the sensitivity, add jacobian, weights and "
            "perhaps new_weights. For a refit, add responses, targets and perhaps ridge. "
            "[default: random tuning curves]"
        ),
    ] = None,
    keep_weights: Annotated[
        bool, typer.Option("--keep-weights", help="Read the new responses with the old weights.")
    ] = False,
    ridge: Annotated[
        float | None, typer.Option(help="Check a refit by ridge regression, with this penalty.")
    ] = None,
    carry_penalty: Annotated[
        bool,
        typer.Option("--carry-penalty", help="Check a refit whose penalty is transformed too."),
    ] = False,
    tolerance: Annotated[
        float | None,
        typer.Option(
            help="The largest relative change that still holds. [default: √ε of the dtype]"
        ),
    ] = None,
    seed: options.Seed = 0,
) -> options.Result:
    """What does a linear readout keep when the responses change coordinates?"""
    from .. import readout as topic

    arrays = _built_in(seed) if file is None else _from_file(file)
    shared = {"transform": arrays["transform"], "tolerance": tolerance}
    if ridge is not None or carry_penalty or "weights" not in arrays:
        if keep_weights:
            raise InputError(
                "--keep-weights is not for a refit, which finds its own weights. Leave it out."
            )
        ridge = arrays.get("ridge") if ridge is None else ridge
        if ridge is None or "responses" not in arrays:
            raise InputError("A refit needs `responses` and `targets` in the file, and --ridge.")
        data = arrays["responses"], arrays["targets"]
        report = topic.check_refit(*data, ridge=ridge, carry_penalty=carry_penalty, **shared)
    else:
        new_weights = arrays["weights"] if keep_weights else arrays.get("new_weights")
        parts = arrays["response"], arrays["weights"], arrays["stimulus"]
        report = topic.check(*parts, new_weights=new_weights, **shared)
    notes = ["No file was given, so the responses are 12 random tuning curves."] * (file is None)
    return report.with_notes(notes)


def _built_in(seed: int) -> dict[str, Any]:
    import jax
    import numpy as np

    from ..readout import examples

    response, weights, stimulus = examples.population(seed=seed)
    stimuli = np.random.default_rng(seed).normal(size=(40, len(stimulus)))
    return {
        "response": response,
        "weights": weights,
        "stimulus": stimulus,
        "transform": examples.mixing(seed=seed),
        "responses": np.asarray(jax.vmap(response)(stimuli), np.float64),  # pyright: ignore[reportArgumentType]
        "targets": stimuli[:, 0],
        "ridge": 1.0,
    }


def _from_file(file: Path) -> dict[str, Any]:
    import numpy as np

    from .._input.validation import floating_array
    from ..files import read_arrays

    arrays: dict[str, Any] = read_arrays(
        file, ["transform"], [*_SENSITIVITY, *_REFIT, "new_weights", "ridge"]
    )
    found = [sum(name in arrays for name in pair) for pair in (_SENSITIVITY, _REFIT)]
    if 1 in found or 2 not in found:
        raise InputError(
            f"{file} must hold `jacobian` and `weights`, or `responses` and `targets`."
        )
    if "jacobian" in arrays:
        jacobian = floating_array("jacobian", arrays["jacobian"])
        if jacobian.ndim != 2:
            raise InputError(
                f"{file}: `jacobian` must be (units, dimensions), not {jacobian.shape}."
            )
        arrays["response"] = lambda stimulus: stimulus @ jacobian.T
        arrays["stimulus"] = np.zeros(jacobian.shape[1], jacobian.dtype)
    return arrays
