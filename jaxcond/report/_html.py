"""Reports as HTML that needs no other file."""

import html
import json
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._output import printable_lines
from ._details import cell
from ._figures import to_image

if TYPE_CHECKING:
    from ._report import Report

_EMBEDDED = re.compile(r'<script type="application/json" class="report">(.*?)</script>', re.DOTALL)
_IMAGE = re.compile(r'<img alt="([^"]*)" src="data:image/png;base64,([\w+/=]*)">')

Images = Sequence[dict[str, str]]


def _images_of(report: "Report") -> Images:
    return report.images or [to_image(panel) for panel in report.panels()]


def _prose(text: str) -> Any:
    """Escaped, with what stands in backticks as code."""
    from markupsafe import Markup, escape

    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def render(template: str, **content: object) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxcond.report"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"cell": cell, "prose": _prose}
    # Sorted keys would lose the order of the conditions.
    environment.policies["json.dumps_kwargs"] = {"allow_nan": False}
    page = environment.get_template(template).render(images_of=_images_of, **content)
    return printable_lines(page)


def read_page(page: str) -> list[tuple[Any, Images]]:
    """The data of each report on a saved page, with the pictures that stand above it."""
    *parts, end = _EMBEDDED.split(page)
    if "</html>" not in end:
        raise ValueError("the page is cut short")
    return [
        (json.loads(data), tuple(_image(*found) for found in _IMAGE.findall(above)))
        for above, data in zip(parts[::2], parts[1::2], strict=True)
    ]


def _image(title: str, png: str) -> dict[str, str]:
    return {"title": html.unescape(title), "png": png}
