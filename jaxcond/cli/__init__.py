"""The `jaxcond` command. Each topic is imported only when its command runs."""

import atexit
import gc
import inspect
import io
import sys
from collections.abc import Callable
from typing import Any

import typer

from .._errors import InputError
from ._boltzmann import boltzmann
from ._cache import use_compilation_cache
from ._conjoint import conjoint
from ._deep_linear import deep_linear
from ._destinations import require_safe_outputs
from ._mds import mds
from ._ntk import ntk
from ._options import Json, Out, Seed, Strict, Verbose
from ._policy import policy
from ._readout import readout
from ._scaling import scaling
from ._show import publish, say
from ._verify import verify

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback()
def _overview() -> None:
    """Run a formula of learning theory against the real computation.

    Every command runs without a file on a built-in example. Exit status: 0 when it ran, 1 under
    --strict unless the claim holds, 2 for bad input.
    """
    use_compilation_cache()


def _shared(
    seed: Seed = 0,
    verbose: Verbose = False,
    as_json: Json = False,
    out: Out = None,
    strict: Strict = False,
) -> None:
    """The options of every command. A command's function lists only those that it reads."""


def _add_command(run: Callable[..., Any]) -> None:
    """Gives `run` the shared options, and shows the report that it returns, if any."""
    own, shared = inspect.signature(run).parameters, inspect.signature(_shared).parameters

    def command(**given: Any) -> None:
        require_safe_outputs(given)
        if (report := run(**{name: given[name] for name in own})) is not None:
            text = report.text(verbose=given["verbose"])
            publish(report, text, as_json=given["as_json"], out=given["out"])
            if given["strict"] and report.verdict != "holds":
                raise typer.Exit(1)

    options = [option for option in own.values() if option.name not in shared]
    command.__signature__ = inspect.Signature([*options, *shared.values()])  # pyright: ignore[reportFunctionMemberAccess]
    name, about = run.__name__.replace("_", "-"), str(run.__doc__)
    # Without `short_help` the overview would cut each summary short.
    app.command(name, help=about, short_help=about.partition("\n")[0])(command)


for run in (ntk, scaling, deep_linear, policy, boltzmann, mds, conjoint, readout, verify):
    _add_command(run)


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A console in a legacy encoding has no λ or Θ.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Importing and tracing make millions of objects, which the collector would walk many times.
    gc.set_threshold(200_000, 100)
    # It would also walk them all as Python exits, which takes longer than a small check.
    atexit.register(gc.freeze)
    try:
        app(arguments, prog_name="jaxcond")
    except InputError as error:
        say(f"Error: {error}")
        sys.exit(2)
