"""Renews the outputs and the figures that pages show: `python docs/refresh.py [PAGE.md ...]`.

A page's Python blocks run in order. A text block straight after one gets what it printed, and an
image after those gets the last figure that it drew.
"""

import contextlib
import io
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).resolve().parent
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]
EXAMPLE = re.compile(
    r"^```python\n(?P<code>.*?)^```\n"
    r"(?:\n```text\n(?P<output>.*?)^```\n)?"
    r"(?:\n!\[[^\]]*\]\((?P<image>[^)]*)\))?",
    re.DOTALL | re.MULTILINE,
)


def run_examples(text: str, name: str) -> Iterator[tuple[re.Match[str], str]]:
    """Each example, with what it printed."""
    names: dict[str, object] = {}
    for example in EXAMPLE.finditer(text):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(example["code"], name, "exec"), names)
        yield example, printed.getvalue()


def refresh(page: Path) -> None:
    text, parts, done = page.read_text("utf-8"), [], 0
    for example, printed in run_examples(text, page.name):
        if example["output"] is not None:
            parts += [text[done : example.start("output")], printed]
            done = example.end("output")
        if example["image"]:
            pyplot.figure(pyplot.get_fignums()[-1]).savefig(page.parent / example["image"], dpi=100)
        pyplot.close("all")
    page.write_text("".join([*parts, text[done:]]), "utf-8")


if __name__ == "__main__":
    pyplot.switch_backend("agg")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for page in PAGES:
            if page.name in [Path(name).name for name in sys.argv[1:]] or not sys.argv[1:]:
                refresh(page)
