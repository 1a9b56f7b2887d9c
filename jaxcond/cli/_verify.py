import typer

from . import _options as options
from ._show import progress_bar, publish


def verify(
    seed: options.Seed = 0,
    verbose: options.Verbose = False,
    as_json: options.Json = False,
    out: options.Out = None,
) -> None:
    """Run every result, inside its conditions and with one broken.

    Exits with 1 if any outcome is not the expected one, with or without --strict.
    """
    from ..report import Collection, Table
    from ._trials import TRIALS, run_trials

    with progress_bar("Verifying") as progress:
        outcomes = run_trials(TRIALS, seed, progress)
    rows, reports, surprises = [], {}, 0
    for trial, (report, quantity, predicted, measured) in zip(TRIALS, outcomes, strict=True):
        is_expected = trial.is_expected(report)
        surprises += not is_expected
        verdict = report.verdict if is_expected else f"{report.verdict}: UNEXPECTED"
        comparison = f"{quantity} {predicted:.4g} / {measured:.4g}"
        rows.append(
            [trial.result, trial.setting, comparison, verdict, next(iter(report.failed), None)]
        )
        reports[f"{trial.result}: {trial.setting}"] = report
    title = f"{len(rows) - surprises} of {len(rows)} outcomes are the expected ones"
    header = ["result", "setting", "predicted / measured", "verdict", "failed condition"]
    everything = Collection(Table.of(title, header, rows), reports)
    publish(everything, everything.text(verbose=verbose), as_json=as_json, out=out)
    if surprises:
        raise typer.Exit(1)
