"""Every public name says what it takes and gives, with an example that runs."""

import dataclasses
import functools
import inspect
import re
from pathlib import Path

import pytest

import jaxcond

# Internal methods of public classes, which the reference leaves out too.
INTERNAL = {"of", "panels", "tables"}


def public(module, prefix=""):
    names = getattr(module, "__all__", None) or [
        name
        for name, thing in vars(module).items()
        if name[0] != "_" and getattr(thing, "__module__", None) == module.__name__
    ]
    for name in names:
        if inspect.ismodule(thing := getattr(module, name)):
            yield from public(thing, f"{prefix}{name}.")
        else:
            yield prefix + name, thing


NAMES = dict(public(jaxcond))
each_name = pytest.mark.parametrize("name", NAMES)


def listed(thing, *headings):
    """The names with which the items under these headings begin."""
    sections = re.split(r"^\*\*(\w+):\*\*", inspect.getdoc(thing) or "", flags=re.MULTILINE)
    under = dict(zip(sections[1::2], sections[2::2], strict=True))
    text = "".join(under.get(heading, "") for heading in headings)
    return set(re.findall(r"`\**(\w+)`", " ".join(re.findall(r"^- (`.*?`):", text, re.MULTILINE))))


def arguments(function):
    return set(inspect.signature(function).parameters) - {"self", "cls"}


def members(kind):
    own = [each for each in reversed(kind.__mro__) if each.__module__.startswith("jaxcond")]
    found = {name: None for each in own for name in inspect.get_annotations(each)}
    found |= {name: member for each in own for name, member in vars(each).items()}
    return {name: member for name, member in found.items() if name[0] != "_"}


def has_own_constructor(kind):
    code = getattr(inspect.unwrap(kind.__init__), "__code__", None)
    return code is not None and code.co_filename == inspect.getfile(kind)


@each_name
def test_the_docstring_names_each_argument_field_and_result(name):
    thing = NAMES[name]
    if not inspect.isclass(thing):
        assert listed(thing, "Arguments") >= arguments(thing)
        assert "**Returns:**" in thing.__doc__
        return
    if has_own_constructor(thing):
        assert listed(thing, "Arguments") >= arguments(thing.__init__)
    elif dataclasses.is_dataclass(thing) or hasattr(thing, "_fields"):
        kinds = property | functools.cached_property
        fields = getattr(thing, "_fields", None) or [f.name for f in dataclasses.fields(thing)]
        properties = [each for each, member in members(thing).items() if isinstance(member, kinds)]
        shown = {each for each in (*fields, *properties) if each[0] != "_"}
        assert listed(thing, "Attributes", "Arguments") >= shown
    for each, member in members(thing).items():
        is_method = inspect.isfunction(member) or isinstance(member, staticmethod | classmethod)
        if is_method and each not in INTERNAL:
            method = getattr(thing, each)
            assert inspect.getdoc(method), each
            if not inspect.getdoc(method).startswith("Internal"):
                assert listed(method, "Arguments") >= arguments(method), each


@each_name
def test_the_example_runs_and_prints_what_it_says(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    thing = NAMES[name]
    assert "**Example:**" in thing.__doc__
    methods = (
        [getattr(thing, each, None) for each in members(thing)] if inspect.isclass(thing) else []
    )
    text = "\n".join(
        inspect.getdoc(each) or "" for each in [thing, *filter(inspect.isroutine, methods)]
    )
    examples = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert examples
    for example in examples:
        exec(compile(example, name, "exec"), {})
        printed = capsys.readouterr().out.splitlines()
        for promised in re.findall(r"^ *print\(.*\)  # (.*)$", example, re.MULTILINE):
            assert promised in printed


@each_name
def test_the_reference_lists_it(name):
    topic, member, *_ = name.split(".") if "." in name else ("jaxcond", name)
    page = Path(__file__).parents[1] / "docs" / "api" / f"{topic}.md"
    assert member in re.findall(r"\w+", page.read_text("utf-8").partition("members:")[2])
