import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, final

import numpy as np
from jaxtyping import Float, Int

from .._stats.estimate import Estimate
from ..report import AbstractDetails, Panel, Table, name_ticks
from ._order import Cell, Certificate

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_WRITTEN = 8


@final
@dataclasses.dataclass(frozen=True, eq=False)
class CheckDetails(AbstractDetails):
    """Scales, or a certificate of (lower cell, higher cell, weight), with cells by position.

    An exact table's scales are whole numbers, 0 at the lowest cell. A range holds the bounds on a
    value over all scales with those origins and the same sum at the highest cell. `witnesses` has
    a certificate for each necessary condition that fails. For proportions the scales are fitted,
    and `misfit_bound`, on the root mean square, and `cell_bound`, on any one cell, each fail with a
    chance of at most `level`. For ratings, `table` has the means and `counts` the ratings behind
    each, and `cell_bound` is a share of `spread`, which is in the ratings' unit.
    """

    table: Float[np.ndarray, "rows columns"]
    rows: tuple[str, ...]
    columns: tuple[str, ...]
    row_scale: Float[np.ndarray, " rows"] | None = None
    column_scale: Float[np.ndarray, " columns"] | None = None
    row_range: Float[np.ndarray, "rows 2"] | None = None
    column_range: Float[np.ndarray, "columns 2"] | None = None
    certificate: Certificate | None = None
    witnesses: dict[str, Certificate] = dataclasses.field(default_factory=dict)
    misfit_bound: float | None = None
    cell_bound: float | None = None
    level: float | None = None
    counts: Int[np.ndarray, "rows columns"] | None = None
    spread: float | None = None

    def comparison(self, lower: Cell, higher: Cell) -> str:
        left, right = (f"({self.rows[r]}, {self.columns[c]})" for r, c in (lower, higher))
        return f"{left} {'=' if self.table[lower] == self.table[higher] else '<'} {right}"

    def panels(self) -> list[Panel]:
        return [self._draw_table] + [self._draw_sums] * (self.row_scale is not None)

    def _draw_table(self, axes: "Axes") -> None:
        axes.figure.colorbar(axes.imshow(self.table, aspect="auto"), ax=axes)
        if max(self.table.shape) <= _MOST_WRITTEN:
            style: dict[str, Any] = {"ha": "center", "va": "center", "size": "small"}
            box = {"facecolor": "white", "edgecolor": "none", "pad": 1.5}
            for row, column in np.argwhere(~np.isnan(self.table)):
                axes.text(column, row, f"{self.table[row, column]:.4g}", bbox=box, **style)
        arrow = {"arrowstyle": "->", "color": "red", "linewidth": 2, "shrinkA": 12, "shrinkB": 12}
        for lower, higher, _ in self.certificate or []:
            axes.annotate("", (higher[1], higher[0]), (lower[1], lower[0]), arrowprops=arrow)
        name_ticks(axes.xaxis, self.columns)
        name_ticks(axes.yaxis, self.rows)
        axes.set_title("The certificate, from lower to higher" if self.certificate else "The table")

    def _draw_sums(self, axes: "Axes") -> None:
        assert self.row_scale is not None and self.column_scale is not None
        axes.plot(np.add.outer(self.row_scale, self.column_scale).ravel(), self.table.ravel(), ".")
        axes.set(title="Cells against sums", xlabel="row value + column value", ylabel="cell")

    def tables(self) -> list[Table]:
        if self.certificate is not None:
            lines = [
                (weight, self.comparison(low, high), f"{self.table[low]:g}, {self.table[high]:g}")
                for low, high, weight in self.certificate
            ]
            title = "Certificate: each row and column occurs equally often on both sides"
            return [Table.of(title, ("weight", "comparison", "cells"), lines)]
        tables = []
        for name, labels, scale, ends in (
            ("Row", self.rows, self.row_scale, self.row_range),
            ("Column", self.columns, self.column_scale, self.column_range),
        ):
            if scale is not None:
                columns = {"level": labels, "value": [f"{value:.4g}" for value in scale]}
                if ends is not None:
                    columns["value"] = [f"{value:.0f}" for value in scale]
                    columns["possible range"] = [
                        "{:.12g} to {:.12g}".format(*pair) for pair in ends.round(2)
                    ]
                rows = zip(*columns.values(), strict=True)
                tables.append(Table.of(f"{name} scale", columns, rows))
        return tables


