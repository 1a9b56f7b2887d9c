from pathlib import Path
from typing import Annotated

import typer

from .._errors import InputError
from . import _options as options

Stimulus = Annotated[
    list[str] | None, typer.Option(help="Trials: this stimulus's two columns, as ROW,COLUMN.")
]


def conjoint(
    file: Annotated[
        Path | None, typer.Argument(help="A two-way table, or a list of ratings or of choices.")
    ] = None,
    ties: Annotated[
        str, typer.Option(help="equal: tied cells must have equal sums. ignore: they may have any.")
    ] = "equal",
    counts: Annotated[
        str | None,
        typer.Option(
            help="Proportions: the column with each cell's number of trials, or one number for all."
        ),
    ] = None,
    response: Annotated[str | None, typer.Option(help="Trials: the column of choices.")] = None,
    first: Stimulus = None,
    second: Stimulus = None,
    first_code: Annotated[
        str | None, typer.Option(help="Trials: the response that means the first was chosen.")
    ] = None,
    subject: Annotated[
        str | None, typer.Option(help="Ratings: the column of subjects or repeats.")
    ] = None,
    factors: Annotated[
        list[str] | None, typer.Option(help="Ratings: the two factors' columns, as ROW,COLUMN.")
    ] = None,
    rating: Annotated[str | None, typer.Option(help="Ratings: the column of ratings.")] = None,
    header: Annotated[
        bool | None, typer.Option("--header/--no-header", help="The first line holds labels.")
    ] = None,
    row_labels: Annotated[
        bool | None,
        typer.Option("--row-labels/--no-row-labels", help="The first column holds labels."),
    ] = None,
    decimal: options.Decimal = None,
    ignore: options.Ignore = None,
    tolerance: Annotated[
        float, typer.Option(help="For noisy data: the largest misfit that holds.")
    ] = 0.05,
    level: Annotated[
        float, typer.Option(help="For noisy data: how often it may say 'breaks' wrongly.")
    ] = 0.01,
) -> options.Result:
    """Do two factors add, on some scale?

    Says whether the cells of a table are in the order of a row value plus a column value. The file
    holds a two-way table, or has one cell, one rating or one trial (a choice between two stimuli)
    on each line. Without a file, it checks a small table that is not additive.
    """
    from .. import conjoint as topic
    from ..files import Ratings, Trials, read_design

    if counts and counts.isdecimal() and float(counts) > 1e15:
        raise InputError("--counts is a number of trials, of at most 10^15.")
    trials = int(counts) if counts and counts.isdecimal() else None
    limits = {"tolerance": tolerance, "level": level}
    if file is None:
        if counts:
            raise InputError("--counts is for a file of proportions. Give one, or leave it out.")
        table = topic.examples.beyond_cancellation()
        report = topic.check(table, ties=ties, **limits)
        report = report.with_notes([f"No file was given, so the table is {table.tolist()}."])
    else:
        data = read_design(
            file,
            counts=counts if trials is None else None,
            response=response,
            first=first or (),
            second=second or (),
            first_code=first_code,
            header=header,
            row_labels=row_labels,
            decimal=decimal,
            ignore=ignore or (),
            subject=subject,
            factors=factors or (),
            rating=rating,
        )
        if isinstance(data, Ratings):
            if trials is not None:
                raise InputError(f"{file} is a list of ratings. Leave out --counts {trials}.")
            report = topic.check_ratings(
                data.ratings, rows=data.rows, columns=data.columns, **limits
            )
            return report.with_notes(data.notes)
        if trials is not None and (isinstance(data, Trials) or data.counts is not None):
            raise InputError(f"{file} counts its own trials. Leave out --counts {trials}.")
        if isinstance(data, Trials):
            report = topic.check_trials(data.first, data.second, data.chose_first, **limits)
        else:
            behind = data.counts if data.counts is not None else trials
            report = topic.check(data.table, ties=ties, counts=behind, **limits)
        report = report.with_notes(data.notes)
    return report
