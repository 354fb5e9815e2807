"""`ottava run`: become Python, with Ottava first on its path as `transformer_engine`."""

import os
import sys
from typing import Annotated, NoReturn

import typer
from rich.console import Console

from ottava._tools.cli.terminal import say
from ottava.compat import _SITE

# Whatever follows the script is the script's, `--help` included.
CONTEXT = {"allow_interspersed_args": False}


def run(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file, or with -m, a module.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="ARGS", help="Passed on as they are.")] = None,
    module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
) -> None:
    """Run a script that imports transformer_engine, unchanged, on Ottava."""
    if not module and not os.path.exists(script):
        _fail(f"There is no script at {script}")
    if sys.flags.ignore_environment:
        _fail("ottava run needs PYTHONPATH, which python -E and -I ignore. Use python -m ottava run")
    path = os.pathsep.join(filter(None, [str(_SITE), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, *_interpreter_options(), "-m" if module else "--", script, *(arguments or ())]
    # A new interpreter, because this one has imported PyTorch, and a script may set variables that PyTorch reads then.
    os.execve(sys.executable, command, os.environ | {"PYTHONPATH": path})


def _interpreter_options() -> list[str]:
    """Those that this Python was started with, such as the `-u` that torchrun adds."""
    options = sys.orig_argv[1 : -len(sys.argv)]
    if options and options[-1].startswith("-") and options[-1].endswith(("m", "c")):
        last = options.pop()[:-1]  # What is left of `-m` or `-um`.
        options += [last] if last != "-" else []
    return options


def _fail(message: str) -> NoReturn:
    say(Console(stderr=True), message, "red")
    raise typer.Exit(2)