@final
@dataclasses.dataclass(frozen=True, eq=False)
class TrialDetails(AbstractDetails):
    """The additive scales in probit units, 0 at each first level, and the test between the models.

    `p_value` is the larger of the likelihood-ratio and score tests'. `saturated_scale` is `None`
    where the trials do not fix every stimulus's own value. `misfit_bound` is on the root mean
    square over trials, and `stimulus_bound` on the chance that any one stimulus is chosen.
    """

    rows: tuple[str, ...]
    columns: tuple[str, ...]
    row_scale: tuple[Estimate, ...]
    column_scale: tuple[Estimate, ...]
    saturated_scale: Float[np.ndarray, "rows columns"] | None
    trials: int
    additive_deviance: float
    saturated_deviance: float
    degrees_of_freedom: int
    likelihood_ratio_p: float
    p_value: float
    misfit_bound: float
    stimulus_bound: float

    def _factors(self) -> list[tuple[str, tuple[str, ...], tuple[Estimate, ...]]]:
        return [("Row", self.rows, self.row_scale), ("Column", self.columns, self.column_scale)]

    def panels(self) -> list[Panel]:
        return [functools.partial(_draw_scale, *factor) for factor in self._factors()]

    def tables(self) -> list[Table]:
        facts = {
            "trials": self.trials,
            "additive deviance": f"{self.additive_deviance:.4f}",
            "saturated deviance": f"{self.saturated_deviance:.4f}",
            "degrees of freedom apart": self.degrees_of_freedom,
            "p of the likelihood ratio alone": self.likelihood_ratio_p,
        }
        scales = [
            Table.of(f"{name} scale", ("level", "value [95%]"), zip(labels, scale, strict=True))
            for name, labels, scale in self._factors()
        ]
        return [Table.of_facts("The two models", facts), *scales]


def _draw_scale(name: str, labels: Sequence[str], scale: Sequence[Estimate], axes: "Axes") -> None:
    values, lows, highs = np.array([dataclasses.astuple(item) for item in scale]).T
    axes.plot(values, "o-")
    axes.vlines(range(len(values)), lows, highs)
    name_ticks(axes.xaxis, labels)
    axes.set(title=f"{name} scale, with 95% intervals", ylabel="probit units")


@final
@dataclasses.dataclass(frozen=True, eq=False)
class MinkowskiDetails(AbstractDetails):
    """The profile over r: Spearman's correlation at each of `orders`, with its fitted `weights`.

    `plausible` lists the orders that the data cannot tell from the `best`.
    """

    orders: Float[np.ndarray, " orders"]
    correlations: Float[np.ndarray, " orders"]
    weights: Float[np.ndarray, "orders axes"]
    best: float
    plausible: Float[np.ndarray, " plausible"]

    def panels(self) -> list[Panel]:
        return [self._draw]

    def _draw(self, axes: "Axes") -> None:
        places, kept = np.arange(len(self.orders)), np.isin(self.orders, self.plausible)
        axes.plot(places, self.correlations, ".-", color="tab:gray")
        axes.plot(places[kept], self.correlations[kept], "o", label="as good as the best")
        axes.set_xticks(places, [f"{order:g}" for order in self.orders], fontsize="small")
        axes.set(title="The profile over r", xlabel="r", ylabel="Spearman's correlation")
        axes.legend(frameon=False)

    def tables(self) -> list[Table]:
        columns = {
            "r": [f"{order:g}" for order in self.orders],
            "Spearman": [f"{value:.4f}" for value in self.correlations],
            "weights": [", ".join(f"{weight:.3g}" for weight in row) for row in self.weights],
            "as good as the best": np.where(np.isin(self.orders, self.plausible), "yes", "no"),
        }
        return [Table.of("The profile over r", columns, zip(*columns.values(), strict=True))]
