"""What a scaling check found, with its tables and plots."""

import dataclasses
import functools
from typing import TYPE_CHECKING, final

import numpy as np
from jaxtyping import Float

from .._stats.estimate import Estimate, typical
from .._stats.power_law import PowerLaw
from ..report import AbstractDetails, Panel, Table, as_label
from ._convergence import Convergence
from ._demands import Regime
from ._family import Limit

if TYPE_CHECKING:
    from matplotlib.axes import Axes

ByPath = dict[str, Float[np.ndarray, "widths seeds"]]

_MOST_ROWS, _MOST_LABELS = 12, 7


@final
@dataclasses.dataclass(frozen=True, eq=False)
class ScalingDetails(AbstractDetails):
    """The `details` of `scaling.check`. An exponent p means a size that goes as width^p.

    - `regime`: `"feature_learning"`, `"kernel"`, `"unstable"`, `"frozen"`, `"mixed"`, or `None` if
      the intervals do not tell. `expect` is the limit that was asked for.
    - `exponents`: by path, that of each parameter's own first update, (W − W₀)·x over x.
    - `final_exponents`: the same for its whole change. `gain_exponents`: for W₀·x over x.
    - `output_exponent`: that of the outputs' change.
    - `faulty`: the paths to mend, worst first. `mends` says for each what to change.
    - `updates`, `gains`: the sizes behind `exponents` and `gain_exponents`, by width and seed.
    - `losses`: by width, seed and step. `diverged` lists the widths at which a run did.
    - `convergence`: the gaps between the widths. `converged_from` is the narrowest width that
      stands for the widest within the check's `gap_tolerance`, or `None`.
    """

    regime: Regime | None
    expect: Limit
    widths: tuple[int, ...]
    exponents: dict[str, Estimate]
    final_exponents: dict[str, Estimate]
    gain_exponents: dict[str, Estimate]
    output_exponent: Estimate | None
    faulty: tuple[str, ...]
    mends: dict[str, str]
    updates: ByPath
    gains: ByPath
    losses: Float[np.ndarray, "widths seeds steps"]
    diverged: tuple[int, ...]
    convergence: Convergence
    converged_from: int | None

    def _worst_first(self, sizes: ByPath) -> list[str]:
        return [path for path in dict.fromkeys([*self.faulty, *sizes]) if path in sizes]

    def tables(self) -> list[Table]:
        paths = self._worst_first(self.gains | self.updates)
        rows = [
            (
                path,
                *(_shown(each.get(path)) for each in (self.exponents, self.gain_exponents)),
                self.mends.get(path, ""),
            )
            for path in paths[:_MOST_ROWS]
        ]
        rows += [(f"{len(paths) - _MOST_ROWS} more", "", "", "")] * (len(paths) > _MOST_ROWS)
        gaps = (
            np.sqrt(np.mean(each**2, axis=1))
            for each in (self.convergence.loss_gaps, self.convergence.output_gaps)
        )
        return [
            Table.of(
                "Exponents in the width", ("parameter", "own update", "initial gain", "mend"), rows
            ),
            Table.of(
                "Gaps from the widest runs",
                ("width", "last loss", "loss curve", "outputs"),
                zip(self.widths, np.median(self.losses[..., -1], axis=1), *gaps, strict=True),
            ),
        ]

    def panels(self) -> list[Panel]:
        return [
            functools.partial(
                self._draw_sizes, self.updates, "Each parameter's own update", "(W − W₀)·x over x"
            ),
            functools.partial(
                self._draw_sizes, self.gains, "Each parameter's gain at the start", "W₀·x over x"
            ),
            self._draw_gaps,
        ]

    def _draw_sizes(self, sizes: ByPath, title: str, label: str, axes: "Axes") -> None:
        for rank, path in enumerate(self._worst_first(sizes)):
            is_named = rank < _MOST_LABELS
            style = {"color": f"C{rank}" if is_named else "lightgray", "zorder": 2 + is_named}
            self._draw_trend(axes, sizes[path], path[-32:] if is_named else None, **style)
        self._finish(axes, title, label)

    def _draw_gaps(self, axes: "Axes") -> None:
        self._draw_trend(axes, self.convergence.loss_gaps, "loss curve", color="C0")
        self._draw_trend(axes, self.convergence.output_gaps, "outputs", color="C1")
        self._finish(axes, "Gap from the widest runs", "share of their movement")

    def _draw_trend(
        self, axes: "Axes", sizes: np.ndarray, name: str | None, **style: object
    ) -> None:
        law = PowerLaw.fit(np.repeat(self.widths, sizes.shape[1]), sizes.ravel())
        if law is not None:
            label = name and f"{as_label(name)}: {law.exponent.value:+.2f}"
            axes.plot(self.widths, [typical(row) for row in sizes], "o", markersize=4, **style)  # pyright: ignore[reportArgumentType]
            fitted = [np.exp(law.log_at(width).value) for width in self.widths]
            axes.plot(self.widths, fitted, linewidth=1.2, label=label, **style)  # pyright: ignore[reportArgumentType]

    def _finish(self, axes: "Axes", title: str, label: str) -> None:
        axes.set(title=title, xlabel="width", ylabel=label)
        if axes.lines:
            axes.set(xscale="log", yscale="log")
            axes.set_xticks(self.widths, map(str, self.widths))
            axes.set_xticks([], minor=True)
            axes.legend(
                title="fitted slope", fontsize="x-small", title_fontsize="x-small", framealpha=0.7
            )


def _shown(exponent: Estimate | None) -> str | None:
    return (
        None
        if exponent is None
        else f"{exponent.value:+.2f} ± {exponent.high - exponent.value:.2f}"
    )
