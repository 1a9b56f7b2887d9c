"""Writes api.md from the public docstrings: `python docs/make_api.py`."""

import inspect
from pathlib import Path

import jaxcond

MODULES = [
    "nn",
    "ntk",
    "scaling",
    "deep_linear",
    "policy",
    "boltzmann",
    "mds",
    "conjoint",
    "readout",
    "probes",
    "files",
]


class Written(str):
    """A default as the source would write it, the same on every machine."""

    __repr__ = str.__str__


def signature(thing):
    def bare(parameter):
        default = parameter.default
        if default is not parameter.empty and not isinstance(
            default, str | int | float | tuple | None
        ):
            default = Written("...")
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = inspect.signature(thing).parameters.values()
    return str(
        inspect.Signature([bare(item) for item in parameters if item.name not in ("self", "cls")])
    )


def entry(name, thing, heading="###"):
    if not inspect.isclass(thing):
        return [f"{heading} `{name}{signature(thing)}`", inspect.cleandoc(thing.__doc__ or "")]
    written = getattr(inspect.unwrap(thing.__init__), "__code__", None)
    is_built_by_users = written is not None and written.co_filename == inspect.getfile(thing)
    parts = [
        f"### `{name}{signature(thing.__init__) if is_built_by_users else ''}`",
        inspect.cleandoc(thing.__doc__ or ""),
    ]
    fields = [field for field in inspect.get_annotations(thing) if not field.startswith("_")]
    if fields and not is_built_by_users:
        parts.append("Fields: " + ", ".join(f"`{field}`" for field in fields) + ".")
    for member, value in vars(thing).items():
        is_method = inspect.isfunction(value) or isinstance(value, staticmethod)
        if is_method and member[0] != "_" and member != "of" and getattr(thing, member).__doc__:
            parts += entry(f"{name}.{member}", getattr(thing, member), "####")
    return parts


def section(module):
    parts = [f"## `{module.__name__}`", inspect.cleandoc(module.__doc__)]
    for name in module.__all__:
        thing = getattr(module, name)
        if name == "examples":
            for own, item in vars(thing).items():
                if own[0] != "_" and getattr(item, "__module__", None) == thing.__name__:
                    parts += entry(f"examples.{own}", item)
        elif not inspect.ismodule(thing):
            parts += entry(name, thing)
    return parts


def reference():
    parts = ["# API reference", "Made from the docstrings by `python docs/make_api.py`."]
    for module in [jaxcond, *(getattr(jaxcond, name) for name in MODULES)]:
        parts += section(module)
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(reference(), "utf-8")
