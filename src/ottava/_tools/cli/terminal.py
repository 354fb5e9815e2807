"""How every command declares an option and prints a line."""

from typing import Any

import typer
from rich.console import Console
from rich.text import Text

from ottava._core.host.text import one_line, without_control_codes


def option(panel: str, text: str, default: object = False, *names: str) -> Any:
    """Options are None unless given, so that a preset or a checkpoint can supply them. `default` is for the help."""
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=default is not False and str(default))


def as_text(text: str, encoding: str) -> str:
    """Escapes the control codes in `text`, except tabs and new lines, and whatever `encoding` cannot hold."""
    return without_control_codes(text).encode(encoding, "backslashreplace").decode(encoding)


def say(console: Console, line: str, style: str = "") -> None:
    """Print one line. File names in it stay text, whatever markup, control codes or stray bytes they hold."""
    console.print(Text(as_text(one_line(line), console.encoding), style), soft_wrap=True)


def say_error(problem: object) -> None:
    """Prints the one line with which a command fails."""
    say(Console(stderr=True), f"error: {problem}", "red")
