import dataclasses
import functools
import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, cast, final

from .._errors import InputError
from .._output import FIGURE_SUFFIXES, check_destination, write_whole
from ._condition import Condition, Verdict
from ._data import from_plain, to_plain
from ._details import AbstractDetails, Panel, Table
from ._environment import describe_environment
from ._figures import draw_conditions, title_of, to_figure, to_file
from ._html import Images, read_page, render
from ._text import to_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

FORMAT = 1


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report:
    """What every check returns: the verdict on a claim, its cause, and the numbers behind it.

    `print(report)` shows it as text, and a notebook shows it as a page. `bool(report)` raises, so
    that `assert check(...)` cannot pass by accident. Use `report.assert_holds()`.

    **Attributes:**

    - `topic`: the topic of the check, such as `"ntk"`.
    - `claim`: the sentence that was tested.
    - `verdict`: `"holds"`, `"breaks"` or `"undecided"`. It comes from the measured comparison,
      never from the conditions alone, so a claim can hold while a condition fails.
    - `reason`: what was measured, in words.
    - `error`: the size of the disagreement, which each check defines. It is `None` where nothing
      could be compared.
    - `tolerance`: the largest error that still holds.
    - `conditions`: a dict from each condition's name to its `Condition`.
    - `failed`: the names of the failed conditions. A cause comes before its consequences, and
      otherwise the largest comes first. It is `("unexplained",)` for a break that none accounts
      for.
    - `details`: the topic's own results, of a type that each check names. In a loaded report they
      are dictionaries and lists.
    - `environment`: a dict of the packages' versions, the device, the dtype and the precision of
      matrix products.
    - `tables`: the tables of the text and the page. Each has a `title`, a `header` and `rows`.
    - `notes`: further remarks, such as what was done to your data.
    - `images`: internal. It keeps the pictures of a report that was loaded from a page.
    - `compared`: what was compared with what, where a check has several choices, and otherwise
      empty. It stands in the first line of the text.

    **Example:**

    ```python
    from jaxcond import mds

    report = mds.check([1, 1, 1, 2, 2, 2], kind="distance")
    print(report.verdict, report.failed)  # breaks ('euclidean',)
    print(f"{report.error:.3f} against {report.tolerance}")  # 0.069 against 0.05
    ```
    """

    topic: str
    claim: str
    verdict: Verdict
    reason: str
    error: float | None
    tolerance: float
    conditions: Mapping[str, Condition]
    failed: tuple[str, ...]
    details: Any
    environment: Mapping[str, str]
    tables: tuple[Table, ...] = ()
    notes: tuple[str, ...] = ()
    images: Images = ()
    compared: str = ""

    @staticmethod
    def of(
        *,
        topic: str,
        claim: str,
        verdict: Verdict,
        reason: str,
        error: float | None,
        tolerance: float,
        conditions: Mapping[str, Condition],
        details: AbstractDetails,
        dtype: Any,
        causes: Sequence[str] = (),
        notes: Iterable[str] = (),
        compared: str = "",
        on_host: bool = False,
    ) -> "Report":
        """For checks. `causes` lists, in order, the conditions whose failure explains others'."""
        if verdict == "holds" and (error is None or not math.isfinite(error)):
            verdict, reason = "undecided", "The comparison gave no finite error."

        def rank(name: str) -> tuple[int, float]:
            return (causes.index(name) if name in causes else len(causes), -conditions[name].excess)

        failed = sorted((name for name in conditions if conditions[name].holds is False), key=rank)
        return Report(
            topic=topic,
            claim=claim,
            verdict=verdict,
            reason=reason,
            error=None if error is None else float(error),
            tolerance=float(tolerance),
            conditions=dict(conditions),
            failed=tuple(failed) or (("unexplained",) if verdict == "breaks" else ()),
            details=details,
            environment=describe_environment(dtype, on_host),
            tables=tuple(details.tables()),
            notes=tuple(notes),
            compared=compared,
        )

    def with_notes(self, notes: Iterable[str]) -> "Report":
        """Internal: a copy with these notes before its own."""
        return dataclasses.replace(self, notes=(*notes, *self.notes))

    def with_details(self, details: AbstractDetails, **changes: Any) -> "Report":
        """Internal: a copy with other details, and their tables."""
        return dataclasses.replace(self, details=details, tables=tuple(details.tables()), **changes)

    def ranked_conditions(self) -> list[tuple[str, Condition]]:
        """Internal: the failed conditions in their order, then the others, each with its name."""
        names = dict.fromkeys([*self.failed, *self.conditions])
        return [(name, self.conditions[name]) for name in names if name in self.conditions]

    def assert_holds(self) -> None:
        """Raises `AssertionError`, with the whole report, on "breaks" and on "undecided"."""
        if self.verdict != "holds":
            raise AssertionError(self.text(verbose=True))

    def text(self, *, verbose: bool = False) -> str:
        """The report as `print` shows it: the verdict, the cause and the remedy, in one screen.

        **Arguments:**

        - `verbose`: whether to add every table, and the message and role of every condition.

        **Returns:**

        Plain text.
        """
        return to_text(self, verbose)

    def panels(self) -> list[Panel]:
        own = self.details.panels() if isinstance(self.details, AbstractDetails) else []
        return own or [functools.partial(draw_conditions, self.conditions)]

    def plot(self, panel: int | str | None = None, *, axes: "Axes | None" = None) -> "Figure":
        """The topic's plots in one figure, or one of them. A loaded report plots its conditions.

        **Arguments:**

        - `panel`: one plot's number, from 0, or a part of its title. By default, all of them.
        - `axes`: your own matplotlib axes to draw that one on. Their style is left as it is.

        **Returns:**

        The matplotlib figure.

        **Example:**

        ```python
        from matplotlib import pyplot
        from jaxcond import conjoint

        figure, axes = pyplot.subplots(figsize=(3.4, 2.6), layout="constrained")
        conjoint.check([[1, 2], [3, 4]]).plot(0, axes=axes)
        axes.set_title("")
        ```
        """
        panels = self.panels()
        if panel is not None or (axes is not None and len(panels) > 1):
            panels = [_chosen(panels, panel)]
        if axes is None:
            return to_figure(panels)
        panels[0](axes)
        return cast("Figure", axes.figure.figure)

    def to_data(self) -> dict[str, Any]:
        """Returns the report as dictionaries and lists, in the form that `to_json` writes."""
        names = [field.name for field in dataclasses.fields(self) if field.name != "images"]
        return {"format": FORMAT, **{name: to_plain(getattr(self, name)) for name in names}}

    def to_json(self) -> str:
        """Returns the report as strict JSON, with `"nan"`, `"inf"` and `"-inf"` as strings."""
        return json.dumps(self.to_data(), allow_nan=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the report to a file. An existing file is replaced only once the new one is whole.

        **Arguments:**

        - `path`: its suffix chooses the format. `.html` gives one self-contained page and `.json`
          the data, and `load` reads both. `.png`, `.pdf` and `.svg` give the plots alone.

        **Example:**

        ```python
        from jaxcond import Report, mds

        mds.check([3, 4, 5], kind="distance").save("triangle.json")
        loaded = Report.load("triangle.json")
        print(loaded.verdict, loaded.details["rank"])  # holds 2
        ```
        """
        path = check_destination(path)
        if is_figure(path):
            write_whole(path, to_file({"": self.panels()}, path.suffix))
        else:
            write_whole(path, self.to_json() if is_json(path) else render("page.html", report=self))

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Report":
        """Reads a saved report.

        **Arguments:**

        - `path`: an `.html` or `.json` file from `save`, or from a command's `--out`.

        **Returns:**

        A `Report`, whose `details` are dictionaries and lists.
        """
        report, *others = Report.load_all(path)
        if others:
            raise InputError(f"{path} holds {len(others) + 1} reports. Use `Report.load_all`.")
        return report

    @staticmethod
    def load_all(path: str | os.PathLike[str]) -> list["Report"]:
        """Reads a file that may hold several reports, as that of `jaxcond verify` does.

        **Arguments:**

        - `path`: an `.html` or `.json` file.

        **Returns:**

        A list of reports, each as `load` gives it.
        """
        path = Path(path)
        if is_figure(path):
            raise InputError(
                f"{path} holds only plots. Save a report as .html or .json to load it."
            )
        try:
            text = path.read_text(encoding="utf-8-sig")
            stored = _read_json(text) if is_json(path) else read_page(text)
            version = stored[0][0]["format"]
            if version == FORMAT:
                return [_from_data(data, images) for data, images in stored]
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"{path} is not a whole jaxcond report ({error!r}).") from None
        raise InputError(
            f"{path} has report format {version!r}, and this jaxcond reads format {FORMAT}. "
            "Upgrade jaxcond."
        )

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "A Report is not true or false. Call `report.assert_holds()`, or test `report.verdict`."
        )

    def __str__(self) -> str:
        return self.text()

    def __repr__(self) -> str:
        return (
            f"Report(topic={self.topic!r}, verdict={self.verdict!r}, error={self.error!r}, "
            f"failed={self.failed!r})"
        )

    def _repr_html_(self) -> str:
        return render("report.html", report=self)


def _read_json(text: str) -> list[tuple[Any, Images]]:
    data = json.loads(text)
    return [(item, ()) for item in (data if isinstance(data, list) else [data])]


def _from_data(data: dict[str, Any], images: Images) -> Report:
    return Report(
        **{name: data[name] for name in ("topic", "claim", "verdict", "reason", "environment")},
        **{name: from_plain(data[name]) for name in ("error", "tolerance", "details")},
        conditions={name: Condition(**item) for name, item in data["conditions"].items()},
        failed=tuple(data["failed"]),
        tables=tuple(Table.of(**table) for table in data["tables"]),
        notes=tuple(data["notes"]),
        images=images,
        compared=data.get("compared", ""),
    )


def is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def is_figure(path: Path) -> bool:
    return path.suffix.lower() in FIGURE_SUFFIXES


def _chosen(panels: list[Panel], wanted: int | str | None) -> Panel:
    if isinstance(wanted, Integral) and -len(panels) <= int(wanted) < len(panels):
        return panels[int(wanted)]
    titles = [title_of(panel) for panel in panels]
    found = [
        n
        for n, title in enumerate(titles)
        if isinstance(wanted, str) and wanted.lower() in title.lower()
    ]
    exact = [n for n in found if len(titles[n]) == len(str(wanted))]
    if len(exact or found) == 1:
        return panels[(exact or found)[0]]
    listed = ", ".join(f"{number} ({title!r})" for number, title in enumerate(titles))
    raise InputError(
        f"`panel` must name one plot by its number or title, not {wanted!r}. They are {listed}."
    )
