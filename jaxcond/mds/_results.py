import dataclasses
import functools
from typing import TYPE_CHECKING, final

import numpy as np
from jaxtyping import Float

from .._input.dissimilarities import Labels
from ..report import AbstractDetails, Panel, Table, as_label, draw_agreement

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SHOWN_POINTS = 40
_NAMED_POINTS = 100
_SHOWN_AXES = 5


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Reading:
    """The outcome of one way to read 1 − r."""

    verdict: str
    error: float | None
    details: "CheckDetails"


@final
@dataclasses.dataclass(frozen=True, eq=False)
class CheckDetails(AbstractDetails):
    """The map and its eigenvalues: the `details` of `check` and `check_similarities`.

    Above 2000 points only the leading eigenvalues and the lowest are found. `rank`,
    `negative_eigenvalues` and `goodness_of_fit` are then `None`.

    **Attributes:**

    - `coordinates`: the map, of shape (points, axes).
    - `labels`: the points' labels if a frame was given, and otherwise `None`.
    - `names`: the labels, or else the points' numbers from 0, as text.
    - `eigenvalues`: those of the Gram matrix, largest first. Any within rounding of 0 is set to 0.
    - `min_eigenvalue`: the most negative eigenvalue, or 0 if none is negative beyond rounding.
    - `rank`: the number of positive eigenvalues.
    - `negative_eigenvalues`: the number of negative ones.
    - `goodness_of_fit`: the kept eigenvalues' share of Σ|λ|, and their share of Σmax(λ, 0), as in
      R's `cmdscale`.
    - `violating_triple`: three points (i, j, k) with d[i, k] > d[i, j] + d[j, k], or `None` if none
      were found.
    - `constant`: the correction's constant c, or 0 without one. Cailliez's correction adds c to
      each distance, and Lingoes' adds 2c to each square.
    - `overall_error`: ‖d̂ − d‖/‖d‖ over all pairs together, where d̂ has the distances on the map.
    - `readings`: `None`, except from `check_similarities`. There it maps `"distance"` and
      `"squared"` to the outcome of reading 1 − r in that way, which has a `verdict`, an `error` and
      `details`.

    **Example:**

    ```python
    from jaxcond import mds

    details = mds.check([1, 1, 1, 2, 2, 2], kind="distance").details
    print(details.eigenvalues.round(2).tolist())  # [2.0, 2.0, 0.0, -0.25]
    print(details.rank, details.negative_eigenvalues)  # 2 1
    ```
    """

    coordinates: Float[np.ndarray, "points axes"]
    labels: Labels
    eigenvalues: Float[np.ndarray, " eigenvalues"]
    min_eigenvalue: float
    rank: int | None
    negative_eigenvalues: int | None
    goodness_of_fit: tuple[float, float] | None
    violating_triple: tuple[int, int, int] | None
    constant: float
    overall_error: float
    _observed: Float[np.ndarray, " pairs"]
    _fitted: Float[np.ndarray, " pairs"]
    readings: dict[str, Reading] | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return self.labels or tuple(map(str, range(len(self.coordinates))))

    def panels(self) -> list[Panel]:
        shown = {f" (1 − r: {kind})": one.details for kind, one in (self.readings or {}).items()}
        return [
            functools.partial(draw, one, suffix=suffix)
            for draw in (
                CheckDetails._draw_map,
                CheckDetails._draw_spectrum,
                CheckDetails._draw_shepard,
            )
            for suffix, one in (shown or {"": self}).items()
        ]

    def _draw_map(self, axes: "Axes", suffix: str) -> None:
        x, y = np.pad(self.coordinates, ((0, 0), (0, 1))).T[:2]
        axes.plot(x, y, ".")
        if len(x) <= _NAMED_POINTS:
            for name, *place in zip(self.names, x, y, strict=True):
                axes.annotate(
                    as_label(name[:30]), tuple(place), (3, 3), textcoords="offset points", size=7
                )
        axes.margins(0.1)
        axes.set_aspect("equal", "datalim")
        axes.set(title=f"Map{suffix}", xlabel="axis 1", ylabel="axis 2")

    def _draw_spectrum(self, axes: "Axes", suffix: str) -> None:
        values, title = self.eigenvalues, "Eigenvalues"
        if self.rank is None:
            values, title = np.append(values, self.min_eigenvalue), "Leading and lowest eigenvalues"
        places = np.arange(1, len(values) + 1)
        colours = np.where(values < 0, "tab:red", "tab:gray").astype(object)
        colours[: self.coordinates.shape[1]] = "tab:blue"
        axes.vlines(places, 0, values, colors=colours.tolist(), linewidth=3)
        axes.axhline(0, color="black", linewidth=0.8)
        axes.locator_params(axis="x", integer=True)
        axes.set(title=title + suffix, xlabel="axis (blue: kept; grey: left out; red: negative)")

    def _draw_shepard(self, axes: "Axes", suffix: str) -> None:
        draw_agreement(axes, self._observed, self._fitted, markersize=4, alpha=0.6)
        axes.set(title=f"Shepard plot{suffix}", xlabel="given distance", ylabel="on the map")

    def _facts(self) -> dict[str, object]:
        of_all, of_positive = self.goodness_of_fit or (None, None)
        return {
            "leading eigenvalues": ", ".join(f"{v:.6g}" for v in self.eigenvalues[:3]),
            "lowest eigenvalue": f"{self.min_eigenvalue:.6g}",
            "positive eigenvalues": self.rank,
            "negative eigenvalues": self.negative_eigenvalues,
            "kept share of Σ|λ|": of_all,
            "kept share of Σmax(λ, 0)": of_positive,
        }

    def tables(self) -> list[Table]:
        spectrum = Table.of_facts("Spectrum", self._facts())
        if self.readings:
            columns = [
                {"verdict": one.verdict, "error": one.error, **one.details._facts()}
                for one in self.readings.values()
            ]
            rows = [(fact, *(column[fact] for column in columns)) for fact in columns[0]]
            spectrum = Table.of("Both readings of 1 − r", ("", *self.readings), rows)
        shown = self.coordinates[:_SHOWN_POINTS, :_SHOWN_AXES] + 0.0  # Turns -0 into 0.
        title = "Coordinates"
        if shown.shape != self.coordinates.shape:
            title += f" (the first {len(shown)} points and {shown.shape[1]} axes)"
        header = ("point", *(f"axis {axis + 1}" for axis in range(shown.shape[1])))
        rows = [(n, *(f"{v:.5g}" for v in row)) for n, row in zip(self.names, shown, strict=False)]
        return [spectrum, Table.of(title, header, rows)]
