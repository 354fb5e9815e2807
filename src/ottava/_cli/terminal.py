"""How every command declares an option and prints a line."""

from typing import Any

import typer
from rich.console import Console
from rich.text import Text


def option(panel: str, text: str, default: object = False, *names: str) -> Any:
    """Options are None unless given, so that a preset or a checkpoint can supply them. `default` is for the help."""
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=default is not False and str(default))


def as_text(text: str, encoding: str, keep: str = "") -> str:
    """With escapes for control codes other than those to `keep`, and for what the terminal cannot encode."""
    shown = "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def say(console: Console, line: str, style: str = "") -> None:
    """Print one line. File names in it stay text, whatever markup, control codes or stray bytes they hold."""
    console.print(Text(as_text(line, console.encoding), style), soft_wrap=True)
