"""The `ottava` command, and the subcommands that it has."""

from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from ottava._core.version import __version__
from ottava._tools.cli import kernels, output
from ottava._tools.cli.bench import bench
from ottava._tools.cli.doctor import doctor
from ottava._tools.cli.generate import generate
from ottava._tools.cli.inspect import inspect
from ottava._tools.cli.run import CONTEXT, run
from ottava._tools.cli.terminal import say_error
from ottava._tools.cli.train import train

__all__ = ["main"]


class _Commands(TyperGroup):
    """Runs every command, and `--help`, with its output guarded."""

    def main(self, *arguments: Any, **options: Any) -> Any:
        with output.guarded():
            try:
                return super().main(*arguments, **options)
            except output.OutputError as error:
                if error.closed:  # As in `ottava generate | head`, which is no mistake.
                    raise SystemExit(output.CLOSED) from None
                say_error(error)
                raise SystemExit(1) from None


app = typer.Typer(cls=_Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(train)
app.command()(generate)
app.command()(inspect)
app.command(context_settings=CONTEXT)(run)
app.command()(bench)
app.command()(doctor)
app.add_typer(kernels.app, name="kernels")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ottava {__version__}")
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
