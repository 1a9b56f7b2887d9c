"""Refusing, before the work, an output that would replace another file of the same command."""

import os
from pathlib import Path
from typing import Any

from .._errors import InputError
from .._output import REPORT_SUFFIXES, check_destination, is_same_file, is_sweep_name

_OUTPUTS = {"out": REPORT_SUFFIXES, "coordinates": (".csv",), "couplings": (".csv",)}


def require_safe_outputs(options: dict[str, Any]) -> None:
    taken = _files_read(options)
    for name, suffixes in _OUTPUTS.items():
        if (path := options.get(name)) is None:
            continue
        check_destination(path, suffixes, sweep=options.get("resume"))
        for other, role in taken.items():
            if is_same_file(path, other):
                raise InputError(f"--{name} {path} would overwrite {role}. Choose another name.")
        taken[path] = f"the file of --{name}"


def _files_read(options: dict[str, Any]) -> dict[str | Path, str]:
    files: dict[str | Path, str] = {}
    sources = options.get("files") or [options.get("file") or options.get("problem")]
    for source in filter(None, sources):
        files[os.path.expanduser(source)] = "the input"
    if module := (options.get("model") or "").rpartition(":")[0]:
        files[module if module.endswith(".py") else f"{module.replace('.', '/')}.py"] = "--model"
    if directory := options.get("resume"):
        files[directory] = "the directory of --resume"
        for path in directory.glob("*") if os.path.isdir(directory) else ():
            # A report kept beside the runs may be saved again.
            if is_sweep_name(path):
                files[path] = "a file of the sweep"
    return files
