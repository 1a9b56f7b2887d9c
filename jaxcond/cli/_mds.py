from pathlib import Path
from typing import Annotated, Any

import typer

from .._errors import InputError
from .._output import write_whole
from . import _options as options
from ._show import say


def mds(
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            help="A square table, a triangle, pairs, PHYLIP or .npy. For several subjects, "
            "a file each, or a stack in an .npy or .npz."
        ),
    ] = None,
    kind: Annotated[
        str | None,
        typer.Option(
            help="What the file holds: distance, squared (distances) or similarity. "
            "Required with a file."
        ),
    ] = None,
    dimensions: Annotated[int, typer.Option(min=1, help="The number of axes of the map.")] = 2,
    reading: Annotated[
        str | None,
        typer.Option(
            help="For similarities r: what the verdict takes 1 − r to be, distance or squared "
            "(distance). [default: squared]"
        ),
    ] = None,
    correction: Annotated[
        str | None,
        typer.Option(
            help="Make the distances Euclidean by adding a constant: lingoes adds it to the "
            "squares, and cailliez to the distances."
        ),
    ] = None,
    symmetrize: Annotated[
        bool, typer.Option("--symmetrize", help="Average the two halves, and ignore the diagonal.")
    ] = False,
    coordinates: Annotated[Path | None, typer.Option(help="Save the map as .csv.")] = None,
    decimal: options.Decimal = None,
    header: options.Header = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(help="A point, or a column of a list of pairs, to leave out."),
    ] = None,
    tolerance: options.Tolerance = 0.05,
    level: Annotated[
        float, typer.Option(help="For several subjects: how often it may say 'breaks' wrongly.")
    ] = 0.01,
) -> options.Result:
    """Make a map from distances, and say how far it can be trusted.

    The map comes from classical multidimensional scaling. For several subjects, it tests whether
    the distances that they have in common are Euclidean. Without a file, it maps 12 towns on a ring
    road.
    """
    if files and kind is None:
        raise InputError("Say what the file holds: --kind distance, squared or similarity.")

    from .. import mds as topic
    from .._input.validation import one_of
    from ..files import read_subjects

    kind = one_of("--kind", (kind or "distance").lower(), ("distance", "squared", "similarity"))
    is_similarity = kind == "similarity"
    if reading and not is_similarity:
        raise InputError("--reading says how to read 1 − r, so it needs --kind similarity.")
    subjects = {}
    if not files:
        steps = topic.examples.ring_road()
        data = {"distance": steps, "squared": steps**2, "similarity": 1 - steps / steps.max()}[kind]
        notes = ["No file was given, so the data are 12 towns on a ring road."]
    else:
        diagonal = float(is_similarity)
        subjects = read_subjects(
            files, decimal=decimal, diagonal=diagonal, header=header, ignore=ignore or ()
        )
        data, notes = next(iter(subjects.values())), _notes_of(subjects)
    if symmetrize:
        notes.append("Averaged the two halves of the table, and ignored its diagonal.")
    settings: dict[str, Any] = {
        "dimensions": dimensions,
        "tolerance": tolerance,
        "correction": correction and correction.lower(),
        "symmetrize": symmetrize,
    }
    if len(subjects) > 1:
        if settings.pop("correction"):
            raise InputError("--correction would hide what several subjects test. Leave it out.")
        if is_similarity:
            kind = one_of("--reading", (reading or "squared").lower(), ("distance", "squared"))
            subjects = {name: _one_minus(name, frame) for name, frame in subjects.items()}
            notes.append(f"1 − r is read as a {'squared ' * (kind == 'squared')}distance.")
        report = topic.check_subjects(subjects, kind=kind, level=level, **settings)
    elif is_similarity:
        report = topic.check_similarities(data, reading=(reading or "squared").lower(), **settings)
    else:
        report = topic.check(data, kind=kind, **settings)
    if coordinates is not None:
        write_whole(coordinates, _as_csv(report.details.names, report.details.coordinates.tolist()))
        say(f"Saved {coordinates}")
    return report.with_notes(notes)


def _notes_of(subjects: dict[str, Any]) -> list[str]:
    """Each note once, with the subjects that it is about unless that is all of them."""
    about: dict[str, list[str]] = {}
    for name, frame in subjects.items():
        for note in frame.attrs["notes"]:
            about.setdefault(note, []).append(name)
    return [
        note if len(names) >= len(subjects) else f"{', '.join(names)}: {note}"
        for note, names in about.items()
    ]


def _one_minus(name: str, similarities: Any) -> Any:
    if (largest := similarities.max(axis=None)) > 1.001:
        raise InputError(f"{name} reaches {largest:g}. Scale it so that 1 means identical.")
    return 1 - similarities


def _as_csv(labels: tuple[str, ...], rows: list[list[float]]) -> str:
    from ..files._labelled import labelled_csv

    header = ["label", *(f"axis_{axis + 1}" for axis in range(len(rows[0])))]
    return labelled_csv(header, labels, rows)
