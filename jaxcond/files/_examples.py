"""Training examples from a table or an .npz."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import final

import numpy as np
from jaxtyping import Float, Real

from .._device.memory import require_memory
from .._errors import InputError
from ._arrays import read_arrays
from ._columns import find_columns, is_index
from ._encoding import (
    Label,
    encode_target,
    looks_unique,
    one_hot,
    refuse_two_spellings,
    refuse_words_among_numbers,
    require_values,
)
from ._gaps import gaps, without_gaps
from ._grid import read_grid
from ._source import FilePath, listed, shown
from ._table import Column, Table, as_table

_MOST_LEVELS = 100
_OR_IGNORE = ", or leave out the column with `--ignore`"


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Examples:
    """The inputs and targets that `read_examples` gives.

    **Attributes:**

    - `x`: the inputs, with one example in each row. They are float64, unless an .npz holds
      integers.
    - `y`: the targets, of shape (examples, outputs). Classes are one-hot.
    - `features`: the names of the columns of `x`. It is empty for an .npz.
    - `targets`: the names of the file's target columns.
    - `classes`: the label of each column of a one-hot `y`, or `None` if `y` holds numbers.
    - `notes`: a sentence for each decision that was taken in reading the file.
    - `dropped_constants`: the columns that were left out for being the same in every row.

    **Example:**

    ```python
    from pathlib import Path
    from jaxcond import files

    Path("pets.csv").write_text(
        "mass,height,kind\\n4.5,25,cat\\n30.5,60,dog\\n3.5,23,cat\\n22.5,55,dog\\n"
    )
    examples = files.read_examples("pets.csv", target=["kind"])
    print(examples.features, examples.classes)  # ('mass', 'height') ('cat', 'dog')
    ```
    """

    x: Real[np.ndarray, "examples ..."]
    y: Float[np.ndarray, "examples outputs"]
    features: tuple[str, ...]
    targets: tuple[str, ...]
    classes: tuple[Label, ...] | None
    notes: tuple[str, ...]
    dropped_constants: tuple[str, ...] = ()


def read_examples(
    path: FilePath,
    *,
    target: Sequence[str] = (),
    classes: bool | None = None,
    decimal: str | None = None,
    header: bool | None = None,
    ignore: Sequence[str] = (),
    keep_constant: bool = False,
) -> Examples:
    """Reads inputs and targets for training, from a table or an .npz.

    Index columns, and rows with gaps, are dropped. A text input is one-hot encoded, or dropped if
    it hardly repeats. Nothing is standardised.

    **Arguments:**

    - `path`: a table that `read_table` reads, or an .npz of `x` and `y`.
    - `target`: the names of a table's columns to predict. The other columns are the inputs.
    - `classes`: whether a single target holds class labels. By default it does if it is text, or a
      few distinct whole numbers.
    - `decimal`: the decimal mark, `"."` or `","`. By default it is found from the numbers.
    - `header`: whether the first row names the columns. By default that is found from the file.
    - `ignore`: the names of columns to leave out.
    - `keep_constant`: whether to keep an input that is the same in every row. By default it is
      dropped.

    **Returns:** `Examples`.

    **Example:**

    ```python
    from pathlib import Path
    from jaxcond import files

    Path("pets.csv").write_text(
        "mass,height,kind\\n4.5,25,cat\\n30.5,60,dog\\n3.5,23,cat\\n22.5,55,dog\\n"
    )
    examples = files.read_examples("pets.csv", target=["kind"])
    print(examples.x.shape, examples.y.shape)  # (4, 2) (4, 2)
    ```
    """
    target = [target] if isinstance(target, str) else [str(name) for name in target]
    if Path(path).suffix.lower() in (".npz", ".npy"):
        if ignore:
            raise InputError(f"{path} holds arrays, which have no columns for `--ignore` to name.")
        examples = _from_arrays(path, target, classes)
    else:
        table = as_table(read_grid(path), decimal, header, ignore)
        examples = _from_table(path, table, target, classes, keep_constant)
    if examples.classes is not None and len(examples.classes) == 1:
        raise InputError(
            f"{path}: the target is {listed(examples.classes)} in every example. Choose another "
            "`--target`, or pass `--no-classes` if it is a number."
        )
    return examples


def _from_table(
    path: FilePath, table: Table, names: list[str], classes: bool | None, keep_constant: bool
) -> Examples:
    targets = find_columns(path, table, names, "--target")
    notes = list(table.notes)
    target_names = tuple(column.name for column in targets)
    inputs = [column for column in table.columns if column not in targets]
    inputs, constant = _varying(inputs, keep_constant)
    dropped: list[str] = []
    targets, inputs = without_gaps(targets, _without_names(inputs, table, dropped), dropped)
    inputs, left_constant = _varying(inputs, keep_constant)
    constant += left_constant
    if len(targets) == 1:
        (column,) = targets
        y, labels, note = encode_target(column.values, column.name, classes, column.fault)
    elif classes:
        raise InputError(f"`--classes` needs one `--target`, not {listed(target_names)}.")
    else:
        y = np.hstack([encode_target(c.values, c.name, False, c.fault)[0] for c in targets])
        labels, note = None, f"Read the targets {listed(target_names)} as numbers."
    notes += [note, *dropped]

    if constant:
        notes.append(f"Dropped the columns that are the same in every row: {listed(constant)}.")
    if not inputs:
        raise InputError(
            f"{path} has no input columns: each is a target, an index, names, or the same in every "
            "row. It needs at least two rows, and a column that varies beside the target."
        )
    blocks, features = zip(*(_encode_feature(column, notes) for column in inputs), strict=True)
    features = tuple(name for group in features for name in group)
    require_memory(
        8 * len(y) * len(features), f"The inputs of {path}", "Save fewer rows.", on_host=True
    )
    x = np.concatenate(blocks, dtype=float).T
    return Examples(x, y, features, target_names, labels, tuple(notes), tuple(constant))


def _varying(columns: list[Column], keep_constant: bool) -> tuple[list[Column], list[str]]:
    """The columns that vary, and the names of the others."""
    if keep_constant:
        return columns, []
    constant = [column.name for column in columns if (column.values == column.values[0]).all()]
    return [column for column in columns if column.name not in constant], constant


def _without_names(columns: list[Column], table: Table, notes: list[str]) -> list[Column]:
    """Without indices, and without text that hardly repeats, such as names and dates."""
    kept = list(columns)
    for column in columns:
        if is_index(column, table, alone=len(kept) == 1):
            kept.remove(column)
            notes.append(f"Dropped column {shown(column.name)}, which only identifies the rows.")
        elif column.is_text:
            refuse_words_among_numbers(column.values, column.fault, _OR_IGNORE)
            present = column.values[~gaps(column)]
            if len(present) and looks_unique(distinct := np.unique(present), len(present)):
                kept.remove(column)
                notes.append(
                    f"Dropped column {shown(column.name)}, whose text, such as {shown(present[0])},"
                    f" hardly repeats: {len(distinct)} different values in {len(present)} rows."
                )
    return kept


def _encode_feature(
    column: Column, notes: list[str]
) -> tuple[Real[np.ndarray, "features examples"], list[str]]:
    require_values(column.values, column.fault)
    if not column.is_text:
        return column.values[None], [column.name]
    refuse_two_spellings(column.values, column.fault, _OR_IGNORE)
    values, times, pooled = column.values, Counter(column.values), ""
    if len(times) > _MOST_LEVELS:
        common = dict(times.most_common(_MOST_LEVELS - 1))
        rest = f"({len(times) - len(common)} others)"
        values = np.array([cell if cell in common else rest for cell in values], object)
        pooled = f" Its rarest levels share the column {shown(rest)}."
    encoded, levels = one_hot(values, column.name)
    notes.append(
        f"One-hot encoded the text column {shown(column.name)} as {len(levels)} columns: "
        f"{listed(levels)}.{pooled}"
    )
    return encoded.T, [f"{column.name}={level}" for level in levels]


def _from_arrays(path: FilePath, target: list[str], classes: bool | None) -> Examples:
    if [name.lower() for name in target] not in ([], ["y"]):
        raise InputError(f"The target of {path} is its array 'y'. Leave out `--target`.")
    arrays = read_arrays(path, ("x", "y"))
    x, y = arrays["x"], arrays["y"]
    if x.ndim == 0 or y.ndim not in (1, 2) or len(x) != len(y) or 0 in x.shape + y.shape:
        raise InputError(
            f"{path}: x has shape {x.shape} and y has shape {y.shape}. Save N examples as x of "
            "shape (N, ...) and y of shape (N,) or (N, outputs)."
        )
    x, y = x.reshape(len(x), *(x.shape[1:] or (1,))), y.reshape(len(y), -1)
    for name, array, kinds in (("x", x, "biuf"), ("y", y, "biufUS")):
        if array.dtype.kind not in kinds:
            raise InputError(f"{path}: {name} has dtype {array.dtype}. Save it as real numbers.")
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            index = [int(i) for i in np.argwhere(~np.isfinite(arrays[name]))[0]]
            raise InputError(
                f"{path}: {name}{index} is {arrays[name][tuple(index)]}. "
                "Fill it in, or remove the example."
            )
    if x.dtype.kind in "bf":
        require_memory(
            x.nbytes + 8 * x.size, f"x of {path} in float64", "Save fewer examples.", on_host=True
        )
        x = x.astype(float, copy=False)
    if y.dtype.kind == "S":
        y = np.char.decode(y, "utf-8", "backslashreplace")
    if y.shape[1] > 1:
        if classes or y.dtype.kind == "U":
            raise InputError(
                f"{path}: y has shape {y.shape}, but class labels (`--classes`) have shape (N,). "
                "Save one label for each example, or numbers only and leave out `--classes`."
            )
        note = f"Read the {y.shape[1]} columns of y as numbers."
        return Examples(x, y.astype(float), (), ("y",), None, (note,))

    def fault(row: int, problem: str) -> InputError:
        return InputError(f"{path}, y[{row}]: {shown(y[row, 0])} {problem}")

    encoded, labels, note = encode_target(y[:, 0], "y", classes, fault)
    return Examples(x, encoded, (), ("y",), labels, (note,))
