"""Named arrays from an .npz, without unpickling."""

import difflib
import zipfile
import zlib
from collections.abc import Sequence

import numpy as np

from .._device.memory import require_memory
from .._errors import InputError
from ._source import FilePath, listed, open_file, shown

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError, MemoryError)


def read_arrays(
    path: FilePath, required: Sequence[str], optional: Sequence[str] = ()
) -> dict[str, np.ndarray]:
    """Reads named arrays from an .npz, without unpickling anything.

    A name that the file lacks matches one in another letter case. Other arrays are not loaded. A
    near miss of an absent optional name, such as `terminals` for `terminal`, is refused.

    **Arguments:**

    - `path`: a file that `numpy.savez` wrote.
    - `required`: the names of the arrays that it must hold.
    - `optional`: the names of those that it may hold. By default none.

    **Returns:** a dict of NumPy arrays, under the names that you gave.

    **Example:**

    ```python
    import numpy as np
    from jaxcond import files

    np.savez("data.npz", X=np.eye(2))
    print(list(files.read_arrays("data.npz", ["x"], ["y"])))  # ['x']
    ```
    """
    with open_file(path) as file:
        try:
            with zipfile.ZipFile(file) as archive:
                members = _members(path, archive, required, optional)
                require_memory(
                    sum(member.file_size for member in members.values()),
                    f"Reading {path}",
                    "Save smaller arrays.",
                    on_host=True,
                )
                return {name: _load(path, archive, member) for name, member in members.items()}
        except InputError:
            raise
        except _DAMAGE as error:
            raise InputError(
                f"{path} is not an .npz, or is damaged ({error}). Save it again with "
                f"`numpy.savez(path, {', '.join(f'{name}=...' for name in required)})`."
            ) from None


def _members(
    path: FilePath, archive: zipfile.ZipFile, required: Sequence[str], optional: Sequence[str]
) -> dict[str, zipfile.ZipInfo]:
    stored = {m.filename[:-4]: m for m in archive.infolist() if m.filename.endswith(".npy")}
    wanted = [*required, *optional]
    members = {}
    for name in wanted:
        alike = [key for key in stored if key.lower() == name.lower() and key not in wanted]
        matches = [name] if name in stored else alike
        if len(matches) > 1:
            raise InputError(f"{path} holds {listed(matches)}. Name one of them {name!r}.")
        if matches:
            members[name] = stored[matches[0]]
        elif name in required:
            raise InputError(
                f"{path} has no array named {name!r}; it holds {listed(stored) or 'none'}. "
                f"Name the arrays when saving: `numpy.savez(path, {name}=...)`."
            )
        elif near := difflib.get_close_matches(name, stored.keys() - set(wanted), cutoff=0.8):
            raise InputError(f"{path}: {shown(near[0])} is not read. Is it {name!r}? Rename it.")
    return members


def _load(path: FilePath, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(member) as stream:
        try:
            return np.lib.format.read_array(stream, allow_pickle=False)
        except ValueError as error:
            if "allow_pickle" not in str(error):
                raise
    raise InputError(
        f"{path}: {shown(member.filename[:-4])} holds Python objects, and loading those could run "
        "code. Save it as a rectangular array, after `.astype(float)` or `.astype(str)`."
    )
