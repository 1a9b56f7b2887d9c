"""A fitted Boltzmann machine as a table, with a row for each unit."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from .._errors import InputError
from ._grid import read_grid
from ._labelled import labelled_csv
from ._source import FilePath
from ._table import as_table

_FIRST_COLUMNS = ["unit", "hidden", "bias"]


class Couplings(NamedTuple):
    """The saved Boltzmann machine that `read_couplings` gives. Its units are 0 or 1.

    **Attributes:**

    - `names`: the name of each unit.
    - `weights`: a symmetric matrix of shape (units, units).
    - `biases`: of shape (units,).
    - `hidden`: how many units are hidden. They are the last ones.

    **Example:**

    ```python
    from pathlib import Path
    from jaxcond import files

    Path("pair.csv").write_text("unit,hidden,bias,w1 a,w2 b\\na,0,-2,0,1\\nb,0,-3,1,0\\n")
    saved = files.read_couplings("pair.csv")
    print(saved.names, saved.biases.tolist())  # ('a', 'b') [-2.0, -3.0]
    ```
    """

    names: tuple[str, ...]
    weights: Float[np.ndarray, "units units"]
    biases: Float[np.ndarray, " units"]
    hidden: int


def _header(names: tuple[str, ...]) -> list[str]:
    # The number keeps two units of one name apart, and the word keeps a name from being a formula.
    return [*_FIRST_COLUMNS, *(f"w{place} {name}" for place, name in enumerate(names, start=1))]


def couplings_csv(machine: Couplings) -> str:
    is_hidden = np.arange(len(machine.names)) >= len(machine.names) - machine.hidden
    rows = np.column_stack([is_hidden, machine.biases, machine.weights])
    return labelled_csv(_header(machine.names), machine.names, rows.tolist())


def read_couplings(path: FilePath, *, decimal: str | None = None) -> Couplings:
    """Reads the machine that `jaxcond boltzmann --couplings` saved.

    **Arguments:**

    - `path`: a table with the columns unit, hidden and bias, and then one for each unit.
    - `decimal`: the decimal mark, `"."` or `","`. By default it is found from the numbers.

    **Returns:** `Couplings`.

    **Example:**

    ```python
    from pathlib import Path
    from jaxcond import boltzmann, files

    Path("pair.csv").write_text("unit,hidden,bias,w1 a,w2 b\\na,0,-2,0,1\\nb,0,-3,1,0\\n")
    saved = files.read_couplings("pair.csv")
    model = boltzmann.BoltzmannMachine(saved.weights, saved.biases, hidden=saved.hidden)
    print(model.units)  # 2
    ```
    """
    columns = as_table(read_grid(path), decimal, True).columns
    if [column.name for column in columns[:3]] != _FIRST_COLUMNS:
        raise InputError(
            f"{path} must begin with the columns unit, hidden and bias, as `--couplings` saves it."
        )
    names = tuple(label.removeprefix("'") for label in columns[0].levels())
    if len(columns) - 3 != len(names):
        raise InputError(
            f"{path} has {len(names)} units but {len(columns) - 3} columns of weights. Give each "
            "unit a row and a column."
        )
    numbers = np.column_stack([column.numbers() for column in columns[1:]])
    for column, values in zip(columns[1:], numbers.T, strict=True):
        column.refuse(~np.isfinite(values), "is not a finite number. Correct it.")
    is_hidden, weights = numbers[:, 0], numbers[:, 2:]
    hidden = int(np.count_nonzero(is_hidden))
    is_last = np.arange(len(names)) >= len(names) - hidden
    columns[1].refuse(
        is_hidden != is_last, "must be 0, or 1 for the hidden units, which come last."
    )
    for column, is_uneven in zip(columns[3:], weights != weights.T, strict=True):
        column.refuse(is_uneven, "differs from its mirror image. Keep the rows in their order.")
    return Couplings(names, weights, numbers[:, 1], hidden)
