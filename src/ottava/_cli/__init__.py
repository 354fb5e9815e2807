"""The `ottava` command, and the subcommands that it has."""

from typing import Annotated

import typer

from ottava._cli import kernels
from ottava._cli.bench import bench
from ottava._cli.doctor import doctor
from ottava._cli.generate import generate
from ottava._cli.inspect import inspect
from ottava._cli.run import CONTEXT, run
from ottava._cli.train import train
from ottava._version import __version__

__all__ = ["main"]

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(train)
app.command()(generate)
app.command()(inspect)
app.command(context_settings=CONTEXT)(run)
app.command()(bench)
app.command()(doctor)
app.add_typer(kernels.app, name="kernels")


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"ottava {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Train transformers in FP8."""


def main() -> None:
    app(prog_name="ottava")
