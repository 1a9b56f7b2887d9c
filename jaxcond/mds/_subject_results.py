import dataclasses
from typing import TYPE_CHECKING, final

import numpy as np
from jaxtyping import Float

from .._input.dissimilarities import Labels
from ..report import AbstractDetails, Panel, Table, as_label, name_ticks
from ._scatter import LowestEigenvalue

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SHOWN_SUBJECTS = 40
_NAMED_POINTS = 100


@final
@dataclasses.dataclass(frozen=True, eq=False)
class SubjectDetails(AbstractDetails):
    """The subjects' common map and each one's own: the `details` of `check_subjects`.

    **Attributes:**

    - `subjects`: their names, or else their numbers from 0, as text.
    - `labels`: the points' labels if frames were given, and otherwise `None`.
    - `names`: the labels, or else the points' numbers from 0, as text.
    - `coordinates`: the common map, of shape (points, axes).
    - `eigenvalues`: those of the common Gram matrix, largest first.
    - `spectra`: each subject's own eigenvalues, of shape (subjects, points).
    - `aligned`: each subject's map, turned and scaled onto the common one, of shape (subjects,
      points, axes).
    - `alignment_errors`: each subject's `procrustes` error against the map of the other subjects. 0
      is the same shape, and 1 is unrelated. They play no part in the verdict.
    - `lowest`: the tests of the lowest eigenvalue, under `"mean distances"` and `"mean squares"`.
      The first is left out if any square is negative. A test has the eigenvalue's `value` for all
      subjects together, the `held_out` value that was tested with its `standard_error` and
      `p_value`, and a lower `bound` on the true eigenvalue.
    - `p_value`: the larger of the tests' p-values.
    - `scale`: the size of which the error and the tolerance are shares. It is the largest
      eigenvalue, but at most half the median squared distance times the number of points.
    - `level`: the level of the tests.

    **Example:**

    ```python
    import numpy as np
    from jaxcond import mds

    noise = np.random.default_rng(0).normal(0, 0.03, (30, 6))
    details = mds.check_subjects([3, 4, 5, 5, 4, 3] + noise, kind="distance").details
    print(details.aligned.shape)  # (30, 4, 2)
    print(details.eigenvalues[:2].round().tolist())  # [16.0, 9.0]
    ```
    """

    subjects: tuple[str, ...]
    labels: Labels
    coordinates: Float[np.ndarray, "points axes"]
    eigenvalues: Float[np.ndarray, " points"]
    spectra: Float[np.ndarray, "subjects points"]
    aligned: Float[np.ndarray, "subjects points axes"]
    alignment_errors: Float[np.ndarray, " subjects"]
    lowest: dict[str, LowestEigenvalue]
    p_value: float
    scale: float
    level: float

    @property
    def names(self) -> tuple[str, ...]:
        return self.labels or tuple(map(str, range(len(self.coordinates))))

    def panels(self) -> list[Panel]:
        return [self._draw_maps, self._draw_spectra, self._draw_agreement]

    def _draw_maps(self, axes: "Axes") -> None:
        x, y = np.pad(self.coordinates, ((0, 0), (0, 1))).T[:2]
        own_x, own_y = np.pad(self.aligned, ((0, 0), (0, 0), (0, 1))).T[:2]
        axes.plot(own_x.ravel(), own_y.ravel(), ".", color="tab:gray", alpha=0.3, markersize=3)
        axes.plot(x, y, "o")
        if len(x) <= _NAMED_POINTS:
            for name, *place in zip(self.names, x, y, strict=True):
                axes.annotate(
                    as_label(name[:30]), tuple(place), (3, 3), textcoords="offset points", size=7
                )
        axes.set_aspect("equal", "datalim")
        axes.set(title="The common map, and each subject's", xlabel="axis 1", ylabel="axis 2")

    def _draw_spectra(self, axes: "Axes") -> None:
        places = np.arange(1, len(self.eigenvalues) + 1)
        axes.plot(places, self.spectra.T, color="tab:gray", alpha=0.3, linewidth=0.8)
        axes.plot(places, self.eigenvalues, ".-")
        axes.axhline(0, color="black", linewidth=0.8)
        axes.locator_params(axis="x", integer=True)
        axes.set(title="Eigenvalues", xlabel="blue: common; grey: each subject")

    def _draw_agreement(self, axes: "Axes") -> None:
        axes.plot(self.alignment_errors, "o")
        name_ticks(axes.xaxis, self.subjects)
        axes.set(title="Each map against the others'", ylabel="Procrustes error", ylim=(0, 1.05))

    def tables(self) -> list[Table]:
        tests = Table.of(
            f"The lowest eigenvalue, where the largest is {self.eigenvalues[0]:.4g}",
            ("of", "all subjects", "held out", "its standard error", "p", "lower bound"),
            [(name, *dataclasses.astuple(test)) for name, test in self.lowest.items()],
        )
        title = "Subjects, from the one that agrees least"
        if len(self.subjects) > _SHOWN_SUBJECTS:
            title += f" (the first {_SHOWN_SUBJECTS})"
        rows = [
            (
                self.subjects[subject],
                self.alignment_errors[subject],
                ", ".join(f"{value:.4g}" for value in self.spectra[subject, :3]),
                self.spectra[subject, -1],
            )
            for subject in np.argsort(-self.alignment_errors)[:_SHOWN_SUBJECTS]
        ]
        header = ("subject", "alignment error", "leading eigenvalues", "lowest")
        return [tests, Table.of(title, header, rows)]
