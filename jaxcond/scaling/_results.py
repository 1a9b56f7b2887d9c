"""What a scaling check found, with its tables and plots."""

import dataclasses
import functools
import re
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
    """The `details` of a report from `scaling.check`.

    An exponent p means a size that goes as width^p, and is an `Estimate` with its 95% interval. The
    dicts are keyed by a parameter's path, such as `"layers[1].weight"`.

    **Attributes:**

    - `regime`: how the network behaves as it widens: `"feature_learning"`, `"kernel"`,
      `"unstable"`, `"frozen"` or `"mixed"`. It is `None` if the runs do not tell.
    - `expect`: the limit that was asked for.
    - `widths`: the widths that were run, in rising order.
    - `exponents`: the exponent of each parameter's own update, (W − W₀)·x over x, at the first step
      that moves it. A parameter that never moves has none.
    - `final_exponents`: the same, for the largest own update over all steps.
    - `gain_exponents`: the exponent of each parameter's gain at the start, W₀·x over x.
    - `output_exponent`: the exponent of the outputs' change, or `None` if it could not be fitted.
    - `faulty`: the paths of the parameters at fault, worst first.
    - `mends`: what to change for each of those, in words. A fault that shows only after the first
      update has no entry, since another layer may have caused it.
    - `updates`, `gains`: the sizes behind `exponents` and `gain_exponents`, each of shape
      (widths, seeds).
    - `losses`: the loss at the start and after each step, of shape (widths, seeds, steps + 1).
    - `diverged`: the widths at which some run diverged.
    - `convergence`: a `Convergence`, with the gaps between each width's runs and the widest runs.
    - `converged_from`: the narrowest width from which those gaps are within the check's
      `gap_tolerance`, or `None`.

    **Example:**

    ```python
    import optax
    from jaxcond import scaling

    x, y = scaling.examples.regression()
    report = scaling.check(
        scaling.examples.mlp, x, y, widths=[32, 64, 256], optimizer=optax.adam(1e-3)
    )
    details = report.details
    print(round(details.exponents["layers[1].weight"].value))  # 1
    print("layers[1].weight" in details.faulty, details.losses.shape)  # True (3, 6, 5)
    ```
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
                _in_short(self.mends.get(path, "")),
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
                "Exponents p in size ∝ width^p, with 95% intervals",
                ("parameter", "own update", "initial gain", "mend"),
                rows,
            ),
            Table.of(
                "Gaps from the widest runs, as shares of their movement",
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
            label = name and f"{as_label(name)}: {law.exponent.value:+z.2f}"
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


def _in_short(mends: str) -> str:
    """So that a parameter with two mends fits one line."""
    mends = re.sub(r"divide the (.+?) by ", r"\1 ÷ ", mends)
    mends = re.sub(r"multiply the (.+?) by ", r"\1 × ", mends)
    return mends.replace("the square root of the ", "√").replace("the ", "")


def _shown(exponent: Estimate | None) -> str | None:
    return (
        None
        if exponent is None
        else f"{exponent.value:+z.2f} ± {exponent.high - exponent.value:.2f}"
    )
