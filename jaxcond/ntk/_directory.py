"""A sweep's directory: its settings, a signature for each width, and a file for each run."""

import json
import os
import re
from pathlib import Path
from typing import Any, final

from .._errors import InputError
from .._output import is_draft, write_whole
from ..report import to_plain
from ._results import CheckDetails
from ._signatures import first_difference

FORMAT = 1

_SETTINGS = "sweep.json"
_MEANINGS = {
    "x": "other inputs",
    "y": "other targets",
    "x_test": "other test inputs",
    "key": "another key or seed",
    "steps": "another number of steps",
    "batch_size": "another batch size",
    "loss": "another loss",
    "optimizer": "another optimizer or learning rate",
    "against": "another `against`",
}


@final
class Directory:
    def __init__(self, path: str | os.PathLike[str]):
        self.path = Path(path)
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

    def _read(self, name: str) -> dict[str, Any]:
        try:
            data = json.loads((self.path / name).read_text("utf-8"))
            version = data.pop("format")
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"Cannot read {self.path / name} ({error!r}). "
                "Restore it, or name another directory."
            ) from None
        if version != FORMAT:
            raise InputError(
                f"{self.path} has sweep format {version!r}, and this jaxcond reads format "
                f"{FORMAT}. Upgrade jaxcond."
            )
        return data

    def _write(self, name: str, data: Any) -> None:
        write_whole(
            self.path / name, json.dumps({"format": FORMAT, **to_plain(data)}, allow_nan=False)
        )

    def _require_same(self, stored: dict[str, Any], current: dict[str, Any]) -> None:
        if part := first_difference(stored, to_plain(current)):
            raise InputError(
                f"{self.path} holds a sweep with {_MEANINGS.get(part, 'another model')}, and was "
                "left as it is. Use that sweep's settings, or name another directory."
            )

    def require_settings(self, settings: dict[str, Any]) -> None:
        if self.settings is not None:
            self._require_same(self.settings, settings)

    def require_model(self, width: int, signature: dict[str, Any]) -> None:
        self._require_same(self._read(f"width-{width}.json"), signature)

    def begin(self, settings: dict[str, Any]) -> None:
        if self.settings is None:
            self._write(_SETTINGS, settings)

    def begin_width(self, width: int, signature: dict[str, Any]) -> None:
        self._write(f"width-{width}.json", signature)

    def save(self, width: int, seed: int, run: CheckDetails) -> None:
        self._write(f"run-{width}-{seed}.json", run)

    def load(self, width: int, seed: int) -> CheckDetails | None:
        """`None` for a run that is missing or damaged, which is then made again."""
        if width not in self.widths:
            return None
        try:
            return CheckDetails.from_plain(self._read(f"run-{width}-{seed}.json"))
        except (ValueError, KeyError, TypeError):
            return None
