"""How every command declares an option and prints a line."""

from typing import Any

import typer
from rich.console import Console
from rich.text import Text


def option(panel: str, text: str, default: object = False, *names: str) -> Any:
    """Options are None unless given, so that a preset or a checkpoint can supply them. `default` is for the help."""
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=default is not False and str(default))


def say(console: Console, line: str, style: str = "") -> None:
    """Print one line. File names in it stay text, whatever markup, control codes or stray bytes they hold."""
    shown = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)
    shown = shown.encode(console.encoding, "backslashreplace").decode(console.encoding)
    console.print(Text(shown, style), soft_wrap=True)
