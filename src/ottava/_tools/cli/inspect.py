"""`ottava inspect`: its options and what it prints."""

import json
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from rich.console import Console
from safetensors import SafetensorError, safe_open

from ottava._core.host.memory import is_out_of_memory
from ottava._io.files import naming_if_too_large, read_state_dict
from ottava._report import Report, report_saved
from ottava._tools.cli import output
from ottava._tools.cli.terminal import say, say_error
from ottava._tools.train import folder, results
from ottava._tools.train.checkpoint import Checkpoint
from ottava._tools.train.settings import TrainError


def inspect(
    checkpoint: Annotated[
        Path,
        typer.Argument(help="A run's folder, or a state dict of Ottava's or Transformer Engine's.", readable=False),
    ],
    plot: Annotated[Path | None, typer.Option(help="Draw amax over time into this file.", readable=False)] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a flat dict of floats, not the table.")] = False,
) -> None:
    """Show the scales, amax histories and headroom in a checkpoint, with advice."""
    try:
        with naming_if_too_large(checkpoint):
            found = _read(checkpoint)
    except OSError as error:
        _fail(f"cannot read {error.filename or checkpoint}: {error.strerror}" if error.strerror else str(error))
    except (TrainError, ValueError) as error:
        _fail(str(error))
    with output.deferring_failure():  # So that `ottava inspect --plot FILE | head` still draws.
        if as_json:
            print(json.dumps(found.to_dict(), indent=2))
        else:
            console = Console()
            for line in str(found).split("\n"):
                say(console, line)
        if plot is not None:
            try:
                found.plot(plot)
            except (ImportError, OSError, RuntimeError, ValueError) as error:
                _fail(f"cannot write {plot}: {getattr(error, 'strerror', None) or error}")


def _read(path: Path) -> Report:
    path = path / folder.CHECKPOINT if (path / folder.CHECKPOINT).is_file() else path
    if path.exists() and not (path.is_file() or path.is_dir()):  # Reading a pipe or a device might never end.
        raise ValueError(f"{path} is neither a file nor a folder")
    metadata, ran = _metadata(path), ""
    if metadata and metadata.get("format") == "ottava-train":
        run = Checkpoint.read(path)
        state = {key.removeprefix("model."): value for key, value in run.tensors.items() if key.startswith("model.")}
        ran = results.title(run.settings)
    else:
        state = read_state_dict(path)
    try:
        return report_saved(state, ordered=metadata is None and path.is_file() and path.suffix != ".json", ran=ran)
    except (ValueError, RuntimeError) as error:  # PyTorch raises the latter for a tensor of a kind it cannot read.
        if is_out_of_memory(error):
            raise
        raise ValueError(f"cannot inspect {path}: {' '.join(str(error).split())[:400]}") from error


def _metadata(path: Path) -> dict[str, str] | None:
    """None unless this is a safetensors file, which does not keep the order of its keys."""
    try:
        with safe_open(path, framework="pt") as file:
            return file.metadata() or {}
    except (OSError, SafetensorError, ValueError):
        return None


def _fail(message: str) -> NoReturn:
    say_error(message)
    raise typer.Exit(1)
