"""Naming an operation of a traced model, and its line in the user's source."""

from collections.abc import Sequence
from pathlib import Path
from sysconfig import get_path

from jax.extend import core

from .marks import mark_in

_LIBRARIES = ("jax", "jaxlib", "equinox", "flax", "jaxtyping", "beartype", "opt_einsum")
_OUR_FOLDER = Path(__file__).parents[3]
_STANDARD_FOLDER = Path(get_path("stdlib"))


def _is_users(file_name: str) -> bool:
    path = Path(file_name)
    packages = [
        after
        for folder, after in zip(path.parts, path.parts[1:], strict=False)
        if folder.endswith("-packages")
    ]
    if packages:
        return packages[-1] not in _LIBRARIES and not path.is_relative_to(_OUR_FOLDER)
    return not (path.is_relative_to(_OUR_FOLDER) or path.is_relative_to(_STANDARD_FOLDER))


def describe(calls: Sequence[core.JaxprEqn]) -> str:
    """`calls` lead from the whole model to the operation. JAX records the lines inside each."""
    marks = [mark for call in calls if (mark := mark_in(call.params))]
    operation, line = calls[-1].primitive.name, ""
    # A library's function can be a call of its own, or be known only by its frame.
    names = _called(calls[1:])
    for depth, call in reversed(list(enumerate(calls))):
        frames = call.source_info.traceback.frames if call.source_info.traceback else []
        found = next((i for i, frame in enumerate(frames) if _is_users(frame.file_name)), None)
        if found is not None:
            line = f" at {Path(frames[found].file_name).name}:{frames[found].line_num}"
            names = _called(calls[depth:])
            names += [frame.function_name for frame in frames[:found][-1:]]
            break
    function = next((name.strip("_") for name in names if name.isidentifier()), operation)
    inside = "" if function == operation else f" in `{function}`"
    layer = f" of {marks[-1].name}" if marks else ""
    if marks and mark_in(calls[-1].params):
        return f"{marks[-1].name}{line}"
    return f"`{operation}`{inside}{layer}{line}"


def _called(calls: Sequence[core.JaxprEqn]) -> list[str]:
    return [
        call.params["name"] for call in calls if "name" in call.params and not mark_in(call.params)
    ]
