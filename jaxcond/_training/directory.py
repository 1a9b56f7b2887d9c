"""A sweep's directory: its settings, a signature for each width, and a file for each run."""

import json
import os
import re
import uuid
from pathlib import Path
from typing import Any, final

from .._errors import InputError
from .._output import is_draft, write_whole
from .networks import Place
from .signatures import first_difference

FORMAT = 2

# A width, and the fingerprint of its first run.
Anchor = list[Any]

_SETTINGS = "sweep.json"
_MEANINGS = {
    "kind": "another kind of runs",
    "x": "other inputs",
    "y": "other targets",
    "x_test": "other test inputs",
    "y_test": "other test targets",
    "key": "another key or seed",
    "steps": "another number of steps",
    "batch_size": "another batch size",
    "loss": "another loss",
    "optimizer": "another optimizer or learning rate",
    "against": "another `against`",
}


class Mismatch(Exception):
    """A directory holds another sweep. The message completes "a sweep with …"."""


@final
class Directory:
    """`places` are the width and the seed of each stored run, the narrowest first."""

    def __init__(self, path: str | os.PathLike[str]):
        self.path = Path(path)
        self._look()

    def _look(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            names = [entry.name for entry in self.path.iterdir() if not is_draft(entry)]
        except OSError as error:
            raise InputError(
                f"Cannot use {self.path} as a sweep's directory: {error.strerror}."
            ) from None
        if names and _SETTINGS not in names:
            raise InputError(
                f"{self.path} holds other files and no {_SETTINGS}. Name a new or empty directory."
            )
        self.settings = self._read(_SETTINGS) if names else None
        found = (re.fullmatch(r"width-(\d+)\.json", name) for name in names)
        self.widths = sorted(int(match[1]) for match in found if match)
        found = (re.fullmatch(r"run-(\d+)-(\d+)\.json", name) for name in names)
        self.places = sorted((int(match[1]), int(match[2])) for match in found if match)

    @property
    def anchor(self) -> Anchor | None:
        """That of the sweep that began the directory, if it has a fingerprint."""
        anchor = (self.settings or {}).get("anchor")
        return anchor if anchor and anchor[1] else None

    def _read(self, name: str) -> dict[str, Any]:
        try:
            data = json.loads((self.path / name).read_text("utf-8"))
            version = data.pop("format")
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"Cannot read {self.path / name} ({error!r}). "
                "Restore it, or name another directory."
            ) from None
        if version not in range(1, FORMAT + 1):
            raise InputError(
                f"{self.path} has sweep format {version!r}, and this jaxcond reads up to format "
                f"{FORMAT}. Upgrade jaxcond."
            )
        return data

    def _write(self, name: str, data: Any) -> None:
        write_whole(self.path / name, json.dumps({"format": FORMAT, **data}, allow_nan=False))

    def _require_same(self, stored: dict[str, Any], current: dict[str, Any]) -> None:
        if part := first_difference(stored, current):
            raise Mismatch(_MEANINGS.get(part, "another model"))

    def signature(self, width: int) -> dict[str, Any]:
        return self._read(f"width-{width}.json")

    def require_model(self, width: int, signature: dict[str, Any]) -> None:
        self._require_same(self.signature(width), signature)

    def claim(self, settings: dict[str, Any], anchor: Anchor) -> None:
        """Begins the directory, unless a sweep has, whose settings must then be the same."""
        if self.settings is None:
            draft = f".{uuid.uuid4().hex}.part"
            self._write(draft, settings | {"anchor": anchor})
            try:
                # Of two sweeps that start together, only one can make the link.
                (self.path / _SETTINGS).hardlink_to(self.path / draft)
            except OSError:
                # That, or a file system without links.
                if not (self.path / _SETTINGS).exists():
                    self._write(_SETTINGS, settings | {"anchor": anchor})
            (self.path / draft).unlink()
            self._look()
        self._require_same(self.settings or {}, settings)

    def begin_width(self, width: int, signature: dict[str, Any]) -> None:
        self._write(f"width-{width}.json", signature)
        self.widths.append(width)

    def save(self, place: Place, run: dict[str, Any], fingerprint: str | None) -> None:
        self._write("run-{}-{}.json".format(*place), run | {"fingerprint": fingerprint})

    def load(self, place: Place) -> tuple[dict[str, Any], str | None]:
        """A run and its fingerprint. There is none in format 1, or if the run calls Python code."""
        run = self._read("run-{}-{}.json".format(*place))
        return run, run.pop("fingerprint", None)
