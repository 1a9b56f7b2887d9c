"""Drawing a report's panels."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._output import printable
from ._condition import Condition
from ._details import Panel

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure

_PANEL_INCHES = (5.4, 3.9)
_SCREEN_DOTS_PER_INCH, _PRINT_DOTS_PER_INCH, _MOST_DOTS = 150, 300, 10_000
_UNDATED = {".png": {"Software": None}, ".pdf": {"CreationDate": None}, ".svg": {"Date": None}}
_MOST_POINTS, _MOST_TICKS = 3000, 30
_STATUS_COLOURS = {True: "tab:green", False: "tab:red", None: "tab:gray"}


def as_label(text: object) -> str:
    """A user's text for a plot, where a pair of dollar signs would start a formula."""
    return printable(str(text)).replace("$", r"\$")


def name_ticks(axis: Any, labels: Sequence[str]) -> None:
    """A user's labels at 0, 1, 2, …, thinned out and turned as far as they need."""
    ticks = range(0, len(labels), -(-len(labels) // _MOST_TICKS))
    texts = [as_label(labels[tick][:20]) for tick in ticks]
    is_crowded = axis.axis_name == "x" and len(texts) * max(map(len, texts)) > 40
    axis.set_ticks(ticks, texts, rotation=90 * is_crowded)


def draw_agreement(axes: "Axes", first: object, second: object, **style: Any) -> None:
    """Entries of one array against another's, with the line on which they would be equal."""
    pairs = np.stack([np.asarray(side, float).ravel() for side in (first, second)])
    pairs = pairs[:, np.isfinite(pairs).all(axis=0)]
    shown = np.arange(0, pairs.shape[1], -(-pairs.shape[1] // _MOST_POINTS) or 1)
    if pairs.size:
        shown = np.append(shown, np.abs(pairs[0] - pairs[1]).argmax())
        axes.update_datalim([(pairs.min(),) * 2, (pairs.max(),) * 2])
        axes.axline((pairs[0, 0],) * 2, slope=1, color="black", linewidth=0.8, zorder=1)
    axes.plot(*pairs[:, shown], ".", **style)


def draw_conditions(conditions: Mapping[str, Condition], axes: "Axes") -> None:
    """The one plot that needs no details, for a report that was loaded."""
    for row, condition in enumerate(conditions.values()):
        factor = math.log10(min(condition.excess, 1e6)) if condition.holds is not None else 0
        length = -factor if condition.holds else factor
        axes.barh(row, length, color=_STATUS_COLOURS[condition.holds])
    labels = [f"{as_label(name)} ({item.status})" for name, item in conditions.items()]
    axes.set_yticks(range(len(labels)), labels)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set(title="Conditions", xlabel="powers of ten past the threshold (at most 6)")


def _grid(panels: int) -> tuple[int, int]:
    columns = panels if panels <= 3 else 2 if panels == 4 else 3
    return math.ceil(panels / columns), columns


def _draw(figure: "Figure | SubFigure", panels: list[Panel]) -> None:
    for index, panel in enumerate(panels, start=1):
        axes = figure.add_subplot(*_grid(len(panels)), index)
        axes.spines[["top", "right"]].set_visible(False)
        panel(axes)


def _inches(rows: int, columns: int) -> tuple[float, float]:
    return _PANEL_INCHES[0] * columns, _PANEL_INCHES[1] * rows


def to_figure(panels: list[Panel]) -> "Figure":
    from matplotlib import pyplot

    figure = pyplot.figure(layout="constrained", figsize=_inches(*_grid(len(panels))))
    _draw(figure, panels)
    return figure


def _detached(groups: Mapping[str, list[Panel]]) -> "Figure":
    """Groups of panels under their titles, drawn without touching pyplot's state."""
    from matplotlib.figure import Figure

    rows, columns = zip(*(_grid(len(panels)) for panels in groups.values()), strict=True)
    figure = Figure(layout="constrained", figsize=_inches(sum(rows), max(columns)))
    parts = figure.subfigures(len(groups), squeeze=False, height_ratios=rows)[:, 0]
    for part, (title, panels) in zip(parts, groups.items(), strict=True):
        _draw(part, panels)
        if title:
            part.suptitle(as_label(title))
    return figure


def _encoded(figure: "Figure", suffix: str, dots_per_inch: float) -> bytes:
    import matplotlib

    buffer = io.BytesIO()
    # Journals refuse the default Type 3 fonts. The salt makes one report give the same file twice.
    with matplotlib.rc_context({"pdf.fonttype": 42, "svg.hashsalt": "jaxcond"}):
        figure.savefig(buffer, format=suffix[1:], dpi=dots_per_inch, metadata=_UNDATED[suffix])
    return buffer.getvalue()


def to_file(groups: Mapping[str, list[Panel]], suffix: str) -> bytes:
    figure = _detached(groups)
    dots = min(_PRINT_DOTS_PER_INCH, _MOST_DOTS / figure.get_figheight())
    return _encoded(figure, suffix.lower(), dots)


def title_of(panel: Panel) -> str:
    return _detached({"": [panel]}).axes[0].get_title()


def to_image(panel: Panel) -> dict[str, str]:
    """A panel's title and its PNG in base 64."""
    figure = _detached({"": [panel]})
    png = base64.b64encode(_encoded(figure, ".png", _SCREEN_DOTS_PER_INCH)).decode()
    return {"title": figure.axes[0].get_title(), "png": png}
