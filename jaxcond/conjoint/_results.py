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
    """Scales, or a certificate that there are none: the `details` of `check` and `check_ratings`.

    A field that does not apply is `None`.

    **Attributes:**

    - `table`: the cells, of shape (rows, columns). For ratings these are the means. Where ratings
      are missing, the means are freed of the subjects' own offsets.
    - `rows`, `columns`: their names, as text.
    - `row_scale`, `column_scale`: a value for each row and each column. For an exact table they are
      whole numbers whose sums reproduce the order, with 0 at the lowest cell. For noisy data they
      are fitted.
    - `row_range`, `column_range`: for an exact table, the lower and upper bound on each value, over
      all scales with the same origins and the same sum at the highest cell. NaN where the solver
      failed.
    - `certificate`: comparisons that no scales can satisfy together. Each is (lower cell, higher
      cell, weight), and a cell is (row number, column number). Counted with the weights, each row
      and column occurs equally often on both sides, so the comparisons add up to 0 < 0.
    - `witnesses`: a dict with a certificate for each necessary condition that fails.
    - `misfit_bound`: for proportions, an upper bound on the true probabilities' distance from an
      additive order, in root mean square.
    - `cell_bound`: for proportions and ratings, such a bound for any one cell. For ratings it is a
      share of `spread`.
    - `level`: for proportions and ratings, the chance that each bound may be wrong.
    - `counts`: for ratings, their number in each cell.
    - `spread`: for ratings, a lower bound on the range of the true means, in the ratings' unit. It
      is at most four times the weaker factor's median range.

    **Example:**

    ```python
    from jaxcond import conjoint

    details = conjoint.check([[1, 10], [20, 200]]).details
    print(details.row_scale.tolist(), details.column_scale.tolist())  # [0.0, 2.0] [0.0, 1.0]
    details = conjoint.check([[1, 4], [3, 2]]).details
    print(details.certificate)  # [((0, 0), (1, 0), 1), ((1, 1), (0, 1), 1)]
    ```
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
        """Internal: one comparison between two cells, as the report writes it."""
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
            head, tail = ((column, row) for row, column in (higher, lower))
            axes.annotate("", head, tail, arrowprops=arrow, zorder=2)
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
    """The fitted scales and the test between two models: the `details` of `check_trials`.

    Values are in probit units: a stimulus that is 1 above another is chosen 84% of the time.

    **Attributes:**

    - `rows`, `columns`: their labels as text, with numbers by size and then words by alphabet.
    - `row_scale`, `column_scale`: the additive model's value for each row and column, as an
      `Estimate`. The first row and the first column are at 0.
    - `saturated_scale`: each stimulus's own value in the saturated model, of shape (rows, columns),
      with NaN for one that was never shown. It is `None` if the trials do not fix every value.
    - `trials`: the number of trials.
    - `additive_deviance`, `saturated_deviance`: −2 times each model's log-likelihood.
    - `degrees_of_freedom`: how many more free values the saturated model has.
    - `likelihood_ratio_p`: the p-value of the likelihood-ratio test alone.
    - `p_value`: the larger of that and the score test's. The verdict uses this one.
    - `misfit_bound`: an upper bound on the gap between the two models' choice probabilities, in
      root mean square over trials.
    - `stimulus_bound`: an upper bound on the gap in any one stimulus's chance of being chosen.

    **Example:**

    ```python
    import jax
    from jaxcond import conjoint

    values = [[0, 0.5], [1, 1.5]]
    trials = conjoint.examples.paired_comparisons(values, trials=4000, key=jax.random.key(0))
    details = conjoint.check_trials(*trials).details
    print(f"{details.row_scale[1].value:.1f}, {details.column_scale[1].value:.1f}")  # 1.0, 0.5
    ```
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
    """How well each exponent r fits: the `details` of `minkowski`.

    **Attributes:**

    - `orders`: the values of r that were tried, in rising order.
    - `correlations`: at each r, Spearman's correlation between the metric and the dissimilarities.
    - `weights`: the fitted weights, of shape (orders, axes). The largest at each r is 1.
    - `best`: the r with the highest correlation.
    - `plausible`: the values of r that the data cannot tell from the best.

    **Example:**

    ```python
    import numpy as np
    from scipy.spatial.distance import pdist
    from jaxcond import conjoint

    points = np.random.default_rng(0).normal(size=(12, 2))
    details = conjoint.minkowski(pdist(points), points, orders=[1, 2, 4]).details
    print(details.plausible.tolist())  # [2.0]
    print(details.weights[1].round(1).tolist())  # [1.0, 1.0]
    ```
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
