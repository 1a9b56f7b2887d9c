"""Reports as HTML that needs no other file."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ._details import cell
from ._figures import to_image

if TYPE_CHECKING:
    from ._report import Report

_EMBEDDED = re.compile(r'<script type="application/json" id="report">(.*?)</script>', re.DOTALL)
_IMAGE = re.compile(r'<img alt="([^"]*)" src="data:image/png;base64,([\w+/=]*)">')

Images = Sequence[dict[str, str]]


def _images_of(report: "Report") -> Images:
    return report.images or [to_image(panel) for panel in report.panels()]


def render(template: str, **content: object) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxcond.report"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["cell"] = cell
    # Sorted keys would lose the order of the conditions.
    environment.policies["json.dumps_kwargs"] = {"allow_nan": False}
    return environment.get_template(template).render(images_of=_images_of, **content)


def read_page(page: str) -> tuple[str, Images]:
    """The JSON and the pictures that a saved page carries."""
    import html

    match = _EMBEDDED.search(page)
    images = [{"title": html.unescape(title), "png": png} for title, png in _IMAGE.findall(page)]
    return match[1] if match else "", tuple(images)
