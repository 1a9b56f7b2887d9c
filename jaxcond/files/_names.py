"""Finding the names that a user types among those of a file."""

import unicodedata
from collections.abc import Sequence

from .._errors import InputError
from ._source import FilePath, listed, shown


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def describe_columns(available: Sequence[str], has_header: bool) -> str:
    if has_header:
        return f"Its columns are {listed(available, most=30)}."
    return f"It has no header, so its columns go by number: {listed(available, most=30)}."


def split_names(typed: Sequence[str], available: Sequence[str]) -> list[str]:
    """A comma separates names, unless one of the file's has it in its own."""
    names = [typed] if isinstance(typed, str) else [str(name) for name in typed]
    known = set(map(_folded, available)) if names else set()
    return [p for name in names for p in ([name] if _folded(name) in known else name.split(","))]


def matching(name: str, available: Sequence[str]) -> list[str]:
    """The name as it is spelled, or else those that differ from it in case and spacing."""
    if name in available:
        return [name]
    return [other for other in dict.fromkeys(available) if _folded(other) == _folded(name)]


def find_names(
    path: FilePath,
    typed: Sequence[str],
    available: Sequence[str],
    option: str,
    choice: str,
    noun: str = "column",
) -> list[str]:
    """The file's spelling of each name. `choice` is the sentence that lists what there is."""
    found = []
    for name in split_names(typed, available):
        matches = matching(name, available)
        if not matches:
            raise InputError(f"{path} has no {noun} {shown(name)} for `{option}`. {choice}")
        if len(matches) > 1:
            raise InputError(
                f"`{option}` {shown(name)} matches {listed(matches)} in {path}. "
                "Spell it exactly as one of them."
            )
        found += matches
    return list(dict.fromkeys(found))
