import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import jaxcond

ROOT = Path(__file__).parents[1]


def output_of(program):
    command = [sys.executable, "-c", program]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def test_importing_sets_no_flag_and_loads_no_display_library():
    program = """
import sys, jax, equinox, optax
before = dict(jax.config.values)
import jaxcond
for name in jaxcond.__all__:
    getattr(jaxcond, name)
changed = [name for name in before if jax.config.values[name] != before[name]]
print(changed, {"matplotlib", "pandas", "typer", "rich", "jinja2"} & set(sys.modules))
"""
    assert output_of(program) == "[] set()"


def test_help_does_not_import_jax():
    program = """
import sys
from jaxcond.cli import main
try:
    main(["--help"])
except SystemExit:
    print("jax" in sys.modules)
"""
    assert output_of(program).endswith("False")


def test_no_private_jax_module_is_used():
    sources = Path(jaxcond.__file__).parent.rglob("*.py")
    assert [path for path in sources if "jax._src" in path.read_text("utf-8")] == []


DOCS = runpy.run_path(str(ROOT / "docs" / "refresh.py"))
PAGES = [page for page in DOCS["PAGES"] if DOCS["EXAMPLE"].search(page.read_text("utf-8"))]


def words(output):
    """Last digits differ between machines."""
    return re.sub(r"[-−+]?\d[\d,]*(\.\d+)?(e[-+]?\d+)?", "#", output).split()


@pytest.mark.slow_cases(
    "deep_linear.md", "ensembles.md", "ntk.md", "ntk_sweeps.md", "policy.md", "scaling.md"
)
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documented_examples_run_and_print_what_they_say(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for example, printed in DOCS["run_examples"](page.read_text("utf-8"), page.name):
        for promised in re.findall(r"^print\(.*\)  # (.*)$", example["code"], re.MULTILINE):
            assert promised in printed.splitlines()
        if example["output"] is not None:
            assert words(printed) == words(example["output"]), "Run docs/refresh.py."
        if example["image"]:
            assert (page.parent / example["image"]).exists(), "Run docs/refresh.py."
