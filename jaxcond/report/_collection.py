import dataclasses
import json
import os
from collections.abc import Mapping
from typing import final

from .._output import check_destination, printable, write_whole
from ._details import Table
from ._figures import to_file
from ._html import render
from ._report import Report, is_figure, is_json
from ._text import table_text


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Collection:
    """Reports by title, under one summary. As JSON it is the list of the reports."""

    summary: Table
    reports: Mapping[str, Report]

    def to_json(self) -> str:
        return json.dumps([report.to_data() for report in self.reports.values()], allow_nan=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        path = check_destination(path)
        if is_figure(path):
            groups = {title: report.panels() for title, report in self.reports.items()}
            write_whole(path, to_file(groups, path.suffix))
        elif is_json(path):
            write_whole(path, self.to_json())
        else:
            write_whole(path, render("collection.html", collection=self))

    def text(self, *, verbose: bool = False) -> str:
        """The summary, which with `verbose` follows the whole of each report."""
        whole = [
            f"== {printable(title)} ==\n{report.text(verbose=True)}"
            for title, report in self.reports.items()
            if verbose
        ]
        return "\n\n".join([*whole, table_text(self.summary)])

    def __str__(self) -> str:
        return self.text()
