"""Several subjects' dissimilarities: a file each, or a stack in one .npy or .npz."""

import contextlib
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from .._errors import InputError
from ._arrays import read_arrays
from ._dissimilarities import read_dissimilarities
from ._names import find_names
from ._source import FilePath, listed, open_file, shown

if TYPE_CHECKING:
    import pandas


def read_subjects(
    paths: Sequence[FilePath],
    *,
    decimal: str | None = None,
    diagonal: float = 0.0,
    header: bool | None = None,
    ignore: Sequence[str] = (),
) -> dict[str, "pandas.DataFrame"]:
    """Read several subjects' dissimilarities, for `mds.check_subjects`.

    **Arguments:**

    - `paths`: files that `read_dissimilarities` reads, with one subject each; an .npy of
      (subjects, points, points); or an .npz of such stacks or of square matrices, and perhaps the
      points' `labels`.
    - `decimal`, `diagonal`, `header`, `ignore`: as in `read_dissimilarities`.

    **Returns:** a labelled square frame for each subject, by the name of its file or array.

    **Example:**

    ```python
    import numpy as np
    from jaxcond import files

    np.save("stack.npy", np.ones((3, 4, 4)) - np.eye(4))
    print(len(files.read_subjects(["stack.npy"])))  # 3
    ```
    """
    paths = [paths] if isinstance(paths, str | Path) else paths
    subjects, seen = {}, set()
    for path in paths:
        if Path(path).resolve() in seen:
            raise InputError(f"{path} is given twice. Give each subject once.")
        seen.add(Path(path).resolve())
        if arrays := _arrays(path):
            subjects |= _frames(path, arrays, ignore)
        else:
            subjects[str(path)] = read_dissimilarities(
                path, decimal=decimal, diagonal=diagonal, header=header, ignore=ignore
            )
    return subjects


def _arrays(path: FilePath) -> dict[str, np.ndarray]:
    """Those of an .npz, or the stack in an .npy. Any other file has none."""
    suffix = Path(path).suffix.lower()
    if suffix == ".npz":
        # `read_arrays` says what is wrong with a file that lists no arrays.
        names = []
        with open_file(path) as file, contextlib.suppress(zipfile.BadZipFile):
            names = [name[:-4] for name in zipfile.ZipFile(file).namelist() if name[-4:] == ".npy"]
        return read_arrays(path, names or ["distances"])
    if suffix == ".npy" and Path(path).is_file():
        # `read_dissimilarities` says what is wrong with a file that cannot be mapped.
        with contextlib.suppress(OSError, ValueError, EOFError):
            stack = np.lib.format.open_memmap(path, mode="r")
            return {"": stack} if stack.ndim == 3 else {}
    return {}


def _frames(
    path: FilePath, arrays: dict[str, np.ndarray], ignore: Sequence[str]
) -> dict[str, "pandas.DataFrame"]:
    import pandas

    given, frames = arrays.pop("labels", None), {}
    for key, array in arrays.items():
        name = f"{path}:{key}" if key else str(path)
        is_square = array.ndim in (2, 3) and array.shape[-1] == array.shape[-2]
        if array.dtype.kind not in "biuf" or not is_square or not array.size:
            raise InputError(
                f"{shown(name)} holds {array.dtype} of shape {array.shape}. Save real numbers, as "
                "(subjects, points, points) or as a square matrix for each subject."
            )
        points = array.shape[-1]
        if given is not None and given.shape != (points,):
            raise InputError(f"{path}: `labels` has shape {given.shape}. Give {points} labels.")
        labels = list(map(str, range(1, points + 1) if given is None else given))
        choice = f"Its points are {listed(labels, most=30)}."
        ignored = find_names(path, ignore, labels, "--ignore", choice, "point")
        notes = (f"Left out the points {listed(ignored)} (`--ignore`).",) * bool(ignored)
        for number, matrix in enumerate(array.reshape(-1, points, points), start=1):
            frame = pandas.DataFrame(np.array(matrix), np.array(labels), np.array(labels))
            frame = frame.drop(index=ignored, columns=ignored)
            frame.attrs["notes"] = notes
            frames[f"{name}:{number}" if array.ndim == 3 else name] = frame
    if not frames:
        raise InputError(f"{path} holds only `labels`. Save the matrices with them.")
    return frames
