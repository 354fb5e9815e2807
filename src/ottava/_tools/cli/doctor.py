"""`ottava doctor`: what it prints."""

import typer
from rich.console import Console

from ottava._tools import doctor as checkup
from ottava._tools.cli.terminal import say


def doctor() -> None:
    """Show what Ottava runs on this machine and why, and try it on each GPU."""
    console, driver = Console(), checkup.find_driver()
    say(console, "Versions", "bold")
    _show(console, checkup.versions(driver) | checkup.packs())
    failed = False
    for device in checkup.devices():
        found = checkup.examine(device)
        say(console, "")
        say(console, found.title, "bold")
        _show(console, found.facts)
        if found.failure:
            _show(console, {"Trial": f"FAILED: {found.failure}"}, "red")
            failed = True
    if advice := checkup.advice(driver):
        say(console, "")
        say(console, "To do", "bold")
        for line in advice:
            say(console, f"  - {line}")
    if failed:
        raise typer.Exit(1)


def _show(console: Console, facts: dict[str, str], style: str = "") -> None:
    for label, text in facts.items():
        for number, line in enumerate(text.splitlines()):
            say(console, f"  {'' if number else label:<15}{line}", style)
