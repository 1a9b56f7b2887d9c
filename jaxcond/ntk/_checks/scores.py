"""How well a run and its prediction fit the training examples, and those that were held out."""

from collections.abc import Callable, Mapping
from typing import Any, final

import numpy as np
from jaxtyping import Float

from ..._device.precision import to_float64
from ...report import Table
from .problem import Problem

SCORES = ("loss", "accuracy", "test_loss", "test_accuracy")


@final
class Scores(dict[str, float]):
    """Those of `SCORES` that apply, as keys. As attributes, the others are `None`."""

    def __getattr__(self, name: str) -> float | None:
        if name not in SCORES:
            raise AttributeError(f"Scores has no attribute {name!r}")
        return self.get(name)


def scores_of(problem: Problem, rows: Float[np.ndarray, " all_rows"], is_squared: bool) -> Scores:
    """For outputs on the training and then the test inputs."""
    task, start = problem.task, problem.start
    train, test = np.split(rows.reshape(-1, *start.f0.shape[1:]), [len(start.f0)])
    sets: dict[str, Any] = {"": (train, start.objective.y)}
    if task.y_test is not None:
        sets["test_"] = test, to_float64(task.y_test)
    targets = [np.asarray(y) for _, y in sets.values()]
    classify = _classifier(np.concatenate(targets), start.f0[0].size, is_squared)
    scores = Scores()
    for prefix, (f, y) in sets.items():
        scores[f"{prefix}loss"] = float(start.losses_of(f[None], y)[0])
        if classify is not None and np.isfinite(f).all():
            flat = (np.reshape(part, (len(f), -1)) for part in (f, np.asarray(y)))
            scores[f"{prefix}accuracy"] = float(np.mean(classify(*flat)))
    return scores


def _classifier(y: np.ndarray, outputs: int, is_squared: bool) -> Callable[..., np.ndarray] | None:
    """Whether each example's outputs name its class, if the targets are classes."""
    y = y.reshape(len(y), -1)
    if outputs > 1 and y.shape[1] == 1 and np.isin(y, np.arange(outputs)).all():
        return lambda f, y: f.argmax(axis=1) == y[:, 0]
    if y.shape[1] != outputs:
        return None
    values = np.unique(y)
    if outputs > 1 and len(values) == 2 and np.all(np.sum(y == values[1], axis=1) == 1):
        return lambda f, y: f.argmax(axis=1) == y.argmax(axis=1)
    if outputs == 1 and values.tolist() in ([0, 1], [-1, 1]):
        # Under another loss than the squared one, the output is a logit or a margin.
        middle = values.mean() if is_squared else 0
        return lambda f, y: (f > middle) == (y == 1)
    return None


def scores_table(title: str, scores: Mapping[str, Mapping[str, float]]) -> Table:
    names = [name for name in SCORES if any(name in own for own in scores.values())]
    rows = [[who, *(own.get(name) for name in names)] for who, own in scores.items()]
    return Table.of(title, ["", *(name.replace("_", " ") for name in names)], rows)
